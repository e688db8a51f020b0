#include "api/connection/session.hpp"

#include <algorithm>
#include <thread>

#include "api/node.hpp"
#include "api/waiting.hpp"

namespace anyverbs::detail {
namespace {

constexpr std::uint32_t wanted_inline_size = 64;
// Flushing takes a device microseconds. This only keeps a failed one from holding the caller for ever.
constexpr std::chrono::seconds longest_flush{2};

cm::Parameters greeting_parameters() {
    return {.private_data = {protocol::greeting.begin(), protocol::greeting.end()}};
}

bool is_still_wanted(const cm::Id& request) {
    ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT};
    int mask = 0;
    const bool is_wanted = verbs().rdma_init_qp_attr(request.raw(), &attributes, &mask) == 0;
    take_cause();
    return is_wanted;
}

}  // namespace

Session::Session(cm::Id id, const ConnectionOptions& options, bool passive)
    : options_(options), passive_(passive), id_(std::move(id)) {
    if (!passive) return;
    step_ = Step::connection;
    try {
        create_queues();
        id_.accept(greeting_parameters(), no_wait);
    } catch (const Error&) {
        // A peer that has given up ends this connection, and must not end the listener's loop.
        if (pair_ == nullptr && is_still_wanted(id_)) throw;
        end();
    }
}

bool Session::is_greeting(const std::vector<std::byte>& private_data) {
    return private_data.size() >= protocol::greeting.size() &&
           std::equal(protocol::greeting.begin(), protocol::greeting.end(), private_data.begin());
}

void Session::create_queues() {
    const Device device = id_.device();
    longest_operation_ = device.port(id_.raw()->port_num).max_msg_sz;
    has_atomics_ = device.attributes().orig_attr.atomic_cap != IBV_ATOMIC_NONE;
    completions_ = CompletionQueue(device, {.depth = send_depth + protocol::receive_slots});
    pair_ = &id_.create_queue_pair(
        {.send_depth = send_depth, .receive_depth = protocol::receive_slots, .inline_size = wanted_inline_size},
        nullptr, &completions_, &completions_);
    inline_size_ = pair_->options().inline_size;

    constexpr std::size_t size = (1 + protocol::window + protocol::receive_slots) * protocol::slot_size;
    static_assert(8 * scratch_words <= protocol::slot_size);
    const auto block = std::make_shared<Buffer>(std::pmr::new_delete_resource(), size);
    memory_ = MemoryRegion(id_.domain(), block->bytes(), Access::local_write, block);
    for (std::uint32_t slot = 0; slot < protocol::receive_slots; ++slot) post_receive(slot);
}

// The step under way has succeeded.
void Session::advance() {
    if (step_ == Step::address) {
        id_.resolve_route(no_wait);
        step_ = Step::route;
    } else if (step_ == Step::route) {
        create_queues();
        id_.connect(greeting_parameters(), no_wait);
        step_ = Step::connection;
    } else {
        if (!passive_ && !is_greeting(id_.last_event().parameters.private_data)) {
            fail("connect", EPROTO, "{} is not a Listener of this version of anyverbs. Use cm::Id to talk to it",
                 to_string(id_.peer_address()));
        }
        step_ = Step::done;
        established_ = true;
    }
    ++changes_;
}

void Session::poll_events() {
    try {
        while (!ended_ && step_ != Step::done && id_.try_finish()) advance();
        if (!ended_ && step_ != Step::done) return;
        while (const auto event = id_.try_next_event()) {
            broken_ |= event->type == cm::EventType::disconnected;
            if (!ended_ || event->type == cm::EventType::device_removal) event->check();
        }
    } catch (const Error& error) {
        // A passive side cannot tell how far the peer got, so that is left to what has arrived.
        const bool is_ours = error.code().value() == ENODEV;
        if (!failure_ && (!passive_ || step_ == Step::done || is_ours)) failure_ = std::current_exception();
        broken_ = true;
    }
    poll();
}

void Session::arm() {
    if (completions_) completions_.arm();
}

std::size_t Session::reap() {
    std::array<Completion, 16> batch;
    std::size_t total = 0;
    for (std::size_t count = batch.size(); completions_ && count == batch.size(); total += count) {
        const int found = completions_.poll(batch);
        broken_ |= found < 0;
        count = std::max(found, 0);
        for (std::size_t i = 0; i < count; ++i) complete(batch[i]);
    }
    changes_ += total;
    return total;
}

void Session::poll() {
    if (ended_) return;
    reap();
    // After a goodbye, the completions of what the peer did before it may still be on their way.
    if (broken_ || (heard_goodbye_ && in_flight_ == 0)) [[unlikely]] {
        return end();
    }
    if (!established_ || heard_goodbye_) return;
    if (last_long_ > released_) take_in(last_long_);
    post_waiting_work();
    send_notice();
}

void Session::complete(const Completion& completion) {
    const auto purpose = static_cast<Purpose>(completion.id() >> 56U);
    if (purpose != Purpose::receive) --in_flight_;
    if (!completion.ok()) [[unlikely]] {
        return note_failure(completion);
    }
    switch (purpose) {
        case Purpose::receive: arrive(completion); break;
        case Purpose::message: ++delivered_; break;
        case Purpose::notice: break;
        case Purpose::goodbye: goodbye_arrived_ = true; break;
        case Purpose::operation: ++succeeded_; break;
        case Purpose::fetch:
            fetches_done_ += completion.id() & 1U;
            owed_.fetched += completion.id() & 1U;
            break;
    }
}

