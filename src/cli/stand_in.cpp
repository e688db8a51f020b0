#include "cli/stand_in.hpp"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <exception>

#include "cli/child.hpp"

namespace anyverbs::cli {
namespace {

// Takes the signal's default action.
void suffer(int signal) {
    std::signal(signal, SIG_DFL);
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, signal);
    raise(signal);
    sigprocmask(SIG_UNBLOCK, &one, nullptr);
    sigprocmask(SIG_BLOCK, &one, nullptr);
}

}  // namespace

StandIn::StandIn() {
    sigfillset(&blocked_);
    sigprocmask(SIG_BLOCK, &blocked_, &before_);
    on_child_ = std::signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

pid_t StandIn::start(const std::function<int()>& become) const {
    const pid_t parent = getpid();
    const auto program = static_cast<pid_t>(checked(fork(), "fork"));
    if (program != 0) return program;
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // SIGKILL cannot be passed on.
    if (getppid() != parent) _exit(EXIT_FAILURE);
    std::signal(SIGCHLD, on_child_);
    sigprocmask(SIG_SETMASK, &before_, nullptr);
    try {
        _exit(become());
    } catch (const std::exception& failure) {
        std::fprintf(stderr, "anyverbs: %s\n", failure.what());
    }
    _exit(EXIT_FAILURE);
}

// What a terminal sends reaches the program by itself, except the hangup that goes only to a session's leader.
bool must_pass_on(int signal, int code, pid_t sender, pid_t program) {
    if (signal == SIGCHLD) return false;
    if (code <= 0) return sender != program && sender != getpid();
    return (signal == SIGHUP || signal == SIGCONT) && getsid(0) == getpid();
}

// A shell must see its job stop. But whoever sends SIGSTOP may continue only the program.
void follow_stop(int status) {
    if (WSTOPSIG(status) != SIGSTOP) suffer(WSTOPSIG(status));
}

int follow_end(int status) {
    if (!WIFSIGNALED(status)) return WEXITSTATUS(status);
    const rlimit no_core_dump{0, 0};  // It would replace the program's.
    setrlimit(RLIMIT_CORE, &no_core_dump);
    suffer(WTERMSIG(status));
    _exit(128 + WTERMSIG(status));
}

}  // namespace anyverbs::cli
