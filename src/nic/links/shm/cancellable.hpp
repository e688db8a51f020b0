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
        return survives<copy_with>(this, to, from, length, &done) && done;
    }
    // As copy_in_order().
    bool copy_in_order(std::byte* to, const std::byte* from, std::size_t length) const noexcept;
    template <class T>
    bool store(void* to, T value) const noexcept;
    // As apply_atomic().
    bool apply(const Request& request, std::byte* address, std::byte* before) const noexcept;

private:
    bool copy_in_loop(std::byte* to, const std::byte* from, std::size_t length) const noexcept;
    static void copy_with(const Cancellable* self, std::byte* to, const std::byte* from, std::size_t length,
                          bool* done) noexcept {
        *done = self->copy(to, from, length);
    }
    template <class T>
    bool store_from(std::byte* to, const std::byte* from) const noexcept {
        T value{};
        std::memcpy(&value, from, sizeof value);
        return store(to, value);
    }
    [[nodiscard]] bool is_cancelled() const noexcept { return word_ == token_; }

    static inline std::ptrdiff_t descriptor_offset = 0;  // From the thread pointer.

    const std::atomic<std::uint64_t>& word_;
    std::uint64_t token_;
};

#if defined(__x86_64__)

// Wraps the instructions of a sequence. `left` stays zero unless it was cancelled. A debugger that goes step by step
// would restart it for ever, so after that many restarts in a row it runs unguarded.
#define ANYVERBS_SEQUENCE(instructions)    \
    "mov $64, %k[left]\n"                  \
    "0: lea 8f(%%rip), %%r11\n"            \
    "test %[offset], %[offset]\n"          \
    "jz 1f\n"                              \
    "mov %%r11, %%fs:(%[offset])\n"        \
    "1: cmp %[token], %[word]\n"           \
    "je 3f\n" instructions                 \
    "2: xor %k[left], %k[left]\n"          \
    "jmp 3f\n"                             \
    ".long 0x53053053\n"                   \
    "7: dec %k[left]\n"                    \
    "jnz 0b\n"                             \
    "inc %k[left]\n"                       \
    "jmp 1b\n"                             \
    ".pushsection .data.rel.ro, \"aw?\"\n" \
    ".balign 32\n"                         \
    "8: .quad 0, 1b, 2b - 1b, 7b\n"        \
    ".popsection\n"                        \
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

#else

template <class T>
bool Cancellable::store(void* to, T value) const noexcept {
    if (is_cancelled()) return false;
    std::atomic_thread_fence(std::memory_order_release);  // Pairs with the program's acquire of the last byte.
    std::memcpy(to, &value, sizeof value);
    return true;
}

#endif

inline bool Cancellable::copy_in_order(std::byte* to, const std::byte* from, std::size_t length) const noexcept {
    const std::size_t tail = tail_length(address_of(to), length);
    std::size_t done = length - tail;
    if (done != 0 && !copy(to, from, done)) return false;
    if (tail == 8) return store_from<std::uint64_t>(to + done, from + done);
    if (tail == 4) return store_from<std::uint32_t>(to + done, from + done);
    if (tail == 2) return store_from<std::uint16_t>(to + done, from + done);
    while (done != length && store_from<std::uint8_t>(to + done, from + done)) ++done;
    return done == length;
}

}  // namespace anyverbs::nic::shm
