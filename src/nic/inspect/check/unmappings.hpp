// News of memory that has gone, from any thread and even from inside an allocator: so it takes no lock, and allocates
// nothing.
#pragma once

#include <cstdint>

#include "nic/base/system.hpp"
#include "nic/inspect/check/stacks.hpp"

namespace anyverbs::nic::check {

struct Unmapping {
    std::uint64_t address;
    std::uint64_t length;
    const char* call;
    std::uint64_t before_ns;  // Memory that was registered later is other memory.
    Stack stack;
};

// Any thread. If the range may be registered, it waits a moment for the NIC thread to take the news.
void tell_unmapping(std::uint64_t address, std::uint64_t length, const char* call, std::uint64_t before_ns) noexcept;

// The rest needs the engine's lock.
void count_registered(std::uint64_t address, std::uint64_t length, int change) noexcept;
// The descriptor that is written when there is news, or -1. It must never be closed.
void announce_unmappings_on(int descriptor) noexcept;
// It stays the oldest until it is dropped. Null if there is none.
const Unmapping* oldest_unmapping() noexcept;
void drop_unmapping() noexcept;
// In the child of a fork, where the thread that was writing one may not exist.
void drop_all_unmappings() noexcept;

}  // namespace anyverbs::nic::check
