#include "nic/links/roce/tx_connection.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/memory/gpu_copier.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/diagnosis.hpp"
#include "nic/transport/ordered_requester.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::size_t most_segments = 256;
constexpr std::uint32_t first_window = 32;  // In packets.
constexpr std::uint32_t least_window = 4;
constexpr std::uint32_t widest_window_bytes = 1 << 20;
constexpr std::uint32_t widest_far_window_bytes = 4 << 20;
constexpr std::uint32_t packets_between_acknowledgements = 32;
// Nothing paces the response to a read, so a long one is asked for in parts. They keep their bounds when they are asked
// for again, since a responder repeats only what lies within one earlier request.
constexpr std::uint32_t packets_in_read = 30;
constexpr std::uint32_t packets_in_far_read = 256;
constexpr std::uint64_t shortest_wait_ns = 4'000'000;  // A peer whose program has stopped polling answers in 2 ms.
constexpr std::uint64_t longest_first_wait_ns = 1'000'000'000;
constexpr std::uint64_t shortest_pause_ns = 10'000'000;  // An alarm that is later shows that we have not been running.

bool has_session(TransportType transport) noexcept { return is_addressed(transport); }
bool gets_response(Operation operation) noexcept { return fetches(operation) || operation == Operation::atomic_write; }
bool is_before(std::uint32_t a, std::uint32_t b) noexcept { return static_cast<std::int32_t>(a - b) < 0; }

[[gnu::cold, gnu::noinline]] void explain_other_sequence(Hooks* hooks, std::uint32_t qpn, std::uint32_t ours,
                                                         std::uint32_t theirs) noexcept {
    if (ours == theirs) return;
    Line cause;
    cause.add("its sq_psn is {:#x}, and the peer's rq_psn is {:#x}. Exchange the numbers", ours, theirs);
    explain("qp {:#x} is answered out of sequence by another host: {}", qpn, cause.view());
    if (hooks != nullptr) hooks->on_disagreement(qpn, cause.view());
}

}  // namespace

void describe_packet(const Request& segment, std::uint32_t index, Packet& packet) noexcept {
    const std::uint32_t within = index * bytes_of(packet.mtu);
    const std::uint32_t offset = segment.offset + within;
    packet.kind = static_cast<Kind>(segment.operation);
    packet.length = std::min(segment.length - within, bytes_of(packet.mtu));
    const bool ends_message = offset + packet.length == segment.total;
    // In a session, other requests may come between two segments, so each segment of a write is a message.
    const bool stands_alone = has_session(segment.transport) && segment.operation == Operation::write;
    packet.first = stands_alone ? index == 0 : offset == 0;
    packet.last = stands_alone ? within + packet.length == segment.length : ends_message;
    packet.flags = ends_message ? segment.flags & ~Request::chained : 0;
    packet.immediate = segment.immediate;
    packet.remote_address = segment.remote_address + offset;
    packet.key = segment.key;
    packet.total = stands_alone ? segment.length : segment.total;
    packet.earlier = stands_alone && ends_message ? segment.offset : 0;
}

TxConnection::TxConnection(Worker& worker, Medium& medium, IntrusiveList<TxConnection>& eager) noexcept
    : worker_(worker),
      medium_(medium),
      eager_(eager),
      window_(first_window),
      threshold_(UINT32_MAX),
      progress_ns_(medium.now()),
      session_(random_bits()) {}

void TxConnection::aim_at(const std::shared_ptr<RemoteProcess>& process) noexcept {
    if (process_ == process) return;
    if (process_) {
        unlink();
        if (process_->called == this) process_->called = nullptr;
        call_next();
    }
    process_ = process;
}

SendStatus TxConnection::transmit(Transfer& transfer) noexcept {
    const Request& request = transfer.request;
    if (segments_.empty()) {
        if (!has_session(request.transport)) {
            end_ = request.psn + request.offset / bytes_of(parameters_.mtu);
        } else if (request.offset == 0) {
            begin_generation();  // Then it does not matter whether the responder still knows the session.
        }
        unacknowledged_ = next_ = end_;
        sent_ = end_ + (std::exchange(was_refused_, false) ? psn_distance(end_, sent_) : 0);
        cursor_ = 0;
        progress_ns_ = medium_.now();
        resends_ = 0;
        has_had_extra_try_ = false;
        read_ends_.clear();
        resend_at_ns_ = progress_ns_ + resend_wait();
    }
    const std::uint32_t count = packets_for(request.length, parameters_.mtu);
    if (segments_.size() == most_segments ||
        !segments_.push({request, transfer.cookie(), &transfer.sender, end_, count, false})) {
        if (segments_.empty()) return SendStatus::unreachable;
        waiting_.push_back(transfer.sender);
        return SendStatus::when_roomy;
    }
    end_ += count;
    retracts_ = false;
    if (request.transport == TransportType::dc && request.operation == Operation::send) unfinished_ = request;
    eager_.push_back(*this);
    return SendStatus::in_flight;
}

