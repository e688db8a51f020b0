// The limit of --memlock. Nothing is really locked: it counts what a driver would pin.
#pragma once

#include <cstdint>
#include <optional>

namespace anyverbs::nic {

// Needs the control lock.
class LockedMemory {
public:
    // Replaces `before` bytes of an object with `after`, or refuses.
    void change(std::optional<std::uint64_t> limit, std::uint64_t before, std::uint64_t after, const char* noun);
    void release(std::uint64_t bytes) noexcept { used_ -= bytes; }

private:
    std::uint64_t used_ = 0;
};

// In bytes: all of each page that the range touches.
std::uint64_t pages_spanned(std::uint64_t address, std::uint64_t length) noexcept;

}  // namespace anyverbs::nic
