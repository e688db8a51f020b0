// Runs one of the kit's programs, which may crash or hang on a device that it has never met.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace anyverbs::kit {

using Clock = std::chrono::steady_clock;
using Words = std::vector<std::string>;

struct Command {
    Words words;
    Words variables;  // NAME=VALUE, beside this process's own.
};

struct Exit {
    std::optional<int> status;  // As from waitpid. Nothing if it had to be ended.
    std::string output;         // Both streams.

    [[nodiscard]] bool succeeded() const { return status == 0; }
};

// Ends it at `deadline` or on an interruption, and in any case whatever it has left running.
Exit run(const Command& command, Clock::time_point deadline);

void catch_interruptions();
bool is_interrupted();

}  // namespace anyverbs::kit
