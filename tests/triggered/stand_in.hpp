// What tests can set and see of the stand-in for the CUDA driver and gdrcopy.
#pragma once

#include <cstdint>
#include <vector>

namespace anyverbs::test {

struct StandIn {
    // The GPU's address for any memory is the CPU's plus this, so that neither side can use the other's.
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
    int gdrcopy_version = 2;
    bool gdrcopy_can_pin = true;
    bool memory_is_managed = false;
    bool is_capturing = false;

    std::vector<std::vector<Step>> batches;
    std::size_t batches_at_last_free = 0;  // A real driver would have waited for all of those.
    int registrations = 0;                 // Ever.
    int held = 0;  // Registrations, allocations, pins, mappings and streams that have not been released.
};

}  // namespace anyverbs::test

extern "C" anyverbs::test::StandIn* stand_in();
