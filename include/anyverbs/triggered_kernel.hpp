// What kernels do to triggered queues. It is the same code under nvcc (compute capability 7.0 or later) and for CPU
// threads, and needs no library. Stream::hand_over() makes its values, which a kernel takes as arguments.
#pragma once

#include <sched.h>

#include <cstdint>
#include <ctime>

#ifdef __CUDACC__
#define ANYVERBS_ANYWHERE __host__ __device__
#else
#define ANYVERBS_ANYWHERE
#endif

// Nothing here is for users.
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

// A WQE is a run of these, four to a block, with big-endian fields.
struct alignas(16) Unit {
    std::uint64_t first;
    std::uint64_t second;
};

enum : std::uint8_t { op_write = 0x08, op_write_immediate = 0x09, op_send = 0x0a, op_send_immediate = 0x0b };
enum : std::uint8_t { op_read = 0x10, op_compare_swap = 0x11, op_fetch_add = 0x12 };
inline constexpr std::uint32_t signalled = 0x08;
inline constexpr std::uint32_t fenced = 0x80;
inline constexpr std::uint32_t inline_data = 1U << 31;

ANYVERBS_ANYWHERE inline std::uint64_t two(std::uint32_t first, std::uint32_t second) {
    return std::uint64_t{big(second)} << 32 | big(first);
}
ANYVERBS_ANYWHERE inline std::uint64_t big(std::uint64_t value) {
    return two(static_cast<std::uint32_t>(value >> 32), static_cast<std::uint32_t>(value));
}

// Its first half is what rings the doorbell.
ANYVERBS_ANYWHERE inline Unit control(std::uint32_t index, std::uint32_t opcode, std::uint32_t queue_pair,
                                      std::uint32_t units, std::uint32_t flags, std::uint32_t immediate) {
    return {two((index & 0xffff) << 8 | opcode, queue_pair << 8 | units), two(flags, immediate)};
}
ANYVERBS_ANYWHERE inline Unit remote(std::uint64_t address, std::uint32_t key) { return {big(address), two(key, 0)}; }
ANYVERBS_ANYWHERE inline Unit operands(std::uint64_t swap_or_add, std::uint64_t compare) {
    return {big(swap_or_add), big(compare)};
}
ANYVERBS_ANYWHERE inline Unit pointer(std::uint64_t address, std::uint32_t length, std::uint32_t key) {
    return {two(length, key), big(address)};
}

// In the last word of a CQE. Every entry starts with it set, so that it alone tells whether an entry is there.
inline constexpr std::uint32_t owner_bit = 0x01000000;

struct Entries {
    unsigned char* start;
    std::uint32_t* record;
    std::uint32_t count;
    std::uint32_t size;

    [[nodiscard]] ANYVERBS_ANYWHERE std::uint32_t* last_word(std::uint32_t index) const {
        return reinterpret_cast<std::uint32_t*>(start + (std::uint64_t{index & (count - 1)} + 1) * size) - 1;
    }
    [[nodiscard]] ANYVERBS_ANYWHERE bool is_odd_lap(std::uint32_t index) const { return (index & count) != 0; }
    [[nodiscard]] ANYVERBS_ANYWHERE bool has(std::uint32_t index) const {
        return ((load(last_word(index)) & owner_bit) != 0) == is_odd_lap(index);
    }
    ANYVERBS_ANYWHERE void consume_up_to(std::uint32_t index) const { store(record, big(index & 0xffffff)); }
};

inline constexpr std::uint64_t must_ring = std::uint64_t{1} << 63;

// What the threads of a KernelQueue share. The 64-bit words count requests.
struct Counters {
    alignas(64) std::uint64_t reserved;
    alignas(64) std::uint64_t written;  // With `must_ring`, once a post has run out of time.
    std::uint64_t abandoned;            // A post that timed out, plus one; 0 while none has.
    std::uint32_t fetching;             // Whether a read or atomic has been written, and no fence since.
    alignas(64) std::uint64_t completed;
    std::uint64_t first_failed;  // Plus one; 0 while none has.
    std::uint32_t syndrome;
    std::uint32_t polling;
};

struct SendRing {
    Unit* units;
    std::uint32_t* record;
    std::uint64_t* doorbell;
    std::uint32_t other_half;  // In words after `doorbell`.
    std::uint32_t blocks;
    std::uint32_t depth;
    std::uint32_t queue_pair;
};

}  // namespace anyverbs::detail::ring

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

// Registered memory, here or at the peer: the address and key of a Slice or a RemoteBuffer.
struct Place {
    std::uint64_t address;
    std::uint32_t key;

    [[nodiscard]] ANYVERBS_ANYWHERE Place operator+(std::uint64_t bytes) const { return {address + bytes, key}; }
};