void TxConnection::pump(Outbox& outbox) noexcept {
    if (std::exchange(retracts_, false)) retract(outbox);
    const bool has_turn = process_->called == this || (process_->called == nullptr && process_->waiting.empty());
    if (process_->called == this) process_->called = nullptr;
    if (has_turn || probes_) send_within_allowance(outbox);
    if (may_send() && (!has_turn || process_->is_full())) wait_for_turn();
    call_next();
}

// Any packet of a new generation makes the responder give back the receive that it holds. This one is out of sequence,
// and so does nothing else. If it is lost, the receive comes back when the session expires.
void TxConnection::retract(Outbox& outbox) noexcept {
    if (!unfinished_) return;
    Packet packet = header_for(*unfinished_);
    packet.psn = 1;
    packet.first = false;
    outbox.add(parameters_.addresses, packet);
    unfinished_.reset();
}

void TxConnection::wait_for_turn() noexcept {
    process_->waiting.push_back(*this);
    if (next_ != unacknowledged_ || starved_since_ns_ != 0) return;
    starved_since_ns_ = medium_.now();
    excuse_wait();
}

// Waiting does not use up its timeout while the process answers others. If those get no answer, it tries by itself.
void TxConnection::excuse_wait() noexcept {
    const std::uint64_t until = std::max(process_->answered_ns, starved_since_ns_);
    progress_ns_ = std::min(progress_ns_ + (until - std::exchange(starved_since_ns_, until)), until);
    resend_at_ns_ = until + (parameters_.timeout_ns != 0 ? parameters_.timeout_ns / 4 : parameters_.longest_wait_ns);
}

void TxConnection::settle_charge() noexcept {
    const std::uint64_t charge = std::uint64_t{next_ - unacknowledged_} * bytes_of(parameters_.mtu);
    process_->in_flight += charge - std::exchange(charge_, charge);
}

void TxConnection::call_next() noexcept {
    if (process_->waiting.empty() || process_->called != nullptr || process_->is_full()) return;
    process_->called = process_->waiting.first();
    eager_.push_back(*process_->waiting.first());
}

void TxConnection::send_within_allowance(Outbox& outbox) noexcept {
    while (may_send() && (std::exchange(probes_, false) || !process_->is_full())) {
        if (starved_since_ns_ != 0) {
            excuse_wait();
            starved_since_ns_ = 0;
            resend_at_ns_ = medium_.now() + resend_wait();
        }
        while (!is_before(next_, segments_[cursor_].end())) ++cursor_;
        const std::uint32_t psn = next_;
        if (!emit(segments_[cursor_], outbox)) return;
        settle_charge();
        if (is_before(psn, sent_)) {
            ++worker_.counters.wire.resent;
        } else if (timed_since_ns_ == 0) {
            timed_packet_ = psn;
            timed_packet_was_resent_ = false;
            timed_since_ns_ = medium_.now();
        }
        if (is_before(sent_, next_)) sent_ = next_;
    }
}

Packet TxConnection::header_for(const Request& request) const noexcept {
    return {.transport = request.transport,
            .mtu = parameters_.mtu,
            .destination = qpn_of(request.destination),
            .psn = next_ & low_24_bits,
            .source = qpn_of(request.source),
            .generation = generation_,
            .session = session_,
            .access_key = request.access_key,
            .shared_queue = request.srq_number};
}

// The packets that the request at next_ asks for, or zero if there is no memory. A long path needs more at a time.
std::uint32_t TxConnection::packets_to_fetch(const Segment& segment) noexcept {
    for (std::size_t i = 0; i < read_ends_.size(); ++i) {
        if (is_before(next_, read_ends_[i])) return read_ends_[i] - next_;
    }
    const auto fit = static_cast<std::uint32_t>(process_->room / bytes_of(parameters_.mtu));
    const std::uint32_t share = std::min(window_ / std::max<std::uint32_t>(parameters_.read_depth, 1), fit);
    const std::uint32_t count =
        std::min(process_->is_far() ? std::clamp(share, packets_in_read, packets_in_far_read) : packets_in_read,
                 segment.end() - next_);
    return read_ends_.push(next_ + count) ? count : 0;
}

