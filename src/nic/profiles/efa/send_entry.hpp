// Turns an entry of EFA's send ring into work for the requester. Its wr_id is the entry's request id.
#pragma once

#include <cstdint>

#include "nic/profiles/efa/ring_format.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic::efa {

struct EntryPlace {
    std::uint32_t length;
    bool phase;  // It changes each time that the ring wraps.
};

// A malformed entry is explained, and gives work that fails in its turn.
void read_entry(const SendEntry& entry, EntryPlace place, const QpContext& owner, Work& work) noexcept;
[[gnu::cold]] void reject_entry(const SendEntry& entry, const QpContext& owner, const char* cause, Work& work) noexcept;

}  // namespace anyverbs::nic::efa
