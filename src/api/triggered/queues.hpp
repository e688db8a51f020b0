// The rings of a triggered queue pair, and what we remember about them in the provider's place.
#pragma once

#include <span>
#include <vector>

#include "api/triggered/block.hpp"
#include "api/triggered/efa_queues.hpp"

namespace anyverbs::detail {

struct Script;
struct TriggeredNode;

// Who fires sends: a number for each host stream, or a CUDA stream's handle.
using Executor = std::uintptr_t;
inline constexpr Executor calling_thread = UINTPTR_MAX;
inline constexpr Executor nobody = UINTPTR_MAX - 1;

// Indexes count blocks, and wrap: completed <= fired <= prepared.
class SendQueue {
public:
    // The values of the two stores that start what was written.
    struct Chain {
        std::uint32_t begin;
        std::uint32_t end;
        std::uint32_t record;
        std::uint64_t* doorbell;
        std::uint64_t first_bytes;
    };

    void open(const ring::SendRing& ring, const QueuePairOptions& options, bool has_atomics);

    // Throws unless something can be prepared now.
    void check_open(const char* call) const;
    // Writes all of it, or throws and writes none.
    Chain prepare(const char* call, std::span<const Work> chain);
    // Takes back a chain that was not fired. Call trim() after the last.
    void withdraw(std::uint32_t begin, std::uint32_t end) noexcept;
    void trim() noexcept;

    // The id of a request from `from` on and before `begin` that has not been withdrawn.
    [[nodiscard]] std::optional<std::uint64_t> find_unfired(std::uint32_t from, std::uint32_t begin) const noexcept {
        while (from != begin && at(from).withdrawn) from = at(from).end;
        return from != begin ? std::optional(at(from).id) : std::nullopt;
    }
    // After the device has been reset.
    void rewind() noexcept;

    // Frees the request that starts at that block, and all before it.
    void complete(std::uint16_t block, ibv_wc& completion) noexcept;

    [[nodiscard]] std::uint32_t prepared() const noexcept { return prepared_; }

    ring::SendRing ring{};
    std::uint32_t fired = 0;
    // Why nothing can be prepared now, if so.
    int refusal = ENOTCONN;

private:
    class Writer;

    [[nodiscard]] bool is_plain(const Work& work) const noexcept;
    Chain prepare_plain(const ibv_send_wr& request) noexcept;
    Chain prepare_any(const char* call, std::span<const Work> chain);
    Chain advance(std::uint32_t end, std::uint64_t first_bytes) noexcept;

    // Of the request that starts at a block.
    struct Request {
        std::uint64_t id;
        std::uint32_t end;
        std::uint32_t serial;  // How many requests there have been, with this one.
        ibv_wr_opcode opcode;
        bool withdrawn;
    };

    [[nodiscard]] Request& at(std::uint32_t block) noexcept { return requests_[block & (ring.blocks - 1)]; }
    [[nodiscard]] const Request& at(std::uint32_t block) const noexcept { return requests_[block & (ring.blocks - 1)]; }

    std::vector<Request> requests_;
    Transport transport_ = Transport::rc;
    std::uint32_t opcodes_ = 0;        // A bit for each ibv_wr_opcode that it has.
    std::uint32_t plain_opcodes_ = 0;  // Those for which one piece makes one block.
    std::uint32_t most_pieces_ = 0;
    std::uint32_t most_inlined_ = 0;

    std::uint32_t prepared_ = 0;
    std::uint32_t completed_ = 0;
    std::uint32_t prepared_serial_ = 0;
    std::uint32_t completed_serial_ = 0;
    std::uint32_t half_ = 0;
    std::uint32_t next_fence_ = 0;
};

// A plain receive queue is a ring. A shared one is a linked list, since its entries complete in any order.
struct ReceiveQueue {
    // Throws unless it can take that receive.
    void check(const Pieces& into) const;
    void post(const Pieces& into, std::uint64_t id);
    std::uint64_t complete(std::uint16_t counter) noexcept;
    [[nodiscard]] std::byte* entry(std::uint32_t index) const noexcept { return start + std::size_t{index} * stride; }

    std::byte* start = nullptr;
    std::uint32_t* record = nullptr;
    std::uint32_t stride = 0;
    std::uint32_t depth = 0;
    std::uint32_t most_pieces = 0;
    bool is_shared = false;
    std::vector<std::uint64_t> ids;
    std::uint32_t posted = 0;
    std::uint32_t completed = 0;
    std::uint32_t head = 0;
    std::uint32_t tail = 0;
};

// Indexes count entries, and wrap: consumed <= claimed.
struct CompletionRing : ParentsNode {
    static constexpr const char* name = "triggered::CompletionQueue";

