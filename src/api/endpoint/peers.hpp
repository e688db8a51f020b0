// What lies behind an AddressTable: from a peer to its destination, and from a completion back to its sender.
#pragma once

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

struct PeersNode : Node {
    static constexpr const char* name = "AddressTable";

    // The peers behind one port share an address handle. An AddressHandle would take more memory than all the rest.
    struct Port {
        ibv_ah* handle = nullptr;
        std::uint32_t users = 0;
    };
    using Ports = std::map<std::pair<Gid, std::uint16_t>, Port>;

    struct Entry {
        ibv_ah* handle = nullptr;  // Null in a free place.
        Ports::iterator port;
        std::uint64_t mark = 0;  // What its messages are known by.
        std::uint32_t number = 0;
        std::uint32_t memory_number = 0;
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
    [[nodiscard]] Peer sender_of(const ibv_wc& completion, const std::byte* header) const noexcept;
    // Where the index has that mark, or else would have it.
    [[nodiscard]] std::size_t slot_of(std::uint64_t mark) const noexcept;
    void grow_index();
    void drop_from_index(std::size_t slot) noexcept;
    void release(Ports::iterator port) noexcept;

    ProtectionDomain domain;
    EndpointLimits limits;
    LocalEnd local;
    bool is_efa;

    Ports ports;
    std::vector<Entry> entries;
    std::set<std::uint32_t> free_places;
    // The places by mark: a table of 2^n with linear probing, at most half full. It is read for every message.
    static constexpr std::uint32_t no_place = UINT32_MAX;
    std::vector<std::uint32_t> index = std::vector(16, no_place);
    std::vector<EndpointNode*> endpoints;
    std::mutex endpoints_mutex;  // Threads may open and close endpoints of their own on one table.
};

}  // namespace anyverbs::detail