// The send queue of an RC queue pair, for any number of threads at once. Requests take effect in the order of their
// tickets. A post waits while the queue is full, and returns `no_ticket` if that takes too long: no later request will
// then run. For 2 GiB or more it returns `too_long`, and the queue goes on without it.
class KernelQueue {
public:
    using Ticket = std::uint64_t;
    static constexpr Ticket no_ticket = UINT64_MAX;
    static constexpr Ticket too_long = UINT64_MAX - 1;

    std::uint64_t timeout_ns = default_timeout_ns;

    KernelQueue() = default;
    KernelQueue(const anyverbs::detail::ring::SendRing& sends, const anyverbs::detail::ring::Entries& entries,
                anyverbs::detail::ring::Counters* counters)
        : sends_(sends), entries_(entries), counters_(counters) {}

    ANYVERBS_ANYWHERE Ticket write(Place from, Place to, std::uint32_t length) const {
        return transfer(anyverbs::detail::ring::op_write, from, to, length, 0);
    }
    // It consumes a receive.
    ANYVERBS_ANYWHERE Ticket write(Place from, Place to, std::uint32_t length, std::uint32_t immediate) const {
        return transfer(anyverbs::detail::ring::op_write_immediate, from, to, length, immediate);
    }
    // Eight bytes that need no local memory.
    ANYVERBS_ANYWHERE Ticket write_value(std::uint64_t value, Place to) const {
        using namespace anyverbs::detail::ring;
        const Unit body[]{remote(to.address, to.key), {value << 32 | big(inline_data | 8U), value >> 32}};
        return post(op_write, 0, body, 2);
    }
    ANYVERBS_ANYWHERE Ticket read(Place into, Place from, std::uint32_t length) const {
        return transfer(anyverbs::detail::ring::op_read, into, from, length, 0);
    }
    ANYVERBS_ANYWHERE Ticket send(Place from, std::uint32_t length) const {
        return message(anyverbs::detail::ring::op_send, from, length, 0);
    }
    ANYVERBS_ANYWHERE Ticket send(Place from, std::uint32_t length, std::uint32_t immediate) const {
        return message(anyverbs::detail::ring::op_send_immediate, from, length, immediate);
    }
    ANYVERBS_ANYWHERE Ticket fetch_add(Place old, Place word, std::uint64_t addend) const {
        return atomic(anyverbs::detail::ring::op_fetch_add, old, word, addend, 0);
    }
    ANYVERBS_ANYWHERE Ticket compare_swap(Place old, Place word, std::uint64_t expected, std::uint64_t desired) const {
        return atomic(anyverbs::detail::ring::op_compare_swap, old, word, desired, expected);
    }

    // Takes the completions that are there. Returns how many requests have completed: all with a lower ticket.
    ANYVERBS_ANYWHERE Ticket poll() const {
        using namespace anyverbs::detail::ring;
        if (load(&counters_->polling) == 0 && try_lock(&counters_->polling)) {
            take_completions();
            store(&counters_->polling, 0U);
        }
        return load(&counters_->completed);
    }
    // For that request and all before it. Once one has failed, so do all after it.
    [[nodiscard]] ANYVERBS_ANYWHERE Outcome wait(Ticket ticket) const {
        using namespace anyverbs::detail::ring;
        if (ticket == too_long) return Outcome::failed;
        if (ticket == no_ticket || !await(timeout_ns, [&] { return poll() > ticket; })) return Outcome::timed_out;
        return load(&counters_->first_failed) - 1 <= ticket ? Outcome::failed : Outcome::done;
    }
    // Of the first request that failed, or 0. triggered::status_of() translates it.
    [[nodiscard]] ANYVERBS_ANYWHERE std::uint32_t syndrome() const {
        return anyverbs::detail::ring::load(&counters_->syndrome);
    }

private:
    // The top bit of a length would make the NIC send the WQE's own bytes.
    ANYVERBS_ANYWHERE Ticket message(std::uint32_t opcode, Place from, std::uint32_t length,
                                     std::uint32_t immediate) const {
        using namespace anyverbs::detail::ring;
        if (length >= inline_data) return too_long;
        const Unit data = pointer(from.address, length, from.key);
        return post(opcode, immediate, &data, length != 0 ? 1 : 0);
    }
    ANYVERBS_ANYWHERE Ticket transfer(std::uint32_t opcode, Place local, Place far, std::uint32_t length,
                                      std::uint32_t immediate) const {
        using namespace anyverbs::detail::ring;
        if (length >= inline_data) return too_long;
        const Unit body[]{remote(far.address, far.key), pointer(local.address, length, local.key)};
        return post(opcode, immediate, body, length != 0 ? 2 : 1);  // A pointer of length 0 would mean 2 GiB.
    }
    ANYVERBS_ANYWHERE Ticket atomic(std::uint32_t opcode, Place old, Place word, std::uint64_t swap_or_add,
                                    std::uint64_t compare) const {
        using namespace anyverbs::detail::ring;
        const Unit body[]{remote(word.address, word.key), operands(swap_or_add, compare),
                          pointer(old.address, 8, old.key)};
        return post(opcode, 0, body, 3);
    }

