#include "cli/child.hpp"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <system_error>

namespace anyverbs::cli {
namespace {

constexpr unsigned lifetime_s = 10;

// The report is the text of the failure with its terminator, so that even success is one byte long.
[[noreturn]] void perform(const std::function<void()>& experiment, int report_fd) {
    const rlimit no_core_dump{0, 0};
    setrlimit(RLIMIT_CORE, &no_core_dump);
    alarm(lifetime_s);
    std::string failure;
    try {
        experiment();
    } catch (const std::exception& error) {
        failure = error.what();
    }
    if (write(report_fd, failure.c_str(), failure.size() + 1) > 0) sleep(lifetime_s);
    _exit(EXIT_FAILURE);
}

Outcome cause_of_death(pid_t pid) {
    siginfo_t death{};
    waitid(P_PID, pid, &death, WEXITED | WNOWAIT);
    if (death.si_code != CLD_KILLED && death.si_code != CLD_DUMPED) return {"the probe ended without a report"};
    if (death.si_status == SIGSYS) return {"a seccomp filter kills the caller", true};
    return {std::string("the probe died: ") + strsignal(death.si_status)};
}

}  // namespace

long checked(long result, const char* call) {
    if (result < 0) throw std::system_error(errno, std::generic_category(), call);
    return result;
}

Child::Child(const std::function<void()>& experiment) {
    std::signal(SIGCHLD, SIG_DFL);  // If we inherited SIG_IGN, the cause of death would be lost.
    std::array<int, 2> ends{};
    checked(pipe(ends.data()), "pipe");
    pid_ = static_cast<pid_t>(checked(fork(), "fork"));
    if (pid_ == 0) perform(experiment, ends[1]);

    close(ends[1]);
    std::array<char, PIPE_BUF> report{};
    const bool reported = read(ends[0], report.data(), report.size() - 1) > 0;
    close(ends[0]);
    outcome_ = reported ? Outcome{report.data()} : cause_of_death(pid_);
}

Child::~Child() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
}

}  // namespace anyverbs::cli
