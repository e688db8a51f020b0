// The registers that programs store to, to start work in a ring or to arm one. Nothing traps such a store, so they are
// polled.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "nic/base/zeroed_array.hpp"
#include "nic/protocol/numbers.hpp"

namespace anyverbs::nic {

class Doorbells;

// Device memory that holds registers. It starts as zeros, and is made and destroyed with all workers.
class Registers {
public:
    enum class Size : std::uint8_t { small, page };
    static constexpr std::array<std::uint32_t, 2> lengths{512, 4096};

    Registers(Doorbells& all, Size size);
    Registers(const Registers&) = delete;
    Registers& operator=(const Registers&) = delete;
    ~Registers();

    [[nodiscard]] std::byte* data() const noexcept { return data_; }
    [[nodiscard]] std::uint32_t* word_at(std::uint32_t offset) const noexcept {
        return reinterpret_cast<std::uint32_t*>(data_ + offset);
    }

private:
    Doorbells& all_;
    Size size_;
    std::byte* data_;
};

// A word of some Registers that is being watched. Made and destroyed with all workers.
class Doorbell {
public:
    enum class Kind : std::uint8_t {
        naming,    // No store is zero, and the same one may come twice.
        counting,  // Each store differs from the last.
    };

    // The handler gets the word as it was last stored. It may have missed earlier stores.
    Doorbell(Doorbells& all, std::uint32_t* word, Kind kind, std::function<void(std::uint32_t)> handler);
    Doorbell(const Doorbell&) = delete;
    Doorbell& operator=(const Doorbell&) = delete;
    ~Doorbell();

    // With the first worker. The word becomes zero again.
    void clear() const noexcept;
    // From the handler of a counting one. The word becomes `unlike_any`, so that the same store is heard again.
    void replace(std::uint32_t heard, std::uint32_t unlike_any) const noexcept;

private:
    friend class Doorbells;

    Doorbells& all_;
    Kind kind_;
    std::function<void(std::uint32_t)> handler_;
    std::uint32_t index_;
};

class Doorbells {
public:
    // These two need no lock: registers stay in memory for good, so that looking at idle ones disturbs no thread.
    [[nodiscard]] std::uint32_t count() const noexcept { return count_.load(std::memory_order_acquire); }
    [[nodiscard]] bool any_rung() const noexcept;

    // With the first worker. Calls the handlers of those that have been rung.
    bool attend() noexcept;

private:
    friend class Doorbell;
    friend class Registers;
    static constexpr std::array<std::uint32_t, 2> most_registers{2 * max_queue_pairs, 16384};
    static constexpr std::uint32_t most_words = 2 * most_registers[0] + 3 * most_registers[1];

    struct Pool {
        std::optional<ZeroedArray<std::byte>> memory;
        std::uint32_t ever_used = 0;
        std::vector<std::byte*> free;
    };
    struct Watch {
        std::atomic<std::uint32_t*> word;
        std::atomic<std::uint32_t> seen;
        [[nodiscard]] bool is_rung() const noexcept;
    };

    std::uint32_t add(Doorbell& doorbell, std::uint32_t* word);
    void remove(std::uint32_t index) noexcept;

    std::atomic<std::uint32_t> count_{0};  // Its release in add() pairs with count(), and publishes `watches_`.
    Watch* watches_ = nullptr;
    std::optional<ZeroedArray<Watch>> watch_memory_;
    std::vector<Doorbell*> owners_;
    std::array<Pool, 2> pools_;
};

}  // namespace anyverbs::nic
