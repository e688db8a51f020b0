// One-sided requests carried out by the requester itself, through a mapping or process_vm_*. It does so only when the
// responder's own rules, applied to the responder's shared records, accept. Anything else goes through the ring, where
// the responder makes the error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>

#include "nic/links/shm/peer_process.hpp"
#include "nic/links/shm/shared_copy.hpp"
#include "nic/links/shm/visits.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::shm {

class Shortcut {
public:
    enum class Result : std::uint8_t { done, not_possible, possible_when_alone, helper_late };

    Shortcut(Counters& counters, Visits& visits, ChannelEnd& end, SharedCopy& shared_copy,
             std::uint64_t channel) noexcept
        : counters_(counters),
          visits_(visits),
          end_(end),
          peer_(end.peer()),
          shared_copy_(shared_copy),
          channel_(channel) {}

    // Once the peer's worker `lane` looks at our hazard, and we have the records of its node.
    void open(NodeRecords& records, std::uint32_t lane) noexcept {
        records_ = &records;
        lane_ = static_cast<std::uint8_t>(lane);
    }
    [[nodiscard]] bool is_open() const noexcept { return records_ != nullptr; }

    // `prefers_alone` is for a request that is not to wait in the ring, however short it is.
    Result attempt(Transfer& transfer, bool prefers_alone) noexcept;
    // As LocalRoute::copy_batch().
    std::size_t copy_batch(Request& request, std::span<const BatchEntry> batch) noexcept;
    // These two are only guesses.
    [[nodiscard]] bool needs_system_call(std::uint32_t key) const noexcept {
        return peer_.can_copy() && !peer_.is_self() && peer_.directory()->keys[slot_of(key)].share == 0;
    }
    [[nodiscard]] bool is_plain(std::uint32_t key) const noexcept {
        const KeyRecord& record = peer_.directory()->keys[slot_of(key)];
        return record.kind == KeyKind::region && !record.paged;
    }
    // Only through a mapping.
    bool write_fast(const Request& pattern, const std::byte* bytes) noexcept;

    void add_share(const Message& share, const Descriptor& file) noexcept;
    void forget_share(std::uint32_t serial) noexcept;

private:
    struct MappedShare {
        Mapping mapping;             // Empty until the peer has answered, and if it could not.
        std::uint32_t key_slot = 0;  // Of a key that led to it.
        std::uint64_t address = 0;   // Of its first byte, in the peer.
    };

    ResponderRecord* authorise(const Request& request, KeyRecord& key) const noexcept;
    std::byte* mapped(const KeyRecord& key, std::uint64_t address) noexcept;
    [[gnu::cold, gnu::noinline]] const MappedShare* find_share(std::uint32_t serial, std::uint32_t key_slot) noexcept;
    Result cross_memory(const Hazard& hazard, Transfer& transfer, std::uint64_t address) noexcept;

    Counters& counters_;
    Visits& visits_;
    ChannelEnd& end_;
    PeerProcess& peer_;
    SharedCopy& shared_copy_;
    std::uint64_t channel_;
    NodeRecords* records_ = nullptr;
    std::uint8_t lane_ = 0;
    std::uint32_t last_key_ = 0;
    std::uint64_t last_shift_ = 0;  // From an address under that key to where we have it mapped.
    std::uint32_t recent_serial_ = 0;
    const MappedShare* recent_ = nullptr;
    std::unordered_map<std::uint32_t, MappedShare> shares_;
};

}  // namespace anyverbs::nic::shm