    // Every request takes one block and makes one completion, so its ticket is its index in both rings.
    ANYVERBS_ANYWHERE Ticket post(std::uint32_t opcode, std::uint32_t immediate,
                                  const anyverbs::detail::ring::Unit* body, std::uint32_t units) const {
        using namespace anyverbs::detail::ring;
        const Ticket ticket = take_ticket(&counters_->reserved);
        const auto index = static_cast<std::uint32_t>(ticket);
        if (!has_room(ticket) && !hold_on(ticket, [&] { return ticket - poll() < sends_.depth; })) return no_ticket;

        Unit* block = sends_.units + std::uint64_t{index & (sends_.blocks - 1)} * 4;
        for (std::uint32_t i = 0; i < units; ++i) block[i + 1] = body[i];

        // In turn, so that the record never passes an unwritten request and never goes back.
        if (!hold_on(ticket, [&] { return (load(&counters_->written) & ~must_ring) == ticket; })) return no_ticket;
        const Unit head =
            control(index, opcode, sends_.queue_pair, units + 1, signalled | fence_for(opcode), immediate);
        block[0] = head;
        // A successor that has room will soon ring for both, unless it has run out of time.
        constexpr std::uint32_t most_unrung = 16;
        if (index % most_unrung != 0 && load(&counters_->reserved) != ticket + 1 && has_room(ticket + 1) &&
            replace(&counters_->written, ticket, ticket + 1)) {
            return ticket;
        }
        store(sends_.record, big((index + 1) & 0xffff));
        fence();
        store_through(sends_.doorbell + std::uint64_t{index & 1} * sends_.other_half, head.first);
        if (!replace(&counters_->written, ticket, ticket + 1)) store(&counters_->written, (ticket + 1) | must_ring);
        return ticket;
    }

    // The caller has the turn. On RC anything but a read may start before an earlier read or atomic has finished.
    [[nodiscard]] ANYVERBS_ANYWHERE std::uint32_t fence_for(std::uint32_t opcode) const {
        using namespace anyverbs::detail::ring;
        const std::uint32_t before = load(&counters_->fetching);
        const std::uint32_t after = opcode >= op_read ? 1 : 0;
        if (after != before) store(&counters_->fetching, after);
        return before != 0 && opcode != op_read ? fenced : 0;
    }

    // False if the post must give up. After one that has, none can get its turn, so those do not wait for it.
    template <class Ready>
    ANYVERBS_ANYWHERE bool hold_on(Ticket ticket, const Ready& ready) const {
        using namespace anyverbs::detail::ring;
        const auto is_stranded = [&] { return load(&counters_->abandoned) - 1 < ticket; };
        bool is_ready = false;
        const auto is_decided = [&] {
            is_ready = ready();
            return is_ready || is_stranded();
        };
        if (await(timeout_ns, is_decided)) return is_ready;
        // From here on no predecessor leaves the ringing to us. One that already has, has also made us ready.
        for (std::uint64_t seen = 0; (seen & must_ring) == 0; seen = load(&counters_->written)) {
            replace(&counters_->written, seen, seen | must_ring);
        }
        if (!is_decided()) store(&counters_->abandoned, ticket + 1);
        return is_ready;
    }

    [[nodiscard]] ANYVERBS_ANYWHERE bool has_room(Ticket ticket) const {
        return ticket - anyverbs::detail::ring::load(&counters_->completed) < sends_.depth;
    }

    // The caller holds `polling`.
    ANYVERBS_ANYWHERE void take_completions() const {
        using namespace anyverbs::detail::ring;
        const Ticket first = load(&counters_->completed);
        Ticket next = first;
        for (; entries_.has(static_cast<std::uint32_t>(next)); ++next) {
            const std::uint32_t* last = entries_.last_word(static_cast<std::uint32_t>(next));
            if (load(last) >> 28 == 0 || load(&counters_->first_failed) != 0) continue;
            store(&counters_->syndrome, load(last - 2) >> 24);
            store(&counters_->first_failed, next + 1);
        }
        if (next == first) return;
        entries_.consume_up_to(static_cast<std::uint32_t>(next));
        store(&counters_->completed, next);
    }

    anyverbs::detail::ring::SendRing sends_{};
    anyverbs::detail::ring::Entries entries_{};
    anyverbs::detail::ring::Counters* counters_ = nullptr;
};

}  // namespace anyverbs::triggered
