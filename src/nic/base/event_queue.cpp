#include "nic/base/event_queue.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "nic/base/libc_hooks.hpp"

namespace anyverbs::nic {

EventDescriptor::EventDescriptor()
    : file_(Descriptor::checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "create an event descriptor")) {}

void EventDescriptor::raise() noexcept {
    constexpr unsigned long set_ticks = _IOW('T', 0, std::uint64_t);  // TFD_IOC_SET_TICKS.
    ++last_number_;
    // Where the kernel lacks that, the timer expires a moment later.
    const itimerspec long_ago{.it_value = {0, 1}};
    if (ioctl(fd(), set_ticks, &last_number_) != 0) timerfd_settime(fd(), TFD_TIMER_ABSTIME, &long_ago, nullptr);
    is_raised_ = true;
}

void EventDescriptor::lower() noexcept {
    const itimerspec never{};
    if (std::exchange(is_raised_, false)) timerfd_settime(fd(), 0, &never, nullptr);
}

// Cancellation unwinds through this frame behind the back of ASan, which would leave its poison on the stack.
[[gnu::no_sanitize_address]] std::uint64_t EventDescriptor::wait() const {
    std::uint64_t ticks = 0;
    return read(fd(), &ticks, sizeof ticks) == sizeof ticks ? ticks : 0;
}

void EventDescriptor::settle(std::uint64_t waited_for, bool any_left) noexcept {
    if (waited_for == last_number_) is_raised_ = false;
    if (!any_left) return lower();
    if (!is_raised_ || waited_for == 1) raise();
}

void EventDescriptor::renew_after_fork() noexcept {
    const bool nonblocking = (fcntl(fd(), F_GETFL) & O_NONBLOCK) != 0;
    const Descriptor fresh(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | (nonblocking ? TFD_NONBLOCK : 0)));
    if (fresh) direct_call(SYS_dup3, fresh.get(), fd(), O_CLOEXEC);
}

}  // namespace anyverbs::nic
