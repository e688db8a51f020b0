#include "cli/supervisor.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <string>
#include <system_error>

#include "cli/child.hpp"
#include "settings/run_record.hpp"

namespace anyverbs::cli {
namespace {

using settings::RunRecord;

constexpr int status_check_failed = 66;

// The program inherits the descriptor. A process that has closed it, as ranks of MPI do, opens ours through /proc.
RunRecord& share_record() {
    const int file = static_cast<int>(checked(memfd_create("anyverbs-run", 0), "memfd_create"));
    checked(ftruncate(file, sizeof(RunRecord)), "ftruncate");
    void* memory = mmap(nullptr, sizeof(RunRecord), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    setenv(settings::run_record_variable, (std::to_string(getpid()) + "/fd/" + std::to_string(file)).c_str(), 1);
    return *new (memory) RunRecord;
}

// What the terminal sends reaches the program by itself. Job control is left to stop us both.
int await(pid_t program, const sigset_t& passed_on) {
    for (;;) {
        siginfo_t signal{};
        if (sigwaitinfo(&passed_on, &signal) < 0) continue;
        if (int status = 0; signal.si_signo == SIGCHLD) {
            if (waitpid(program, &status, WNOHANG) == program) return status;
        } else if (signal.si_code <= 0 && signal.si_pid != program) {
            kill(program, signal.si_signo);
        }
    }
}

void sum_up(const settings::Settings& settings, const RunRecord& record) {
    if (record.processes == 0) {
        std::fputs("anyverbs: no process of this run used the software NIC.\n", stderr);
    }
    for (std::size_t i = 0; i < settings.faults.size(); ++i) {
        if (!record.fired[i]) std::fprintf(stderr, "anyverbs: %s\n", never_fired(settings.faults[i]).c_str());
    }
    if (const std::uint64_t errors = record.errors, advice = record.advice; errors + advice != 0) {
        std::fprintf(stderr, "anyverbs: --check found %" PRIu64 " error%s, and gave %" PRIu64 " piece%s of advice.\n",
                     errors, errors == 1 ? "" : "s", advice, advice == 1 ? "" : "s");
    }
}

[[noreturn]] void die_of(int signal) {
    const rlimit no_core_dump{0, 0};  // It would replace the program's.
    setrlimit(RLIMIT_CORE, &no_core_dump);
    std::signal(signal, SIG_DFL);
    sigset_t fatal;
    sigemptyset(&fatal);
    sigaddset(&fatal, signal);
    sigprocmask(SIG_UNBLOCK, &fatal, nullptr);
    raise(signal);
    _exit(128 + signal);
}

}  // namespace

int supervise(const settings::Settings& settings, const std::function<int()>& become_program) {
    RunRecord& record = share_record();
    record.rules_digest = digest_of(settings.faults);
    sigset_t passed_on;
    sigset_t before;
    sigfillset(&passed_on);
    for (const int signal : {SIGTSTP, SIGTTIN, SIGTTOU}) sigdelset(&passed_on, signal);
    sigprocmask(SIG_BLOCK, &passed_on, &before);
    const auto on_child = std::signal(SIGCHLD, SIG_DFL);

    const pid_t supervisor = getpid();
    const auto program = static_cast<pid_t>(checked(fork(), "fork"));
    if (program == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);  // SIGKILL cannot be passed on.
        if (getppid() != supervisor) _exit(EXIT_FAILURE);
        std::signal(SIGCHLD, on_child);
        sigprocmask(SIG_SETMASK, &before, nullptr);
        _exit(become_program());
    }
    // Whoever is at the other end of a pipe must see the program close it.
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) close(stream);

    const int status = await(program, passed_on);
    const bool never_started = WIFEXITED(status) && (WEXITSTATUS(status) | 1) == 127 && record.processes == 0;
    if (!never_started) sum_up(settings, record);
    if (WIFSIGNALED(status)) die_of(WTERMSIG(status));
    return WEXITSTATUS(status) == 0 && record.errors != 0 ? status_check_failed : WEXITSTATUS(status);
}

}  // namespace anyverbs::cli
