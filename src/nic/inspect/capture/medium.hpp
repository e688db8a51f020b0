// Records what passes through a medium, for --pcap.
#pragma once

#include <memory>

#include "nic/inspect/capture/file.hpp"
#include "nic/links/roce/medium.hpp"

namespace anyverbs::nic::roce {

std::unique_ptr<Medium> recorded(std::unique_ptr<Medium> medium, capture::File& file);

}  // namespace anyverbs::nic::roce
