#include "nic/cm/event_channel.hpp"

#include <fcntl.h>

#include <cstring>

#include "nic/cm/id.hpp"

namespace anyverbs::nic::cm {

Event::Event(Id& subject, int kind, int result) : id(subject), type(kind), status(result) {
    std::memset(&parameters, 0, sizeof parameters);  // Braces clear only a union's first member.
}

Event::~Event() = default;

bool EventChannel::wait() const { return descriptor_.wait() != 0; }

std::unique_ptr<Event> EventChannel::take() noexcept {
    reader_ = __builtin_thread_pointer();
    Event* event = events_.pop_front();
    events_.empty() ? descriptor_.lower() : descriptor_.raise();
    return event != nullptr ? event->id.release_first_event() : nullptr;
}

bool EventChannel::has_other_blocking_reader() const noexcept {
    return reader_ != nullptr && reader_ != __builtin_thread_pointer() && (fcntl(fd(), F_GETFL) & O_NONBLOCK) == 0;
}

std::size_t EventChannel::close_ids() noexcept {
    std::size_t count = 0;
    for (; !ids_.empty(); ++count) ids_.first()->close();
    return count;
}

void EventChannel::add(Event& event) noexcept {
    events_.push_back(event);
    descriptor_.raise();
}

void EventChannel::withdraw(Event& event) noexcept {
    event.unlink();
    if (events_.empty()) descriptor_.lower();
}

}  // namespace anyverbs::nic::cm
