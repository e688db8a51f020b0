#include "cli/collector.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/child.hpp"
#include "settings/collection.hpp"

namespace anyverbs::cli {
namespace {

using settings::CollectorMessage;
using settings::Counts;
using Kind = CollectorMessage::Kind;

constexpr int tick_ms = 200;

// The counts of another process, which stay readable after its death.
class SharedCounts {
public:
    SharedCounts(const OpenFile& file, const CollectorMessage& where)
        : site(where.site),
          workers_(file, where.workers_offset, sizeof(settings::AllWorkers)),
          visitors_(file, where.visitors_offset, sizeof(settings::Visitors)) {}

    [[nodiscard]] Counts read() const noexcept {
        if (workers_.start == nullptr) return {};
        return sum_of(*static_cast<const settings::AllWorkers*>(workers_.start),
                      static_cast<const settings::Visitors*>(visitors_.start));
    }

    const settings::SiteName site;

private:
    struct Part {
        Part(const OpenFile& file, std::uint64_t offset, std::size_t size) {
            struct stat status {};
            if (fstat(file.number, &status) != 0 || offset % settings::counts_apart != 0 ||
                std::cmp_less(status.st_size, size) || offset > status.st_size - size)
                return;
            const std::size_t slack = offset % static_cast<std::size_t>(getpagesize());
            length = slack + size;
            base = mmap(nullptr, length, PROT_READ, MAP_SHARED, file.number, static_cast<off_t>(offset - slack));
            if (base != MAP_FAILED) start = static_cast<const std::byte*>(base) + slack;
        }
        Part(const Part&) = delete;
        Part& operator=(const Part&) = delete;
        ~Part() {
            if (base != MAP_FAILED) munmap(base, length);
        }

        void* base = MAP_FAILED;
        std::size_t length = 0;
        const void* start = nullptr;  // Null if the file has no such part.
    };

    Part workers_;
    Part visitors_;
};

struct Client {
    OpenFile socket;                            // Empty once it has gone.
    std::optional<settings::Identity> process;  // While its line is due.
    bool is_new = false;                        // No line of it has been counted.
    std::optional<OpenFile> output;             // It holds nothing if we had no descriptor left.
    std::optional<SharedCounts> shared;
    Counts earlier{};  // In the files that it has had before.
    bool wants_total = false;
    std::optional<settings::SiteName> wants_ports;

    [[nodiscard]] Counts counts() const noexcept { return (shared ? shared->read() : Counts{}) += earlier; }
};

// The process that started the collector, whatever it has become.
struct Starter {
    pid_t pid = getpid();
    OpenFile handle{static_cast<int>(syscall(SYS_pidfd_open, pid, 0))};  // Old kernels and some containers have none.

    [[nodiscard]] bool has_ended() const noexcept {
        pollfd ended{handle.number, POLLIN, 0};
        return handle ? poll(&ended, 1, 0) > 0 : kill(pid, 0) != 0 && errno == ESRCH;
    }
};

class Collector {
public:
    Collector(OpenFile listener, OpenFile lifeline, Starter starter)
        : listener_(std::move(listener)), starter_(std::move(starter)) {
        clients_.emplace_back().socket = std::move(lifeline);
    }

    // It holds `errors` until the starter has ended.
    void serve(OpenFile errors) {
        answer(clients_.front(), {});
        while (starter_ || !clients_.empty()) {
            await_news();
            // What was so before we looked is then sure to be in the lines and the answers.
            const bool starter_has_ended = starter_ && starter_->has_ended();
            hear_all();
            answer_totals();
            if (!starter_has_ended) continue;
            starter_.reset();
            errors = OpenFile();
        }
    }

private:
    void await_news() const {
        std::vector<pollfd> awaited{{is_full_ ? -1 : listener_.number, POLLIN, 0},
                                    {starter_ ? starter_->handle.number : -1, POLLIN, 0}};
        for (const Client& client : clients_) awaited.push_back({client.socket.number, POLLIN, 0});
        poll(awaited.data(), awaited.size(), is_full_ || (starter_ && !starter_->handle) ? tick_ms : -1);
    }

    void hear_all() {
        while (OpenFile socket{accept4(listener_.number, nullptr, nullptr, SOCK_NONBLOCK)}) {
            if (own_peer(socket)) clients_.emplace_back().socket = std::move(socket);
        }
        is_full_ = errno != EAGAIN;
        for (Client& client : clients_) {
            while (client.socket && hear(client)) {
            }
        }
        std::erase_if(clients_, [](const Client& client) { return !client.socket; });
    }

    // False if it has nothing more to say for now.
    bool hear(Client& client) {
        CollectorMessage message;
        OpenFile file;
        const ssize_t length = receive_with_file(client.socket, &message, sizeof message, file);
        if (length < 0 && errno == EAGAIN) return false;
        if (length != sizeof message || message.format != CollectorMessage::expected_format) {
            write_line(client, client.counts());
            client.socket = OpenFile();
            return false;
        }
        if (message.kind <= Kind::finish) {
            client.process = message.sender;
            client.is_new = message.processes != 0;
        }
        switch (message.kind) {
            case Kind::output: client.output = std::move(file); break;
            case Kind::counts:
                retire_file(client);
                client.shared.emplace(file, message);
                break;
            case Kind::finish:
                // Without an answer, the process writes the line itself.
                if (write_line(client, message.counts)) answer(client, {.kind = Kind::finish});
                client.socket = OpenFile();
                break;
            case Kind::ports: client.wants_ports = message.site; break;
            case Kind::total: client.wants_total = true; break;
        }
        return true;
    }

    void retire_file(Client& client) {
        if (!client.shared) return;
        const Counts counts = client.shared->read();
        client.earlier += counts;
        ended_[client.shared->site] += counts;
        client.shared.reset();
    }

