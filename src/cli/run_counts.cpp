#include "cli/run_counts.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "cli/collector.hpp"
#include "cli/text.hpp"
#include "settings/collection.hpp"

namespace anyverbs::cli {
namespace {

using settings::CollectorMessage;
using settings::CollectorName;

constexpr int status_too_little_traffic = 67;
constexpr int patience_ms = 30'000;

// Those with which libraries choose between the NIC and their other transports. A star stands for any ending.
constexpr std::array<std::string_view, 15> usual_causes{"UCX_TLS",           "UCX_NET_DEVICES",
                                                        "FI_PROVIDER",       "FI_EFA_ENABLE_SHM_TRANSFER",
                                                        "MPIR_CVAR_NOLOCAL", "MPIR_CVAR_CH4_NETMOD",
                                                        "I_MPI_FABRICS",     "OMPI_MCA_pml",
                                                        "OMPI_MCA_btl",      "NCCL_NET",
                                                        "NCCL_IB_*",         "NCCL_P2P_DISABLE",
                                                        "NCCL_SHM_DISABLE",  "GLOO_DEVICE_TRANSPORT",
                                                        "MC_FORCE_TCP"};

std::string socket_of(const CollectorName& collector) {
    return fmt::format("/{}{}", settings::collector_folder, collector.id);
}

bool is_served_by_outer_run(const std::vector<CollectorName>& outer, std::uint64_t output) {
    return std::ranges::any_of(outer, [output](const CollectorName& collector) {
        return collector.output == output && connect_to(open_socket(), socket_of(collector));
    });
}

std::optional<CollectorMessage> ask_total(const OpenFile& collector) {
    CollectorMessage message{.kind = CollectorMessage::Kind::total};
    if (send(collector.number, &message, sizeof message, MSG_NOSIGNAL) < 0) return std::nullopt;
    pollfd answer{collector.number, POLLIN, 0};
    while (poll(&answer, 1, patience_ms) < 0 && errno == EINTR) {
    }
    if (recv(collector.number, &message, sizeof message, MSG_DONTWAIT) != sizeof message) return std::nullopt;
    return message;
}

// A message within the run is counted at both its ends, and one that leaves or enters the run at only one.
std::uint64_t bytes_moved(const settings::Counts& counts) {
    return std::max(counts.requests().bytes - counts.local.bytes, counts.receives().bytes + counts.served().bytes);
}

std::string size_in_words(std::uint64_t bytes) {
    if (bytes < 1024) return fmt::format("{} byte{}", bytes, bytes == 1 ? "" : "s");
    auto value = static_cast<double>(bytes) / 1024;
    std::string_view units = "KMGT";
    for (; value >= 1024 && units.size() > 1; value /= 1024) units.remove_prefix(1);
    return fmt::format("{} bytes ({:.4g} {}iB)", bytes, value, units.front());
}

void print_usual_causes() {
    std::string set;
    std::string others;
    const auto append = [](std::string& list, std::string_view item) {
        list.append(list.empty() ? "" : ", ").append(item);
    };
    for (const std::string_view name : usual_causes) {
        const std::string start =
            name.ends_with('*') ? std::string(name.substr(0, name.size() - 1)) : std::string(name) + "=";
        const std::size_t before = set.size();
        for (char** entry = environ; *entry != nullptr; ++entry) {
            if (std::string_view(*entry).starts_with(start)) append(set, printable(*entry));
        }
        if (set.size() == before) append(others, name);
    }
    if (!set.empty()) fmt::print(stderr, "anyverbs: these variables are set, and choose a transport: {}\n", set);
    if (!others.empty())
        fmt::print(stderr, "anyverbs: {} that usually decide whether a library uses the NIC: {}\n",
                   set.empty() ? "the variables" : "others", others);
}

}  // namespace

std::uint64_t required_traffic() {
    const char* text = std::getenv(settings::option("--require-traffic").variable);
    return text != nullptr && *text != '\0' ? settings::parse_required_traffic(text) : 0;
}

RunCounts::RunCounts(const settings::Settings& settings)
    : required_bytes_(required_traffic()), has_hosts_(settings.host.has_value()) {
    unsetenv(settings::option("--require-traffic").variable);

    if (!needs_verdict() && settings.counters.empty()) return;
    try {
        std::vector<CollectorName> collectors = settings::collectors_in_environment();
        const std::uint64_t output = settings::digest_of_output(settings.counters);
        if (!needs_verdict() && is_served_by_outer_run(collectors, output)) return;
        std::random_device random;
        collectors.push_back({std::uint64_t{random()} << 32 | random() | 1, output});
        OpenFile listener = open_socket();
        if (!listen_at(listener, socket_of(collectors.back())))
            throw std::system_error(errno, std::generic_category(), "cannot listen on a Unix socket");
        collector_ = start_collector(std::move(listener));
        setenv(settings::collectors_variable, list_of(collectors).c_str(), 1);
    } catch (const std::system_error& error) {
        if (needs_verdict()) throw std::runtime_error(std::string("--require-traffic ") + error.what());
        fmt::print(stderr, "anyverbs: --counters will miss killed processes, and have no total, since it {}\n",
                   error.what());
    }
}

int RunCounts::verdict(int status) const {
    if (!collector_) return status;
    // By the time it answers, it has also written the lines of all that have ended.
    const std::optional<CollectorMessage> total = ask_total(collector_);
    if (status != 0 || !needs_verdict()) return status;
    if (!total) {
        fmt::print(stderr,
                   "anyverbs: --require-traffic cannot tell how much moved, because its process anyverbs-count has "
                   "been killed or stopped.\n");
        return status_too_little_traffic;
    }
    const std::uint64_t moved = bytes_moved(total->counts);
    if (moved >= required_bytes_) return status;
    fmt::print(stderr,
               "anyverbs: the run moved {} over the software NIC, and --require-traffic asks for at least {}. {} "
               "process{} used a device.\n",
               size_in_words(moved), size_in_words(required_bytes_), total->processes,
               total->processes == 1 ? "" : "es");
    print_usual_causes();
    if (!has_hosts_)
        fmt::print(stderr,
                   "anyverbs: libraries choose shared memory for a peer on their own host. --hosts makes them take "
                   "their peers for remote.\n");
    return status_too_little_traffic;
}

}  // namespace anyverbs::cli
