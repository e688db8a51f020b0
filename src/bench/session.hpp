// The initiator leads a series of trials, and the target follows.
#pragma once

#include <anyverbs/verbs/device.hpp>
#include <cstdint>
#include <string>
#include <vector>

#include "bench/line.hpp"
#include "bench/options.hpp"

namespace anyverbs::bench {

struct Result {
    Operation operation;
    std::uint32_t size;
    std::string skipped;  // Why there are no figures, or "".
    double latency_ns = 0;
    double latency_p99_ns = 0;
    double messages_per_second = 0;
};

std::vector<Result> lead(const ProtectionDomain& domain, Line& line, const Options& options);
void follow(const ProtectionDomain& domain, Line& line);

}  // namespace anyverbs::bench
