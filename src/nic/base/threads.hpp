// The threads of this process, and of others.
#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "nic/base/system.hpp"

namespace anyverbs::nic {

struct Threads {
    int count = 0;  // Zero if /proc does not tell.
    bool main_has_ended = false;
};

Threads count_threads() noexcept;

// A thread that takes no signals, and is detached unless `joinable` is given. False if it could not be started.
bool start_passing_thread(void* (*body)(void*), void* argument, pthread_t* joinable = nullptr) noexcept;

enum class RunState : std::uint8_t { running, stopped, gone };

// Of a thread of any process. A debugger's stop counts, and where /proc does not tell, a thread that exists is running.
RunState state_of_thread(pid_t thread) noexcept;
struct ThreadPlace {
    std::uint64_t instruction;  // With which it will go on. Zero if /proc does not tell.
    bool is_outside_call;       // It is stopped, frozen or waiting for a page, and not in a system call.
};

// Of a thread of any process. Nothing if it is running, or could.
std::optional<ThreadPlace> place_of_thread(pid_t thread) noexcept;
// Whether any thread of the process is on a core, or waits for one.
bool has_runnable_thread(pid_t process) noexcept;
// The priority of the calling thread, or zero unless it is a real-time one.
int real_time_priority() noexcept;

// Spins at first, and then sleeps for longer and longer.
template <class Condition>
void wait_for(Condition condition) {
    constexpr int spins = 500;
    constexpr long longest_pause_ns = 5'000'000;
    for (int spin = 0; spin < spins; ++spin) {
        if (condition()) return;
        spin_pause();
    }
    for (long pause_ns = 20'000; !condition(); pause_ns = std::min(pause_ns * 3 / 2, longest_pause_ns))
        sleep_ns(pause_ns);
}

[[gnu::tls_model("initial-exec")]] inline constinit thread_local pid_t known_thread_id = 0;

// As gettid(), without a system call each time.
inline pid_t own_thread_id() noexcept {
    return rarely(known_thread_id == 0) ? known_thread_id = static_cast<pid_t>(syscall(SYS_gettid)) : known_thread_id;
}
// In the child of a fork.
inline void forget_thread_id() noexcept { known_thread_id = 0; }

}  // namespace anyverbs::nic
