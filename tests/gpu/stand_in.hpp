// What tests can set and see of the stand-in for the CUDA driver and gdrcopy.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <vector>

namespace anyverbs::test {

struct StandIn {
    // The GPU's address for any memory is the CPU's plus this, so that each faults on the other's.
    static constexpr std::uint64_t bias = 1ULL << 60;

    // As cuda.h reads it.
    struct Step {
        enum class Kind { wait_geq, wait_eq, wait_and, wait_nor, write_32, write_64, system_barrier } kind;
        std::uint64_t address = 0;
        std::uint64_t value = 0;
        bool flush = false;
        bool operator==(const Step&) const = default;
    };

    bool has_64_bits = true;
    bool has_nor = true;
    bool can_flush = true;
    bool orders_remote_writes = true;
    bool can_map_dma_bufs = std::getenv("STAND_IN_MAPS") != nullptr;  // As from CUDA 13.3.
    std::atomic<bool> is_blocked{false};  // Copies do not return, as while another thread waits for a kernel.
    int gdrcopy_version = 2;
    bool gdrcopy_can_pin = true;
    bool memory_is_managed = false;
    bool is_capturing = false;

    std::vector<std::vector<Step>> batches;
    std::size_t batches_at_last_free = 0;  // A real driver would have waited for all of those.
    int synchronous_pointers = 0;
    std::atomic<int> copies{0};  // Asynchronous ones.
    int registrations = 0;       // Ever.
    int held = 0;                // Registrations, allocations, pins, mappings and streams that have not been released.
};

}  // namespace anyverbs::test

extern "C" anyverbs::test::StandIn* stand_in();