    // False if it wanted one, and we could not take its file.
    bool write_line(Client& client, const Counts& counts) {
        retire_file(client);
        if (!client.process) return true;
        total_ += counts;
        processes_ += client.is_new ? 1 : 0;
        if (!client.output) return true;
        const std::string line = counters_line(*client.process, counts, total_, processes_);
        return write(client.output->number, line.data(), line.size()) > 0;
    }

    // Whoever asks may have seen a process begin or end since we last looked at that.
    void answer_totals() {
        const auto asks = [](const Client& client) { return client.wants_total || client.wants_ports; };
        if (std::ranges::none_of(clients_, asks)) return;
        hear_all();
        for (Client& client : clients_) {
            if (std::exchange(client.wants_total, false)) answer(client, total());
            if (const auto site = std::exchange(client.wants_ports, std::nullopt)) answer(client, ports_of(*site));
        }
    }

    [[nodiscard]] CollectorMessage total() const {
        CollectorMessage sum{.kind = Kind::total, .processes = processes_, .counts = total_};
        for (const Client& client : clients_) {
            sum.counts += client.counts();
            sum.processes += client.is_new ? 1 : 0;
        }
        return sum;
    }

    [[nodiscard]] CollectorMessage ports_of(const settings::SiteName& site) const {
        CollectorMessage sum{.kind = Kind::ports};
        if (const auto ended = ended_.find(site); ended != ended_.end()) sum.counts = ended->second;
        for (const Client& client : clients_) {
            if (client.shared && client.shared->site == site) sum.counts += client.shared->read();
        }
        return sum;
    }

    static void answer(const Client& client, const CollectorMessage& message) {
        send(client.socket.number, &message, sizeof message, MSG_NOSIGNAL | MSG_DONTWAIT);
    }

    OpenFile listener_;
    std::optional<Starter> starter_;
    bool is_full_ = false;  // It cannot accept a connection, which would keep it spinning.
    std::list<Client> clients_;
    Counts total_{};  // Of the lines so far.
    std::uint64_t processes_ = 0;
    std::map<settings::SiteName, Counts> ended_;
};

bool is_same_file(int one, int other) {
    struct stat first {};
    struct stat second {};
    return fstat(one, &first) == 0 && fstat(other, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

void close_all_but(const std::vector<int>& kept) {
    std::vector<int> open{STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO};
    std::error_code unknown;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", unknown))
        open.push_back(std::stoi(entry.path().filename()));
    for (const int file : open) {
        if (std::ranges::count(kept, file) == 0) close(file);
    }
}

// Otherwise `pkill -f` of the program would find the collector too.
void take_own_name() {
    prctl(PR_SET_NAME, collector_name.data());
    std::ifstream file("/proc/self/cmdline");
    const std::string words(std::istreambuf_iterator<char>(file), {});
    if (words.empty() || std::strcmp(words.c_str(), program_invocation_name) != 0) return;
    std::memset(program_invocation_name, 0, words.size());
    collector_name.copy(program_invocation_name, words.size() - 1);
}

[[noreturn]] void collect(OpenFile listener, OpenFile lifeline, Starter starter) noexcept {
    try {
        setsid();
        take_own_name();
        for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
        // So whoever reads the program's errors to their end finds its line written, even if it was killed.
        std::vector<int> kept{listener.number, lifeline.number, starter.handle.number};
        const bool holds_errors = starter.handle && std::ranges::count(kept, STDERR_FILENO) == 0 &&
                                  !is_same_file(STDERR_FILENO, STDOUT_FILENO) &&
                                  !is_same_file(STDERR_FILENO, STDIN_FILENO);
        OpenFile errors(holds_errors ? STDERR_FILENO : -1);
        kept.push_back(errors.number);
        close_all_but(kept);
        std::error_code ignored;
        std::filesystem::current_path("/", ignored);
        raise_file_limit();
        Collector(std::move(listener), std::move(lifeline), std::move(starter)).serve(std::move(errors));
        _exit(EXIT_SUCCESS);
    } catch (const std::exception&) {  // The processes then write their own lines.
        _exit(EXIT_FAILURE);
    }
}

// True in the new process.
bool fork_unseen() {
    // An orphan would come back to such a process. But wait() passes over a child that sends no signal when it ends.
    if (int is_subreaper = 0; getpid() == 1 || (prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper) == 0 && is_subreaper != 0))
        return checked(syscall(SYS_clone, 0, 0, 0, 0, 0), "cannot start a process") == 0;
    const auto parent = static_cast<pid_t>(checked(fork(), "cannot start a process"));
    if (parent == 0) {
        const pid_t collector = fork();
        if (collector == 0) return true;
        _exit(collector < 0 ? errno : 0);
    }
    int status = 0;
    while (waitpid(parent, &status, 0) < 0 && errno == EINTR) {
    }
    errno = WEXITSTATUS(status);
    checked(-errno, "cannot start a process");
    return false;
}

}  // namespace

OpenFile start_collector(OpenFile listener) {
    std::array<int, 2> ends{};
    checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "cannot create a socket");
    OpenFile ours(ends[0]);
    OpenFile theirs(ends[1]);
    Starter starter;
    if (fork_unseen()) {
        collect(std::move(listener), std::move(theirs), std::move(starter));
    }
    theirs = OpenFile();
    // It says when it has left our session, where a signal to the program's group would reach it.
    CollectorMessage ready;
    while (recv(ours.number, &ready, sizeof ready, 0) < 0 && errno == EINTR) {
    }
    fcntl(ours.number, F_SETFD, 0);
    return ours;
}

}  // namespace anyverbs::cli
