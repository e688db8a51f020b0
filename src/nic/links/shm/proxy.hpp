// Serves our own requests in the name of a peer that is stopped, as its card would.
//
// The proxy consumes the channel in the responder's place. It applies the responder's rules to the records in the
// peer's directory, reaches its receives and memory with process_vm_*, and logs what the peer must record when it goes
// on. What it cannot judge it leaves in the channel. transport/proxy_log.hpp has the handshake.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>

#include "nic/links/shm/cancellable.hpp"
#include "nic/links/shm/channel_end.hpp"
#include "nic/links/shm/layout.hpp"
#include "nic/links/shm/peer_process.hpp"
#include "nic/links/shm/visits.hpp"

namespace anyverbs::nic::shm {

// A process has one ProxyRecord in each peer, so its workers take turns.
struct ProxyTurns {
    std::mutex mutex;  // Taken after a worker's lock.
    std::uint32_t count = static_cast<std::uint32_t>(random_bits());
};

class Proxy {
public:
    Proxy(ChannelEnd& end, Channel& channel, Visits& visits, std::uint32_t own_node, std::uint32_t own_worker,
          ProxyTurns& turns) noexcept
        : end_(end),
          peer_(end.peer()),
          channel_(channel),
          visits_(visits),
          own_node_(own_node),
          tag_(Channel::tag(own_node, own_worker)),
          turns_(turns) {}

    // Whether the peer's worker has not run since a proxy last acted for it.
    [[nodiscard]] bool is_still_away(std::uint32_t lane) const noexcept {
        const WorkerRecord& worker = peer_.directory()->workers[lane];
        return worker.proxy != WorkerRecord::no_proxy && !worker.is_back;
    }
    // Serves slots of the channel to that worker, up to `produced` or a bound. False if it could serve none.
    bool serve(std::uint32_t lane, std::uint32_t produced) noexcept;

private:
    using Workers = std::bitset<max_workers>;
    using Answer = std::optional<Verdict>;  // Nothing if only the peer can tell.

    struct Target {
        ResponderRecord& record;
        ReceiveRecord& receives;
        WorkerRecord& worker;
        std::uint32_t pdn;
        std::uint64_t list_address;
    };
    // A receive of the peer's, and what must be stored if it is used.
    struct Found {
        ReceiveList list;
        std::uint32_t index = no_receive;
        bool is_new = false;
        std::uint32_t count = 0;
        std::array<ibv_sge, max_sge_count> sges;
    };
    struct Begun {
        std::uint32_t psn;
        std::uint32_t receive;
    };

    bool take_over(WorkerRecord& worker) noexcept;
    std::uint32_t skip_served(std::uint32_t produced) noexcept;
    bool hold(Workers wanted) noexcept;
    void release(std::uint32_t lane) noexcept;
    Answer serve_slot(Slot& slot, const Request& request) noexcept;
    Answer carry_out(Target& target, const Request& request, std::byte* bytes) noexcept;
    bool find_receive(const Target& target, const Request& request, Found& found) noexcept;
    std::optional<std::uint32_t> held_receive(const Target& target, const Request& request) noexcept;
    bool use_receive(Target& target, const Request& request, Found& found, bool is_over) noexcept;
    Answer scatter(const Request& request, Found& found, std::byte* bytes) noexcept;
    bool touch_memory(const Request& request, const KeyRecord& key, std::byte* bytes) noexcept;
    bool apply_to_shared(const Request& request, std::uint64_t address, std::byte* before) noexcept;
    // All that it changes in the peer goes through these, so that the peer can cancel its turn.
    [[nodiscard]] Cancellable guard() const noexcept { return {record_->cancelled, token_}; }
    [[nodiscard]] bool is_cancelled() const noexcept { return record_->cancelled == token_; }
    bool copy(Direction direction, std::span<const iovec> own, iovec remote) noexcept;
    bool copy(Direction direction, void* own, std::uint64_t address, std::size_t length) noexcept {
        const iovec here{own, length};
        return copy(direction, {&here, 1}, {to_pointer(address), length});
    }
    bool write_in_order(std::byte* bytes, std::uint64_t address, std::size_t length) noexcept {
        return copy(Direction::to_peer, tail_last(bytes, length, tail_length(address, length)),
                    {to_pointer(address), length});
    }
    bool log(Target& target, const Request& request, const Found& found, bool placed) noexcept;

    template <class T>
    bool read(T& value, std::uint64_t address) noexcept {
        return copy(Direction::from_peer, &value, address, sizeof value);
    }
    template <class T>
    bool write(T value, std::uint64_t address) noexcept {
        return copy(Direction::to_peer, &value, address, sizeof value);
    }

    ChannelEnd& end_;
    PeerProcess& peer_;
    Channel& channel_;
    Visits& visits_;
    std::uint32_t own_node_;
    std::uint32_t tag_;
    ProxyTurns& turns_;
    ProxyRecord* record_ = nullptr;
    std::uint32_t token_ = 0;
    Workers held_;
    std::unordered_map<QueueAddress, Begun> begun_;  // The unfinished DC and XRC sends that it has begun, by sender.
};

}  // namespace anyverbs::nic::shm
