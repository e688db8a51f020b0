#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

namespace anyverbs::cli {

struct Outcome {
    std::string failure;  // Empty on success.
    bool killed = false;  // By a seccomp filter.

    [[nodiscard]] bool ok() const { return failure.empty(); }
};

// Runs an experiment in a process of its own, so that a seccomp filter that kills is survived. The experiment fails by
// throwing. Its process stays alive until this object goes, so that another can use it as a peer.
class Child {
public:
    explicit Child(const std::function<void()>& experiment);
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;
    ~Child();

    [[nodiscard]] pid_t pid() const { return pid_; }
    [[nodiscard]] const Outcome& outcome() const { return outcome_; }

private:
    pid_t pid_;
    Outcome outcome_;
};

// Returns the result of a system call, or throws std::system_error if that is negative.
long checked(long result, const char* call);

}  // namespace anyverbs::cli
