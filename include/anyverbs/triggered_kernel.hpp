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
enum : std::uint8_t { op_nop = 0x00, op_dump = 0x23 };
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

// An entry of EFA's send ring is one block too, with little-endian fields.
namespace efa {

enum : std::uint32_t { op_send = 0, op_read = 1, op_write = 2, with_immediate = 0x10, is_inline = 0x20 };
// Added to a status, to tell it from ConnectX's syndromes.
inline constexpr std::uint32_t status_mark = 0x100;

// An address handle's number, a queue pair and its key, at their places in the first two units of an entry.
ANYVERBS_ANYWHERE inline void address(Unit* units, std::uint16_t handle, std::uint16_t queue_pair, std::uint32_t key) {
    units[0] = {std::uint64_t{queue_pair} << 32, std::uint64_t{handle} << 32};
    units[1] = {key, 0};
}
// Completes the first unit, of a request that is whole and wants a completion. `count` is of buffers or inline bytes.
ANYVERBS_ANYWHERE inline Unit head(Unit addressed, std::uint32_t id, std::uint32_t form, std::uint32_t count,
                                   std::uint32_t immediate) {
    return {addressed.first | (id & 0xffff) | (form | 0x80) << 16 | 0x1c000000 | std::uint64_t{count} << 48,
            addressed.second | immediate};
}
ANYVERBS_ANYWHERE inline std::uint64_t phase(std::uint32_t index, std::uint32_t entries) {
    return (index & entries) != 0 ? 0x01000000 : 0;
}
ANYVERBS_ANYWHERE inline Unit remote(std::uint64_t address, std::uint32_t length, std::uint32_t key) {
    return {std::uint64_t{key} << 32 | length, address};
}
ANYVERBS_ANYWHERE inline Unit pointer(std::uint64_t address, std::uint32_t length, std::uint32_t key) {
    return remote(address, length, key & 0xffffff);
}

}  // namespace efa

// In the last word of ConnectX's CQE, and the first of EFA's. It alone tells whether an entry is there: ConnectX's
// entries start with it set, and EFA's with it clear.
inline constexpr std::uint32_t owner_bit = 0x01000000;

struct Entries {
    unsigned char* start;
    std::uint32_t* record;
    std::uint32_t count;
    std::uint32_t size;
    std::uint32_t first = 0;  // That of a KernelQueue's first request.
    bool is_efa = false;

    [[nodiscard]] ANYVERBS_ANYWHERE std::uint32_t* owner_word(std::uint32_t index) const {
        return reinterpret_cast<std::uint32_t*>(start + std::uint64_t{index & (count - 1)} * size +
                                                (is_efa ? 0 : size - 4));
    }
    [[nodiscard]] ANYVERBS_ANYWHERE bool comes_set(std::uint32_t index) const {
        return ((index & count) != 0) != is_efa;
    }
    [[nodiscard]] ANYVERBS_ANYWHERE bool has(std::uint32_t index) const {
        return ((load(owner_word(index)) & owner_bit) != 0) == comes_set(index);
    }
    ANYVERBS_ANYWHERE void consume_up_to(std::uint32_t index) const { store(record, big(index & 0xffffff)); }
};

inline constexpr std::uint32_t deepest_unordered = 4096;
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
    // SRD completes requests in any order. Here are the entries taken, and a bit for each request beyond `completed`.
    std::uint32_t taken;
    std::uint32_t ended[deepest_unordered / 32];
};

enum class Format : std::uint8_t { rc, dc, srd };

struct SendRing {
    Unit* units;
    std::uint32_t* record;
    std::uint64_t* doorbell;
    std::uint32_t other_half;  // In words after `doorbell`.
    std::uint32_t blocks;
    std::uint32_t depth;
    std::uint32_t queue_pair;
    std::uint32_t most_unrung = 16;
    Format format = Format::rc;
    bool reads_back = false;  // The GPU may reorder what the NIC writes to it.
    // For SRD, which cannot inline a write: a registered word for each block, as kernels and as the NIC know them.
    std::uint32_t values_key = 0;
    std::uint64_t* values = nullptr;
    std::uint64_t values_address = 0;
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

// A destination on DC or SRD, from Stream::hand_over().
struct KernelPeer {
    anyverbs::detail::ring::Unit units[3];
    bool is_set;
};

// The send queue of an RC, DC or SRD queue pair, for any number of threads at once. Except on SRD, requests take effect
// in the order of their tickets. A post waits while the queue is full, and returns `no_ticket` if that takes too long:
// no later request will then run. For 2 GiB or more it returns `too_long`. It returns `refused` on DC or SRD without
// to(), and for an atomic on SRD. The queue goes on without those two.
class KernelQueue {
public:
    using Ticket = std::uint64_t;
    static constexpr Ticket no_ticket = UINT64_MAX;
    static constexpr Ticket too_long = UINT64_MAX - 1;
    static constexpr Ticket refused = UINT64_MAX - 2;

