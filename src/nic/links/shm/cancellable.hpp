// Loads and stores that another process can call off while this one is stopped, at whatever instruction that is.
//
// Each is a restartable sequence (rseq): it first looks at a shared word, and the kernel starts it again if the thread
// has been off its core. The store that must happen only once is its last instruction.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "nic/memory/io_vector.hpp"
#include "nic/protocol/request.hpp"

namespace anyverbs::nic::shm {

class Cancellable {
public:
    // A count that follows a store. No instruction can change both, so a thread that is stopped between the two is
    // known by
    // its place.
    struct Tally {
        std::atomic<std::uint32_t> count;
        std::atomic<std::uint64_t> between;  // The address of the instruction that stores the count.
    };

    // Once, before any is made.
    static void prepare() noexcept;
    // If not, they still work, but a thread may be stopped between the look and the store.
    static bool is_restartable() noexcept { return descriptor_offset != 0; }

    // They do nothing, and give false, once `word` holds `token`.
    Cancellable(const std::atomic<std::uint64_t>& word, std::uint64_t token) noexcept : word_(word), token_(token) {}

    // A byte may be stored twice.
    bool copy(std::byte* to, const std::byte* from, std::size_t length) const noexcept;
    // The same for registered memory: also false if that has gone.
    [[nodiscard]] bool try_copy(std::byte* to, const std::byte* from, std::size_t length) const noexcept {
        bool done = false;
        return survives<copy_with<&Cancellable::copy>>(this, to, from, length, &done) && done;
    }
    // The same without `rep movsb`, whose speed between near cores comes and goes. Between far ones it is the quicker,
    // but
    // there long sends go by reference.
    [[nodiscard]] bool try_copy_in_loop(std::byte* to, const std::byte* from, std::size_t length) const noexcept {
        bool done = false;
        return survives<copy_with<&Cancellable::copy_in_loop>>(this, to, from, length, &done) && done;
    }
    // As copy_in_order().
    bool copy_in_order(std::byte* to, const std::byte* from, std::size_t length) const noexcept {
        return copy_with_last(to, from, length, [this](void* last, auto value) { return store(last, value); });
    }
    // The same, and sets the tally to `count` with the last store.
    bool copy_and_count(std::byte* to, const std::byte* from, std::size_t length, Tally& tally,
                        std::uint32_t count) const noexcept {
        return copy_with_last(to, from, length,
                              [&](void* last, auto value) { return store_and_count(last, value, tally, count); });
    }
    template <class T>
    bool store(void* to, T value) const noexcept;
    // As apply_atomic().
    bool apply(const Request& request, std::byte* address, std::byte* before) const noexcept;

private:
    bool copy_in_loop(std::byte* to, const std::byte* from, std::size_t length) const noexcept;
    template <auto way>
    static void copy_with(const Cancellable* self, std::byte* to, const std::byte* from, std::size_t length,
                          bool* done) noexcept {
        *done = (self->*way)(to, from, length);
    }
    template <class T>
    static T load(const std::byte* from) noexcept {
        T value{};
        std::memcpy(&value, from, sizeof value);
        return value;
    }
    template <class T>
    bool store_and_count(void* to, T value, Tally& tally, std::uint32_t count) const noexcept;
    template <class Store>
    bool copy_with_last(std::byte* to, const std::byte* from, std::size_t length, Store store_last) const noexcept;
    [[nodiscard]] bool is_cancelled() const noexcept { return word_ == token_; }

    static inline std::ptrdiff_t descriptor_offset = 0;  // From the thread pointer.

    const std::atomic<std::uint64_t>& word_;
    std::uint64_t token_;
};

#if defined(__x86_64__)

// Wraps the instructions of a sequence. `left` stays zero unless it was cancelled. A debugger that goes step by step
// would restart it for ever, so after that many restarts in a row it runs unguarded.
#define ANYVERBS_SEQUENCE(instructions) ANYVERBS_SEQUENCE_THEN(instructions, "")
#define ANYVERBS_SEQUENCE_THEN(instructions, next) \
    "mov $64, %k[left]\n"                          \
    "0: lea 8f(%%rip), %%r11\n"                    \
    "test %[offset], %[offset]\n"                  \
    "jz 1f\n"                                      \
    "mov %%r11, %%fs:(%[offset])\n"                \
    "1: cmp %[token], %[word]\n"                   \
    "je 3f\n" instructions "2:\n" next             \
    "xor %k[left], %k[left]\n"                     \
    "jmp 3f\n"                                     \
    ".long 0x53053053\n"                           \
    "7: dec %k[left]\n"                            \
    "jnz 0b\n"                                     \
    "inc %k[left]\n"                               \
    "jmp 1b\n"                                     \
    ".pushsection .data.rel.ro, \"aw?\"\n"         \
    ".balign 32\n"                                 \
    "8: .quad 0, 1b, 2b - 1b, 7b\n"                \
    ".popsection\n"                                \
    "3:\n"
#define ANYVERBS_SEQUENCE_INPUTS [offset] "r"(descriptor_offset), [token] "r"(token_), [word] "m"(word_)

template <class T>
bool Cancellable::store(void* to, T value) const noexcept {
    std::uint32_t left = 0;
    asm volatile(ANYVERBS_SEQUENCE("mov %[value], (%[to])\n")
                 : [left] "=&r"(left)
                 : [to] "r"(to), [value] "r"(value), ANYVERBS_SEQUENCE_INPUTS
                 : "r11", "cc", "memory");
    return left == 0;
}

template <class T>
bool Cancellable::store_and_count(void* to, T value, Tally& tally, std::uint32_t count) const noexcept {
    std::uint32_t left = 0;
    asm volatile(
        "lea 2f(%%rip), %%r11\n"
        "mov %%r11, %[between]\n" ANYVERBS_SEQUENCE_THEN("mov %[value], (%[to])\n", "mov %[count], %[tally]\n")
        : [left] "=&r"(left), [between] "=m"(tally.between), [tally] "+m"(tally.count)
        : [to] "r"(to), [value] "r"(value), [count] "r"(count), ANYVERBS_SEQUENCE_INPUTS
        : "r11", "cc", "memory");
    return left == 0;
}

#else

template <class T>
bool Cancellable::store_and_count(void* to, T value, Tally& tally, std::uint32_t count) const noexcept {
    if (!store(to, value)) return false;
    tally.count = count;
    return true;
}

template <class T>
bool Cancellable::store(void* to, T value) const noexcept {
    if (is_cancelled()) return false;
    std::atomic_thread_fence(std::memory_order_release);  // Pairs with the program's acquire of the last byte.
    std::memcpy(to, &value, sizeof value);
    return true;
}

#endif

template <class Store>
bool Cancellable::copy_with_last(std::byte* to, const std::byte* from, std::size_t length,
                                 Store store_last) const noexcept {
    const std::size_t tail = tail_length(address_of(to), length);
    std::size_t done = length - tail;
    if (done != 0 && !copy(to, from, done)) return false;
    if (tail == 8) return store_last(to + done, load<std::uint64_t>(from + done));
    if (tail == 4) return store_last(to + done, load<std::uint32_t>(from + done));
    if (tail == 2) return store_last(to + done, load<std::uint16_t>(from + done));
    for (; done + 1 < length; ++done) {
        if (!store(to + done, load<std::uint8_t>(from + done))) return false;
    }
    return length == 0 || store_last(to + done, load<std::uint8_t>(from + done));
}

}  // namespace anyverbs::nic::shm
