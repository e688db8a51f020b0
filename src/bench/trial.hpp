// One measurement, as both sides know it.
#pragma once

#include <array>
#include <cstdint>

namespace anyverbs::bench {

inline constexpr std::uint32_t max_size = 256U << 20U;

enum class Operation : std::uint8_t { send, write, read };
inline constexpr std::array operation_names{"send", "write", "read"};

inline const char* name_of(Operation operation) { return operation_names.at(static_cast<std::size_t>(operation)); }

struct Workload {
    bool shareable = false;
    bool cold = false;
    bool consume = false;  // Whoever gets a message reads all of it.
};

struct Trial {
    Operation operation = Operation::send;
    std::uint32_t size = 0;
    bool streams = false;  // Otherwise one message is in flight at a time, for its latency.
    Workload workload;
};

}  // namespace anyverbs::bench
