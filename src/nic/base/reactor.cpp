#include "nic/base/reactor.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <span>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"

namespace anyverbs::nic {
namespace {

void add_to(const Descriptor& epoll, int fd, std::uint32_t events) {
    epoll_event event{.events = events, .data = {.fd = fd}};
    if (epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) != 0) refuse_errno("watch a descriptor");
}

}  // namespace

Watch::Watch(Reactor& reactor, int fd, std::function<void()> handler, bool for_edges)
    : reactor_(reactor), handler_(std::move(handler)), fd_(fd), events_(for_edges ? EPOLLIN | EPOLLET : EPOLLIN) {
    reactor.watches_[fd] = this;
    try {
        add_to(reactor.epoll_, fd, events_);
    } catch (const Refusal&) {
        reactor.watches_.erase(fd);
        throw;
    }
}

Watch::~Watch() {
    if (reactor_.watches_.erase(fd_) != 0) epoll_ctl(reactor_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
}

// Leaving the set, and not just asking for no events, also spares each arrival the call into epoll.
void Watch::set_enabled(bool enabled) noexcept {
    epoll_event event{.events = events_, .data = {.fd = fd_}};
    if (enabled != enabled_ &&
        epoll_ctl(reactor_.epoll_.get(), enabled ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, fd_, &event) == 0)
        enabled_ = enabled;
}

void Reactor::open() {
    epoll_ = Descriptor::checked(epoll_create1(EPOLL_CLOEXEC), "create an epoll descriptor");
    wake_ = Descriptor::checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event descriptor");
    alarm_ = Descriptor::checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "create a timer");
    // Edge-triggered, so that neither ever has to be read.
    add_to(epoll_, wake_.get(), EPOLLIN | EPOLLET);
    add_to(epoll_, alarm_.get(), EPOLLIN | EPOLLET);
}

void Reactor::close() noexcept {
    epoll_ = {};
    wake_ = {};
    alarm_ = {};
    alarm_ns_ = 0;
    watches_.clear();
    new (&setting_alarm_) std::mutex;  // The NIC thread of a parent process may have held it.
    ready_count_ = 0;
}

bool Reactor::wait(int timeout_ms) noexcept {
    ready_count_ = std::max(0, epoll_wait(epoll_.get(), ready_.data(), static_cast<int>(ready_.size()), timeout_ms));
    return ready_count_ > 0;
}

bool Reactor::nap(std::uint64_t duration_ns) noexcept {
    pollfd events{.fd = epoll_.get(), .events = POLLIN, .revents = 0};
    const timespec duration{static_cast<time_t>(duration_ns / 1'000'000'000),
                            static_cast<long>(duration_ns % 1'000'000'000)};
    ready_count_ = 0;
    return ppoll(&events, 1, &duration, nullptr) > 0 && wait(0);
}

void Reactor::wake() noexcept {
    const std::uint64_t one = 1;
    write_bytes(wake_.get(), &one, sizeof one);
}

void Reactor::renumber(int from, int to) noexcept {
    auto entry = watches_.extract(from);
    epoll_event event{.events = entry ? entry.mapped()->events_ : EPOLLIN | EPOLLET, .data = {.fd = to}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, from, nullptr) == 0) epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, to, &event);
    if (!entry) return;
    entry.key() = entry.mapped()->fd_ = to;
    watches_.insert(std::move(entry));
}

void call_handler(const std::function<void()>& handler) noexcept {
    try {
        const auto copy = handler;  // NOLINT(performance-unnecessary-copy-initialization)
        copy();
    } catch (const std::exception& error) {
        explain("NIC thread: {}", error.what());
    }
}

bool Reactor::has_ready_watch() const noexcept {
    return std::any_of(ready_.begin(), ready_.begin() + ready_count_, [this](const epoll_event& event) {
        return event.data.fd != alarm_.get() && event.data.fd != wake_.get();
    });
}

bool Reactor::take_alarm() noexcept {
    const auto is_alarm = [this](const epoll_event& event) { return event.data.fd == alarm_.get(); };
    if (std::none_of(ready_.begin(), ready_.begin() + ready_count_, is_alarm)) return false;
    const std::lock_guard guard(setting_alarm_);
    alarm_ns_ = 0;
    return true;
}

void Reactor::dispatch() noexcept {
    for (const epoll_event& event : std::span(ready_).first(std::exchange(ready_count_, 0))) {
        if (const auto found = watches_.find(event.data.fd); found != watches_.end())
            call_handler(found->second->handler_);
    }
}

void Reactor::wake_at(std::uint64_t deadline_ns) noexcept {
    const std::lock_guard guard(setting_alarm_);
    if (alarm_ns_ != 0 && alarm_ns_ <= deadline_ns) return;
    alarm_ns_ = deadline_ns;
    const itimerspec when{.it_value = {.tv_sec = static_cast<time_t>(deadline_ns / 1'000'000'000),
                                       .tv_nsec = static_cast<long>(deadline_ns % 1'000'000'000)}};
    timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &when, nullptr);
}

}  // namespace anyverbs::nic
