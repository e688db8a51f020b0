// Work requests: plain values that can be built once and posted many times. They own nothing.
#pragma once

#include <endian.h>
#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>
#include <cstring>

#include "anyverbs/verbs/address.hpp"
#include "anyverbs/verbs/memory.hpp"

namespace anyverbs {

class QueuePair;
class SharedReceiveQueue;

namespace detail {

// How many open regions and keys the CPU cannot read. While there is none, inlining needs no check.
extern std::atomic<std::size_t> ranges_beyond_cpu;

}  // namespace detail

// The local memory of a request: nothing, a slice, a region, or a list of slices. A list is not copied, and must last
// until the request has been posted.
class Pieces {
public:
    Pieces() noexcept : count_(0) {}
    // Some devices take a piece of length 0 for 2 GiB, so an empty slice is no piece.
    Pieces(const Slice& slice) noexcept : one_(slice), count_(slice.length != 0 ? 1 : 0) {}
    Pieces(const MemoryRegion& region) : Pieces(region.slice()) {}
    template <class List>
    requires std::is_convertible_v<const List&, std::span<const Slice>> Pieces(const List& list)
    noexcept : list_(std::data(list)), count_(static_cast<int>(std::size(list))) {}

    [[nodiscard]] std::span<const Slice> slices() const noexcept {
        return {list_ != nullptr ? list_ : &one_, static_cast<std::size_t>(count_)};
    }
    [[nodiscard]] std::uint64_t length() const noexcept {
        if (list_ == nullptr) return one_.length;
        std::uint64_t sum = 0;
        for (const Slice& slice : slices()) sum += slice.length;
        return sum;
    }

private:
    friend class Work;
    friend class Receive;

    Slice one_;
    const Slice* list_ = nullptr;
    int count_;
};

// A request for a send queue. It is signalled unless told otherwise:
//     queue_pair.post(Work::write(region, remote).id(7).immediate(42)).check();
class Work {
public:
    // An empty send.
    Work() noexcept : Work(IBV_WR_SEND, {}) {}
    Work(const Work& other) noexcept { *this = other; }
    Work& operator=(const Work& other) noexcept {
        if (this == &other) return *this;
        request_ = other.request_;
        extra_ = other.extra_;
        if (other.request_.sg_list == &other.extra_.piece) request_.sg_list = &extra_.piece;
        return *this;
    }

    static Work send(const Pieces& from) noexcept { return {IBV_WR_SEND, from}; }
    // These move as many bytes as the local side has. If `remote` is shorter, posting fails with EMSGSIZE.
    static Work write(const Pieces& from, const RemoteBuffer& to) noexcept { return {IBV_WR_RDMA_WRITE, from, to}; }
    static Work read(const Pieces& into, const RemoteBuffer& from) noexcept { return {IBV_WR_RDMA_READ, into, from}; }
    // These act on the first 8 bytes of `word`, which must be aligned, and store its old value in the first 8 of `old`.
    static Work fetch_add(const Slice& old, const RemoteBuffer& word, std::uint64_t addend) noexcept {
        return {IBV_WR_ATOMIC_FETCH_AND_ADD, old, word, addend, 0};
    }
    static Work compare_swap(const Slice& old, const RemoteBuffer& word, std::uint64_t expected,
                             std::uint64_t desired) noexcept {
        return {IBV_WR_ATOMIC_CMP_AND_SWP, old, word, expected, desired};
    }
    // Revokes the key of a local window or indirect key.
    static Work invalidate(std::uint32_t key) noexcept {
        Work work(IBV_WR_LOCAL_INV, {});
        work.request_.invalidate_rkey = key;
        return work;
    }

    // Comes back as Completion::id().
    Work& id(std::uint64_t value) noexcept {
        request_.wr_id = value;
        return *this;
    }
    // For a send or a write: 4 bytes for the peer's completion, in host order. A write then consumes a receive.
    Work& immediate(std::uint32_t value) noexcept {
        if (request_.opcode == IBV_WR_SEND) request_.opcode = IBV_WR_SEND_WITH_IMM;
        if (request_.opcode == IBV_WR_RDMA_WRITE) request_.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
        if (request_.opcode != IBV_WR_SEND_WITH_IMM && request_.opcode != IBV_WR_RDMA_WRITE_WITH_IMM) {
            extra_.kind = Kind::contradictory;
        }
        request_.imm_data = htobe32(value);
        return *this;
    }
    // For a send with no immediate: revokes one of the peer's keys.
    Work& invalidating(std::uint32_t key) noexcept {
        if (request_.opcode == IBV_WR_SEND) request_.opcode = IBV_WR_SEND_WITH_INV;
        if (request_.opcode != IBV_WR_SEND_WITH_INV) extra_.kind = Kind::contradictory;
        request_.invalidate_rkey = key;
        return *this;
    }
    // Unsignalled work makes no completion unless it fails, and holds its slot until a later completion is polled.
    Work& signaled(bool on = true) noexcept { return flag(IBV_SEND_SIGNALED, on); }
    // The bytes are copied during the post. QueuePairOptions::inline_size is the limit. If they are not host
    // memory, posting fails with EFAULT.
    Work& inlined(bool on = true) noexcept {
        flag(IBV_SEND_INLINE, on);
        if (detail::ranges_beyond_cpu.load(std::memory_order_relaxed) != 0) [[unlikely]]
            review_inlining();
        return *this;
    }
    // Starts only when earlier reads and atomics have finished.
    Work& fenced(bool on = true) noexcept { return flag(IBV_SEND_FENCE, on); }
    Work& solicited(bool on = true) noexcept { return flag(IBV_SEND_SOLICITED, on); }

