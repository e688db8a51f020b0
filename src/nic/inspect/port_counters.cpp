// Asks the collectors, which also know of processes that are stopped or have ended, and the processes that have none.
#include "nic/inspect/port_counters.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <set>
#include <string>
#include <string_view>

#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/base/threads.hpp"
#include "nic/inspect/count_reporter.hpp"
#include "nic/objects/registry.hpp"
#include "settings/status_record.hpp"

namespace anyverbs::nic {
namespace {

using settings::CollectorMessage;

constexpr std::uint64_t patience_ns = 1'000'000'000;  // For all the processes together.
constexpr std::uint64_t least_patience_ns = 20'000'000;

// Not through libc, whose file functions may be our caller.
std::string list_sockets() {
    const Descriptor file(static_cast<int>(syscall(SYS_openat, AT_FDCWD, "/proc/net/unix", O_RDONLY | O_CLOEXEC)));
    std::string text;
    std::array<char, 4096> part{};
    for (long length = 0; file && (length = syscall(SYS_read, file.get(), part.data(), part.size())) > 0;)
        text.append(part.data(), static_cast<std::size_t>(length));
    return text;
}

std::set<std::uint64_t> numbers_in(std::string_view sockets, std::string_view site, std::string_view folder) {
    const std::string prefix = fmt::format(" @anyverbs/{}/{}/{}", first_user(), site, folder);
    std::set<std::uint64_t> numbers;
    for (std::size_t start = 0; (start = sockets.find(prefix)) != std::string_view::npos;) {
        sockets.remove_prefix(start + prefix.size());
        if (std::uint64_t number = 0;
            std::from_chars(sockets.data(), sockets.data() + sockets.size(), number).ec == std::errc{})
            numbers.insert(number);
    }
    return numbers;
}

// Empty if its backlog is full, or it has gone.
Descriptor dial(std::string_view site, std::string_view folder, std::uint64_t number) {
    try {
        return Rendezvous(site).connect(fmt::format("{}{}", folder, number));
    } catch (const Refusal&) {
        return {};
    }
}

bool await_answer(const Descriptor& socket, std::uint64_t deadline_ns) noexcept {
    const pid_t pid = peer_pid(socket);
    if (pid != 0 && state_of_thread(pid) == RunState::stopped) return false;
    return await_message(socket, std::max(deadline_ns, now_ns() + least_patience_ns));
}

// As on a wire, a read or an atomic is one packet one way, and its data comes back. Acknowledgements are left out.
void add(PortCounters& sum, const settings::PortCounts& port) noexcept {
    for (const settings::Flow& flow : {port.pushed, port.served.read}) {
        sum.sent_bytes += flow.bytes;
        sum.sent_packets += flow.messages + flow.further_packets;
    }
    for (const settings::Flow& flow : {port.received, port.fetched, port.served.written}) {
        sum.received_bytes += flow.bytes;
        sum.received_packets += flow.messages + flow.further_packets;
    }
    sum.sent_packets += port.fetched.messages;
    sum.received_packets += port.served.read.messages;
}

}  // namespace

PortCounters port_counters(Registry& registry, const Device& device) {
    const std::string site = [&] {
        const Guard guard(registry.core.control);
        return registry.core.settings.site();
    }();
    const std::string sockets = list_sockets();
    const std::uint64_t deadline = now_ns() + patience_ns;
    PortCounters sum;

    std::set<std::uint64_t> answered;
    for (const std::uint64_t id : numbers_in(sockets, "", settings::collector_folder)) {
        const Descriptor socket = dial("", settings::collector_folder, id);
        CollectorMessage message{.kind = CollectorMessage::Kind::ports, .site = settings::site_name(site)};
        if (!socket || !send_message(socket, &message, sizeof message) || !await_answer(socket, deadline) ||
            receive_message(socket, &message, sizeof message) != Received::message)
            continue;
        add(sum, message.counts.ports[device.index()]);
        answered.insert(id);
    }

    for (const std::uint64_t node : numbers_in(sockets, site, settings::status_folder)) {
        const Descriptor socket = dial(site, settings::status_folder, node);
        std::uint64_t format = 0;
        std::array<Descriptor, 1> file;
        if (!socket || !await_answer(socket, deadline) ||
            receive_message(socket, &format, sizeof format, file) != Received::message ||
            format != settings::status_format)
            continue;
        settings::ProcessStatus status{};
        if (syscall(SYS_pread64, file[0].get(), &status, sizeof status, 0) == sizeof status &&
            !answered.contains(status.collector))
            add(sum, status.ports[device.index()]);
    }
    return sum;
}

}  // namespace anyverbs::nic