    std::uint64_t timeout_ns = default_timeout_ns;

    KernelQueue() = default;
    KernelQueue(const anyverbs::detail::ring::SendRing& sends, const anyverbs::detail::ring::Entries& entries,
                anyverbs::detail::ring::Counters* counters)
        : sends_(sends), entries_(entries), counters_(counters) {}

    // The same queue, with that destination for its requests. RC has only its own peer.
    [[nodiscard]] ANYVERBS_ANYWHERE KernelQueue to(const KernelPeer& peer) const {
        KernelQueue addressed = *this;
        addressed.peer_ = peer;
        return addressed;
    }

    ANYVERBS_ANYWHERE Ticket write(Place from, Place to, std::uint32_t length) const {
        return post({anyverbs::detail::ring::op_write, length, from, to});
    }
    // It consumes a receive.
    ANYVERBS_ANYWHERE Ticket write(Place from, Place to, std::uint32_t length, std::uint32_t immediate) const {
        return post({anyverbs::detail::ring::op_write_immediate, length, from, to, immediate});
    }
    // Eight bytes that need no local memory.
    ANYVERBS_ANYWHERE Ticket write_value(std::uint64_t value, Place to) const {
        return post({anyverbs::detail::ring::op_write, 8, {}, to, 0, value, 0, true});
    }
    ANYVERBS_ANYWHERE Ticket read(Place into, Place from, std::uint32_t length) const {
        return fetch({anyverbs::detail::ring::op_read, length, into, from});
    }
    ANYVERBS_ANYWHERE Ticket send(Place from, std::uint32_t length) const {
        return post({anyverbs::detail::ring::op_send, length, from});
    }
    ANYVERBS_ANYWHERE Ticket send(Place from, std::uint32_t length, std::uint32_t immediate) const {
        return post({anyverbs::detail::ring::op_send_immediate, length, from, {}, immediate});
    }
    ANYVERBS_ANYWHERE Ticket fetch_add(Place old, Place word, std::uint64_t addend) const {
        return fetch({anyverbs::detail::ring::op_fetch_add, 8, old, word, 0, addend});
    }
    ANYVERBS_ANYWHERE Ticket compare_swap(Place old, Place word, std::uint64_t expected, std::uint64_t desired) const {
        return fetch({anyverbs::detail::ring::op_compare_swap, 8, old, word, 0, desired, expected});
    }

    // Takes the completions that are there. Returns how many requests have completed: all with a lower ticket.
    ANYVERBS_ANYWHERE Ticket poll() const {
        using namespace anyverbs::detail::ring;
        if (load(&counters_->polling) == 0 && try_lock(&counters_->polling)) {
            sends_.format == Format::srd ? take_unordered() : take_completions();
            store(&counters_->polling, 0U);
        }
        return load(&counters_->completed);
    }
    // For that request and all before it. Once one has failed, so does the wait for any after it.
    [[nodiscard]] ANYVERBS_ANYWHERE Outcome wait(Ticket ticket) const {
        using namespace anyverbs::detail::ring;
        if (ticket == too_long || ticket == refused) return Outcome::failed;
        if (ticket == no_ticket || !await(timeout_ns, [&] { return poll() > ticket; })) return Outcome::timed_out;
        return load(&counters_->first_failed) - 1 <= ticket ? Outcome::failed : Outcome::done;
    }
    // Of the first request that failed, or 0. triggered::status_of() translates it.
    [[nodiscard]] ANYVERBS_ANYWHERE std::uint32_t syndrome() const {
        return anyverbs::detail::ring::load(&counters_->syndrome);
    }

private:
    struct Request {
        std::uint32_t opcode;  // ConnectX's.
        std::uint32_t length;
        Place local;
        Place far{};
        std::uint32_t immediate = 0;
        std::uint64_t value = 0;  // To write, to add or to swap in.
        std::uint64_t compare = 0;
        bool is_value = false;

