// A large copy between two processes, split between their cores when the other has one to spare.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "nic/links/shm/channel_end.hpp"
#include "nic/links/shm/peer_process.hpp"

namespace anyverbs::nic::shm {

class SharedCopy {
public:
    // `notify` tells the peer.
    SharedCopy(ChannelEnd& end, std::function<void()> notify) : end_(end), notify_(std::move(notify)) {}

    // Whether to use drive(), and not copy alone. Help that does not come is asked for more and more rarely.
    bool worth_asking(std::uint32_t length) noexcept;

    // Under a Hazard. Returns 0 or an errno. EINPROGRESS means that the helper has been held up half way: nothing that
    // must come after the copy may be done until helper_late() is false, and then the copy must be made again.
    int drive(const Hazard& hazard, std::uint32_t own_qpn, Direction direction, std::byte* own, std::uint64_t remote,
              std::uint32_t length) noexcept;
    bool helper_late() noexcept { return late_ && still_late(); }
    [[nodiscard]] bool was_late() const noexcept { return late_; }
    // Whether that queue pair must wait for one.
    bool holds_up(std::uint32_t own_qpn) noexcept { return rarely(late_) && own_qpn == late_for_qpn_ && still_late(); }
    // Whether any late helper has let go of that memory.
    bool has_let_go(const Revoked& revoked) noexcept;

    // Does the back of the peer's copy, if that is on offer.
    bool help() noexcept {
        return end_.theirs().job.stage.load(std::memory_order_relaxed) == CopyStage::offered && take_part();
    }

private:
    [[nodiscard]] bool is_claimed() const noexcept;
    [[gnu::cold, gnu::noinline]] bool still_late() noexcept;
    [[gnu::noinline]] bool take_part() noexcept;
    void note_help(bool came) noexcept;

    ChannelEnd& end_;
    std::function<void()> notify_;
    bool late_ = false;
    std::uint32_t late_for_qpn_ = 0;
    std::uint64_t late_for_address_ = 0;
    std::uint64_t late_since_ns_ = 0;
    std::uint32_t misses_ = 0;
    std::uint32_t backoff_ = 0;
    std::uint32_t copies_to_skip_ = 0;
};

}  // namespace anyverbs::nic::shm
