// What this process has sent and received, for --counters.
#pragma once

#include <cstdint>
#include <string>

namespace anyverbs::nic {

// Each worker has its own.
struct Counters {
    std::uint64_t requests = 0;  // Send-queue work that succeeded.
    std::uint64_t request_bytes = 0;
    std::uint64_t receives = 0;
    std::uint64_t receive_bytes = 0;
    std::uint64_t errors = 0;  // Error completions other than flushes.
    std::uint64_t ring_bytes = 0;
    std::uint64_t mapped_bytes = 0;
    std::uint64_t cross_memory_bytes = 0;

    // Packets. All after the first three were dropped.
    struct {
        std::uint64_t sent;
        std::uint64_t received;
        std::uint64_t resent;
        std::uint64_t malformed;
        std::uint64_t bad_icrc;
        std::uint64_t not_allowed;
        std::uint64_t no_queue;
        std::uint64_t out_of_window;
        std::uint64_t overload;
    } wire{};

    Counters& operator+=(const Counters& other) noexcept;
    // Appends one line of JSON to the file.
    void report(const std::string& path) const noexcept;
};

}  // namespace anyverbs::nic
