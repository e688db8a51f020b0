// What the benchmark programs share: errors, arguments, memory, child processes and output.
#pragma once

#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace anyverbs::bench {

inline void require(bool succeeded, const char* call) {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

inline std::size_t parse_number(std::string_view text, std::size_t least, std::size_t most) {
    std::size_t value = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc{} || end != text.end() || value < least || value > most) {
        throw std::invalid_argument("'" + std::string(text) + "' is not a whole number from " + std::to_string(least) +
                                    " to " + std::to_string(most));
    }
    return value;
}

// One "name value" line, which is what the Python side reads.
inline void report(const char* name, double value) {
    std::printf("%s %.6f\n", name, value);
    std::fflush(stdout);
}

// The calling thread, and those that it starts later.
inline void pin(std::size_t cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    require(sched_setaffinity(0, sizeof set, &set) == 0, "sched_setaffinity");
}

template <typename Work>
double seconds_of(const Work& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> samples) {
    const auto middle = samples.begin() + std::ssize(samples) / 2;
    std::nth_element(samples.begin(), middle, samples.end());
    return *middle;
}

// Runs `body` and gives an exit status, after printing what it threw.
inline int exit_status_of(const std::function<void()>& body) noexcept {
    try {
        body();
        return 0;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s: %s\n", program_invocation_short_name, error.what());
        return 1;
    }
}

// Zeroed, resident pages. With MAP_SHARED, children forked later see the same memory.
template <typename T>
class Pages {
public:
    Pages(std::size_t count, int sharing) {
        void* start =
            mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        require(start != MAP_FAILED, "mmap");
        items_ = {static_cast<T*>(start), count};
    }
    Pages(const Pages&) = delete;
    Pages& operator=(const Pages&) = delete;
    ~Pages() { munmap(items_.data(), items_.size_bytes()); }

    T& operator[](std::size_t index) const { return items_[index]; }
    [[nodiscard]] T* data() const { return items_.data(); }
    [[nodiscard]] std::size_t bytes() const { return items_.size_bytes(); }

private:
    std::span<T> items_;
};

// Forked processes, which end with this object or with their parent.
class Children {
public:
    Children() = default;
    Children(const Children&) = delete;
    Children& operator=(const Children&) = delete;
    ~Children() {
        for (const pid_t pid : running_) kill(pid, SIGKILL);
        for (const pid_t pid : running_) waitpid(pid, nullptr, 0);
    }

    pid_t start(const std::function<void()>& body) {
        const pid_t pid = fork();
        require(pid >= 0, "fork");
        if (pid == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            _exit(exit_status_of(body));
        }
        running_.push_back(pid);
        return pid;
    }

    // Throws at the first failure, because the others may be waiting for that child.
    void join() {
        while (!running_.empty()) {
            int status = 0;
            const pid_t pid = wait(&status);
            require(pid > 0, "wait");
            std::erase(running_, pid);
            if (status != 0) throw std::runtime_error("a child ended with wait status " + std::to_string(status));
        }
    }

private:
    std::vector<pid_t> running_;
};

}  // namespace anyverbs::bench
