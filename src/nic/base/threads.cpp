#include "nic/base/threads.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>

#include "nic/base/explain.hpp"

namespace anyverbs::nic {

namespace {

// Empty if it cannot be read.
std::string_view read_text(const char* path, std::array<char, 512>& text) noexcept {
    const auto file = Descriptor::from_call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    return {text.data(),
            static_cast<std::size_t>(
                file ? std::max<long>(syscall(SYS_read, file.get(), text.data(), text.size() - 1), 0) : 0)};
}

// What follows the name in a `stat` file of /proc, or null.
const char* read_stat(const char* path, std::array<char, 512>& text) noexcept {
    return read_text(path, text).empty() ? nullptr : std::strrchr(text.data(), ')');
}

}  // namespace

bool start_passing_thread(void* (*body)(void*), void* argument, pthread_t* joinable) noexcept {
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread{};
    const bool started = pthread_create(joinable != nullptr ? joinable : &thread, nullptr, body, argument) == 0 &&
                         (joinable != nullptr || pthread_detach(thread) == 0);
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    return started;
}

Threads count_threads() noexcept {
    std::array<char, 512> text{};
    const char* fields = read_stat("/proc/self/stat", text);
    char state = 0;
    int count = 0;
    if (fields == nullptr ||
        std::sscanf(fields, ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %d", &state,
                    &count) != 2)
        return {};
    return {count, state == 'Z'};
}

RunState state_of_thread(pid_t thread) noexcept {
    std::array<char, 512> text{};
    const char* fields = read_stat(ShortText<64>().add("/proc/{0}/task/{0}/stat", thread).view().data(), text);
    if (fields == nullptr) return sched_getscheduler(thread) < 0 && errno == ESRCH ? RunState::gone : RunState::running;
    const char state = fields[2];
    if (state == 'Z' || state == 'X') return RunState::gone;
    return state == 'T' || state == 't' ? RunState::stopped : RunState::running;
}

std::optional<ThreadPlace> place_of_thread(pid_t thread) noexcept {
    std::array<char, 512> text{};
    const std::string_view line =
        read_text(ShortText<64>().add("/proc/{0}/task/{0}/syscall", thread).view().data(), text);
    if (line.starts_with("running")) return std::nullopt;
    return ThreadPlace{std::strtoull(&text[line.rfind(' ') + 1], nullptr, 16), line.starts_with("-1 ")};
}

bool has_runnable_thread(pid_t process) noexcept {
    const std::unique_ptr<DIR, int (*)(DIR*)> threads(
        opendir(ShortText<64>().add("/proc/{}/task", process).view().data()), closedir);
    while (const dirent* entry = threads ? readdir(threads.get()) : nullptr) {
        const std::string_view name = &entry->d_name[0];
        std::array<char, 512> text{};
        const char* fields =
            name.starts_with('.')
                ? nullptr
                : read_stat(ShortText<64>().add("/proc/{}/task/{}/stat", process, name).view().data(), text);
        if (fields != nullptr && fields[2] == 'R') return true;
    }
    return false;
}

int real_time_priority() noexcept {
    sched_param rank{};
    return sched_getparam(0, &rank) == 0 ? rank.sched_priority : 0;
}

}  // namespace anyverbs::nic
