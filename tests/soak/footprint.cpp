#include "soak/footprint.hpp"

#include <malloc.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

namespace anyverbs::soak {

Footprint measure_footprint() {
    const auto count = [](const char* folder) {
        return std::distance(std::filesystem::directory_iterator(folder), {});
    };
    Footprint now{.descriptors = count("/proc/self/fd"), .threads = count("/proc/self/task")};
    std::ifstream maps("/proc/self/maps");
    std::set<std::string> inodes;
    for (std::string line, field; std::getline(maps, line);) {
        if (line.find("/memfd:") == line.npos) continue;
        std::istringstream(line) >> field >> field >> field >> field >> field;
        inodes.insert(field);
        ++now.shared_mappings;
    }
    now.shared_files = std::ssize(inodes);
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
           " shared mappings of " + std::to_string(footprint.shared_files) + " files, " +
           std::to_string(footprint.threads) + " threads, " + std::to_string(footprint.heap_kib) + " KiB of heap, " +
           std::to_string(footprint.private_kib) + " KiB private";
}

// A peer that has just been replaced may not have been met yet. It takes two descriptors each for the link, the
// connection manager and raw packets. It takes two mappings of its directory, and two for each channel: one each way
// between each of the NIC's workers at either end. Those are the first and one for each of a process's five sessions,
// or else two. The wire remembers DC and SRD peers for a while.
// With RoCE, keys are chosen at random, so in the end registrations touch every page of the key tables.
bool is_flat(const Footprint& first, const Footprint& later, bool has_workers, bool has_random_keys) {
    const long peers = has_workers ? 4 : 3;
    const long workers = has_workers ? 6 : 2;
    constexpr long slack_kib = 8192;
    const long tables_kib = has_random_keys ? 22L * 1024 : 0;
    return later.descriptors <= first.descriptors + 6 * peers &&
           later.shared_mappings <= first.shared_mappings + (2 + 4 * workers * workers) * peers &&
           later.heap_kib <= first.heap_kib + slack_kib &&
           later.private_kib <= first.private_kib + tables_kib + slack_kib;
}

// What stays is the NIC's own: its thread, its file and the fabric's, and the descriptors that its links open at their
// first use, which are about 24 with RoCE and raw packets.
bool is_rid_of_peers(const Footprint& fresh, const Footprint& later) {
    return later.descriptors <= fresh.descriptors + 26 && later.shared_files <= 2 && later.threads <= fresh.threads + 1;
}

}  // namespace anyverbs::soak
