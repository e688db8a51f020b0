#include "support/processes.hpp"

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

int failures_so_far() {
    const testing::TestResult& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
    int failures = 0;
    for (int i = 0; i < result.total_part_count(); ++i) {
        failures += result.GetTestPartResult(i).failed() ? 1 : 0;
    }
    return failures;
}

[[noreturn]] void play(const Part& part, Host host, Channel channel) {
    const int inherited = failures_so_far();
    try {
        if (host == Host::other && has_two_hosts()) {
            move_to_other_host();
        }
        part(channel);
    } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
    }
    // Not _exit: the sanitizers give their verdict in exit handlers.
    std::exit(failures_so_far() > inherited ? EXIT_FAILURE : EXIT_SUCCESS);
}

}  // namespace

std::string chosen_device() {
    const char* name = secure_getenv("TEST_DEVICE");
    return name != nullptr ? name : "";
}

Descriptor::~Descriptor() {
    if (number_ >= 0) {
        close(number_);
    }
}

std::pair<Channel, Channel> Channel::pair() {
    std::array<int, 2> ends{};
    must(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()));
    return {Channel(ends[0]), Channel(ends[1])};
}

bool Channel::has_news() const { return readable_within({}, socket_.get()); }

void Channel::put(const void* data, std::size_t size, Here here) {
    if (send(socket_.get(), data, size, MSG_NOSIGNAL) != static_cast<ssize_t>(size)) {
        give_up("the other process has gone", here);
    }
}

void Channel::get(void* data, std::size_t size, Here here) {
    // Longer than the other side waits, so that the side that is stuck reports first.
    if (!readable_within(2 * patience(), socket_.get())) {
        give_up("the other process is silent", here);
    }
    const ssize_t got = recv(socket_.get(), data, size, MSG_TRUNC);
    if (got != static_cast<ssize_t>(size)) {
        give_up(got <= 0 ? "the other process has gone" : "the processes are out of step", here);
    }
}

Child::Child(Host host, const Part& part) {
    auto [ours, theirs] = Channel::pair();
    must(std::fflush(nullptr));
    pid_ = fork();
    if (pid_ < 0) {
        give_up("fork failed");
    }
    if (pid_ == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        ours = Channel();
        play(part, host, std::move(theirs));
    }
    channel_ = std::move(ours);
}

Child::~Child() {
    if (std::uncaught_exceptions() > 0) {
        kill();
    }
    join();
}

void Child::join(std::chrono::milliseconds limit) {
    if (pid_ == 0) {
        return;
    }
    int status = 0;
    if (!happens_within(limit, [&] { return waitpid(pid_, &status, WNOHANG) == pid_; })) {
        ADD_FAILURE() << "process " << pid_ << " hangs";
        kill();
    } else if (WIFSIGNALED(status)) {
        ADD_FAILURE() << "process " << pid_ << " died of signal " << WTERMSIG(status);
    } else if (WEXITSTATUS(status) != 0) {
        ADD_FAILURE() << "process " << pid_ << " failed with status " << WEXITSTATUS(status);
    }
    pid_ = 0;
}

void Child::kill() {
    if (pid_ != 0) {
        ::kill(pid_, SIGKILL);
        waitpid(std::exchange(pid_, 0), nullptr, 0);
    }
}

void Child::stop() const {
    must(::kill(pid_, SIGSTOP));
    siginfo_t change{};
    must(waitid(P_PID, static_cast<id_t>(pid_), &change, WSTOPPED | WEXITED | WNOWAIT));
}

void Child::resume() const { must(::kill(pid_, SIGCONT)); }

void in_two_processes(const Part& first, const Part& second) {
    auto ends = Channel::pair();
    // Each end stays open in one process only, so that a death is seen at once.
    const Child one([&](Channel&) {
        ends.second = Channel();
        first(ends.first);
    });
    ends.first = Channel();
    const Child other(Host::same, [&](Channel&) { second(ends.second); });
    ends.second = Channel();
}

void in_a_process(const std::function<void()>& part) {
    const Child child(Host::same, [&](Channel&) { part(); });
}

}  // namespace anyverbs::test
