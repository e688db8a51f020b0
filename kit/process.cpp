#include "kit/process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <memory>
#include <system_error>
#include <thread>

namespace anyverbs::kit {
namespace {

constexpr std::size_t most_output = 1 << 20;

std::atomic<bool> interrupted{false};

std::vector<char*> pointers_to(const Words& words) {
    std::vector<char*> pointers;
    for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
    return pointers;
}

// In a process group of its own.
pid_t spawn(const Command& command, int output) {
    std::vector<char*> words = pointers_to(command.words);
    words.push_back(nullptr);
    std::vector<char*> variables = pointers_to(command.variables);
    for (char** inherited = environ; *inherited != nullptr; ++inherited) variables.push_back(*inherited);
    variables.push_back(nullptr);

    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) posix_spawn_file_actions_adddup2(&actions, output, stream);
    pid_t child = 0;
    const int error = posix_spawn(&child, words[0], &actions, &attributes, words.data(), variables.data());
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start " + command.words[0]);
    return child;
}

// It stays a zombie, so that its number still names its group.
bool has_ended(pid_t child) {
    siginfo_t info{};
    return waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

}  // namespace

Exit run(const Command& command, Clock::time_point deadline) {
    const std::unique_ptr<FILE, int (*)(FILE*)> file(fdopen(memfd_create("output", MFD_CLOEXEC), "a+"), std::fclose);
    if (!file) throw std::system_error(errno, std::generic_category(), "cannot make a file for a program's output");
    const pid_t child = spawn(command, fileno(file.get()));
    while (!has_ended(child) && Clock::now() < deadline && !interrupted)
        std::this_thread::sleep_for(std::chrono::milliseconds(5));

    Exit exit;
    const bool ended = has_ended(child);
    kill(-child, SIGKILL);
    // One that is stuck in a driver may never end, so it is not waited for.
    if (ended) waitpid(child, &exit.status.emplace(), 0);
    exit.output.resize(most_output);
    exit.output.resize(std::max<ssize_t>(pread(fileno(file.get()), exit.output.data(), most_output, 0), 0));
    exit.output.shrink_to_fit();
    return exit;
}

void catch_interruptions() {
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) std::signal(number, [](int /*number*/) { interrupted = true; });
}

bool is_interrupted() { return interrupted; }

}  // namespace anyverbs::kit
