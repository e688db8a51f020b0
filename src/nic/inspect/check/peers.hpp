// The two ends of a connection, which must agree on what neither's driver can see of the other.
#pragma once

#include <cstdint>
#include <string_view>

#include "nic/inspect/check/stacks.hpp"

namespace anyverbs::nic {
class QueuePair;
}

namespace anyverbs::nic::check {

class Checker;

// On one host. These are false if it is too early to tell. The sequence number can be compared only while the owner is
// `idle`.
bool compare_connection(Checker& checker, QueuePair& owner, const Stack* posted, bool idle) noexcept;
bool compare_read_depth(Checker& checker, QueuePair& owner, const Stack* posted) noexcept;

// Between hosts, only packets show it.
[[gnu::cold]] void report_disagreement(Checker& checker, std::uint32_t qpn, std::string_view cause) noexcept;

}  // namespace anyverbs::nic::check
