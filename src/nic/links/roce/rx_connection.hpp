// The responder's end of a connection on the wire. It puts packets in sequence, hands each new one to the Responder,
// and answers duplicates without carrying them out again.
#pragma once

#include <cstdint>

#include "nic/base/fifo.hpp"
#include "nic/base/intrusive_list.hpp"
#include "nic/links/roce/outbox.hpp"
#include "nic/links/roce/packet.hpp"
#include "nic/protocol/responder_record.hpp"
#include "nic/queues/receive_queue.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::roce {

// Whether a packet has come to that port, and not to another of this host.
bool is_for(const Device& device, const Addresses& addresses) noexcept;

// The fields of a request that come from where its packet did, and from the queue pair that it is for.
Request request_from(Core& core, const Addresses& addresses, const Packet& packet,
                     const ResponderRecord& record) noexcept;

// It is on a list while it owes an answer.
class RxConnection : public ListLink<RxConnection> {
public:
    explicit RxConnection(Worker& worker) noexcept : worker_(worker) {}

    // The sender of a connected queue pair has been checked against `record`.
    void take(const Addresses& addresses, const Packet& packet, ResponderRecord& record, Outbox& outbox) noexcept;
    // For a session's packet that `record` will not accept: has the Responder say why.
    void refuse(const Addresses& addresses, const Packet& packet, ResponderRecord& record, Outbox& outbox) noexcept;
    [[nodiscard]] bool owes_answer() const noexcept { return owes_acknowledgement_ || !responses_.empty(); }
    // Sends a bounded part of what it owes.
    void answer(Outbox& outbox) noexcept;
    // For a queue pair that takes no more: gives back any receive, and reads no more memory.
    void let_go() noexcept;

    std::uint64_t last_heard_ns = 0;

private:
    struct Response {
        Kind kind;
        std::uint8_t syndrome;
        std::uint32_t psn;
        std::uint32_t key;
        std::uint32_t pdn;
        std::uint32_t length;
        std::uint32_t offset;  // Of what is still to be sent.
        std::uint64_t value;   // The address of a read, or what an atomic found.
    };
    struct Fetched {
        std::uint32_t psn;
        std::uint64_t value;
    };

    bool enter_generation(const Packet& packet) noexcept;
    [[nodiscard]] bool is_well_formed(const Packet& packet, std::uint32_t offset) const noexcept;
    void take_next(const Packet& packet, Request& request) noexcept;
    Verdict carry_out(const Packet& packet, const Request& request) noexcept;
    void take_duplicate(const Packet& packet, Request& request, const ResponderRecord& record) noexcept;
    void take_stray(const Packet& packet) noexcept;
    static Response ask_to_wait(std::uint32_t psn) noexcept;
    void respond(const Response& response) noexcept;
    [[gnu::cold]] void fail_read() noexcept;
    bool send_part(Response& response, Outbox& outbox) noexcept;

    Worker& worker_;
    Addresses addresses_{};
    Packet reply_{};  // What all answers have in common.
    std::uint32_t qpn_ = 0;
    std::uint32_t expected_ = 0;

    // The message that is under way. A connected queue pair has its sequence number and offset in its record.
    Kind kind_ = Kind::send;
    std::uint32_t offset_ = 0;
    std::uint64_t remote_address_ = 0;
    std::uint32_t key_ = 0;
    std::uint32_t total_ = 0;
    std::uint32_t held_ = no_receive;  // For a session.

    bool owes_acknowledgement_ = false;
    bool told_of_gap_ = false;
    std::uint32_t last_stray_ = 0;
    std::uint8_t refusal_ = 0;  // Of a session's expected packet. It stands for the rest of the generation.
    bool read_has_failed_ = false;
    Fifo<Fetched> fetched_;
    Fifo<Response> responses_;
};

}  // namespace anyverbs::nic::roce