    [[nodiscard]] std::uint32_t* busy(std::uint32_t index) const { return flags + (index & (entries.count - 1)); }
    [[nodiscard]] Script*& claimant(std::uint32_t index) { return claimants[index & (entries.count - 1)]; }
    // Throws if kernels have it.
    void check_ours(const char* call) const;
    bool take(ibv_wc& completion, bool only_claimed) noexcept;
    void read_cqe(ibv_wc& completion) const noexcept;

    TriggeredNode* pair = nullptr;
    ring::Entries entries{};
    Block* block = nullptr;
    std::uint32_t* flags = nullptr;  // One for each entry: 1 from its claim until its wait has passed.
    std::vector<Script*> claimants;  // One for each entry: the list whose wait for it has not fired, if any.
    std::uint32_t consumed = 0;
    std::uint32_t claimed = 0;
};

// Gives the provider the memory of its rings and records, so that it lies in blocks.
class RingMemory : public QueueAllocator {
public:
    void* allocate(std::size_t size, std::size_t alignment, std::uint64_t resource_type) noexcept override;
    void deallocate(void* /*memory*/, std::uint64_t /*resource_type*/) noexcept override {}
    [[nodiscard]] Block& holding(const void* inside) const;

    std::vector<std::shared_ptr<Block>> blocks;

private:
    Block* records_ = nullptr;
    std::size_t records_used_ = 0;
};

// What a DC or UD request has for its destination.
mlx5_wqe_av address_vector(ibv_ah* handle, std::uint32_t number, std::uint64_t key, Transport transport);

struct TriggeredNode : ParentsNode {
    static constexpr const char* name = "triggered::QueuePair";

    // These serve either kind of send queue.
    [[nodiscard]] const ring::SendRing& send_ring() const noexcept { return efa ? efa->ring : send_queue.ring; }
    [[nodiscard]] std::uint32_t fired() const noexcept { return efa ? efa->fired : send_queue.fired; }
    [[nodiscard]] std::uint32_t prepared() const noexcept { return efa ? efa->prepared : send_queue.prepared(); }
    // Whether all that has been fired has also been rung.
    [[nodiscard]] bool has_rung_all() const noexcept {
        return be32toh(ring::load(send_ring().record)) == ((efa ? efa->produced : send_queue.fired) & 0xffff);
    }
    SendQueue::Chain prepare(const char* call, std::span<const Work> chain) {
        return efa ? prepare_on_efa(call, chain) : send_queue.prepare(call, chain);
    }
    SendQueue::Chain prepare_on_efa(const char* call, std::span<const Work> chain);
    // Throws unless the chain that starts at `begin` is the next after `from`, and `next` may take over.
    void check_turn(const char* call, std::uint32_t from, std::uint32_t begin, Executor next) const;
    void mark_fired(std::uint32_t end, Executor by) noexcept {
        efa ? efa->mark_fired(end) : void(send_queue.fired = end);
        executor = by;
    }
    void withdraw(std::uint32_t begin, std::uint32_t end) noexcept {
        efa ? efa->withdraw(begin, end) : send_queue.withdraw(begin, end);
    }
    void trim() noexcept { efa ? efa->trim() : send_queue.trim(); }

    // In the order that they need each other.
    std::shared_ptr<RingMemory> memory = std::make_shared<RingMemory>();
    anyverbs::CompletionQueue send_completions;
    anyverbs::CompletionQueue receive_completions;
    SharedReceiveQueue shared_receives;
    anyverbs::QueuePair pair;
    std::shared_ptr<Block> doorbell;
    std::array<std::shared_ptr<Block>, 2> efa_completions;
    std::unique_ptr<EfaQueues> efa;  // If it is there, the two queues below keep only their refusal and their counts.

    Block* record = nullptr;  // Has that of the send queue.
    Block* words = nullptr;   // The flags of both completion rings.
    QueuePairOptions options;
    SendQueue send_queue;
    ReceiveQueue receive_queue;
    CompletionRing sends;
    CompletionRing receives;
    Executor executor = nobody;       // Of the latest send.
    std::shared_ptr<Block> counters;  // Once kernels have the send queue.
    std::uint32_t turn = 0;           // These two are scratch for Script::check().
    std::uint32_t staged = 0;
};

}  // namespace anyverbs::detail
