// Records the packets that cross a medium, for --pcap.
#pragma once

#include <memory>

#include "nic/roce/medium.hpp"

namespace anyverbs::nic {
class Engine;
}

namespace anyverbs::nic::roce {

// Without --pcap, gives the medium back as it is.
std::unique_ptr<Medium> recorded(std::unique_ptr<Medium> medium, const Engine& engine);

}  // namespace anyverbs::nic::roce
