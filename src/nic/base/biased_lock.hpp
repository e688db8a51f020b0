// The lock that the NIC uses throughout.
#pragma once

#include "locks/biased_lock.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic {

using locks::BiasedLock;
using Guard = std::lock_guard<BiasedLock>;

}  // namespace anyverbs::nic
