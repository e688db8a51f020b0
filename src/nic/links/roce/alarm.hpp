// A medium's alarm. The reactor's own timer is never put off, and this one often is.
#pragma once

#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <cstdint>
#include <functional>
#include <utility>

#include "nic/base/reactor.hpp"

namespace anyverbs::nic::roce {

class Alarm {
public:
    Alarm(Reactor& reactor, std::function<void()> ring)
        : ring_(std::move(ring)), watch_(reactor, timer_.get(), [this] {
              std::uint64_t times = 0;
              if (syscall(SYS_read, timer_.get(), &times, sizeof times) > 0) ring_();
          }) {}

    // Replaces the last time.
    void set(std::uint64_t time_ns) const noexcept {
        const itimerspec when{
            .it_value = {static_cast<time_t>(time_ns / 1'000'000'000), static_cast<long>(time_ns % 1'000'000'000)}};
        timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &when, nullptr);
    }

private:
    std::function<void()> ring_;
    Descriptor timer_ =
        Descriptor::checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "create a timer");
    Watch watch_;
};

}  // namespace anyverbs::nic::roce
