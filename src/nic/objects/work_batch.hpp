// Work built by the ibv_wr_* calls. It waits here as ordinary work requests, so that both ways of posting meet the same
// rules, and so that the worker's lock is not held while the program builds it.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "locks/biased_lock.hpp"
#include "nic/objects/domains.hpp"
#include "nic/protocol/work.hpp"

namespace anyverbs::nic {

class QueuePair;
struct QueuePairPlan;

class WorkBatch {
public:
    WorkBatch(QueuePair& owner, const QueuePairPlan& plan);

    // Other threads wait in start() until the batch is posted or aborted.
    void start() noexcept;
    int post() noexcept;
    void abort() noexcept { building_.unlock(); }
    void after_fork_child() noexcept { building_.forget_other_threads(); }

    // Begins a request. After a mistake the result is a dummy, and post() reports the first mistake.
    BuiltRequest& add(ibv_wr_opcode opcode) noexcept;
    void add_tso(const void* header, std::uint16_t header_length, std::uint16_t mss) noexcept;
    // The same for a WQE in the vendor's format, which needs one of `operations`. Returns the place for it, or null.
    std::byte* add_wqe(std::uint64_t operations) noexcept;
    [[nodiscard]] BuiltRequest& current() noexcept { return *current_; }
    void set_sge(const ibv_sge& sge) noexcept;
    void set_sges(std::span<const ibv_sge> sges) noexcept;
    void set_inline(std::span<const ibv_data_buf> iov) noexcept;
    [[gnu::cold, gnu::noinline]] void mistake(int error, const char* cause) noexcept;
    // One that a card's library would not report.
    [[gnu::cold, gnu::noinline]] void misuse(const char* cause) noexcept;
    // The request that an address of that transport is for.
    BuiltRequest& addressed(TransportType transport) noexcept;

    VendorTable<QueuePair, 20> vendor;

private:
    enum Setter : std::uint8_t { data = 1, address = 2 };

    [[gnu::cold, gnu::noinline]] void miss_setter() noexcept;
    [[gnu::cold, gnu::noinline]] bool takes_surplus(Setter setter) noexcept;
    bool takes(Setter setter) noexcept;
    [[gnu::cold, gnu::noinline]] void exceed(int error, std::size_t count, const char* things, const char* limit,
                                             std::size_t most) noexcept;
    BuiltRequest& begin(ibv_wr_opcode opcode) noexcept;
    // Each request is followed by room for a gather list, a WQE, or one entry and the inline data that it points to.
    [[nodiscard]] ibv_sge* room() const noexcept { return reinterpret_cast<ibv_sge*>(current_ + 1); }

    QueuePair& owner_;
    ibv_qp_cap capacity_;
    std::uint64_t operations_;
    int too_much_;               // The errno for too many entries or inline bytes.
    std::uint32_t header_room_;  // For TSO, at the end of each request.
    std::size_t stride_;
    QueueMemory memory_;
    locks::BiasedLock building_;
    std::uint32_t count_ = 0;
    int error_ = 0;
    std::uint8_t setters_;      // That a request with data takes.
    std::uint8_t awaited_ = 0;  // Of those, by the current one.
    BuiltRequest dummy_{};
    BuiltRequest* current_ = &dummy_;
};

}  // namespace anyverbs::nic
