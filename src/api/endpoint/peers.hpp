// What lies behind an AddressTable: from a peer to its destination, and from a completion back to its sender.
#pragma once

#include <bit>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "anyverbs/endpoint.hpp"
#include "api/node.hpp"
#include "api/route.hpp"

namespace anyverbs::detail {

struct EndpointNode;

// A DC completion names only the initiator, which has no address. So senders say who they are, with this number.
std::uint64_t signature_of(const EndpointAddress& address) noexcept;

inline std::uint64_t near_mark(std::uint16_t port, std::uint32_t number) noexcept {
    return std::uint64_t{port} << 32U | number;
}

struct PeersNode : ParentsNode {
    static constexpr const char* name = "AddressTable";

    // The peers behind one port share an address handle. An AddressHandle would take more memory than all the rest.
    struct Port {
        ibv_ah* handle = nullptr;
        std::uint32_t users = 0;
        bool retired = false;  // It is in `retired_ports`.
    };
    using Ports = std::map<std::pair<Gid, std::uint16_t>, Port>;

    struct Entry {
        ibv_ah* handle = nullptr;  // Null in a free place.
        Ports::iterator port;
        std::uint64_t mark = 0;  // What its messages are known by.
        std::uint32_t number = 0;
        std::uint32_t write_number = 0;
        std::uint32_t key = 0;
        bool names_senders = false;
    };

    PeersNode(const ProtectionDomain& parent, EndpointType type, const Path& path);
    ~PeersNode() override;

    [[nodiscard]] const Entry* find(Peer peer) const noexcept {
        return peer < entries.size() && entries[peer].handle != nullptr ? &entries[peer] : nullptr;
    }
    [[nodiscard]] const Entry& at(const char* call, Peer peer) const {
        const Entry* entry = find(peer);
        if (entry == nullptr) [[unlikely]]
            fail_unknown(call, peer);
        return *entry;
    }
    [[noreturn]] void fail_unknown(const char* call, Peer peer) const;
    [[nodiscard]] EndpointAddress address_of(const Entry& entry) const;
    [[nodiscard]] std::uint64_t mark_of(const EndpointAddress& address, ibv_ah* handle) const;
    // `header` is what came before the message: a GRH on UD, a signature on DC, and otherwise null.
    [[nodiscard, gnu::always_inline]] Peer sender_of(const ibv_wc& completion, const std::byte* header) const noexcept {
        std::uint64_t mark = near_mark(completion.slid, completion.src_qp);
        if (limits.transport == Transport::dc_target) {
            if (header == nullptr) return unknown_peer;
            std::memcpy(&mark, header, sizeof mark);
            mark = le64toh(mark);
        } else if (header != nullptr && (completion.wc_flags & IBV_WC_GRH) != 0) {
            mark = routed_mark(completion, header);
        }
        const std::uint32_t place = index[slot_of(mark)];
        return place != no_place ? place : unknown_peer;
    }
    [[nodiscard]] std::uint64_t routed_mark(const ibv_wc& completion, const std::byte* header) const noexcept;
    // Where the index has that mark, or else would have it.
    [[nodiscard]] std::size_t slot_of(std::uint64_t mark) const noexcept {
        const std::size_t last = index.size() - 1;
        std::size_t slot = (mark * 0x9e3779b97f4a7c15) >> std::countl_zero(last | 1U);
        while (index[slot] != no_place && entries[index[slot]].mark != mark) slot = (slot + 1) & last;
        return slot;
    }
    [[nodiscard]] std::uint32_t place_of(const EndpointAddress& address, std::uint64_t mark) const;
    void forget_mark(std::uint64_t mark, Peer peer) noexcept;
    void grow_index();
    void drop_from_index(std::size_t slot) noexcept;
    void release(Ports::iterator port) noexcept;
    void destroy_retired() noexcept;

    ProtectionDomain domain;
    EndpointLimits limits;
    LocalEnd local;
    bool is_efa;

    Ports ports;
    // Those that lost their last peer. EFA reads a handle until the work that names it has ended, and reuses its
    // number.
    std::vector<Ports::iterator> retired_ports;
    std::vector<Entry> entries;
    std::set<std::uint32_t> free_places;
    // The places by mark: a table of 2^n with linear probing, at most half full. It is read for every message.
    static constexpr std::uint32_t no_place = UINT32_MAX;
    std::vector<std::uint32_t> index = std::vector(16, no_place);
    // Places whose queue pair number a later address has too, oldest first. The index has only the latest.
    std::multimap<std::uint64_t, std::uint32_t> displaced;
    std::vector<EndpointNode*> endpoints;
    Mutex mutex;  // For every change. Threads may open and close endpoints of their own on one table.
};

}  // namespace anyverbs::detail
