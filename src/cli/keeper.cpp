#include "cli/keeper.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>
#include <string>

#include "cli/child.hpp"
#include "cli/descendants.hpp"
#include "cli/labelled_output.hpp"
#include "cli/stand_in.hpp"

namespace anyverbs::cli {
namespace {

using settings::host_name;
using settings::Lifetime;

constexpr std::uint64_t millisecond = 1'000'000;
constexpr std::uint64_t grace_ns = 2000 * millisecond;  // Between SIGTERM and SIGKILL.
constexpr int short_wait_ms = 10;
constexpr int longest_wait_ms = 60'000;
constexpr std::uint64_t orphan_watch_ns = 100 * millisecond;
constexpr int status_host_down = 255;  // As of ssh.

std::string describe_end(int status) {
    return WIFSIGNALED(status)
               ? "died of signal " + std::to_string(WTERMSIG(status)) + " (" + strsignal(WTERMSIG(status)) + ")"
               : "exited with status " + std::to_string(WEXITSTATUS(status));
}

class Keeper {
public:
    Keeper(const Job& job, Fabric& fabric) : job_(job), fabric_(fabric) {
        watch(signals_.number);
        watch(fabric.door());
        watch(fabric.bell(), EPOLLET);
    }
    Keeper(const Keeper&) = delete;
    Keeper& operator=(const Keeper&) = delete;
    ~Keeper() {
        for (const std::uint32_t id : rule_ids_) fabric_.lift(id);
    }

    // Gives a status as waitpid() does.
    int run(const std::function<int()>& become_program) {
        for (const settings::FaultRule& rule : job_.rules) rule_ids_.push_back(fabric_.set(rule, Lifetime::of_giver));
        for (unsigned i = 0; i < job_.host_count; ++i) start(job_.first_host + i, become_program);
        // Whoever is at the other end of a pipe must see the program close it.
        close(STDIN_FILENO);
        if (!job_.is_labelled) close(STDOUT_FILENO);
        for (int wait_ms = 0; !is_over(); wait_ms = end_what_must_end()) serve(wait_ms);
        const auto left = job_.is_labelled ? left_running([this](int wait_ms) { serve(wait_ms); }) : std::nullopt;
        output_.finish();
        sum_up(left);
        write_rest();
        if (const int error = output_.error(); error != 0 && error != EPIPE) {
            output_.say(std::string("cannot write the output: ") + std::strerror(error));
            write_rest();
            return W_EXITCODE(EXIT_FAILURE, 0);
        }
        // The death of a host is what the user has asked for, and is no failure while some other host does well.
        return failure_.value_or(dead_.size() == job_.host_count ? dead_.begin()->second : 0);
    }

private:
    // serve() looks at all of them, whichever is ready.
    void watch(int descriptor, std::uint32_t flags = 0) const {
        epoll_event event{.events = EPOLLIN | flags, .data = {}};
        checked(epoll_ctl(events_.number, EPOLL_CTL_ADD, descriptor, &event), "epoll_ctl");
    }

    void start(std::uint8_t host, const std::function<int()>& become_program) {
        if (const settings::SharedRule* killer = fabric_.rules().killer_of(host, now_ns())) {
            dead_[host] = W_EXITCODE(status_host_down, 0);
            return output_.say("nothing starts on " + host_name(host) + " until the fault rule '" + killer->text +
                               "' is lifted.");
        }
        std::map<int, OpenFile> pipes;
        for (const int target : {STDOUT_FILENO, STDERR_FILENO}) {
            if (job_.is_labelled) pipes[target] = output_.add(host_name(host) + ": ", target);
        }
        const pid_t program = parent_.start([&] {
            setenv("ANYVERBS_HOST", std::to_string(host).c_str(), 1);
            mark_descendants(host);
            for (const auto& [target, pipe] : pipes) dup2(pipe.number, target);
            if (host != job_.first_host) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
            return become_program();
        });
        programs_[program] = host;
        serve(0);
    }

    void serve(int wait_ms) {
        std::array awaited{pollfd{events_.number, POLLIN, 0}, output_.awaited()};
        poll(awaited.data(), awaited.size(), wait_ms);
        if (awaited[1].revents != 0) output_.advance();
        if (awaited[0].revents == 0) return;
        std::array<epoll_event, 3> ready{};
        epoll_wait(events_.number, ready.data(), ready.size(), 0);
        fabric_.answer();
        for (signalfd_siginfo signal{}; read(signals_.number, &signal, sizeof signal) > 0;) pass_on(signal);
        int status = 0;
        for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
            if (programs_.contains(child)) WIFSTOPPED(status) ? follow_stop(status) : on_ended(child, status);
        }
    }

