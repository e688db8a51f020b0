// The messages of the InfiniBand communication manager, with their fields unpacked.
#pragma once

#include <infiniband/sa.h>
#include <rdma/rdma_cma.h>

#include <array>
#include <cstdint>

#include "nic/cm/address.hpp"

namespace anyverbs::nic::cm {

// The values are the attribute ids of the management datagrams.
enum class MessageKind : std::uint8_t {
    request = 0x10,             // REQ
    receipt = 0x11,             // MRA, which no id sees.
    reject = 0x12,              // REJ
    reply = 0x13,               // REP
    ready = 0x14,               // RTU
    disconnect_request = 0x15,  // DREQ
    disconnect_reply = 0x16,    // DREP
    datagram_request = 0x17,    // SIDR_REQ
    datagram_reply = 0x18,      // SIDR_REP
};

constexpr bool is_request(MessageKind kind) noexcept {
    return kind == MessageKind::request || kind == MessageKind::datagram_request;
}

// The reason in a REJ or the status in a SIDR_REP. The program sees it as its event's status.
enum class MessageStatus : std::uint8_t {
    success = 0,
    datagram_no_listener = 1,
    datagram_rejected = 2,
    given_up = 4,
    unknown_connection = 6,
    no_listener = 8,
    stale_connection = 10,
    invalid_gid = 12,
    invalid_mtu = 26,
    rejected = 28,
    vendor_option = 35,
    unheard = 255,  // Our own: a fault rule has the listener's port down, and the request is to time out.
};

using PrivateData = std::array<std::uint8_t, 196>;

// What each message has left for the program. The receiver is always given all of it.
constexpr std::uint8_t private_data_room(MessageKind kind) noexcept {
    switch (kind) {
        case MessageKind::request: return 56;
        case MessageKind::reply: return 196;
        case MessageKind::reject: return 148;
        case MessageKind::datagram_request: return 180;
        case MessageKind::datagram_reply: return 136;
        default: return 0;
    }
}

// What one side tells the other about its queue pair, in a request or a reply.
struct Offer {
    std::uint32_t qp_number;
    std::uint32_t starting_psn;  // Of the first packet that it expects.
    std::uint32_t qkey;
    std::uint8_t responder_resources;
    std::uint8_t initiator_depth;
    std::uint8_t flow_control;
    std::uint8_t retry_count;      // In a request only, for both sides.
    std::uint8_t rnr_retry_count;  // For the other side to use.
    std::uint8_t srq;
    ibv_ece ece;
};

struct Message {
    MessageKind kind;
    MessageStatus status;
    std::uint32_t sender;    // Communication ids.
    std::uint32_t receiver;  // Zero if the sender has not heard from the other side.
    Offer offer;
    PrivateData private_data;

    // Requests only.
    rdma_port_space space;
    ibv_qp_type qp_type;
    Address source;
    Address destination;
    ibv_sa_path_rec path;
};

// The answer to a request that no id will take up. `reason` is one for a REJ.
inline Message refusal_of(const Message& request, MessageStatus reason) noexcept {
    if (request.kind == MessageKind::request) {
        return {.kind = MessageKind::reject, .status = reason, .receiver = request.sender};
    }
    return {.kind = MessageKind::datagram_reply,
            .status = reason == MessageStatus::no_listener ? MessageStatus::datagram_no_listener
                                                           : MessageStatus::datagram_rejected,
            .receiver = request.sender};
}

}  // namespace anyverbs::nic::cm
