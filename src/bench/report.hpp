// What `anyverbs bench` prints.
#pragma once

#include <anyverbs/verbs/device.hpp>
#include <cstddef>
#include <string>
#include <vector>

#include "bench/options.hpp"
#include "bench/session.hpp"

namespace anyverbs::bench {

// On standard error: a line for each step, or on a terminal one line that is rewritten.
class Progress {
public:
    explicit Progress(std::size_t steps);
    Progress(const Progress&) = delete;
    Progress& operator=(const Progress&) = delete;
    ~Progress();

    void start(Operation operation, std::uint32_t size);

private:
    std::size_t steps_;
    std::size_t started_ = 0;
    bool is_terminal_;
};

std::string as_table(const Device& device, const Options& options, const std::vector<Result>& results);
std::string as_json(const Device& device, const Options& options, const std::vector<Result>& results);

}  // namespace anyverbs::bench
