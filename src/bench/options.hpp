// The command line of `anyverbs bench`.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/trial.hpp"

namespace anyverbs::bench {

struct Options {
    enum class Form : std::uint8_t { one_host, listen, connect };

    std::vector<Operation> operations;
    std::vector<std::uint32_t> sizes;
    Workload workload;
    std::chrono::duration<double> time{};
    std::string device;
    std::vector<int> cpus;  // Of the initiator and the target, on one host.
    bool json = false;

    Form form = Form::one_host;
    std::string host;
    std::uint16_t port = 0;
};

// Returns nothing after printing the help. Throws std::invalid_argument.
std::optional<Options> parse_options(int argc, char** argv);

}  // namespace anyverbs::bench
