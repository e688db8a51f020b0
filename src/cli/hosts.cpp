#include "cli/hosts.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "cli/child.hpp"
#include "cli/descendants.hpp"
#include "cli/labelled_stream.hpp"
#include "cli/stand_in.hpp"

namespace anyverbs::cli {
namespace {

using settings::host_name;

constexpr std::uint64_t millisecond = 1'000'000;
constexpr std::uint64_t grace_ns = 2000 * millisecond;  // Between SIGTERM and SIGKILL.
constexpr int short_wait_ms = 10;
constexpr int longest_wait_ms = 60'000;

std::string describe_end(int status) {
    return WIFSIGNALED(status)
               ? "died of signal " + std::to_string(WTERMSIG(status)) + " (" + strsignal(WTERMSIG(status)) + ")"
               : "exited with status " + std::to_string(WEXITSTATUS(status));
}

class Keeper {
public:
    Keeper(const Job& job, Fabric& fabric) : job_(job), fabric_(fabric) {
        watch(signals_, nullptr);
        watch(fabric.door(), nullptr);
        watch(fabric.bell(), nullptr, EPOLLET);
    }
    Keeper(const Keeper&) = delete;
    Keeper& operator=(const Keeper&) = delete;
    ~Keeper() {
        for (const std::uint32_t id : rule_ids_) fabric_.lift(id);
        close(events_);
        close(signals_);
    }

    // Gives a status as waitpid() does.
    int run(const std::function<int()>& become_program) {
        for (const settings::FaultRule& rule : job_.rules) rule_ids_.push_back(fabric_.set(rule));
        for (unsigned i = 0; i < job_.host_count; ++i) start(job_.first_host + i, become_program);
        // Whoever is at the other end of a pipe must see the program close it.
        close(STDIN_FILENO);
        if (!job_.is_labelled) close(STDOUT_FILENO);
        for (int wait_ms = 0; !is_over(); wait_ms = end_what_must_end()) serve(wait_ms);
        for (LabelledStream& stream : streams_) stream.finish();
        report_unfired();
        // The death of a host is what the user has asked for, and is no failure while some other host does well.
        return failure_.value_or(dead_.size() == job_.host_count ? dead_.begin()->second : 0);
    }

private:
    void watch(int descriptor, LabelledStream* stream, std::uint32_t flags = 0) const {
        epoll_event event{.events = EPOLLIN | flags, .data = {.ptr = stream}};
        checked(epoll_ctl(events_, EPOLL_CTL_ADD, descriptor, &event), "epoll_ctl");
    }

    void start(std::uint8_t host, const std::function<int()>& become_program) {
        std::list<LabelledStream> own;
        for (const int target : {STDOUT_FILENO, STDERR_FILENO}) {
            if (job_.is_labelled) own.emplace_back(host_name(host) + ": ", target);
        }
        const pid_t program = parent_.start([&] {
            setenv("ANYVERBS_HOST", std::to_string(host).c_str(), 1);
            for (const LabelledStream& stream : own) stream.connect();
            if (host != job_.first_host) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
            return become_program();
        });
        programs_[program] = host;
        for (LabelledStream& stream : own) {
            stream.let_go_of_other_end();
            watch(stream.descriptor(), &stream);
        }
        streams_.splice(streams_.end(), own);
        serve(0);
    }

    void serve(int wait_ms) {
        std::array<epoll_event, 64> ready{};
        const int count = epoll_wait(events_, ready.data(), ready.size(), wait_ms);
        for (int i = 0; i < count; ++i) {
            if (auto* stream = static_cast<LabelledStream*>(ready[i].data.ptr)) stream->pump();
        }
        fabric_.answer();
        for (signalfd_siginfo signal{}; read(signals_, &signal, sizeof signal) > 0;) {
            const auto number = static_cast<int>(signal.ssi_signo);
            for (const auto& [program, host] : programs_) {
                if (must_pass_on(number, signal.ssi_code, static_cast<pid_t>(signal.ssi_pid), program))
                    kill(program, number);
            }
        }
        int status = 0;
        for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
            if (programs_.contains(child)) WIFSTOPPED(status) ? follow_stop(status) : on_ended(child, status);
        }
    }