// Sends the packet at next_, and moves past what it asks for. False if it must wait.
bool TxConnection::emit(Segment& segment, Outbox& outbox) noexcept {
    const Request& request = segment.request;
    const std::uint32_t index = next_ - segment.first;
    const std::uint32_t within = index * bytes_of(parameters_.mtu);
    Packet packet = header_for(request);
    describe_packet(request, index, packet);

    if (gets_response(request.operation) && fetch_ends_.size() >= std::max<std::size_t>(parameters_.read_depth, 1))
        return false;
    const std::uint32_t count = fetches(request.operation) ? packets_to_fetch(segment) : 1;
    if (count == 0 || (gets_response(request.operation) && !fetch_ends_.push(next_ + count))) return false;
    if (fetches(request.operation)) {
        const bool adds = request.operation == Operation::fetch_add;
        packet.first = packet.last = true;
        packet.length = 0;
        packet.flags = request.flags & Request::masked;
        packet.masks = request.masks;
        packet.total = std::min(request.length - within, count * bytes_of(parameters_.mtu));
        packet.value = adds ? request.atomic.compare_or_add : request.atomic.swap;
        packet.compare = adds ? 0 : request.atomic.compare_or_add;
    }
    packet.wants_acknowledgement = index + count == segment.count || next_ + 1 - unacknowledged_ == window_ ||
                                   next_ % packets_between_acknowledgements == 0 ||
                                   process_->in_flight + bytes_of(parameters_.mtu) >= process_->allowance();

    IoVector memory;
    segment.faulted = segment.faulted || !segment.sender->find_memory(segment.cookie, within, packet.length, memory);
    if (!segment.faulted && !outbox.add(parameters_.addresses, packet, &memory)) {
        if (GpuCopier::take_lateness()) {  // The next resend tries again. The wait is no fault of the peer's.
            progress_ns_ = medium_.now();
            return false;
        }
        segment.faulted = explained(true, memory_gone_cause, segment.cookie.qpn);
    }
    if (!segment.faulted) next_ += count;
    return !segment.faulted;
}

bool TxConnection::on_response(const Addresses& addresses, const Packet& packet) noexcept {
    const std::uint32_t psn = unacknowledged_ + psn_distance(unacknowledged_, packet.psn);
    if (segments_.empty() || !same_gid(addresses.remote, parameters_.addresses.remote) ||
        packet.transport != segments_.front().request.transport ||
        (packet.has_session() && (packet.session != session_ || packet.generation != generation_)))
        return false;
    if (packet.kind == Kind::acknowledge && packet.syndrome == syndrome::no_credits &&
        psn_distance(packet.psn, unacknowledged_) == 1) {  // See RxConnection::ask_to_wait().
        was_answered_ = true;
        progress_ns_ = medium_.now();
        return true;
    }
    if (!is_before(psn, end_) || !is_before(psn, sent_)) {
        if (!was_answered_ && !packet.has_session() && packet.kind == Kind::acknowledge)
            peer_expects_ = (packet.psn + (syndrome::is_positive(packet.syndrome) ? 1 : 0)) & low_24_bits;
        return false;
    }
    was_answered_ = true;
    const bool is_positive = syndrome::is_positive(packet.syndrome);
    // A queue pair that is gone refuses whichever packet reaches it, and knows nothing of those before.
    if (packet.messages == 0 && packet.syndrome == syndrome::of({Syndrome::no_such_queue})) {
        refuse({Syndrome::no_such_queue}, {Syndrome::resend});
        return true;
    }
    // Every other response also acknowledges all that came before it.
    if (!acknowledge_before(packet.kind == Kind::acknowledge && is_positive ? psn + 1 : psn)) return true;
    if (packet.syndrome == syndrome::out_of_sequence) {
        go_back(true);
    } else if (is_positive) {
        if (packet.kind != Kind::acknowledge) take_fetched(packet);
    } else if (const auto verdict = syndrome::verdict_in(packet.syndrome)) {
        refuse(*verdict, {Syndrome::resend});
    }
    return true;
}

// False if nothing is left, or if a response to something before it has been lost.
bool TxConnection::acknowledge_before(std::uint32_t psn) noexcept {
    while (!segments_.empty() && is_before(unacknowledged_, psn)) {
        const Segment& oldest = segments_.front();
        if (gets_response(oldest.request.operation)) {
            go_back(true);
            return false;
        }
        advance(std::min(psn - unacknowledged_, oldest.end() - unacknowledged_));
    }
    return !segments_.empty();
}

