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

pid_t StandIn::fork_program() const {
    const pid_t parent = getpid();
    const auto program = static_cast<pid_t>(checked(fork(), "fork"));
    if (program != 0) return program;
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // SIGKILL cannot be passed on.
    if (getppid() != parent) _exit(EXIT_FAILURE);
    std::signal(SIGCHLD, on_child_);
    sigprocmask(SIG_SETMASK, &before_, nullptr);
    return 0;
}

pid_t StandIn::start(const std::function<int()>& become) const {
    if (const pid_t program = fork_program()) return program;
    try {
        _exit(become());
    } catch (const std::exception& failure) {
        std::fprintf(stderr, "anyverbs: %s\n", failure.what());
    }
    _exit(EXIT_FAILURE);
}

int StandIn::await(pid_t program) const {
    for (;;) {
        siginfo_t signal{};
        if (sigwaitinfo(&blocked_, &signal) < 0) continue;
        if (must_pass_on(signal.si_signo, signal.si_code, signal.si_pid, program)) kill(program, signal.si_signo);
        int status = 0;
        for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
            if (child != program) continue;
            if (!WIFSTOPPED(status)) return status;
            follow_stop(status);
        }
    }
}

void StandIn::leave_children_behind() {
    if (siginfo_t any{}; waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) != 0) return;
    const StandIn parent;
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    const pid_t rest = parent.fork_program();
    if (rest == 0) return;
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) close(stream);
    _exit(follow_end(parent.await(rest)));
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