void Session::note_failure(const Completion& completion) {
    broken_ = true;
    const Status status = completion.status();
    const bool is_ours = completion.id() == tag(Purpose::operation);
    if (failure_ || !is_ours || status == Status::flushed || status == Status::retries_exceeded) return;
    failure_ = std::make_exception_ptr(Error(fmt::format("operation {} of the connection", succeeded_ + 1), EIO,
                                             std::string(usual_cause(status)) + ". This ended the connection", status));
}

void Session::note_breach(const char* what) {
    broken_ = true;
    if (!failure_) failure_ = std::make_exception_ptr(Error("Connection", EPROTO, fmt::format("the peer {}", what)));
}

void Session::post(const Work& work) {
    if (broken_ || !pair_->post(work)) return note_refusal();
    ++in_flight_;
}

// Our requests are sound, so the queue pair has failed, and this device refuses what another would flush. To throw
// would lose the message that a caller is being given.
void Session::note_refusal() {
    take_cause();
    broken_ = true;
    ++changes_;
}

void Session::enqueue(const Work& work) {
    if (established_ && waiting_.empty() && in_flight_ < work_depth) return post(work);
    waiting_.push_back(work);
}

void Session::post_waiting_work() {
    for (; !waiting_.empty() && !closing_ && in_flight_ < work_depth; waiting_.pop_front()) post(waiting_.front());
}

Ticket Session::start(const Work& work) {
    constexpr const char* call = "Connection::start";
    if (!is_open()) raise();
    if (pair_ == nullptr) fail(call, ENOTCONN, "the connection is not made yet. Call try_establish()");
    const ibv_send_wr& request = work.raw();
    const bool is_atomic = request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
    const Inside::Kind kind = Inside::extra(work).kind;
    if (kind == Inside::Kind::too_long) {
        fail(call, EMSGSIZE, "the remote buffer is shorter than the local one, or an atomic has less than 8 bytes");
    }
    if ((!is_atomic && request.opcode != IBV_WR_RDMA_WRITE && request.opcode != IBV_WR_RDMA_READ) ||
        kind != Inside::Kind::ordinary || request.num_sge > 1 || (request.send_flags & IBV_SEND_INLINE) != 0) {
        fail(call, EINVAL, "it takes a write, read or atomic of one slice, not inlined and with no immediate");
    }
    if (is_atomic && !has_atomics_) fail(call, EOPNOTSUPP, "{} has no atomics", id_.device().info().name);
    if (is_atomic && request.wr.atomic.remote_addr % 8 != 0) {
        fail(call, EINVAL, "the remote word is at {:#x}, but must be aligned to 8 bytes",
             request.wr.atomic.remote_addr);
    }
    if (request.num_sge == 1 && request.sg_list->length > longest_operation_) {
        fail(call, EMSGSIZE, "{} bytes are more than the {} of one operation. Move them in parts",
             request.sg_list->length, longest_operation_);
    }

    Work own = work;
    if (request.num_sge == 1) Inside::extra(own).piece = *request.sg_list;  // The caller's list need not last.
    Inside::request(own).sg_list = &Inside::extra(own).piece;
    if (in_flight_ >= work_depth) poll();
    if (!is_open()) raise();
    enqueue(own.id(tag(Purpose::operation)).signaled());
    return ++started_;
}

void Session::say_goodbye() {
    closing_ = true;
    ++changes_;
    poll();
}

void Session::end() noexcept {
    if (std::exchange(ended_, true)) return;
    ++changes_;
    if (pair_ != nullptr) {
        before_waiting();
        // It fails if the connection was never made, and has flushed the queue pair even then.
        chosen_table()->rdma_disconnect(id_.raw());
        take_cause();
        const Deadline deadline(longest_flush);
        while ((reap() != 0 || in_flight_ != 0) && !deadline.passed()) std::this_thread::yield();
        pair_->close();
    }
    waiting_.clear();

    // A long message that has not been read is lost, and so that there is no gap, all after it are too.
    const auto unread =
        std::ranges::find_if(taken_, [&](const Buffer& buffer) { return buffer.fetch > fetches_done_; });
    std::uint64_t kept = released_;
    while (unread == taken_.end() && kept < arrived_ && !arrivals_[kept % protocol::window].is_long) ++kept;
    lost_messages_ = unread != taken_.end() || kept != arrived_;
    taken_.erase(unread, taken_.end());
    arrived_ = kept;
}

void Session::raise() {
    constexpr const char* call = "Connection";
    // The flush may have been seen before the event that says why.
    if (ended_ && !failure_ && !closing_ && !heard_goodbye_) poll_events();
    raised_ = true;
    if (failure_) std::rethrow_exception(failure_);
    if (closing_) fail(call, EPIPE, "this side has closed the connection");
    if (heard_goodbye_ && !lost_messages_) fail(call, EPIPE, "the peer has closed the connection");
    fail(call, ECONNRESET, "{}",
         heard_goodbye_ ? "the peer closed the connection before all of its messages had been taken"
                        : "the peer has gone without closing the connection, or one of its operations failed");
}

}  // namespace anyverbs::detail
