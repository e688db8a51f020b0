#include "api/connection/session.hpp"

#include <thread>

namespace anyverbs::detail {

using protocol::Header;
using protocol::Kind;

namespace {

// Flushing takes a device microseconds. This only keeps a failed one from holding the caller for ever.
constexpr std::chrono::seconds longest_flush{2};
constexpr std::chrono::seconds usual_peer_timeout{10};
constexpr int ticks_in_timeout = 4;
// When the software NIC gives up on SRD. Nothing can set that.
constexpr std::chrono::seconds software_srd_timeout{5};

// Whether it tells of the path or the peer, and not of the request.
bool is_failure_of_rail(Status status) {
    using enum Status;
    return status == flushed || status == retries_exceeded || status == response_timeout ||
           status == remote_invalid_destination || status == remote_abort || status == fatal_error ||
           status == general_error;
}

}  // namespace

Session::Session(std::unique_ptr<Meeting> meeting, const ConnectionOptions& options)
    : peer_timeout_(options.peer_timeout),
      meeting_(std::move(meeting)),
      rails_(peer_timeout_),
      inbox_(rails_, transfers_, buffers_, options.receive_buffer),
      outbox_(rails_, transfers_, buffers_, options.send_buffer) {
    meeting_->begin(rails_);
    open_outbox();
}

// First, so that the devices have let go of all buffers.
Session::~Session() {
    rails_.for_each_live([](unsigned, Rail& rail) { rail.close(); });
}

void Session::open_outbox() {
    if (outbox_.is_open() || !rails_.domain() || ended_) return;
    has_atomics_ = rails_.domain().device().attributes().orig_attr.atomic_cap != IBV_ATOMIC_NONE;
    outbox_.open();
}

void Session::meet() {
    const bool is_made = meeting_->advance(rails_);
    open_outbox();
    if (is_made && !std::exchange(established_, true)) {
        ++changes_;
        owes_notice_ = !meeting_->is_sure();  // With rails made by hand, the passive side waits for our first packet.
    }
    if (!meeting_->has_peer_left() || std::exchange(knows_peer_left_, true)) return;
    reap();  // Its goodbye may be there.
    broken_ |= meeting_->is_sure() || heard_goodbye_ || closing_;
    if (!broken_) probe();
}

void Session::poll_events() {
    try {
        meet();
    } catch (const Error& error) {
        // A passive side cannot tell how far the peer got, so that is left to what has arrived.
        const bool is_ours = error.code().value() == ENODEV;
        if (!failure_ && (is_ours || (!ended_ && (!meeting_->is_passive() || established_))))
            failure_ = std::current_exception();
        broken_ = true;
    }
    poll();
}

void Session::arm() {
    std::array<epoll_event, most_rails + 2> ready;
    const int count = epoll_wait(descriptor(), ready.data(), ready.size(), 0);
    bool has_news = !established_;
    for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
        if (event.data.ptr != nullptr) static_cast<Rail*>(event.data.ptr)->take_event();
        has_news |= event.data.ptr == nullptr;
    }
    has_news ? poll_events() : poll();
}

Timeout Session::tick_interval() const {
    return (peer_timeout_ == forever ? usual_peer_timeout : peer_timeout_) / ticks_in_timeout;
}

// A card may take four times as long as it is asked to. The software NIC keeps time, and knows what we cannot: that a
// silent peer is only at a breakpoint.
void Session::tick() {
    buffers_.trim_if_idle();
    poll_events();
    if (ended_ || peer_timeout_ == forever) return;
    probe();
    rails_.for_each_live([&](unsigned, Rail& rail) {
        const bool is_punctual =
            rail.device().software && (rail.keeps_order() || rails_.patience() >= software_srd_timeout);
        if (++rail.silent_ticks < ticks_in_timeout - 1 || is_punctual) return;
        rail.fail();
        last_loss_ = fmt::format("it has not answered on {} within peer_timeout", rail.device().name);
    });
    poll();
}

// Work that is in flight may be waiting for a receive, so it does not stand in for a probe on SRD.
void Session::probe() {
    if (ended_) return;
    rails_.for_each_live([](unsigned, Rail& rail) {
        if (rail.in_flight() != 0 && (rail.keeps_order() || rail.in_flight() >= Rail::send_depth)) return;
        rail.stage_probe();
        rail.ring();
    });
}

