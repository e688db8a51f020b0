// A large copy between two processes, split between their cores when the other has one to spare.
#pragma once

#include <cstddef>
#include <cstdint>

#include "nic/local/peer.hpp"

namespace anyverbs::nic::local {

class SharedCopy {
public:
    explicit SharedCopy(Peer& peer) noexcept : peer_(peer) {}

    // Whether to use drive(), and not copy alone. Help that does not come is asked for more and more rarely.
    bool worth_asking(std::uint32_t length) noexcept;

    // Under a Hazard. Returns 0 or an errno. EINPROGRESS means that the helper has been stopped half way: nothing that
    // must come after the copy may be done until helper_late() is false, and then the copy must be made again.
    int drive(std::uint32_t own_qpn, Direction direction, std::byte* own, std::uint64_t remote,
              std::uint32_t length) noexcept;
    bool helper_late() noexcept { return owed_ != 0 && still_owed(); }
    [[nodiscard]] bool was_late() const noexcept { return owed_ != 0; }
    // Returns once a late helper has let go of that memory.
    void await_helper(const Revoked& revoked) noexcept;

    // Does a part of the peer's copy, if it has one open.
    bool help() noexcept {
        const std::uint32_t unclaimed = peer_.theirs().job.unclaimed.load(std::memory_order_relaxed);
        return first_of(unclaimed) != end_of(unclaimed) && take_part();
    }

private:
    static constexpr std::uint32_t first_of(std::uint32_t unclaimed) noexcept { return unclaimed & 0xffff; }
    static constexpr std::uint32_t end_of(std::uint32_t unclaimed) noexcept { return unclaimed >> 16; }
    [[gnu::cold, gnu::noinline]] bool still_owed() noexcept;
    [[gnu::noinline]] bool take_part() noexcept;
    void note_help(bool came) noexcept;

    Peer& peer_;
    std::uint32_t owed_ = 0;  // Units that a late helper has claimed.
    std::uint32_t owed_for_qpn_ = 0;
    std::uint32_t backoff_ = 0;
    std::uint32_t copies_to_skip_ = 0;
};

}  // namespace anyverbs::nic::local