void TxConnection::take_fetched(const Packet& packet) noexcept {
    const Segment& oldest = segments_.front();
    const Operation operation = oldest.request.operation;
    const std::uint32_t within = (unacknowledged_ - oldest.first) * bytes_of(parameters_.mtu);
    const std::uint32_t length =
        fetches(operation) ? std::min(oldest.request.length - within, bytes_of(parameters_.mtu)) : 0;
    const bool fits = is_atomic(operation) ? packet.kind == Kind::atomic_acknowledge
                                           : packet.kind == Kind::read_response && packet.length == length;
    if (!gets_response(operation) || !fits) {
        ++worker_.counters.wire.malformed;
        return;
    }
    IoVector memory;
    const std::byte* bytes = is_atomic(operation) ? reinterpret_cast<const std::byte*>(&packet.value) : packet.payload;
    if (oldest.sender->find_memory(oldest.cookie, within, length, memory) &&
        (memory.scatter(bytes, length) || explained(false, memory_gone_cause, oldest.cookie.qpn))) {
        advance(1);
    } else {
        refuse({Syndrome::local_fault}, {Syndrome::local_fault});
    }
}

// The packets are all of the oldest segment. Its verdict may make the requester abandon the connection.
void TxConnection::advance(std::uint32_t packets) noexcept {
    unacknowledged_ += packets;
    if (is_before(next_, unacknowledged_)) {
        next_ = unacknowledged_;
        // It answers more than has been sent again, so the timeout was no sign of loss.
        threshold_ = std::max(threshold_, std::exchange(threshold_before_timeout_, 0));
    }
    if (!is_before(unacknowledged_, sent_)) threshold_before_timeout_ = 0;
    for (Fifo<std::uint32_t>* ends : {&fetch_ends_, &read_ends_}) {
        while (!ends->empty() && !is_before(unacknowledged_, ends->front())) ends->pop();
    }

    settle_charge();
    call_next();

    process_->answered_ns = progress_ns_ = medium_.now();
    starved_since_ns_ = 0;
    if (timed_since_ns_ != 0 && is_before(timed_packet_, unacknowledged_)) {
        const std::uint64_t sample = progress_ns_ - std::exchange(timed_since_ns_, 0);
        if (timed_packet_was_resent_) {
            process_->longest_trip_ns = sample;
        } else {
            process_->on_round_trip(sample);
        }
    }
    resends_ = 0;
    has_had_extra_try_ = false;
    resend_at_ns_ = progress_ns_ + resend_wait();

    growth_ += packets;
    const std::uint32_t gain = window_ < threshold_ ? std::exchange(growth_, 0) : growth_ / window_;
    growth_ %= window_;
    window_ = std::min(window_ + gain, (process_->is_far() ? widest_far_window_bytes : widest_window_bytes) /
                                           bytes_of(parameters_.mtu));
    if (next_ != end_ && (!linked() || next_ == unacknowledged_)) eager_.push_back(*this);

    if (unacknowledged_ != segments_.front().end()) return;
    const Cookie cookie = segments_.front().cookie;
    if (segments_.size() == 1 && segments_.front().request.is_last()) unfinished_.reset();
    segments_.pop();
    cursor_ -= cursor_ != 0 ? 1 : 0;
    worker_.runnable.take(waiting_);
    Requester::settle(worker_, cookie, {}, nullptr);
}

void TxConnection::go_back(bool told_by_responder) noexcept {
    const std::uint64_t now = medium_.now();
    // One loss shows in every response that was already on its way.
    if (told_by_responder && gone_back_to_ == unacknowledged_ &&
        now - gone_back_ns_ < std::max(process_->round_trip_ns, shortest_wait_ns / 16))
        return;
    const std::uint32_t in_flight = next_ - unacknowledged_;
    gone_back_to_ = next_ = unacknowledged_;
    settle_charge();
    starved_since_ns_ = 0;
    gone_back_ns_ = now;
    cursor_ = 0;
    fetch_ends_.clear();
    timed_packet_was_resent_ = true;
    if (told_by_responder) timed_since_ns_ = threshold_before_timeout_ = 0;
    // A timeout says nothing of congestion before the round trip is known, or with next to nothing in flight.
    if (told_by_responder || (process_->round_trip_ns != 0 && in_flight > least_window)) {
        if (!told_by_responder) threshold_before_timeout_ = std::max(threshold_, window_);
        threshold_ = std::max(window_ / 2, least_window);
    }
    window_ = told_by_responder ? threshold_ : least_window;
    resend_at_ns_ = now + resend_wait();
    eager_.push_back(*this);
}