    void pass_on(const signalfd_siginfo& signal) {
        const auto number = static_cast<int>(signal.ssi_signo);
        if (number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT) interruption_ = number;
        for (const auto& [program, host] : programs_) {
            if (must_pass_on(number, signal.ssi_code, static_cast<pid_t>(signal.ssi_pid), program))
                kill(program, number);
        }
    }

    void on_ended(pid_t program, int status) {
        const std::uint8_t host = programs_.extract(program).mapped();
        if (status == 0 || failure_) return;
        if (killed_[host] || fabric_.rules().killer_of(host, now_ns()) != nullptr) {
            dead_[host] = status;
            return output_.say(host_name(host) + " has died, as a fault rule says.");
        }
        failure_ = status;
        if (!job_.is_labelled) return;
        kill_at_ns_ = now_ns() + grace_ns;
        // A program is not to blame for what was done to us.
        if (output_.error() != 0 || (WIFSIGNALED(status) && WTERMSIG(status) == interruption_)) return;
        output_.say("the program on " + host_name(host) + " has " + describe_end(status) + "." +
                    (programs_.empty() ? "" : " Ending the others."));
    }

    // A run that has been told to end does not wait for ever for its reader.
    void write_rest() {
        for (std::uint64_t end_ns = now_ns() + grace_ns; !output_.is_written(); serve(short_wait_ms)) {
            if (interruption_ == 0) end_ns = now_ns() + grace_ns;
            if (now_ns() < end_ns) continue;
            failure_ = failure_.value_or(W_EXITCODE(0, interruption_));
            return;
        }
    }

    // Gives the time for which nothing more will have to be ended, unless the rules change.
    int end_what_must_end() {
        const std::uint64_t now = now_ns();
        std::uint64_t next = now + (fabric_.lift_orphans() ? orphan_watch_ns : longest_wait_ms * millisecond);
        const settings::SharedRules& rules = fabric_.rules();
        settings::HostSet down;
        for (std::uint8_t host = 0; !rules.all().empty() && host < settings::max_hosts; ++host) {
            down[host] = rules.killer_of(host, now) != nullptr;
            next = std::min(next, rules.next_change(host, now));
        }
        is_ending_ = false;
        if (kill_at_ns_ || down != swept_) {
            const bool is_late = kill_at_ns_ && now >= *kill_at_ns_;
            for (const auto& [pid, host] : living_descendants(programs_)) {
                const bool is_down = host && down[*host];
                if (is_down) killed_.set(*host);
                const bool is_doomed = is_down || kill_at_ns_;
                if (is_down || (is_doomed && is_late)) kill(pid, SIGKILL);
                if (is_doomed && !was_warned_) kill(pid, SIGTERM);
                is_ending_ |= is_doomed;
            }
            was_warned_ = kill_at_ns_.has_value();
            if (!is_ending_) swept_ = down;
        }
        return is_ending_ ? short_wait_ms : static_cast<int>((next - now + millisecond - 1) / millisecond);
    }

    [[nodiscard]] bool is_over() const { return programs_.empty() && !is_ending_ && (!kill_at_ns_ || was_warned_); }

    void sum_up(const std::optional<std::string>& left) {
        for (const std::uint32_t id : rule_ids_) {
            const settings::SharedRule* rule = fabric_.rules().find(id);
            if (rule != nullptr && rule->times_fired(now_ns()) == 0) output_.say(never_fired(*rule));
        }
        if (left) output_.say(*left + " What they print from now on is lost.");
    }

    const Job& job_;
    Fabric& fabric_;
    StandIn parent_;
    OpenFile signals_{
        static_cast<int>(checked(signalfd(-1, &parent_.signals(), SFD_CLOEXEC | SFD_NONBLOCK), "signalfd"))};
    OpenFile events_{static_cast<int>(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"))};
    std::vector<std::uint32_t> rule_ids_;
    std::map<pid_t, std::uint8_t> programs_;  // Those that have not ended, with their hosts.
    LabelledOutput output_;

    int interruption_ = 0;  // A signal that has told us to end.
    std::optional<int> failure_;
    std::map<std::uint8_t, int> dead_;  // The statuses of the programs whose hosts have died.
    settings::HostSet killed_;
    settings::HostSet swept_;  // The dead hosts on which nothing was left at the last look.
    std::optional<std::uint64_t> kill_at_ns_;
    bool was_warned_ = false;
    bool is_ending_ = false;  // Some process that must end has not.
};

}  // namespace

int run_job(const Job& job, Fabric& fabric, const std::function<int()>& become_program) {
    const int status = Keeper(job, fabric).run(become_program);
    return follow_end(status);
}

}  // namespace anyverbs::cli
