// For a command that stays as the parent of programs, and must look to its own parent as if it were them.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>

#include "cli/descendants.hpp"

namespace anyverbs::cli {

class StandIn {
public:
    // Blocks all signals, and adopts the orphans of its programs.
    StandIn();

    [[nodiscard]] const sigset_t& signals() const { return blocked_; }
    [[nodiscard]] const Descendants& descendants() const { return descendants_; }
    // `become` returns only if the program cannot be started. The program does not outlive this process.
    pid_t start(const std::function<int()>& become) const;

private:
    Descendants descendants_;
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
