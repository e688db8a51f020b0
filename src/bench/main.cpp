// `anyverbs bench`: brings the two sides together, on one host or on two.
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <anyverbs/connection.hpp>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <stdexcept>
#include <system_error>

#include "bench/line.hpp"
#include "bench/options.hpp"
#include "bench/report.hpp"
#include "bench/session.hpp"
#include "settings/settings.hpp"

namespace anyverbs::bench {
namespace {

constexpr std::chrono::seconds connect_time{20};
constexpr std::chrono::seconds listener_time{5};

void require(bool succeeded, const char* what) {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

// Threads that start later, the NIC's among them, inherit it.
void pin(const Options& options, std::size_t side) {
    if (options.cpus.empty()) return;
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(options.cpus[side], &set);
    require(sched_setaffinity(0, sizeof set, &set) == 0, "sched_setaffinity");
}

// A name that no device has is a mistake in the options, and not a failure.
Device open_device(const Options& options) {
    try {
        return Device::open(options.device);
    } catch (const Error& error) {
        if (options.device.empty() || error.call() != "Device::open") throw;
        throw std::invalid_argument(error.cause());
    }
}

void lead_and_print(const ProtectionDomain& domain, Line& line, const Options& options) {
    const std::vector<Result> results = lead(domain, line, options);
    if (std::ranges::none_of(results, &std::string::empty, &Result::skipped)) {
        throw std::runtime_error("nothing was measured: " + results.front().skipped);
    }
    const std::string text = (options.json ? as_json : as_table)(domain.device(), options, results);
    require(std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0, "cannot print the results");
}

// The target on this host. It prints nothing, and ends with its session or its line.
class Target {
public:
    explicit Target(const Options& options) {
        std::array<int, 2> ends{};
        require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0, "socketpair");
        line_ = line_over(ends[0]);
        const std::unique_ptr<Line> far_end = line_over(ends[1]);
        pid_ = fork();
        require(pid_ >= 0, "fork");
        if (pid_ == 0) serve(options, *far_end);
    }
    Target(const Target&) = delete;
    Target& operator=(const Target&) = delete;
    ~Target() {
        if (std::uncaught_exceptions() > 0) kill(pid_, SIGKILL);  // It may be stopped.
        waitpid(pid_, nullptr, 0);
    }

    Line& line() { return *line_; }

private:
    [[noreturn]] void serve(const Options& options, Line& line) {
        line_.reset();
        try {
            pin(options, 1);
            follow(ProtectionDomain(open_device(options)), line);
        } catch (const std::exception& failure) {
            line.tell_failure(failure.what());
        }
        _exit(EXIT_SUCCESS);
    }

    std::unique_ptr<Line> line_;
    pid_t pid_ = -1;
};

void on_one_host(const Options& options) {
    Target target(options);
    pin(options, 0);
    lead_and_print(ProtectionDomain(open_device(options)), target.line(), options);
}

Connection accept_one(const Options& options) {
    Listener listener = listen(options.host, options.port);
    std::fprintf(stderr, "Listening on %s\n", to_string(listener.local_address()).c_str());
    return listener.accept();
}

// The two ends are often started together.
Connection dial(const Options& options) {
    using Clock = std::chrono::steady_clock;
    for (const auto end = Clock::now() + listener_time;; usleep(50'000)) {
        try {
            return connect(options.host, options.port, connect_time);
        } catch (const Error& error) {
            if (error.code().value() != ECONNREFUSED || Clock::now() >= end) throw;
        }
    }
}

void between_hosts(const Options& options) {
    const bool listens = options.form == Options::Form::listen;
    Connection connection = listens ? accept_one(options) : dial(options);
    const ProtectionDomain domain = connection.domain();
    const std::unique_ptr<Line> line = line_over(std::move(connection));
    try {
        listens ? follow(domain, *line) : lead_and_print(domain, *line, options);
    } catch (const std::exception& failure) {
        line->tell_failure(failure.what());
        throw;
    }
}

}  // namespace
}  // namespace anyverbs::bench

int main(int argc, char** argv) {
    using namespace anyverbs::bench;
    try {
        if (const std::optional<Options> options = parse_options(argc, argv)) {
            options->form == Options::Form::one_host ? on_one_host(*options) : between_hosts(*options);
        }
        return EXIT_SUCCESS;
    } catch (const std::invalid_argument& mistake) {
        std::fprintf(stderr, "anyverbs bench: %s\nSee 'anyverbs bench --help'.\n", mistake.what());
        return anyverbs::settings::status_usage;
    } catch (const std::exception& failure) {
        std::fprintf(stderr, "anyverbs bench: %s\n", failure.what());
        return EXIT_FAILURE;
    }
}