    void on_ended(pid_t program, int status) {
        const std::uint8_t host = programs_.extract(program).mapped();
        if (status == 0 || failure_) return;
        for (LabelledStream& stream : streams_) stream.pump();  // Its last words come before ours.
        if (killed_[host] || fabric_.rules().killer_of(host, now_ns()) != nullptr) {
            dead_[host] = status;
            std::fprintf(stderr, "anyverbs: %s has died, as a fault rule says.\n", host_name(host).c_str());
            return;
        }
        failure_ = status;
        if (!job_.is_labelled) return;
        std::fprintf(stderr, "anyverbs: the program on %s has %s.%s\n", host_name(host).c_str(),
                     describe_end(status).c_str(), programs_.empty() ? "" : " Ending the others.");
        kill_at_ns_ = now_ns() + grace_ns;
    }

    // Gives the time for which nothing more will have to be ended, unless the rules change.
    int end_what_must_end() {
        const std::uint64_t now = now_ns();
        const settings::SharedRules& rules = fabric_.rules();
        std::uint64_t next = now + longest_wait_ms * millisecond;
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
                // What is on no host is a helper of ours, and ends by itself.
                const bool is_doomed = is_down || (kill_at_ns_ && host);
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

    void report_unfired() {
        for (const std::uint32_t id : rule_ids_) {
            const settings::SharedRule* rule = fabric_.rules().find(id);
            if (rule != nullptr && rule->times_fired(now_ns()) == 0)
                std::fprintf(stderr, "anyverbs: %s\n", never_fired(*rule).c_str());
        }
    }

    const Job& job_;
    Fabric& fabric_;
    StandIn parent_;
    int signals_ = static_cast<int>(checked(signalfd(-1, &parent_.signals(), SFD_CLOEXEC | SFD_NONBLOCK), "signalfd"));
    int events_ = static_cast<int>(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"));
    std::vector<std::uint32_t> rule_ids_;
    std::map<pid_t, std::uint8_t> programs_;  // Those that have not ended, with their hosts.
    std::list<LabelledStream> streams_;

    std::optional<int> failure_;
    std::map<std::uint8_t, int> dead_;  // The statuses of the programs whose hosts have died.
    settings::HostSet killed_;
    settings::HostSet swept_;  // The dead hosts on which nothing was left at the last look.
    std::optional<std::uint64_t> kill_at_ns_;
    bool was_warned_ = false;
    bool is_ending_ = false;  // Some process that must end has not.
};

}  // namespace

void take_equipment(settings::Settings& settings, const Fabric& fabric) {
    const auto equipment = fabric.equipment(settings.host);
    const auto offer = [&](const char* name, const std::string& text) {
        const settings::Option& option = settings::option(name);
        if (const char* chosen = std::getenv(option.variable); chosen != nullptr && *chosen != '\0') return;
        setenv(option.variable, text.c_str(), 1);
        option.parse(text, settings);
    };
    if (!equipment) return;
    std::string kinds;
    for (const settings::NicKind kind : equipment->nics()) kinds.append(kinds.empty() ? "" : ",").append(name_of(kind));
    offer("--nic", kinds);
    if (equipment->link == settings::LinkLayer::ethernet) offer("--link", "ethernet");
}

Job plan_job(settings::Settings& settings, unsigned host_count, const Fabric& fabric) {
    Job job{settings.host.value_or(0), std::max(host_count, 1U), host_count != 0};
    for (unsigned i = 0; i < job.host_count; ++i) fabric.equip(job.first_host + i, settings);
    if (job.is_labelled) setenv("ANYVERBS_HOSTS", std::to_string(host_count).c_str(), 1);
    std::string passed_on;
    for (const settings::FaultRule& rule : std::exchange(settings.faults, {})) {
        if (const auto shared = job.is_labelled ? rule : shared_form(rule, job.first_host)) {
            job.rules.push_back(*shared);
        } else {
            passed_on.append(settings.faults.emplace_back(rule).text).append(";");
        }
    }
    passed_on.empty() ? unsetenv("ANYVERBS_FAULT") : setenv("ANYVERBS_FAULT", passed_on.c_str(), 1);
    return job;
}

int run_job(const Job& job, Fabric& fabric, const std::function<int()>& become_program) {
    const int status = Keeper(job, fabric).run(become_program);
    return follow_end(status);
}

}  // namespace anyverbs::cli