std::uint64_t TxConnection::resend_wait() const noexcept {
    constexpr std::uint32_t most_doublings = 12;
    const std::uint64_t wait =
        std::min(std::max(3 * process_->round_trip_ns, shortest_wait_ns) << std::min(resends_, most_doublings),
                 parameters_.longest_wait_ns);
    if (resends_ != 0) return wait;
    // The first wait outlasts the round trip, even if the queue pair's timeout does not. Or none could ever be timed.
    const std::uint64_t trip = std::max(process_->round_trip_ns, process_->longest_trip_ns);
    const std::uint64_t most = parameters_.timeout_ns != 0 ? parameters_.timeout_ns / 2 : longest_first_wait_ns;
    return std::max(wait, std::min({trip + trip / 2, most, longest_first_wait_ns}));
}

std::uint64_t TxConnection::deadline() const noexcept {
    return parameters_.timeout_ns == 0 ? resend_at_ns_ : std::min(resend_at_ns_, progress_ns_ + parameters_.timeout_ns);
}

// Time for which we have not run is no silence of the peer's, and our last packets may only now have left.
void TxConnection::excuse_pause(std::uint64_t now) noexcept {
    const std::uint64_t extra_try = std::exchange(has_had_extra_try_, true) ? 0 : resend_wait();
    progress_ns_ = std::min(progress_ns_ + (now - deadline()) + extra_try, now);
    timed_since_ns_ = 0;
}

// A process that is stopped, or off its core, has lost nothing. A card would have answered for it.
bool TxConnection::excuse_lag(std::uint64_t now) noexcept {
    const std::uint64_t lag = medium_.lag_ns(parameters_.addresses, qpn_of(segments_.front().request.destination));
    if (lag < shortest_wait_ns / 4) return false;
    const std::uint64_t wait = std::min(lag, parameters_.longest_wait_ns);
    const std::uint64_t excused_from = std::max(now - std::min(lag, now), excused_ns_);
    excused_ns_ = now + wait;
    progress_ns_ = std::min(progress_ns_ + (excused_ns_ - std::min(excused_ns_, excused_from)), now);
    resend_at_ns_ = now + wait;
    timed_since_ns_ = 0;
    return true;
}

void TxConnection::on_alarm(std::uint64_t now) noexcept {
    if (segments_.front().faulted) return refuse({Syndrome::local_fault}, {Syndrome::local_fault});
    if (starved_since_ns_ != 0) excuse_wait();
    if (now < deadline() || excuse_lag(now)) return;
    if (now - deadline() > shortest_pause_ns) excuse_pause(now);
    if (parameters_.timeout_ns != 0 && now - progress_ns_ >= parameters_.timeout_ns) {
        if (!was_answered_ && peer_expects_)
            explain_other_sequence(worker_.hooks, segments_.front().cookie.qpn, unacknowledged_ & low_24_bits,
                                   *peer_expects_);
        // Only SRD tells a peer that has stopped answering from one that never did.
        const bool stopped = was_answered_ && segments_.front().request.transport == TransportType::srd;
        const Verdict verdict{stopped ? Syndrome::dropped : Syndrome::timed_out};
        return refuse(verdict, verdict);
    }
    if (starved_since_ns_ != 0) {
        probes_ = true;
        return eager_.push_back(*this);
    }
    ++resends_;
    go_back(false);
}

void TxConnection::refuse(Verdict first, Verdict rest) noexcept {
    was_refused_ = !has_session(segments_.front().request.transport);
    begin_generation();
    for (Verdict verdict = first; !segments_.empty(); verdict = rest) {
        const Cookie cookie = segments_.front().cookie;
        segments_.pop();
        Requester::settle(worker_, cookie, verdict, nullptr);
    }
}

void TxConnection::abandon() noexcept {
    if (!segments_.empty()) medium_.withdraw(parameters_.addresses, qpn_of(segments_.front().request.destination));
    retracts_ = unfinished_.has_value();
    if (!segments_.empty() || retracts_) begin_generation();
    segments_.clear();
    was_refused_ = false;
}

void TxConnection::begin_generation() noexcept {
    ++generation_;
    unacknowledged_ = next_ = end_ = 0;
    fetch_ends_.clear();
    read_ends_.clear();
    timed_since_ns_ = starved_since_ns_ = 0;
    settle_charge();
    eager_.push_back(*this);  // Its next pump passes on any turn.
    worker_.runnable.take(waiting_);
}

}  // namespace anyverbs::nic::roce
