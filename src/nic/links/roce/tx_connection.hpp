// The requester's end of a reliable connection on the wire: a window of packets, sent again from the first that is
// lost.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "nic/base/fifo.hpp"
#include "nic/base/intrusive_list.hpp"
#include "nic/links/roce/outbox.hpp"
#include "nic/links/roce/packet.hpp"
#include "nic/links/roce/remote_process.hpp"
#include "nic/transport/describe.hpp"
#include "nic/transport/link.hpp"
#include "nic/transport/worker.hpp"

namespace anyverbs::nic::roce {

// The part of a request's packets that says what they carry. `index` counts them from the start of the segment.
void describe_packet(const Request& segment, std::uint32_t index, Packet& packet) noexcept;

// It is on a list while it has something to send.
class TxConnection final : public Route, public ListLink<TxConnection> {
public:
    struct PathParameters {
        Addresses addresses;
        std::uint8_t mtu;
        std::uint8_t read_depth;
        std::uint64_t timeout_ns;       // With no progress for so long, it fails. Zero is for ever.
        std::uint64_t longest_wait_ns;  // Before a packet is sent again.
    };

    // Its place among those whose deadlines are watched.
    struct Outstanding : ListLink<Outstanding> {
        explicit Outstanding(TxConnection& of) noexcept : tx(of) {}
        TxConnection& tx;
    };

    TxConnection(Worker& worker, Medium& medium, IntrusiveList<TxConnection>& eager) noexcept;
    virtual ~TxConnection() = default;

    void configure(const PathParameters& parameters) noexcept { parameters_ = parameters; }
    // Only while it is idle.
    void aim_at(const std::shared_ptr<RemoteProcess>& process) noexcept;
    SendStatus transmit(Transfer& transfer) noexcept override;
    // Sends what the window allows.
    void pump(Outbox& outbox) noexcept;
    // False if it answers nothing that is outstanding.
    bool on_response(const Addresses& addresses, const Packet& packet) noexcept;
    // The time by which on_alarm() must be called, if anything is outstanding.
    [[nodiscard]] std::uint64_t deadline() const noexcept;
    void on_alarm(std::uint64_t now) noexcept;
    // Forgets all that is outstanding, and gives no verdict.
    void abandon() noexcept;

    [[nodiscard]] bool is_idle() const noexcept { return segments_.empty(); }
    [[nodiscard]] std::uint64_t last_progress() const noexcept { return progress_ns_; }

    Outstanding outstanding{*this};

private:
    // Sequence numbers have 32 bits here, of which the wire shows the low 24.
    struct Segment {
        Request request;
        Cookie cookie;
        Sender* sender;
        std::uint32_t first;
        std::uint32_t count;
        bool faulted;  // Its memory has gone.

        [[nodiscard]] std::uint32_t end() const noexcept { return first + count; }
    };

    [[nodiscard]] bool may_send() const noexcept { return next_ != end_ && next_ - unacknowledged_ < window_; }
    void send_within_allowance(Outbox& outbox) noexcept;
    void retract(Outbox& outbox) noexcept;
    void wait_for_turn() noexcept;
    void excuse_wait() noexcept;
    void excuse_pause(std::uint64_t now) noexcept;
    bool excuse_lag(std::uint64_t now) noexcept;
    void settle_charge() noexcept;
    void call_next() noexcept;
    std::uint32_t packets_to_fetch(const Segment& segment) noexcept;
    bool emit(Segment& segment, Outbox& outbox) noexcept;
    [[nodiscard]] Packet header_for(const Request& request) const noexcept;
    bool acknowledge_before(std::uint32_t psn) noexcept;
    void take_fetched(const Packet& packet) noexcept;
    void advance(std::uint32_t packets) noexcept;
    void go_back(bool told_by_responder) noexcept;
    void refuse(Verdict first, Verdict rest) noexcept;
    void begin_generation() noexcept;
    [[nodiscard]] std::uint64_t resend_wait() const noexcept;

    Worker& worker_;
    Medium& medium_;
    IntrusiveList<TxConnection>& eager_;
    PathParameters parameters_{};
    std::shared_ptr<RemoteProcess> process_;
    Fifo<Segment> segments_;
    Fifo<std::uint32_t> fetch_ends_;  // Of the reads and atomics that the responder is working on.
    Fifo<std::uint32_t> read_ends_;   // Of all that have been asked for, and not yet answered.
    IntrusiveList<Sender> waiting_;

    // unacknowledged_ <= next_ <= end_. Packets before sent_ have been sent at least once.
    std::uint32_t unacknowledged_ = 0;
    std::uint32_t next_ = 0;
    std::uint32_t sent_ = 0;
    std::uint32_t end_ = 0;
    std::size_t cursor_ = 0;    // No segment before this one holds next_.
    bool was_refused_ = false;  // What is carried next has been sent before, and may yet be acknowledged.

    std::uint32_t window_;
    std::uint32_t threshold_;  // Below it the window grows quickly.
    std::uint32_t threshold_before_timeout_ = 0;
    std::uint32_t growth_ = 0;
    std::uint32_t gone_back_to_ = 0;
    std::uint64_t gone_back_ns_ = 0;

    std::uint64_t progress_ns_;
    std::uint64_t excused_ns_ = 0;  // Up to when the lag of its peer has been allowed for.
    std::uint64_t resend_at_ns_ = 0;
    std::uint32_t resends_ = 0;  // In a row.
    bool has_had_extra_try_ = false;
    bool timed_packet_was_resent_ = false;
    std::uint32_t timed_packet_ = 0;
    std::uint64_t timed_since_ns_ = 0;  // Zero if none is being timed.

    std::uint64_t charge_ = 0;            // Its part of the process's in_flight.
    std::uint64_t starved_since_ns_ = 0;  // Zero unless it waits for its turn with nothing in flight.
    bool probes_ = false;                 // It may send one packet out of turn.

    // From an answer that fitted nothing sent. It may be a stale one, so it counts only once no other has come in time.
    std::optional<std::uint32_t> peer_expects_;

    // For DC and SRD. After a refusal the responder takes nothing until a new generation starts, from packet 0.
    std::uint64_t session_;
    std::uint32_t generation_ = 0;
    bool was_answered_ = false;
    std::optional<Request> unfinished_;  // A DC send for which the responder may be holding a receive.
    bool retracts_ = false;
};

}  // namespace anyverbs::nic::roce
