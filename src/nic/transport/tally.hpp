// Counts of completed work that the program reads from memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace anyverbs::nic {

// In the order of the bits of ibv_qp_attach_comp_cntr_op.
enum class Counted : std::uint8_t { send, receive, read, remote_read, write, remote_write };
inline constexpr std::size_t counted_kinds = 6;

class Tally {
public:
    // With any worker's lock.
    virtual void add(bool succeeded, std::uint64_t amount) noexcept = 0;

protected:
    ~Tally() = default;
};

// By Counted. Any may be null.
using Tallies = std::array<Tally*, counted_kinds>;

}  // namespace anyverbs::nic
