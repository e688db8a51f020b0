// A NIC with no vendor, which keeps to the specification.
#pragma once

#include "nic/objects/profile.hpp"

namespace anyverbs::nic::generic {

const Profile& profile();

}  // namespace anyverbs::nic::generic
