#include "nic/base/event_pipe.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "nic/base/event_queue.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/libc_hooks.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::size_t most_written = 512;  // The smallest pipe holds so many.

// These two give -1 if they fail.
int open_pipe(int flags) noexcept {
    std::array ends{-1, -1};
    if (pipe2(ends.data(), O_CLOEXEC | flags) != 0) return -1;
    const Descriptor unused(ends[1]);
    return ends[0];
}

int open_both_ways(int pipe) noexcept {
    std::array<char, sizeof "/proc/thread-self/fd/-2147483648"> path{};
    fmt::format_to(path.data(), "/proc/thread-self/fd/{}", pipe);
    return open(path.data(), O_RDWR | O_NONBLOCK | O_CLOEXEC);
}

// Cancellation unwinds through this frame behind the back of ASan, which would leave its poison on the stack.
[[gnu::no_sanitize_address]] void* read_event(int fd) {
    void* event = nullptr;
    return read(fd, static_cast<void*>(&event), sizeof event) == sizeof event ? event : nullptr;
}

}  // namespace

EventPipe::EventPipe(void (*on_taken)(void*) noexcept)
    : on_taken_(on_taken),
      programs_end_(Descriptor::checked(open_pipe(0), "create an event descriptor")),
      own_end_(Descriptor::checked(open_both_ways(fd()), "create an event descriptor")) {}

bool EventPipe::empty() noexcept {
    catch_up();
    const std::lock_guard guard(mutex_);
    return events_.empty();
}

void EventPipe::push(void* event) {
    const std::lock_guard guard(mutex_);
    report_all_but(count_in_pipe());
    events_.push_back(event);
    fill();
}

void* EventPipe::wait() {
    catch_up();
    void* event = read_event(fd());
    if (event != nullptr) catch_up();
    return event;
}

void EventPipe::catch_up() noexcept {
    const std::lock_guard guard(mutex_);
    report_all_but(count_in_pipe());
    fill();
}

void EventPipe::withdraw(const void* event) noexcept {
    const std::lock_guard guard(mutex_);
    // One read takes them all, so that those which other threads have got are the oldest.
    std::array<void*, most_written> unread{};
    const long size = written_ != 0 ? direct_call(SYS_read, own_end_.get(), unread.data(), sizeof unread) : 0;
    report_all_but(size > 0 ? static_cast<std::size_t>(size) / sizeof event : 0);
    written_ = 0;
    std::erase(events_, event);
    fill();
}

void EventPipe::renew_after_fork() noexcept {
    renew_with_its_lock(mutex_, events_);
    written_ = 0;
    const Descriptor fresh(open_pipe(fcntl(fd(), F_GETFL) & O_NONBLOCK));
    if (fresh) direct_call(SYS_dup3, fresh.get(), fd(), O_CLOEXEC);
    own_end_ = Descriptor(fresh ? open_both_ways(fd()) : -1);
}

std::size_t EventPipe::count_in_pipe() const noexcept {
    int size = 0;
    if (written_ != 0 && ioctl(own_end_.get(), FIONREAD, &size) != 0) return written_;
    if (const std::size_t rest = static_cast<std::size_t>(size) % sizeof(void*); rest != 0) {
        explain(
            "a part of an event has been read from a completion channel, which Linux refuses. Read 8 bytes at a time");
        std::array<char, sizeof(void*)> dropped{};
        direct_call(SYS_read, own_end_.get(), dropped.data(), rest);
    }
    return static_cast<std::size_t>(size) / sizeof(void*);
}

void EventPipe::report_all_but(std::size_t unread) noexcept {
    for (; written_ > unread; --written_) {
        on_taken_(events_.front());
        events_.pop_front();
    }
}

// A direct call is no cancellation point.
void EventPipe::fill() noexcept {
    while (written_ < std::min(events_.size(), most_written) &&
           direct_call(SYS_write, own_end_.get(), &events_[written_], sizeof(void*)) > 0)
        ++written_;
}

}  // namespace anyverbs::nic
