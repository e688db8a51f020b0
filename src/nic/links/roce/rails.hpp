// Makes one medium of several real networks, each of which has a device of its own.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "nic/links/roce/medium.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic::roce {

// Each medium is that of the device at its position.
std::unique_ptr<Medium> join_rails(std::span<const Device> devices, std::vector<std::unique_ptr<Medium>> media);

}  // namespace anyverbs::nic::roce