std::size_t Session::reap() {
    std::size_t total = 0;
    rails_.for_each_live([&](unsigned index, Rail& rail) {
        total += rail.reap([&](const Completion& completion) { complete(index, completion); });
    });
    changes_ += total;
    return total;
}

void Session::poll() {
    if (ended_) return;
    ++polls_;
    reap();
    advance();
}

bool Session::has_trouble() const {
    bool any = broken_ || heard_goodbye_ || transfers_.has_failed();
    rails_.for_each_live([&](unsigned, const Rail& rail) { any |= rail.has_failed(); });
    return any;
}

// Posts all that can go now.
void Session::advance() {
    do {
        if (has_trouble()) [[unlikely]]
            handle_trouble();
        if (ended_ || heard_goodbye_ || !established_) return;
        if (!closing_) {
            inbox_.fetch();
            transfers_.post();
        }
        outbox_.post([this] { return header(Kind::short_message); });
        send_control();
    } while (has_trouble());
}

void Session::handle_trouble() {
    if (ended_) return;
    for (unsigned index = 0; index != most_rails && !broken_;) {
        if ((rails_.live() >> index & 1U) == 0 || !rails_[index].has_failed()) {
            ++index;
        } else if (std::has_single_bit(rails_.live()) || heard_goodbye_) {
            broken_ = true;
        } else {
            shut(index);
            rails_.note_lost(index);
            transfers_.strand(index);
            outbox_.repeat_those_on(index);
            keys_.ask_again();
            owes_notice_ = true;
            ++changes_;
            index = 0;  // What it still had may have told of others.
        }
    }
    // After a goodbye, the completions of what the peer did before it may still be on their way.
    bool is_quiet = true;
    rails_.for_each_live([&](unsigned, const Rail& rail) { is_quiet &= rail.in_flight() == 0; });
    if (broken_ || transfers_.has_failed() || (heard_goodbye_ && (is_quiet || knows_peer_left_))) end();
}

void Session::shut(unsigned index) noexcept {
    Rail& rail = rails_[index];
    rail.stop();
    const auto take = [&](const Completion& completion) { complete(index, completion); };
    for (const Deadline deadline(longest_flush); (rail.reap(take) != 0 || rail.in_flight() != 0) && !deadline.passed();)
        std::this_thread::yield();
    rail.close();
}

void Session::complete(unsigned rail, const Completion& completion) {
    if (!completion.ok()) [[unlikely]] {
        return note_failure(rail, completion);
    }
    switch (purpose_of(completion)) {
        case Purpose::receive: return arrive(rail, completion);
        case Purpose::message: return outbox_.complete(completion);
        case Purpose::control: return;
        case Purpose::goodbye: goodbye_arrived_ = true; return;
        case Purpose::chunk:
        case Purpose::probe: return transfers_.complete(rail, completion);
    }
}

void Session::arrive(unsigned rail, const Completion& completion) {
    const Bytes packet = rails_[rail].received(value_of(completion), completion.length());
    if (packet.size() < Header::size || completion.opcode() != Opcode::receive ||
        Header::at(packet.data()).kind > Kind::goodbye)
        return note_breach("sent something that is not a message");
    const Header told = Header::at(packet.data());
    if (!outbox_.hear(told)) return note_breach("acknowledged more than was sent");
    established_ = true;  // Data can overtake the connection manager's last word.
    rails_.note_lost_at_peer(told.lost);
    if (told.kind < Kind::notice) {
        if (!inbox_.arrive(told, rail, value_of(completion), completion.length()))
            note_breach("sent more than it had credit for");
        return;
    }
    const Bytes body = packet.subspan(Header::size);
    if (told.kind == Kind::question) keys_.take_question(body);
    if (told.kind == Kind::answer) keys_.take_answer(body);
    if (told.kind == Kind::goodbye) heard_goodbye_ = told.number;
    if (told.kind == Kind::notice) {
        inbox_.note_written(told.number);
        if (!body.empty() && !outbox_.take_grant(body)) note_breach("granted room for a message that was not offered");
    }
    rails_[rail].post_receive(value_of(completion));
}

void Session::note_failure(unsigned index, const Completion& completion) {
    Rail& rail = rails_[index];
    const Status status = completion.status();
    if (purpose_of(completion) == Purpose::chunk && !is_failure_of_rail(status) && !heard_goodbye_)
        return transfers_.refuse(completion);
    if (rail.has_failed()) return;
    rail.fail();
    last_loss_ =
        status == Status::flushed ? last_word_on(rail.number()) : cause_of_work(status, rail.number(), completion.id());
}

