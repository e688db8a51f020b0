#include "api/connection/monitor.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace anyverbs::detail {
namespace {

// Looking for events takes a system call, so a caller that never sleeps does so only this often.
constexpr std::chrono::milliseconds event_interval{1};
// A live peer's device takes a goodbye at once. This is for one that has stopped.
constexpr std::chrono::seconds longest_goodbye{2};
// A signal handler may have called exit() on the thread that holds the lock. These take about a second.
constexpr std::uint32_t most_exit_refusals = 1000;

// While the program polls, the attendant only looks in this often, and costs it no wake-up for each message.
constexpr std::chrono::milliseconds visit_interval{1};
// A backlog is left to a program that has asked about it so lately.
constexpr std::chrono::microseconds recently{200};

void clear_alarm(const Descriptor& alarm) {
    eventfd_t count = 0;
    eventfd_read(alarm.get(), &count);
}

}  // namespace

Monitor::Monitor(std::unique_ptr<Meeting> meeting, const ConnectionOptions& options)
    : linger_(options.linger),
      knows_of_loss_(linger_ <= no_wait),
      alarm_(make_bell()),
      session_(std::move(meeting), options),
      next_tick_(Deadline(session_.tick_interval()).end()) {
    session_.poll_events();
    attendance_.emplace(static_cast<Attended&>(*this), session_.descriptor());
}

Monitor::~Monitor() {
    if (is_inherited()) {
        abandon(woken_);  // Its destructor would wait for the parent's threads.
        return;
    }
    linger();
    disconnect();
}

bool Monitor::linger() noexcept {
    if (is_inherited()) return true;  // That is the parent's concern.
    Turn session(*this);
    knows_of_loss_ |= session->has_raised();
    try {
        if (session.flush(session->mark(), linger_)) return true;
    } catch (const std::exception&) {  // It has ended.
    }
    report_loss();
    return false;
}

bool Monitor::has_settled(Timeout waited) noexcept {
    if (waited == no_wait) exit_mark_.reset();
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) return ++exit_refusals_ > most_exit_refusals;
    exit_refusals_ = 0;
    const Mark mark = exit_mark_.value_or(session_.mark());
    exit_mark_ = mark;
    // One that has nothing to wait for still reads long messages, in case its peer is in this process.
    if (waited != no_wait || !session_.has_reached(mark)) look(Clock::now(), true);
    announce();
    if (session_.has_reached(mark)) return true;
    if (!session_.has_ended() && waited < linger_) return false;
    knows_of_loss_ |= session_.has_raised();
    report_loss();
    return true;
}

void Monitor::report_loss() noexcept {
    const std::chrono::duration<double> allowed = std::exchange(linger_, no_wait);
    if (std::exchange(knows_of_loss_, true)) return;
    if (session_.has_ended()) {
        std::fputs(
            "anyverbs: a Connection ended before all that it had sent was known to have arrived. Call flush() to learn "
            "why, or disconnect() to accept that\n",
            stderr);
    } else {
        std::fprintf(stderr,
                     "anyverbs: a Connection is closing, and not all that it had sent arrived within its linger of %g "
                     "s. Call flush() first, raise linger, or call disconnect() to accept that\n",
                     allowed.count());
    }
}

void Monitor::disconnect() {
    Turn session(*this);
    knows_of_loss_ = true;
    if (session->has_ended()) return;
    before_waiting();
    try {
        session->say_goodbye();
        if (session->was_established() || session->meeting().is_passive()) {
            session.wait(longest_goodbye, false, [&] { return session->has_said_goodbye(); });
        }
    } catch (const std::exception&) {  // The peer was quicker.
    }
    session->end();
}

