#include "soak/report.hpp"

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <sstream>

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

std::string describe_hang(const Lane& lane) {
    std::ostringstream text;
    text << "a session hangs" << (lane.disturbed ? " after a disturbance: " : ": ") << lane.plan.describe();
    for (const End& end : lane.ends) {
        text << "\n  worker " << end.post << " is at stage " << static_cast<unsigned>(end.stage.load()) << ", with "
             << end.posted << " posted, " << end.succeeded << " succeeded and " << end.heard << " heard";
    }
    return text.str();
}

std::uint64_t total_operations(const Tally& tally) {
    std::uint64_t total = 0;
    for (const auto& by_route : tally.operations) total = std::accumulate(by_route.begin(), by_route.end(), total);
    return total;
}

std::string unused_kind(const Tally& tally, const Crew& crew) {
    for (std::size_t type = 0; type < type_names.size(); ++type) {
        if (Type(type) == Type::raw && !crew.offers(Path::roce)) continue;  // Only that island is on Ethernet.
        const auto& by_route = tally.operations.at(type);
        if (std::accumulate(by_route.begin(), by_route.end(), std::uint64_t{0}) == 0) return type_names.at(type);
    }
    for (std::size_t route = 0; route < route_names.size(); ++route) {
        const Path path = Route(route) == Route::wire        ? Path::roce
                          : Route(route) == Route::simulated ? Path::simulated_hosts
                                                             : Path::one_host;
        const auto is_unused = [&](const auto& by_route) { return by_route.at(route) == 0; };
        if (crew.offers(path) && std::ranges::all_of(tally.operations, is_unused)) return route_names.at(route);
    }
    // Simulated hosts are also a route, and a stream is only a longer session.
    for (const Trait trait : {Trait::own_thread, Trait::group, Trait::devx, Trait::dma_buf, Trait::managed}) {
        const auto index = static_cast<std::size_t>(trait);
        if (tally.operations_with.at(index) == 0) return trait_names.at(index);
    }
    return {};
}

void report(const Tally& tally, const Deeds& deeds, const std::string& counters) {
    std::array<std::uint64_t, route_names.size()> totals{};
    std::cout << "\nOperations that succeeded, by type and by the route open to them:\n";
    print_row("", route_names, "all");
    for (std::size_t type = 0; type < type_names.size(); ++type) {
        const auto& by_route = tally.operations.at(type);
        const std::uint64_t total = std::accumulate(by_route.begin(), by_route.end(), std::uint64_t{0});
        print_row(type_names.at(type), by_route, total);
        for (std::size_t route = 0; route < totals.size(); ++route) totals.at(route) += by_route.at(route);
    }
    print_row("all", totals, total_operations(tally));

    std::cout << "\nOperations in sessions that had each of these, and kills that cut such a session short:\n";
    for (std::size_t trait = 0; trait < trait_names.size(); ++trait) {
        std::cout << std::left << std::setw(26) << trait_names.at(trait) << std::right << std::setw(14)
                  << tally.operations_with.at(trait) << std::setw(8) << deeds.kills_with.at(trait) << '\n';
    }
    std::cout << tally.joins << " queue pairs joined workers; the connection manager connected " << tally.connections
              << " ends, and told " << tally.disconnections << " of their disconnection\n";

    std::cout << '\n' << tally.bytes / test::mib << " MiB in " << deeds.sessions << " sessions\n";
    std::cout << deeds.kills << " kills, " << deeds.execs << " execs, " << deeds.stops << " stops, " << tally.forks
              << " forks";
    for (std::size_t mishap = 1; mishap < mishap_names.size(); ++mishap)
        std::cout << ", " << tally.mishaps.at(mishap) << ' ' << mishap_names.at(mishap);
    std::cout << '\n' << tally.failed << " operations failed or were flushed because of these\n";
    std::cout << "Regions went on after";
    for (std::size_t remap = 1; remap < remap_names.size(); ++remap)
        std::cout << (remap == 1 ? " " : ", ") << tally.remaps.at(remap) << ' ' << remap_names.at(remap);
    std::cout << '\n' << tally.lost << " messages of UC, UD and raw queue pairs were lost where the rules allow it\n";
    std::cout << "The NICs that lived to the end counted " << sum_of(counters, "ring") << " bytes by ring, "
              << sum_of(counters, "mapped") << " mapped and " << sum_of(counters, "cross_memory") << " cross-memory; "
              << sum_of(counters, "sent") << " packets, " << sum_of(counters, "resent") << " resent\n";
    if (sum_of(counters, "cross_memory") == 0) std::cout << "Skipped: cross-memory copies. See `anyverbs doctor`\n";
    if (sum_of(counters, "mapped") == 0) violation("the run was too short, or the NIC has changed: no byte was mapped");
}

}  // namespace anyverbs::soak