void Session::note_breach(const char* what) {
    broken_ = true;
    if (!failure_) failure_ = std::make_exception_ptr(Error("Connection", EPROTO, fmt::format("the peer {}", what)));
}

Header Session::header(Kind kind) {
    Header made{.kind = kind, .lost = rails_.lost()};
    inbox_.tell(made);
    outbox_.tell(made);
    return made;
}

void Session::send_control() {
    Rail& rail = rails_[rails_.first_live()];
    if (keys_.owes_question() && rail.can_send_control()) rail.send_control(header(Kind::question), keys_.question());
    while (keys_.owes_answer() && rail.can_send_control())
        rail.send_control(header(Kind::answer), keys_.answer(rails_.spanned()));
    if ((owes_notice_ || inbox_.owes_notice() || outbox_.owes_notice()) && rail.can_send_control()) {
        owes_notice_ = false;
        rail.send_control(header(Kind::notice), inbox_.grant());
    }
    if (!closing_ || (!rails_.keep_order() && !outbox_.has_none_in_flight())) return;
    // On each rail, since there is no time to find out whether one has just failed.
    rails_.for_each_live([&](unsigned index, Rail& each) {
        if ((goodbyes_posted_ >> index & 1U) != 0 || !each.can_send_control()) return;
        goodbyes_posted_ |= 1U << index;
        each.send_control(header(Kind::goodbye), {});
    });
}

void Session::send(Bytes message, Outbox::Barrier barrier) {
    outbox_.add(message, barrier, 0);
    advance();
    while (outbox_.copy_more(message)) poll();
}

std::optional<Bytes> Session::peek() {
    const std::optional<Bytes> message = inbox_.peek();
    if (!message && is_open() && inbox_.fetch_next()) advance();
    return message;
}

void Session::pop() {
    inbox_.pop();
    advance();
}

void Session::take_in() {
    if (!is_open()) return;
    inbox_.take_in();
    advance();
}

const ProtectionDomain& Session::domain() const {
    if (!outbox_.is_open()) fail("Connection", ENOTCONN, "the connection is not made yet. Call try_establish()");
    return rails_.domain();
}

std::vector<std::string> Session::devices() const {
    std::vector<std::string> names;
    if (ended_) return names;
    rails_.for_each_live([&](unsigned, const Rail& rail) { names.push_back(rail.device().name); });
    // A passive side that has only just accepted.
    const RailDomains* spanned = rails_.spanned();
    for (std::size_t rail = 0; !rails_.are_joined() && rail != (spanned != nullptr ? spanned->size() : 1); ++rail)
        names.push_back((spanned != nullptr ? spanned->domain(rail) : domain()).device().info().name);
    return names;
}

void Session::say_goodbye() {
    closing_ = true;
    ++changes_;
    poll();
}

// On SRD, whatever the peer still sends would fail at once. So it is given the time to leave first.
bool Session::has_said_goodbye() const { return goodbye_arrived_ && rails_[rails_.first_live()].keeps_order(); }

void Session::end() noexcept {
    if (std::exchange(ended_, true)) return;
    ++changes_;
    meeting_->leave();
    rails_.for_each_live([&](unsigned index, Rail&) { shut(index); });
    if (!failure_) failure_ = transfers_.failure();
    lost_messages_ = !inbox_.close(heard_goodbye_);
}

void Session::raise() {
    constexpr const char* call = "Connection";
    // The flush may have been seen before the event that says why.
    if (ended_ && !failure_ && !closing_ && !heard_goodbye_) poll_events();
    raised_ = true;
    if (failure_) std::rethrow_exception(failure_);
    if (closing_) fail(call, EPIPE, "this side has closed the connection");
    if (heard_goodbye_ && !lost_messages_) fail(call, EPIPE, "the peer has closed the connection");
    if (heard_goodbye_)
        fail(call, ECONNRESET, "the peer closed the connection before all of its messages had been taken");
    fail(call, ECONNRESET,
         "the peer has gone without closing the connection, is cut off, or one of its operations failed{}{}",
         last_loss_.empty() ? "" : ": ", last_loss_);
}

}  // namespace anyverbs::detail
