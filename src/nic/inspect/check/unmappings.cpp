#include "nic/inspect/check/unmappings.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>

namespace anyverbs::nic::check {
namespace {

constexpr unsigned granule_bits = 16;
constexpr std::uint64_t longest_wait_ns = 5'000'000;

// How many regions touch each granule of the address space, or any that is a multiple of the table away.
constinit std::array<std::atomic<std::uint32_t>, 65536> registered{};

struct Slot {
    std::atomic<bool> ready;
    Unmapping news;
};
constinit std::array<Slot, 256> slots{};
constinit std::atomic<std::uint32_t> claimed{0};
constinit std::atomic<std::uint32_t> dropped{0};
constinit std::atomic<int> bell{-1};

template <class Action>
bool any_granule(std::uint64_t address, std::uint64_t length, Action action) noexcept {
    const std::uint64_t first = address >> granule_bits;
    const std::uint64_t count =
        std::min<std::uint64_t>(((address + length - 1) >> granule_bits) - first + 1, registered.size());
    for (std::uint64_t i = 0; i < count; ++i) {
        if (action(registered[(first + i) % registered.size()])) return true;
    }
    return false;
}

}  // namespace

void tell_unmapping(std::uint64_t address, std::uint64_t length, const char* call, std::uint64_t before_ns) noexcept {
    if (length == 0 || !any_granule(address, length, [](const auto& regions) { return regions != 0; })) return;
    std::uint32_t place = claimed;
    do {
        if (place - dropped >= slots.size()) return;
    } while (!claimed.compare_exchange_weak(place, place + 1));
    const int saved_errno = errno;
    Slot& slot = slots[place % slots.size()];
    slot.news = {address, length, call, before_ns, unwind()};
    slot.ready.store(true, std::memory_order_release);  // Pairs with the acquire in oldest_unmapping().

    // The program may next tell a peer to write there, and the peer must by then have lost its shortcut.
    if (const int descriptor = bell; descriptor >= 0) {
        const std::uint64_t one = 1;
        write_bytes(descriptor, &one, sizeof one);
        const std::uint64_t deadline = now_ns() + longest_wait_ns;
        while (static_cast<std::int32_t>(place - dropped) >= 0 && now_ns() < deadline) sleep_ns(10'000);
    }
    errno = saved_errno;
}

void count_registered(std::uint64_t address, std::uint64_t length, int change) noexcept {
    any_granule(address, length, [change](auto& regions) {
        regions += static_cast<std::uint32_t>(change);
        return false;
    });
}

void announce_unmappings_on(int descriptor) noexcept { bell = descriptor; }

const Unmapping* oldest_unmapping() noexcept {
    const Slot& slot = slots[dropped.load(std::memory_order_relaxed) % slots.size()];
    return slot.ready.load(std::memory_order_acquire) ? &slot.news : nullptr;  // Pairs with tell_unmapping().
}

void drop_unmapping() noexcept {
    slots[dropped % slots.size()].ready = false;
    ++dropped;
}

void drop_all_unmappings() noexcept {
    while (dropped != claimed) drop_unmapping();
}

}  // namespace anyverbs::nic::check
