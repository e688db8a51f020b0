// What the ordered requester does about NAKs, silence and errors.
#include <algorithm>
#include <cstdint>
#include <utility>

#include "nic/transport/describe.hpp"
#include "nic/transport/diagnosis.hpp"
#include "nic/transport/ordered_requester.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {

namespace {

constexpr std::uint64_t rnr_wait_worth_telling_ns = 1'000'000'000;

constexpr std::uint64_t busy_wait_ns = 500'000;

// The codes from 2 up step through 20, 30, 40, 60, 80, 120... microseconds, and 0 stands where 32 would.
constexpr std::uint64_t rnr_delay_ns(unsigned code) noexcept {
    if (code == 1) return 10'000;
    if (code == 0) code = 32;
    return (code % 2 == 0 ? 20'000ULL : 30'000ULL) << (code / 2 - 1);
}

static_assert(rnr_delay_ns(12) == 640'000 && rnr_delay_ns(31) == 491'520'000 && rnr_delay_ns(0) == 655'360'000);

}  // namespace

// For an explanation.
Request OrderedRequester::next_request() const noexcept {
    const Work& work = queue_.at(next_);
    Request request = pattern_;
    describe_segment(work, offset_, request);
    if (is_addressed(request.transport)) describe_destination(work, request);
    request.srq_number = work.remote_queue;
    request.psn = psn_;
    return request;
}

void OrderedRequester::on_nak(const Cookie& cookie, Verdict verdict) noexcept {
    const std::uint32_t end_of_sent = next_ + (offset_ != 0 ? 1 : 0);
    next_ = cookie.index;
    offset_ = cookie.offset;
    psn_ = cookie.psn;
    fetches_in_flight_ = 0;
    rewinding_ = in_flight_ != 0;

    const Work& work = queue_.at(next_);
    const auto refused = [&](ibv_wc_status status) {
        fail(explained(status, "qp {:#x}: {} refused the {}: {}", owner_.number(), describe_peer(owner_, work).view(),
                       name_of(work.operation), why_refused(owner_, next_request(), verdict).view()));
    };
    switch (verdict.syndrome) {
        case Syndrome::nak_invalid_request: return refused(IBV_WC_REM_INV_REQ_ERR);
        case Syndrome::nak_remote_access: return refused(IBV_WC_REM_ACCESS_ERR);
        case Syndrome::nak_remote_operation: return refused(IBV_WC_REM_OP_ERR);
        case Syndrome::dropped: return await_timeout();
        case Syndrome::local_fault: return give_up(IBV_WC_LOC_PROT_ERR, end_of_sent);
        case Syndrome::timed_out:
            explain("qp {:#x}: {} did not answer in the time that {} allow: {}", owner_.number(),
                    describe_peer(owner_, work).view(), patience_knob.in(owner_.setup),
                    why_silent(owner_, work, next_request()).view());
            return give_up(IBV_WC_RETRY_EXC_ERR, end_of_sent);
        case Syndrome::busy: pause_ = Pause::receiver_not_ready; return timer_.start(busy_wait_ns);
        case Syndrome::rnr_nak: break;
        default: return;
    }
    const std::uint8_t allowed = owner_.attributes().rnr_retry;
    if (allowed != retry_for_ever && rnr_retries_used_++ >= allowed) {
        return fail(explained(IBV_WC_RNR_RETRY_EXC_ERR,
                              "qp {:#x}: {} had no receive posted, and {} is {}. Post receives sooner, or "
                              "set it to 7 to retry for ever",
                              owner_.number(), describe_peer(owner_, work).view(), rnr_retry_knob.in(owner_.setup),
                              allowed));
    }
    retries_used_ = 0;
    ++owner_.traffic().retries;
    pause_ = Pause::receiver_not_ready;
    if (std::exchange(rnr_wait_of_, next_) != next_ || rnr_since_ns_ == 0) rnr_since_ns_ = now_ns();
    if (now_ns() - rnr_since_ns_ > rnr_wait_worth_telling_ns && !std::exchange(told_of_waiting_, true)) {
        explain("qp {:#x}: {} has had no receive posted for a second, and with {} at 7 the send waits for ever",
                owner_.number(), describe_peer(owner_, work).view(), rnr_retry_knob.in(owner_.setup));
    }
    timer_.start(rnr_delay_ns(verdict.rnr_timer));
}

// What was sent after the oldest work may have taken effect, so another stream must not send it again.
void OrderedRequester::give_up(ibv_wc_status status, std::uint32_t end) noexcept {
    for (std::uint32_t index = done_; index != end; ++index) queue_.at(index).status = status;
    fail(status);
}

void OrderedRequester::explain_loss(const Work& work, const Request& request) noexcept {
    if (std::exchange(told_of_loss_, true)) return;
    if (request.transport == TransportType::raw) {
        return explain(
            "qp {:#x}: a frame is lost, and completes all the same: {}", owner_.number(),
            owner_.device().condition() != Condition::active ? "our port is down" : "a fault rule has dropped it");
    }
    explain("qp {:#x}: a message to {} is lost, and completes all the same: {}", owner_.number(),
            describe_peer(owner_, work).view(), why_silent(owner_, work, request).view());
}

// We know at once that no answer will come. Hardware finds out by waiting, and programs count on that time.
void OrderedRequester::await_timeout() noexcept {
    pause_ = Pause::timeout;
    ++owner_.traffic().retries;
    if (const unsigned timeout = owner_.attributes().timeout; timeout != 0) {
        timer_.start(4096ULL << timeout);
    } else {
        explain("qp {:#x}: {} does not answer, and a timeout of 0 waits for ever: {}", owner_.number(),
                describe_peer(owner_, queue_.at(next_)).view(),
                why_silent(owner_, queue_.at(next_), next_request()).view());
    }
}

void OrderedRequester::on_timer() noexcept {
    const std::uint8_t allowed = owner_.attributes().retry_cnt;
    const Pause ended = std::exchange(pause_, Pause::none);
    if (ended == Pause::landing && !finish_if_landed()) return;
    if (ended == Pause::timeout && retries_used_++ >= allowed) {
        return fail(explained(IBV_WC_RETRY_EXC_ERR, "qp {:#x}: {} did not answer {} tries: {}", owner_.number(),
                              describe_peer(owner_, queue_.at(next_)).view(), allowed + 1,
                              why_silent(owner_, queue_.at(next_), next_request()).view()));
    }
    run();
}

// Work completes in order, so a failure waits for the verdicts on all that came before it.
bool OrderedRequester::fail_when_oldest(ibv_wc_status status) noexcept {
    if (done_ == next_) fail(status);
    return false;
}

void OrderedRequester::fail(ibv_wc_status status) noexcept {
    if (status != IBV_WC_WR_FLUSH_ERR) count_error(owner_, queue_.at(done_), status);
    if (fail_stream(status)) return;
    stop();
    const bool reported = report_error(queue_.at(done_++), status);
    if (reported) {
        owner_.fail_sending();
    } else {
        owner_.fail(IBV_EVENT_QP_FATAL);
    }
}

// Fails the oldest work and its stream alone. False if that is not allowed, or one stream too many.
bool OrderedRequester::fail_stream(ibv_wc_status status) noexcept {
    Work& work = queue_.at(done_);
    // Work after it may have taken effect, and could not be sent again.
    if (owner_.options().failed_streams == 0 || next_ != done_) return false;
    if (status != IBV_WC_WR_FLUSH_ERR) {
        if (failed_streams_.size() + 1 >= owner_.options().failed_streams) return false;
        failed_streams_.push_back(work.stream);
        worker_.revoke({.qpn = owner_.number()});
        owner_.abandon_long_sends();
        if (work.path.destination == wire_port) {  // The wire then tells the target, and gives no more verdicts.
            worker_.wire->recall(owner_.number(), 0);
            in_flight_ = 0;
        }
    }
    rewinding_ = in_flight_ != 0;
    next_ = ++done_;
    offset_ = 0;
    retries_used_ = rnr_retries_used_ = 0;
    if (report_error(work, status)) {
        worker_.run_later(*this);
    } else {
        owner_.fail(IBV_EVENT_QP_FATAL);
    }
    return true;
}

void OrderedRequester::stop() noexcept {
    if (done_ != started_ || on_wire_) worker_.recall(owner_.number());
    owner_.abandon_long_sends();
    unlink();
    timer_.cancel();
    owner_.begin_epoch();
    route_.reset();
    held_ = false;
    in_flight_ = fetches_in_flight_ = offset_ = 0;
    next_ = started_ = queue_.posted();
    failed_streams_.clear();
    landing_.reset();
    rewinding_ = false;
    pause_ = Pause::none;
    retries_used_ = rnr_retries_used_ = 0;
}

void OrderedRequester::flush() noexcept {
    stop();
    while (done_ != queue_.posted() || (rings_ != nullptr && rings_->fetch(0))) {
        owner_.note_flush();
        report_error(queue_.at(done_++), IBV_WC_WR_FLUSH_ERR);
    }
    next_ = started_ = done_;
}

void OrderedRequester::abandon() noexcept {
    stop();
    done_ = queue_.posted();
    unreported_ = 0;
}

}  // namespace anyverbs::nic
