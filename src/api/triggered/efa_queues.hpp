// The rings of a triggered queue pair on EFA.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "api/efa_direct.hpp"
#include "api/objection.hpp"
#include "api/triggered/block.hpp"

namespace anyverbs::detail {

// EFA has no request that does nothing, which could take the place of one that is withdrawn. So requests wait here, and
// get their places in the ring only as they are fired. Indexes count requests, and wrap: oldest <= fired <= prepared.
class EfaQueues {
public:
    EfaQueues(const ProtectionDomain& domain, const anyverbs::QueuePair& pair, const QueuePairOptions& options);

    // Keeps all of it, or throws and keeps none. Gives the index of its first request.
    std::uint32_t prepare(const char* call, std::span<const Work> chain);
    // As those of SendQueue.
    void withdraw(std::uint32_t begin, std::uint32_t end) noexcept;
    void trim() noexcept;
    // The id of a request from `from` on and before `begin` that has not been withdrawn.
    [[nodiscard]] std::optional<std::uint64_t> find_unfired(std::uint32_t from, std::uint32_t begin) const noexcept;
    // The stores that put a request in the ring, after so many entries. The card holds only a batch of entries that
    // have not been rung, so whoever rings makes these just before.
    static constexpr std::size_t stores_per_entry = 8;
    [[nodiscard]] std::array<triggered::Operation, stores_per_entry> stores_of(std::uint32_t index,
                                                                               std::uint32_t entries) const noexcept;
    void mark_fired(std::uint32_t end) noexcept;

    // The caller has checked that there is room.
    void receive(const Pieces& into, std::uint64_t id) noexcept;
    // Gives true for a receive's.
    bool complete(const std::uint32_t* entry, std::uint32_t entry_size, ibv_wc& completion) noexcept;
    // After the device has been reset.
    void rewind() noexcept;

    ring::SendRing ring{};
    std::uint32_t fired = 0;
    std::uint32_t prepared = 0;
    std::uint32_t produced = 0;  // Entries of the ring that have been fired.
    std::shared_ptr<Block> entries_block;
    std::shared_ptr<Block> values_block;

private:
    enum class State : std::uint8_t { pending, withdrawn, done };
    struct Request {
        std::array<ring::Unit, 4> entry;
        std::uint64_t id;
        State state;
    };

    [[nodiscard]] Request& at(std::uint32_t index) noexcept { return requests_[index & (ring.blocks - 1)]; }
    [[nodiscard]] const Request& at(std::uint32_t index) const noexcept { return requests_[index & (ring.blocks - 1)]; }
    [[nodiscard]] Objection objection_to(const Work& work) const noexcept;
    void write(const Work& work, std::uint32_t index);
    void forget_finished() noexcept;

    QueuePairOptions options_;
    std::uint64_t operations_;  // As QueuePairNode's.
    MemoryRegion values_region_;
    std::vector<Request> requests_;
    std::uint32_t oldest_ = 0;

    newer::EfaWorkRing receives_{};
    std::uint32_t receive_entries_ = 0;
    std::vector<std::uint64_t> receive_ids_;
    std::vector<std::uint16_t> free_receives_;
};

}  // namespace anyverbs::detail