std::uint64_t Monitor::atomic(Work (*make)(const Slice&, const RemoteBuffer&, std::uint64_t, std::uint64_t),
                              const RemoteBuffer& word, std::uint64_t first, std::uint64_t second, Timeout timeout) {
    const Deadline deadline(timeout);
    Turn session(*this);
    auto* user = scratch_.end();
    const auto has_room = [&] {
        user = std::ranges::find_if(scratch_, [&](Ticket ticket) { return ticket <= session->succeeded(); });
        return session->was_established() && user != scratch_.end();
    };
    if (!session.wait(timeout, false, has_room)) throw_timeout("Connection's atomic");

    const Slice old = session->scratch(user - scratch_.begin());
    const Ticket ticket = session->start(make(old, word, first, second));
    *user = rest;
    const bool done = session.wait(deadline.left(), false, [&] { return session->succeeded() >= ticket; });
    *user = ticket;
    session->note_change();
    if (!done) throw_timeout("Connection's atomic");
    std::uint64_t value = 0;
    std::memcpy(&value, reinterpret_cast<const void*>(old.address), sizeof value);
    return value;
}

Attended::Wish Monitor::attend(Clock::time_point now) noexcept {
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) return {now + visit_interval, false};
    const bool is_driven =
        session_.polls() != polls_at_visit_ && (!session_.has_backlog() || asleep_at_ || now - last_look_ < recently);
    try {
        tick_if_due(now);
        if (!is_driven) session_.arm();
    } catch (const std::exception&) {  // There is no memory. The program's next call will find that too.
        return {now + visit_interval, false};
    }
    polls_at_visit_ = session_.polls();
    announce();
    if (session_.has_ended()) return {Clock::time_point::max(), false};
    return is_driven ? Wish{now + visit_interval, false} : Wish{next_tick_, true};
}

void Monitor::tick_if_due(Clock::time_point now) {
    if (now < next_tick_) return;
    next_tick_ = Deadline(session_.tick_interval(), now).end();
    session_.tick();
}

void Monitor::look(Clock::time_point now, bool hungry) {
    last_look_ = now;
    tick_if_due(now);
    if (!session_.was_established() || now - last_events_ >= event_interval) {
        last_events_ = now;
        session_.poll_events();
    } else {
        session_.poll();
    }
    if (hungry || session_.is_backed_up()) session_.take_in();
}

void Monitor::pause(std::unique_lock<Mutex>& lock, bool may_sleep, const Deadline& deadline) {
    announce();
    if (!may_sleep) {
        lock.unlock();
        lock.lock();
        return;
    }
    if (asleep_at_) {
        woken_.wait_until(lock, deadline.end());
        return;
    }
    const std::uint64_t known = session_.changes();
    session_.arm();
    if (session_.changes() != known) return;

    asleep_at_ = known;
    lock.unlock();
    std::exception_ptr failure;
    try {
        sleep_on({alarm_.get(), session_.descriptor()}, deadline);
    } catch (const Error&) {
        failure = std::current_exception();
    }
    lock.lock();
    if (asleep_at_ != known) clear_alarm(alarm_);
    asleep_at_.reset();
    woken_.notify_all();
    if (failure) std::rethrow_exception(failure);
}

void Monitor::announce() noexcept {
    if (asleep_at_ && *asleep_at_ != session_.changes()) {
        asleep_at_ = session_.changes();
        eventfd_write(alarm_.get(), 1);
    }
    if (loop_asleep_ && loop_knows_ != session_.changes()) {
        loop_asleep_ = false;
        loop_alarm_rings_ = true;
        eventfd_write(loop_alarm_.get(), 1);
    }
}

void Monitor::watch() {
    if (loop_.get() >= 0) return;
    loop_alarm_ = make_bell();
    loop_ = make_poller({loop_alarm_.get(), session_.descriptor()});
}

int Monitor::descriptor() {
    const Turn session(*this);
    watch();
    return loop_.get();
}

bool Monitor::arm() {
    const Turn session(*this);
    watch();
    if (std::exchange(loop_alarm_rings_, false)) clear_alarm(loop_alarm_);
    session->arm();
    loop_asleep_ = std::exchange(loop_knows_, session->changes()) == session->changes();
    return loop_asleep_;
}

}  // namespace anyverbs::detail
