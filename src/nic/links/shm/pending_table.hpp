// The requester's own record of each outstanding slot, so that settling one reads nothing that the peer has in its
// cache. Most channels never have many outstanding, and so the table starts small.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "nic/base/system.hpp"
#include "nic/links/shm/layout.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::shm {

struct Pending {
    Cookie cookie;
    std::uint32_t data_end;
    bool awaits_verdict;
    bool is_short;  // A whole send or write, by value, of a queue pair that completes in order.
    Carriage carriage;
    bool is_timed;  // It could have gone either way.
    std::byte* bytes;
};

class PendingTable {
public:
    PendingTable() = default;
    PendingTable(const PendingTable&) = delete;
    PendingTable& operator=(const PendingTable&) = delete;

    Pending& operator[](std::uint32_t index) noexcept { return entries_[index & mask_]; }
    [[nodiscard]] bool is_full(std::uint32_t outstanding) const noexcept { return outstanding > mask_; }
    // For a full table, whose oldest entry is `first`. From now on it has one for each slot.
    [[gnu::cold, gnu::noinline]] void enlarge(std::uint32_t first) noexcept {
        if (entries_ != few_.data()) return;
        entries_ = all_.as<Pending>();
        mask_ = Channel::slot_count - 1;
        for (std::uint32_t i = 0; i != few_.size(); ++i) (*this)[first + i] = few_[(first + i) % few_.size()];
    }

private:
    static constexpr std::uint32_t few_count = 32;

    std::array<Pending, few_count> few_{};
    Pending* entries_ = few_.data();
    std::uint32_t mask_ = few_count - 1;
    Mapping all_{Channel::slot_count * sizeof(Pending)};
};

}  // namespace anyverbs::nic::shm
