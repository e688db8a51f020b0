// Ordered loads and stores, and waiting, written once for GPUs and once for CPUs. Nothing here is for users.
#pragma once

#include <sched.h>

#include <cstdint>
#include <ctime>

#ifdef __CUDACC__
#define ANYVERBS_ANYWHERE __host__ __device__
#else
#define ANYVERBS_ANYWHERE
#endif

namespace anyverbs::detail::ring {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

#ifdef __CUDA_ARCH__

__device__ inline std::uint32_t big(std::uint32_t value) { return __byte_perm(value, 0, 0x0123); }
__device__ inline void fence() { __threadfence_system(); }

__device__ inline std::uint32_t load(const std::uint32_t* word) {
    std::uint32_t value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}
__device__ inline std::uint64_t load(const std::uint64_t* word) {
    std::uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}
__device__ inline void store(std::uint32_t* word, std::uint32_t value) {
    asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}
__device__ inline void store(std::uint64_t* word, std::uint64_t value) {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}
template <class T>
__device__ void store_through(T* word, T value) {
    store(word, value);
}
__device__ inline std::uint64_t take_ticket(std::uint64_t* counter) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1ULL);
}
__device__ inline bool replace(std::uint64_t* word, std::uint64_t expected, std::uint64_t desired) {
    std::uint64_t old;
    asm volatile("atom.acq_rel.sys.cas.b64 %0, [%1], %2, %3;"
                 : "=l"(old)
                 : "l"(word), "l"(expected), "l"(desired)
                 : "memory");
    return old == expected;
}
__device__ inline bool try_lock(std::uint32_t* lock) {
    std::uint32_t old;
    asm volatile("atom.acquire.gpu.exch.b32 %0, [%1], 1;" : "=r"(old) : "l"(lock) : "memory");
    return old == 0;
}
__device__ inline std::uint64_t now_ns() {
    std::uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
__device__ inline void give_way(std::uint64_t /*now*/, std::uint64_t /*waited*/) { __nanosleep(20); }

#else

inline std::uint32_t big(std::uint32_t value) { return __builtin_bswap32(value); }

// fence() also empties the write-combining buffers, which a real doorbell and mapped GPU memory go through.
// order() is what a device needs beyond the ordering between CPUs.
#if defined(__x86_64__)
inline void fence() { asm volatile("sfence" ::: "memory"); }
inline void order() {}
#elif defined(__aarch64__)
inline void fence() { asm volatile("dsb st" ::: "memory"); }
inline void order() { asm volatile("dmb osh" ::: "memory"); }
#else
inline void fence() { __sync_synchronize(); }
inline void order() { __sync_synchronize(); }
#endif

// Each load() pairs with the store() that wrote the word, or with the NIC's ordering of a CQE after its payload.
template <class T>
T load(const T* word) {
    const T value = __atomic_load_n(word, __ATOMIC_ACQUIRE);
    order();
    return value;
}
template <class T>
void store(T* word, T value) {
    order();
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
// For a word that may lie across the PCI bus.
template <class T>
void store_through(T* word, T value) {
    store(word, value);
    fence();
}
inline std::uint64_t take_ticket(std::uint64_t* counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
// Pairs with load(), and with itself.
inline bool replace(std::uint64_t* word, std::uint64_t expected, std::uint64_t desired) {
    return __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}
// Pairs with the store() that unlocks.
inline bool try_lock(std::uint32_t* lock) { return __atomic_exchange_n(lock, 1, __ATOMIC_ACQUIRE) == 0; }

inline std::uint64_t now_ns() {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC, &time);
    return static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 + static_cast<std::uint64_t>(time.tv_nsec);
}

// What is awaited may need this core. A yield to a thread that never waits loses a whole time slice, and a nap does
// not.
inline void give_way(std::uint64_t now, std::uint64_t waited) {
    constexpr std::uint64_t millisecond = 1'000'000;
    static thread_local std::uint64_t crowded_until = 0;
    if (waited < millisecond / 4 && now >= crowded_until) {
        sched_yield();
        if (const std::uint64_t lost = now_ns() - now; lost > millisecond) crowded_until = now + 16 * lost;
        return;
    }
    const timespec nap{0, static_cast<long>(waited < 8 * millisecond ? waited / 8 + 5'000 : millisecond)};
    nanosleep(&nap, nullptr);
}

#endif

// False if the time ran out first.
template <class Done>
ANYVERBS_ANYWHERE bool await(std::uint64_t timeout_ns, const Done& done) {
    if (done()) return true;
    const std::uint64_t start = now_ns();
    for (std::uint64_t now = start; now - start < timeout_ns; now = now_ns()) {
        give_way(now, now - start);
        if (done()) return true;
    }
    return false;
}

}  // namespace anyverbs::detail::ring