    // For a raw packet: the device fills in its IP, TCP and UDP checksums.
    Work& checksummed(bool on = true) noexcept { return flag(IBV_SEND_IP_CSUM, on); }
    // For a raw packet send, which then has only TCP's payload: the device cuts it into segments of `mss` bytes, and
    // makes their headers and checksums from `header`. That must last until the work has been posted.
    Work& segmented(Bytes header, std::uint16_t mss) noexcept {
        if (request_.opcode != IBV_WR_SEND && request_.opcode != IBV_WR_TSO) extra_.kind = Kind::contradictory;
        request_.opcode = IBV_WR_TSO;
        request_.tso = {const_cast<std::byte*>(header.data()),
                        static_cast<std::uint16_t>(header.size() < UINT16_MAX ? header.size() : UINT16_MAX), mss};
        return checksummed();
    }

    // The destination, which UD, SRD and DC work must have. The handle must stay open until the work completes.
    Work& to(const AddressHandle& peer) noexcept { return to(peer, peer.number(), peer.key()); }
    // Another queue pair behind the same port.
    Work& to(const AddressHandle& peer, std::uint32_t number, std::uint64_t key) noexcept {
        extra_.peer = peer.raw();
        extra_.number = number;
        extra_.key = key;
        const bool sends = request_.opcode == IBV_WR_SEND || request_.opcode == IBV_WR_SEND_WITH_IMM;
        if (sends) request_.wr.ud = {peer.raw(), number, static_cast<std::uint32_t>(key)};
        if (extra_.kind <= Kind::addressed) extra_.kind = sends && peer ? Kind::datagram : Kind::addressed;
        return *this;
    }
    // For XRC: the number of the peer's shared receive queue.
    Work& to_shared_queue(std::uint32_t number) noexcept {
        request_.qp_type.xrc.remote_srqn = number;
        return *this;
    }

    [[nodiscard]] const ibv_send_wr& raw() const noexcept { return request_; }

private:
    friend QueuePair;
    friend detail::Inside;

    // ibv_post_send can take the first two as they are. No request has the last.
    enum class Kind : std::uint8_t {
        ordinary,
        datagram,
        addressed,
        too_long,
        contradictory,
        beyond_cpu,
        list_layout,
        interleaved_layout,
        none,
    };

    // What ibv_send_wr has no room for.
    struct Extra {
        ibv_sge piece;
        ibv_ah* peer;
        std::uint64_t key;
        std::uint32_t number;
        Kind kind;
    };

    Work(ibv_wr_opcode opcode, const Pieces& local) noexcept
        : extra_{{local.one_.address, local.one_.length, local.one_.key}, nullptr, 0, 0, Kind::ordinary} {
        // Field by field: to clear the whole struct, compilers use a string instruction that is slow to start.
        request_.wr_id = 0;
        request_.next = nullptr;
        request_.sg_list =
            local.list_ != nullptr ? reinterpret_cast<ibv_sge*>(const_cast<Slice*>(local.list_)) : &extra_.piece;
        request_.num_sge = local.count_;
        request_.opcode = opcode;
        request_.send_flags = IBV_SEND_SIGNALED;
        request_.imm_data = 0;
        request_.wr.atomic = {};
        request_.qp_type = {};
        request_.bind_mw = {};
    }
    Work(ibv_wr_opcode opcode, const Pieces& local, const RemoteBuffer& remote) noexcept : Work(opcode, local) {
        request_.wr.rdma = {remote.address, remote.key};
        if (local.length() > remote.length) extra_.kind = Kind::too_long;
    }
    Work(ibv_wr_opcode opcode, const Slice& old, const RemoteBuffer& word, std::uint64_t first,
         std::uint64_t second) noexcept
        : Work(opcode, Slice{old.address, 8, old.key}) {
        request_.wr.atomic = {word.address, first, second, word.key};
        if (old.length < 8 || word.length < 8) extra_.kind = Kind::too_long;
    }
    void review_inlining() noexcept;
    Work& flag(unsigned bit, bool on) noexcept {
        request_.send_flags = on ? request_.send_flags | bit : request_.send_flags & ~bit;
        return *this;
    }

    ibv_send_wr request_;
    Extra extra_;
};

// A request for a receive queue. On UD the first 40 bytes take the header.
class Receive {
public:
    Receive() = default;
    explicit Receive(const Pieces& into, std::uint64_t id = 0) noexcept : into_(into) { request_.wr_id = id; }

private:
    friend QueuePair;
    friend SharedReceiveQueue;
    friend detail::Inside;

    ibv_recv_wr* link(Receive* next) noexcept {
        request_.next = next != nullptr ? &next->request_ : nullptr;
        request_.sg_list = reinterpret_cast<ibv_sge*>(const_cast<Slice*>(into_.slices().data()));
        request_.num_sge = into_.count_;
        return &request_;
    }
    static ibv_recv_wr* link(std::span<Receive> batch) noexcept {
        Receive* next = nullptr;
        for (std::size_t i = batch.size(); i-- > 0; next = &batch[i]) batch[i].link(next);
        return &next->request_;
    }
    static std::size_t index(std::span<Receive> batch, const ibv_recv_wr* request) noexcept {
        return request != nullptr ? reinterpret_cast<const Receive*>(request) - batch.data() : 0;
    }

    ibv_recv_wr request_{};
    Pieces into_;
};

// The result of a post.
struct [[nodiscard]] Posted {
    std::size_t count = 0;  // How many requests, from the first, were accepted.
    int error = 0;          // Why the next was not: an errno. ENOMEM usually means a full queue.

    explicit operator bool() const noexcept { return error == 0; }
    // Throws an Error with the cause, if it failed. Call it before this thread posts again.
    void check() const {
        if (error != 0) [[unlikely]]
            raise(error);
    }

private:
    [[noreturn]] static void raise(int error);
};

}  // namespace anyverbs
