// A file behind registered memory may be truncated under our copies, and memory may be protected or unmapped in ways
// that no hook sees. This turns the fault into a result. All other faults go on to the program's handler.
#pragma once

#include <array>
#include <atomic>
#include <csetjmp>
#include <cstddef>
#include <optional>

#include "nic/base/libc_hooks.hpp"

namespace anyverbs::nic {

// Once, without the control lock.
void prepare_fault_guard() noexcept;
void install_fault_guard() noexcept;
// A LibcHook. From then on the program sets and reads only the handler that we pass faults on to.
std::optional<long> on_sigaction(const SystemCall& call) noexcept;

// The compiler's own jump saves three words and makes no call, but sanitizers cannot follow it.
#if defined(ANYVERBS_SANITIZED) || !defined(__x86_64__)
#define ANYVERBS_SET_JUMP(place) _setjmp(place)
#define ANYVERBS_JUMP(place) longjmp(place, 1)
using JumpPlace = std::jmp_buf;
#else
#define ANYVERBS_SET_JUMP(place) __builtin_setjmp((place).data())
#define ANYVERBS_JUMP(place) __builtin_longjmp((place).data(), 1)
#define ANYVERBS_LISTS_GUARDED_CODE
using JumpPlace = std::array<void*, 5>;
#endif

// Of the copy that this thread is in. Reaching it must never allocate, since a signal handler does.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local JumpPlace* guarded_copy;

// False if `copy` faulted. It is then abandoned where it was, so it must own nothing.
template <auto copy, class... Arguments>
[[gnu::noinline]] bool survives(Arguments... arguments) noexcept {
    JumpPlace way_out;
    if (__builtin_expect(ANYVERBS_SET_JUMP(way_out), 0) != 0) return false;
    guarded_copy = &way_out;
    // The compiler prepares for a jump only out of a call that it cannot see into.
    auto* unseen = copy;
    asm("" : "+r"(unseen));
    unseen(arguments...);
    guarded_copy = nullptr;
    return true;
}

#ifdef ANYVERBS_LISTS_GUARDED_CODE
// The handler finds the instructions between labels 1 and 2 in a list, so nothing is prepared at run time. See
// GuardedCode.
#define ANYVERBS_GUARD_ENTRY                        \
    ".pushsection anyverbs_guarded_code, \"aR?\"\n" \
    ".balign 4\n"                                   \
    ".long 1b - ., 2b - ., %l3 - .\n"               \
    ".popsection"
#else
inline void copy_words(std::byte* to, const std::byte* from, std::size_t length) noexcept {
    for (std::size_t done = 0; done < length; done += 8) {
        std::atomic_thread_fence(std::memory_order_release);  // Pairs with the program's acquire of the last byte.
        __builtin_memmove(to + done, from + done, 8);
    }
}
#endif

// Copies one or more whole words in ascending order. False if that faulted.
[[gnu::always_inline]] inline bool survives_word_copy(std::byte* to, const std::byte* from,
                                                      std::size_t length) noexcept {
#ifdef ANYVERBS_LISTS_GUARDED_CODE
    asm goto(
        "xor %%ecx, %%ecx\n"
        "1: mov (%1,%%rcx), %%rax\n"
        "mov %%rax, (%0,%%rcx)\n"
        "2: add $8, %%rcx\n"
        "cmp %2, %%rcx\n"
        "jb 1b\n" ANYVERBS_GUARD_ENTRY
        :
        : "r"(to), "r"(from), "r"(length)
        : "rax", "rcx", "cc", "memory"
        : faulted);
    return true;
faulted:
    return false;
#else
    return survives<copy_words>(to, from, length);
#endif
}

// The same for more than four.
[[gnu::always_inline]] inline bool survives_block_copy(std::byte* to, const std::byte* from,
                                                       std::size_t length) noexcept {
#ifdef ANYVERBS_LISTS_GUARDED_CODE
    // The last block overlaps the one before it, and stops short of the last word.
    asm goto(
        "xor %%ecx, %%ecx\n"
        "lea -40(%2), %%rax\n"
        "1: cmp %%rax, %%rcx\n"
        "cmova %%rax, %%rcx\n"
        "movups (%1,%%rcx), %%xmm0\n"
        "movups 16(%1,%%rcx), %%xmm1\n"
        "movups %%xmm0, (%0,%%rcx)\n"
        "movups %%xmm1, 16(%0,%%rcx)\n"
        "lea 32(%%rcx), %%rcx\n"
        "jb 1b\n"
        "mov (%1,%%rcx), %%rax\n"
        "mov %%rax, (%0,%%rcx)\n"
        "2:\n" ANYVERBS_GUARD_ENTRY
        :
        : "r"(to), "r"(from), "r"(length)
        : "rax", "rcx", "xmm0", "xmm1", "cc", "memory"
        : faulted);
    return true;
faulted:
    return false;
#else
    return survives<copy_words>(to, from, length);
#endif
}

}  // namespace anyverbs::nic
