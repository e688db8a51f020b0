// Chooses how long messages cross. Through the ring both cores copy all of one, which is quickest if they share a
// cache. By reference it is copied once, by the kernel. A hypervisor can move the cores at any time, so both ways are
// timed, and the slower is tried again now and then.
#pragma once

#include <array>
#include <cstdint>

#include "nic/base/system.hpp"

namespace anyverbs::nic::shm {

class BulkChoice {
public:
    [[nodiscard]] bool by_value() const noexcept { return prefers_value_ != (sent_ >= between_trials); }
    [[nodiscard]] bool is_timing() const noexcept { return outstanding_ != 0; }
    // A deeper backlog would drain at the responder's speed alone, and make the ring look quicker than it is.
    [[nodiscard]] bool ring_is_backlogged() const noexcept { return in_ring_ >= deepest_backlog; }

    void on_sent(bool by_value, std::uint32_t length) noexcept {
        if (by_value) in_ring_ += length;
        if (outstanding_++ == 0) since_ns_ = now_ns();
        if ((sent_ += length) >= between_trials + trial) sent_ = 0;
    }
    void on_retired(bool by_value, std::uint32_t length) noexcept {
        --outstanding_;
        if (by_value) in_ring_ -= length;
        retired_[by_value ? 1 : 0] += length;
    }
    // After some have been retired together.
    void take_time() noexcept;

private:
    static constexpr std::uint64_t trial = 4 << 20;
    static constexpr std::uint64_t between_trials = 32 * trial;
    static constexpr std::uint32_t deepest_backlog = 256 * 1024;

    struct Record {
        double bytes = 0;
        double time_ns = 0;
        double rate = 0;  // Of the last few megabytes.
    };

    bool prefers_value_ = false;
    std::uint32_t outstanding_ = 0;
    std::uint32_t in_ring_ = 0;  // Bytes of long messages only, so that short ones cannot keep those out.
    std::uint64_t sent_ = between_trials - trial;
    std::uint64_t since_ns_ = 0;
    std::array<std::uint64_t, 2> retired_{};
    std::array<Record, 2> records_{};
};

}  // namespace anyverbs::nic::shm
