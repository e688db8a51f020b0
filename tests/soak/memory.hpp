// The registered memory of one end, and what the end does to its addresses in the middle of the traffic.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>

#include "soak/plan.hpp"
#include "support/memory.hpp"

namespace anyverbs::soak {

class Memory {
public:
    // It starts with a window of that many whole pages' bytes, which only the peer uses during a session.
    Memory(std::size_t size, std::size_t window, bool shareable);
    Memory(const Memory&) = delete;
    Memory& operator=(const Memory&) = delete;
    ~Memory();

    [[nodiscard]] test::Bytes bytes(std::size_t offset = 0, std::size_t length = std::dynamic_extent) const {
        return bytes_.subspan(offset, length);
    }
    // The memfd behind shareable memory.
    [[nodiscard]] int file() const { return file_; }

    void undergo(Remap remap);
    // The region still has it, and only the peer can see that.
    [[nodiscard]] bool has_lost_window() const { return has_lost_window_; }
    // Memory that has taken the place of registered memory. It must stay all zeros.
    [[nodiscard]] test::Bytes successor() const {
        return has_lost_window_ && decoy_.empty() ? bytes(0, window_) : decoy_;
    }

private:
    void move(std::size_t from);

    int file_ = -1;
    std::size_t window_;
    test::Bytes bytes_;
    test::Bytes decoy_;
    bool has_lost_window_ = false;
};

// Where this process has lately had windows.
inline std::array<std::atomic<std::uint64_t>, 16> recent_windows{};

// Replaces the worker with a program that has zeros at those addresses, and fails if they change.
[[noreturn]] void exec_successor();
inline constexpr const char* successor_option = "--successor";
int live_as_successor(std::span<char*> addresses);

}  // namespace anyverbs::soak
