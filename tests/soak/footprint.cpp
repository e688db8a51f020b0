#include "soak/footprint.hpp"

#include <malloc.h>

#include <filesystem>
#include <fstream>
#include <iterator>

namespace anyverbs::soak {

Footprint measure_footprint() {
    Footprint now{.descriptors = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {})};
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) now.shared_mappings += line.find("/memfd:") != line.npos ? 1 : 0;
    if (sanitized) return now;  // They keep freed memory back. The leak checker looks at exit instead.

    malloc_trim(0);
    const struct mallinfo2 heap = mallinfo2();
    now.heap_kib = static_cast<long>((heap.uordblks + heap.hblkhd) / 1024);
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word;) {
        if (word == "RssAnon:") status >> now.private_kib;
    }
    return now;
}

std::string describe(const Footprint& footprint) {
    return std::to_string(footprint.descriptors) + " descriptors, " + std::to_string(footprint.shared_mappings) +
           " shared mappings, " + std::to_string(footprint.heap_kib) + " KiB of heap, " +
           std::to_string(footprint.private_kib) + " KiB private";
}

// A peer that has just been replaced may not have been met yet. It takes two descriptors each for the link, the
// connection manager and raw packets. It takes two mappings of its directory, and two for each channel: one each way
// between each of the NIC's workers at either end. Those are the first and one for each of a process's five sessions,
// or else two. The wire remembers DC and SRD peers for a while. The NIC's tables are touched as numbers are handed out.
bool is_flat(const Footprint& first, const Footprint& later, bool has_workers) {
    const long peers = has_workers ? 4 : 3;
    const long workers = has_workers ? 6 : 2;
    constexpr long slack_kib = 8192;
    constexpr long tables_kib = 24L * 1024;
    return later.descriptors <= first.descriptors + 6 * peers &&
           later.shared_mappings <= first.shared_mappings + (2 + 4 * workers * workers) * peers &&
           later.heap_kib <= first.heap_kib + slack_kib &&
           later.private_kib <= first.private_kib + tables_kib + slack_kib;
}

}  // namespace anyverbs::soak
