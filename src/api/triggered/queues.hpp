// The rings of a triggered queue pair, and what we remember about them in the provider's place.
#pragma once

#include <span>
#include <vector>

#include "api/triggered/block.hpp"

namespace anyverbs::detail {

struct Script;
struct TriggeredNode;

// Who fires sends: a number for each host stream, or a CUDA stream's handle.
using Executor = std::uintptr_t;
inline constexpr Executor calling_thread = UINTPTR_MAX;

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

    // Writes all of it, or throws and writes none.
    Chain prepare(const char* call, std::span<const Work> chain);
    // Takes back a chain that was not fired. Call trim() after the last.
    void withdraw(std::uint32_t begin, std::uint32_t end) noexcept;
    void trim() noexcept;

    // Throws unless the chain that starts at `begin` is the next after `from`, and `executor` may take over.
    void check_turn(const char* call, std::uint32_t from, std::uint32_t begin, Executor executor) const;
    void mark_fired(std::uint32_t end, Executor executor) noexcept {
        fired = end;
        executor_ = executor;
    }

    // Frees the request that starts at that block, and all before it.
    void complete(std::uint16_t block, ibv_wc& completion) noexcept;

    [[nodiscard]] bool is_unused() const { return executor_ == unused && prepared_ == 0; }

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
    static constexpr Executor unused = UINTPTR_MAX - 1;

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
    Executor executor_ = unused;
};

// A plain receive queue is a ring. A shared one is a linked list, since its entries complete in any order.
struct ReceiveQueue {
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
    void* next_record = nullptr;  // If set, the place for the next record.

private:
    Block* records_ = nullptr;
    std::size_t records_used_ = 0;
};

struct TriggeredNode : ParentsNode {
    static constexpr const char* name = "triggered::QueuePair";

    // In the order that they need each other.
    std::shared_ptr<RingMemory> memory = std::make_shared<RingMemory>();
    anyverbs::CompletionQueue send_completions;
    anyverbs::CompletionQueue receive_completions;
    SharedReceiveQueue shared_receives;
    anyverbs::QueuePair pair;
    std::shared_ptr<Block> doorbell;

    Block* words = nullptr;  // The queue pair's record, and the flags of both completion rings.
    QueuePairOptions options;
    SendQueue send_queue;
    ReceiveQueue receive_queue;
    CompletionRing sends;
    CompletionRing receives;
    std::shared_ptr<Block> counters;  // Once kernels have the send queue.
    std::uint32_t turn = 0;           // Scratch for Script::check().
};

}  // namespace anyverbs::detail