        [[nodiscard]] ANYVERBS_ANYWHERE bool is_send() const {
            return opcode == anyverbs::detail::ring::op_send || opcode == anyverbs::detail::ring::op_send_immediate;
        }
        [[nodiscard]] ANYVERBS_ANYWHERE bool is_atomic() const {
            return opcode == anyverbs::detail::ring::op_fetch_add || opcode == anyverbs::detail::ring::op_compare_swap;
        }
    };

    // When the NIC has read from the GPU, what it wrote there before is visible. So the ticket is that of such a read.
    ANYVERBS_ANYWHERE Ticket fetch(const Request& request) const {
        const Ticket ticket = post(request);
        if (!sends_.reads_back || request.length == 0 || ticket >= refused) return ticket;
        return post({anyverbs::detail::ring::op_dump, 1, request.local});
    }

    // Every request takes as many blocks as any other and makes one completion, so its ticket gives its place in the
    // rings.
    ANYVERBS_ANYWHERE Ticket post(const Request& request) const {
        using namespace anyverbs::detail::ring;
        const bool is_srd = sends_.format == Format::srd;
        if (request.length >= inline_data) return too_long;  // The top bit would make the NIC send the WQE's own bytes.
        if ((sends_.format != Format::rc && !peer_.is_set) || (is_srd && request.is_atomic())) return refused;
        const Ticket ticket = take_ticket(&counters_->reserved);
        if (!has_room(ticket) && !hold_on(ticket, [&] { return ticket - poll() < sends_.depth; })) return no_ticket;

        const auto count = static_cast<std::uint32_t>(ticket);
        const std::uint32_t blocks = sends_.format == Format::dc ? 2 : 1;
        const std::uint32_t index = count * blocks;
        Unit* block = sends_.units + std::uint64_t{index & (sends_.blocks - 1)} * 4;
        const std::uint32_t units = is_srd ? 0 : put_segments(request, index, block);

        // In turn, so that the record never passes an unwritten request and never goes back.
        if (!hold_on(ticket, [&] { return (load(&counters_->written) & ~must_ring) == ticket; })) return no_ticket;
        Unit head{};
        if (is_srd) {
            put_entry(request, index, block);
        } else {
            head = control(index, request.opcode, sends_.queue_pair, units, signalled | fence_for(request.opcode),
                           request.immediate);
            block[0] = head;
        }
        // A successor that has room will soon ring for both, unless it has run out of time.
        if (count % sends_.most_unrung != 0 && load(&counters_->reserved) != ticket + 1 && has_room(ticket + 1) &&
            replace(&counters_->written, ticket, ticket + 1)) {
            return ticket;
        }
        if (is_srd) {
            store_through(reinterpret_cast<std::uint32_t*>(sends_.doorbell), (index + 1) & 0xffff);
        } else {
            store(sends_.record, big((index + blocks) & 0xffff));
            fence();
            store_through(sends_.doorbell + std::uint64_t{count & 1} * sends_.other_half, head.first);
        }
        if (!replace(&counters_->written, ticket, ticket + 1)) store(&counters_->written, (ticket + 1) | must_ring);
        return ticket;
    }

    // All of a WQE but its control segment. Gives its length in units.
    ANYVERBS_ANYWHERE std::uint32_t put_segments(const Request& request, std::uint32_t index,
                                                 anyverbs::detail::ring::Unit* block) const {
        using namespace anyverbs::detail::ring;
        const bool is_dc = sends_.format == Format::dc;
        std::uint32_t units = 1;
        if (request.opcode == op_dump) {
            if (is_dc) block[4] = control(index + 1, op_nop, sends_.queue_pair, 1, 0, 0);
        } else {
            for (std::uint32_t i = 0; is_dc && i < 3; ++i) block[units++] = peer_.units[i];
            if (!request.is_send()) block[units++] = remote(request.far.address, request.far.key);
            if (request.is_atomic()) block[units++] = operands(request.value, request.compare);
        }
        if (request.is_value) {
            block[units++] = {request.value << 32 | big(inline_data | 8U), request.value >> 32};
        } else if (request.length != 0) {  // A pointer of length 0 would mean 2 GiB.
            block[units++] = pointer(request.local.address, request.length, request.local.key);
        } else if (is_dc && request.is_send()) {  // No bytes, so that it reaches its second block.
            block[units++] = {big(inline_data), 0};
        }
        return units;
    }

