// The latest explanations about queue pairs, for the API to put in the error of a completion. Any thread may have made
// them, and any may ask.
#pragma once

#include <cstdint>
#include <string_view>

namespace anyverbs::nic {

// Keeps the line if it begins with the number of a queue pair.
void keep_work_cause(std::string_view line) noexcept;
// The latest line about the queue pair is why that request has failed.
void tie_work_cause(std::uint32_t qpn, std::uint64_t wr_id) noexcept;
// Makes it the calling thread's last cause, which is empty if it is no longer known. Without a request, it is the
// latest line about the queue pair.
void recall_work_cause(std::uint32_t qpn, const std::uint64_t* wr_id) noexcept;

}  // namespace anyverbs::nic
