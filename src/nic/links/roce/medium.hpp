// What the RoCEv2 link needs from the world: datagrams and time. Tests give it simulated ones.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "nic/protocol/address.hpp"
#include "nic/protocol/gid.hpp"

namespace anyverbs::nic::roce {

// What a link's own headers would say. Only the switch between simulated hosts carries it: UDP is always RoCE v2.
struct LinkHeader {
    std::uint32_t flow_label;
    bool is_present;
    PortId layer;
    std::uint8_t service_level;  // As in a Path.
    bool is_global;

    bool operator==(const LinkHeader& other) const noexcept = default;
};

// The IP header of a packet, from our side.
struct Addresses {
    ibv_gid local;
    ibv_gid remote;
    std::uint8_t traffic_class;
    std::uint8_t hop_limit;  // Zero for the system's.
    LinkHeader link;

    bool operator==(const Addresses& other) const noexcept {
        return same_gid(local, other.local) && same_gid(remote, other.remote) && traffic_class == other.traffic_class &&
               hop_limit == other.hop_limit && link == other.link;
    }
};

// Packets that leave or arrive together. All but the last have `packet_size` bytes, with their ICRC.
struct Burst {
    Addresses addresses;
    std::uint16_t source_port;
    std::uint32_t packet_size;
    std::span<const std::byte> bytes;
    std::uint64_t age_ns = 0;  // For which it has waited to be received.
    bool is_intact = false;    // It has come a way that damages nothing, so its ICRCs need not be right.
};

class Medium {
public:
    class Client {
    public:
        virtual void on_burst(const Burst& burst) noexcept = 0;
        // A packet that another process of this host has checked, without its ICRC.
        virtual void on_forwarded(const Addresses& addresses, std::span<const std::byte> bytes) noexcept = 0;
        virtual void on_alarm() noexcept = 0;
        virtual void on_port_closed(const ibv_gid& host) = 0;

    protected:
        ~Client() = default;
    };
    // Forwarded packets come to its name for as long as it lives.
    struct Mailbox {
        virtual ~Mailbox() = default;
    };

    virtual ~Medium() = default;
    virtual void serve(Client& client) = 0;

    [[nodiscard]] virtual std::uint64_t now() const noexcept = 0;
    // Replaces the last one.
    virtual void set_alarm(std::uint64_t time) noexcept = 0;

    [[nodiscard]] virtual std::uint16_t source_port(const Addresses& addresses) const noexcept = 0;
    [[nodiscard]] virtual std::uint32_t most_in_burst() const noexcept = 0;
    // The payload that can wait to be received. A peer is taken to have as much room.
    [[nodiscard]] virtual std::uint64_t room() const noexcept = 0;
    [[nodiscard]] virtual bool needs_icrc() const noexcept { return true; }
    // For how long the process of that queue pair has left unread what has reached it. Zero if that cannot be known.
    [[nodiscard]] virtual std::uint64_t lag_ns(const Addresses& /*addresses*/, std::uint32_t /*qpn*/) noexcept {
        return 0;
    }
    // An IPv4 packet gets its place in its burst as its id. What cannot be sent is lost.
    virtual void send(std::span<const Burst> bursts) noexcept = 0;
    // The errno with which the system has lately refused a packet, or zero.
    [[nodiscard]] virtual int last_send_error() const noexcept { return 0; }
    // Hands a bounded number of bursts to the client. False if there were none.
    virtual bool receive() noexcept = 0;
    // Whether what receive() would find must wake the NIC thread.
    virtual void wake_on_arrival(bool wanted) noexcept = 0;

    // The client hears if that host says that nothing has its RoCE port open.
    virtual void knock(const ibv_gid& host) noexcept = 0;

    virtual void join(const ibv_gid& group) = 0;
    virtual void leave(const ibv_gid& group) noexcept = 0;

    virtual std::unique_ptr<Mailbox> open_mailbox(std::string_view name) = 0;
    // False if no process has that mailbox.
    virtual bool forward(std::string_view name, const Addresses& addresses,
                         std::span<const std::byte> bytes) noexcept = 0;
};

// The processes of a host share a medium by taking seats at it. A process's nodes must be of its seat.
struct SeatedMedium {
    std::unique_ptr<Medium> medium;
    std::uint32_t seat;
};

}  // namespace anyverbs::nic::roce