    // The caller has the turn, since EFA holds only a batch of entries that have not been rung.
    ANYVERBS_ANYWHERE void put_entry(const Request& request, std::uint32_t index,
                                     anyverbs::detail::ring::Unit* block) const {
        using namespace anyverbs::detail::ring;
        namespace format = anyverbs::detail::ring::efa;
        const std::uint32_t slot = index & (sends_.blocks - 1);
        if (request.is_value) sends_.values[slot] = request.value;
        // It wants a good key even for no bytes.
        const Place local = request.is_value || request.length == 0
                                ? Place{sends_.values_address + 8 * std::uint64_t{slot}, sends_.values_key}
                                : request.local;
        const Unit buffer = format::pointer(local.address, request.length, local.key);
        const bool is_empty_send = request.is_send() && request.length == 0;
        std::uint32_t form = request.is_send()           ? format::op_send
                             : request.opcode == op_read ? format::op_read
                                                         : format::op_write;
        if (request.opcode == op_send_immediate || request.opcode == op_write_immediate) form |= format::with_immediate;
        if (is_empty_send) form |= format::is_inline;
        Unit head = format::head(peer_.units[0], index, form, is_empty_send ? 0 : 1, request.immediate);
        head.first |= format::phase(index, sends_.blocks);
        block[0] = head;
        block[1] = peer_.units[1];
        block[2] = request.is_send() ? buffer : format::remote(request.far.address, request.length, request.far.key);
        block[3] = request.is_send() ? Unit{} : buffer;
        fence();
    }

    // The caller has the turn. Anything but a read may start before an earlier read or atomic has finished.
    [[nodiscard]] ANYVERBS_ANYWHERE std::uint32_t fence_for(std::uint32_t opcode) const {
        using namespace anyverbs::detail::ring;
        const std::uint32_t before = load(&counters_->fetching);
        const std::uint32_t after = opcode >= op_read && opcode <= op_fetch_add ? 1 : 0;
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

    // For these two the caller holds `polling`.
    ANYVERBS_ANYWHERE void take_completions() const {
        using namespace anyverbs::detail::ring;
        const Ticket first = load(&counters_->completed);
        Ticket next = first;
        auto entry = static_cast<std::uint32_t>(entries_.first + first);
        for (; entries_.has(entry); ++next, ++entry) {
            const std::uint32_t* last = entries_.owner_word(entry);
            if (load(last) >> 28 == 0 || load(&counters_->first_failed) != 0) continue;
            store(&counters_->syndrome, load(last - 2) >> 24);
            store(&counters_->first_failed, next + 1);
        }
        if (next == first) return;
        entries_.consume_up_to(entry);
        store(&counters_->completed, next);
    }
    ANYVERBS_ANYWHERE void take_unordered() const {
        using namespace anyverbs::detail::ring;
        const auto word_of = [&](Ticket ticket) { return &counters_->ended[ticket % deepest_unordered / 32]; };
        Ticket next = load(&counters_->completed);
        const std::uint32_t before = load(&counters_->taken);
        std::uint32_t taken = before;
        for (; entries_.has(entries_.first + taken); ++taken) {
            const std::uint32_t head = load(entries_.owner_word(entries_.first + taken));
            const Ticket ticket = next + ((head - next) & 0xffff);
            store(word_of(ticket), load(word_of(ticket)) | 1U << ticket % 32);
            const std::uint32_t status = head >> 16 & 0xff;
            if (status == 0 || load(&counters_->first_failed) - 1 < ticket) continue;
            store(&counters_->syndrome, status | anyverbs::detail::ring::efa::status_mark);
            store(&counters_->first_failed, ticket + 1);
        }
        if (taken == before) return;
        store(&counters_->taken, taken);
        entries_.consume_up_to(entries_.first + taken);
        for (; (load(word_of(next)) >> next % 32 & 1) != 0; ++next)
            store(word_of(next), load(word_of(next)) & ~(1U << next % 32));
        store(&counters_->completed, next);
    }

    anyverbs::detail::ring::SendRing sends_{};
    anyverbs::detail::ring::Entries entries_{};
    anyverbs::detail::ring::Counters* counters_ = nullptr;
    KernelPeer peer_{};
};

}  // namespace anyverbs::triggered
