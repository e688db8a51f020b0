// For a command that stays as the parent of programs, and must look to its own parent as if it were them.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>

namespace anyverbs::cli {

class StandIn {
public:
    // Blocks all signals, and adopts the orphans of its programs.
    StandIn();

    [[nodiscard]] const sigset_t& signals() const { return blocked_; }
    // `become` returns only if the program cannot be started. The program does not outlive this process.
    pid_t start(const std::function<int()>& become) const;
    // Passes signals on until the program ends, and gives its status as waitpid() does.
    [[nodiscard]] int await(pid_t program) const;

    // A shell's children become ours in `server & exec anyverbs run`, and must not be taken for part of the job. If
    // there are any, this returns in a new process that has none, and the old one stands in for that.
    static void leave_children_behind();

private:
    [[nodiscard]] pid_t fork_program() const;

    sigset_t blocked_{};
    sigset_t before_{};
    void (*on_child_)(int);
};

// `code` and `sender` are as in a siginfo_t.
bool must_pass_on(int signal, int code, pid_t sender, pid_t program);
// For a status from waitpid() that says a program has stopped.
void follow_stop(int status);
// Dies of the same signal, or returns the exit status.
int follow_end(int status);

}  // namespace anyverbs::cli
