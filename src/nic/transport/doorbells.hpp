// The registers that programs store to, to start work in an exported ring or to arm one. Nothing traps such a store, so
// they are polled.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "nic/base/zeroed_array.hpp"
#include "nic/protocol/numbers.hpp"

namespace anyverbs::nic {

inline constexpr std::uint32_t register_half = 256;  // Programs alternate between the two.

class Doorbells;

// Made and destroyed under the first worker's lock.
class Doorbell {
public:
    // The handler gets the second word of the eight bytes that were stored, which names the queue and is never zero.
    Doorbell(Doorbells& all, std::function<void(std::uint32_t)> handler);
    Doorbell(const Doorbell&) = delete;
    Doorbell& operator=(const Doorbell&) = delete;
    ~Doorbell();

    [[nodiscard]] std::byte* address() const noexcept;
    // Calls the handler if the doorbell has been rung.
    bool attend() noexcept;

private:
    Doorbells& all_;
    std::function<void(std::uint32_t)> handler_;
    std::uint32_t index_;
};

class Doorbells {
public:
    // These two need no lock: registers stay in memory for good, so that looking at idle ones disturbs no thread.
    [[nodiscard]] std::uint32_t count() const noexcept { return count_.load(std::memory_order_acquire); }
    [[nodiscard]] bool any_rung() const noexcept;

    bool attend() noexcept;

private:
    friend class Doorbell;
    static constexpr std::uint32_t limit = 2 * max_queue_pairs;

    std::uint32_t add(Doorbell& doorbell);
    void remove(std::uint32_t index) noexcept;
    [[nodiscard]] std::atomic_ref<std::uint32_t> word(std::uint32_t index, std::uint32_t half) const noexcept;
    [[nodiscard]] bool is_rung(std::uint32_t index) const noexcept;

    std::atomic<std::uint32_t> count_{0};  // Its release in add() pairs with count(), and publishes `registers_`.
    std::byte* registers_ = nullptr;
    std::optional<ZeroedArray<std::byte>> memory_;
    std::vector<Doorbell*> owners_;  // Null where a register is free.
    std::uint32_t first_free_ = 0;   // None before it is.
};

}  // namespace anyverbs::nic
