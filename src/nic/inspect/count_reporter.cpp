#include "nic/inspect/count_reporter.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <string_view>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic {
namespace {

using settings::CollectorMessage;
using Kind = CollectorMessage::Kind;

constexpr std::uint64_t second_ns = 1'000'000'000;
constexpr std::uint64_t patience_ns = 5 * second_ns;

// The kernel limits the descriptors that a user has in flight, and many processes may start at once.
bool send_file(const Descriptor& socket, const CollectorMessage& message, const Descriptor& file) noexcept {
    for (const std::uint64_t deadline = now_ns() + second_ns;; sleep_ns(1'000'000)) {
        if (send_message(socket, &message, sizeof message, {file.get()})) return true;
        if (errno != ETOOMANYREFS || now_ns() > deadline) return false;
    }
}

// False if the collector has gone. One that is only slow will write the line when it goes on.
bool finish(const Descriptor& socket, const CollectorMessage& message, std::uint64_t deadline_ns) noexcept {
    if (!send_message(socket, &message, sizeof message)) return false;
    if (!await_message(socket, deadline_ns)) return true;
    CollectorMessage answer;
    return receive_message(socket, &answer, sizeof answer) == Received::message;
}

}  // namespace

bool await_message(const Descriptor& socket, std::uint64_t deadline_ns) noexcept {
    for (;;) {
        const std::uint64_t left = deadline_ns - std::min(deadline_ns, now_ns());
        timespec time{static_cast<time_t>(left / second_ns), static_cast<long>(left % second_ns)};
        pollfd awaited{.fd = socket.get(), .events = POLLIN, .revents = 0};
        const long ready = syscall(SYS_ppoll, &awaited, 1, &time, nullptr, 0);
        if (ready >= 0 || errno != EINTR) return ready > 0;
    }
}

CollectorMessage CountReporter::message(Kind kind) const noexcept {
    CollectorMessage made{.kind = kind,
                          .sender = {.pid = getpid(), .host = core_.settings.host ? *core_.settings.host : -1}};
    std::string_view(program_invocation_short_name).copy(made.sender.program.data(), made.sender.program.size());
    made.processes = has_reported_ ? 0 : 1;
    return made;
}

Descriptor CountReporter::open_output() const {
    const std::string& path = core_.settings.counters;
    const long file =
        syscall(SYS_openat, AT_FDCWD, path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666);
    return Descriptor::checked(static_cast<int>(file), ("append counters to " + path).c_str());
}

// The line is left to the run that named its file, whose total it must have. A process that names its own has the
// innermost.
void CountReporter::connect() {
    if (!connections_.empty()) return;
    const std::uint64_t output = settings::digest_of_output(core_.settings.counters);
    std::size_t writer = SIZE_MAX;
    for (const settings::CollectorName& name : collectors_) {
        Descriptor socket = Rendezvous("").connect(fmt::format("{}{}", settings::collector_folder, name.id));
        if (!socket) continue;
        if (name.output == output) writer = std::min(writer, connections_.size());
        connections_.push_back({name.id, std::move(socket), false});
    }
    if (connections_.empty() || core_.settings.counters.empty()) return;
    Connection& chosen = connections_[std::min(writer, connections_.size() - 1)];
    try {
        chosen.writes_line = send_file(chosen.socket, message(Kind::output), open_output());
    } catch (const Refusal&) {  // report() tries again, and then says why.
    }
}

void CountReporter::on_start() noexcept {
    keeper_of_ports_ = 0;
    try {
        connect();
        const auto& place = core_.counters.place();
        if (!place) return;
        CollectorMessage counts = message(Kind::counts);
        counts.workers_offset = place->offset;
        counts.visitors_offset = place->visitors_offset;
        counts.site = settings::site_name(core_.settings.site());
        for (const Connection& connection : connections_) {
            if (!send_file(connection.socket, counts, *place->file) || keeper_of_ports_ != 0) continue;
            keeper_of_ports_ = connection.id;
            counts.site = {};
        }
    } catch (const std::exception& error) {
        explain("the counts of this process will be lost if it is killed: {}", error.what());
    }
}

void CountReporter::report() noexcept {
    CollectorMessage last = message(Kind::finish);
    last.counts = core_.counters.sum();
    core_.counters.clear();
    try {
        connect();
    } catch (const std::exception& error) {
        explain("the counts of this process are missing from the total of the run: {}", error.what());
    }
    bool is_written = core_.settings.counters.empty();
    const std::uint64_t deadline = now_ns() + patience_ns;
    for (const Connection& connection : connections_)
        is_written |= finish(connection.socket, last, deadline) && connection.writes_line;
    connections_.clear();
    has_reported_ = true;
    if (is_written) return;
    try {
        const std::string line = counters_line(last.sender, last.counts, last.counts, 1);
        write_bytes(open_output().get(), line.data(), line.size());
    } catch (const std::exception& error) {
        warn("{}", error.what());
    }
}

void CountReporter::after_fork_child() noexcept {
    connections_.clear();
    has_reported_ = false;
    core_.counters.clear();
}

}  // namespace anyverbs::nic
