#include "cli/supervisor.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include "cli/child.hpp"
#include "cli/descendants.hpp"
#include "cli/stand_in.hpp"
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

void hand_up(const RunRecord& record, RunRecord& outer) {
    outer.processes += record.processes;
    outer.errors += record.errors;
    outer.advice += record.advice;
    outer.suppressed += record.suppressed;
    outer.liberties |= record.liberties;
    for (std::size_t i = 0; outer.rules_digest == record.rules_digest && i < record.fired.size(); ++i) {
        if (record.fired[i]) outer.fired[i] = true;
    }
}

void sum_up(std::span<const settings::FaultRule> rules, const RunRecord& record, bool is_inspected,
            const std::optional<std::string>& left) {
    if (left) {
        std::fprintf(stderr, "anyverbs: %s What they do from now on is not counted.\n", left->c_str());
    } else if (is_inspected && record.processes == 0) {
        std::fputs("anyverbs: no process of this run used the software NIC.\n", stderr);
    }
    for (std::size_t i = 0; i < rules.size(); ++i) {
        if (!record.fired[i]) std::fprintf(stderr, "anyverbs: %s\n", never_fired(rules[i]).c_str());
    }
    if (const std::uint64_t errors = record.errors, advice = record.advice; errors + advice != 0) {
        std::fprintf(stderr, "anyverbs: --check found %" PRIu64 " error%s, and gave %" PRIu64 " piece%s of advice.\n",
                     errors, errors == 1 ? "" : "s", advice, advice == 1 ? "" : "s");
    }
    if (record.suppressed != 0)
        std::fprintf(stderr, "anyverbs: %s.\n", settings::were_suppressed(record.suppressed).c_str());
}

// A process that fails prints its own, unless it is killed or calls _exit().
void print_held(const RunRecord& record) {
    record.held.for_each([](pid_t pid, std::string_view line) {
        std::fprintf(stderr, "anyverbs[%d]: possibly unrelated, before the run failed: %s\n", pid,
                     std::string(line).c_str());
    });
}

void tell_how_to_repeat(const settings::Settings& settings, bool uses_seed, const RunRecord& record) {
    if (settings.chaos != 0) {
        std::fprintf(stderr, "anyverbs: %s.\n", settings::after_failed_chaos(record.liberties, settings.seed).c_str());
    } else if (uses_seed) {
        std::fprintf(stderr, "anyverbs: to repeat the random choices of this run, use --seed %" PRIu64 "\n",
                     settings.seed);
    }
}

}  // namespace

int supervise(const settings::Settings& settings, bool uses_seed, const std::function<int()>& become_program) {
    RunRecord* outer = settings::map_run_record();
    RunRecord& record = share_record();
    record.rules_digest = digest_of(settings.faults);
    const StandIn parent;
    const pid_t program = parent.start(become_program);
    // Whoever is at the other end of a pipe must see the program close it.
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) close(stream);

    const int status = parent.await(program);
    const auto left = left_running([](int wait_ms) { usleep(1000 * wait_ms); });
    const bool never_started = WIFEXITED(status) && (WEXITSTATUS(status) | 1) == 127 && record.processes == 0;
    if (outer != nullptr) hand_up(record, *outer);
    if (status != 0) print_held(record);
    // Rules that an outer run has set may yet fire elsewhere in it.
    const bool owns_rules = outer == nullptr || outer->rules_digest != record.rules_digest;
    const bool is_inspected = settings.check || settings.chaos != 0 || !settings.faults.empty();
    if (!never_started)
        sum_up(std::span(settings.faults).first(owns_rules ? settings.faults.size() : 0), record, is_inspected, left);
    if (!never_started && (status != 0 || record.errors != 0)) tell_how_to_repeat(settings, uses_seed, record);
    return status == 0 && record.errors != 0 ? status_check_failed : follow_end(status);
}

}  // namespace anyverbs::cli
