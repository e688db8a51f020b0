// Chooses the way for small writes to ordinary memory. A system call is quickest for one, and the ring for many, if the
// peer has a core to serve it. Only trying can tell which this is, so the ring is tried more and more rarely while it
// does not pay.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "nic/base/system.hpp"

namespace anyverbs::nic::shm {

class WriteStream {
public:
    static constexpr std::uint32_t longest = 1024;

    // For a write that could take either way, while the ring is empty.
    bool takes_ring(std::uint32_t produced) noexcept {
        if (calls_to_go_ != 0) {
            --calls_to_go_;
            return false;
        }
        first_ = produced;
        since_ns_ = now_ns();
        return true;
    }

    // The ring is empty again.
    void on_drained(std::uint32_t produced) noexcept {
        if (!rarely(since_ns_ != 0)) return;
        const bool paid = now_ns() - std::exchange(since_ns_, 0) < (produced - first_) * system_call_ns;
        // The first burst also pays for waking the peer.
        backoff_ = paid ? 0 : std::min(backoff_ * 4 + 4, longest_backoff);
        calls_to_go_ = backoff_ > 4 ? backoff_ : 0;
    }

private:
    static constexpr std::uint64_t system_call_ns = 400;
    static constexpr std::uint32_t longest_backoff = 16384;

    std::uint32_t calls_to_go_ = 64;
    std::uint32_t backoff_ = 0;
    std::uint32_t first_ = 0;
    std::uint64_t since_ns_ = 0;
};

}  // namespace anyverbs::nic::shm
