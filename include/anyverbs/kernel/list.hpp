// A prepared list of waits and writes, which one thread of a kernel runs.
#pragma once

#include <cstdint>

#include "anyverbs/kernel/ordering.hpp"

namespace anyverbs::triggered {

// Of a 32-bit word and a value.
enum class Condition : std::uint8_t {
    at_least,   // CUDA's GEQ: the signed difference is not negative, so a counter may wrap.
    equal,      // EQ
    any_set,    // AND: a bit is set in both.
    any_clear,  // NOR: a bit is clear in both.
};

// One step of a list.
struct Operation {
    enum class Kind : std::uint8_t { wait, write_32, write_64, fence };

    void* address;
    std::uint64_t value;
    Kind kind;
    Condition condition;  // Of a wait.
    bool flush;           // After a wait, make the NIC's writes to GPU memory visible. Only a CUDA stream can.

    // False, with nothing done, if it is a wait that must go on.
    [[nodiscard]] ANYVERBS_ANYWHERE bool try_run() const {
        namespace ring = anyverbs::detail::ring;
        auto* word = static_cast<std::uint32_t*>(address);
        const auto low = static_cast<std::uint32_t>(value);
        switch (kind) {
            case Kind::write_32: ring::store_through(word, low); return true;
            case Kind::write_64: ring::store_through(static_cast<std::uint64_t*>(address), value); return true;
            case Kind::fence: ring::fence(); return true;
            case Kind::wait: break;
        }
        const std::uint32_t seen = ring::load(word);
        switch (condition) {
            case Condition::at_least: return static_cast<std::int32_t>(seen - low) >= 0;
            case Condition::equal: return seen == low;
            case Condition::any_set: return (seen & low) != 0;
            case Condition::any_clear: break;
        }
        return ~(seen | low) != 0;
    }
};

enum class Outcome : std::uint8_t { done, failed, timed_out };

// A kernel that spins for ever cannot be stopped, so every wait has a limit.
inline constexpr std::uint64_t default_timeout_ns = 10'000'000'000;

// A prepared list, for one thread of a kernel to run once.
struct KernelList {
    static constexpr std::uint32_t capacity = 64;

    Operation operations[capacity];
    std::uint32_t count;

    // The limit is for each wait. A failed completion ends a wait like any other.
    [[nodiscard]] ANYVERBS_ANYWHERE Outcome run(std::uint64_t timeout_ns = default_timeout_ns) const {
        for (std::uint32_t i = 0; i < count; ++i) {
            const Operation& next = operations[i];
            if (!anyverbs::detail::ring::await(timeout_ns, [&] { return next.try_run(); })) return Outcome::timed_out;
        }
        return Outcome::done;
    }
};

}  // namespace anyverbs::triggered
