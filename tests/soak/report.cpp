#include "soak/report.hpp"

#include <iomanip>
#include <iostream>
#include <numeric>

#include "soak/model.hpp"
#include "soak/supervisor.hpp"

namespace anyverbs::soak {
namespace {

std::uint64_t sum_of(const std::string& counters, const std::string& name) {
    const std::string key = '"' + name + "\":";
    std::uint64_t sum = 0;
    for (std::size_t at = counters.find(key); at != std::string::npos; at = counters.find(key, at + 1))
        sum += std::stoull(counters.substr(at + key.size(), 20));
    return sum;
}

void print_row(const std::string& title, const auto& cells, const auto& total) {
    std::cout << std::left << std::setw(5) << title << std::right;
    for (const auto& cell : cells) std::cout << std::setw(14) << cell;
    std::cout << std::setw(14) << total << '\n';
}

}  // namespace

std::uint64_t total_operations(const Tally& tally) {
    std::uint64_t total = 0;
    for (const auto& by_route : tally.operations) total = std::accumulate(by_route.begin(), by_route.end(), total);
    return total;
}

void report(const Tally& tally, const Deeds& deeds, const std::string& counters, bool on_two_hosts) {
    std::string unused;
    std::array<std::uint64_t, route_names.size()> totals{};
    std::cout << "\nOperations that succeeded, by type and by the route open to them:\n";
    print_row("", route_names, "all");
    for (std::size_t type = 0; type < type_names.size(); ++type) {
        const auto& by_route = tally.operations.at(type);
        const std::uint64_t total = std::accumulate(by_route.begin(), by_route.end(), std::uint64_t{0});
        print_row(type_names.at(type), by_route, total);
        for (std::size_t route = 0; route < totals.size(); ++route) totals.at(route) += by_route.at(route);
        if (total == 0) unused = type_names.at(type);
    }
    print_row("all", totals, total_operations(tally));
    for (std::size_t route = 0; route < totals.size(); ++route) {
        if (totals.at(route) == 0 && (on_two_hosts || Route(route) != Route::wire)) unused = route_names.at(route);
    }

    std::cout << '\n' << tally.bytes / test::mib << " MiB in " << deeds.sessions << " sessions\n";
    std::cout << deeds.kills << " kills, " << deeds.execs << " execs, " << deeds.stops << " stops, " << tally.forks
              << " forks";
    for (std::size_t mishap = 1; mishap < mishap_names.size(); ++mishap)
        std::cout << ", " << tally.mishaps.at(mishap) << ' ' << mishap_names.at(mishap);
    std::cout << '\n' << tally.failed << " operations failed or were flushed because of these\n";
    std::cout << "Regions went on after";
    for (std::size_t remap = 1; remap < remap_names.size(); ++remap)
        std::cout << (remap == 1 ? " " : ", ") << tally.remaps.at(remap) << ' ' << remap_names.at(remap);
    std::cout << '\n' << tally.lost << " messages of UC and UD were lost where the rules allow it\n";
    std::cout << "The NICs that lived to the end counted " << sum_of(counters, "ring") << " bytes by ring, "
              << sum_of(counters, "mapped") << " mapped and " << sum_of(counters, "cross_memory") << " cross-memory; "
              << sum_of(counters, "sent") << " packets, " << sum_of(counters, "resent") << " resent\n";
    if (sum_of(counters, "cross_memory") == 0) std::cout << "Skipped: cross-memory copies. See `anyverbs doctor`\n";
    if (sum_of(counters, "mapped") == 0) unused = "the mapped route";
    if (!unused.empty()) violation("the run was too short, or the NIC has changed: nothing used " + unused);
}

}  // namespace anyverbs::soak
