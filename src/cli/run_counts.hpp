// What `anyverbs run` does for --counters and --require-traffic.
#pragma once

#include <cstdint>

#include "cli/sockets.hpp"
#include "settings/settings.hpp"

namespace anyverbs::cli {

// The bytes that --require-traffic asks for, until a RunCounts has been made.
std::uint64_t required_traffic();

class RunCounts {
public:
    // Before the program starts, and before this process becomes a subreaper. Starts a collector if the run needs one
    // of its own, and takes the demand for traffic out of the environment, so that no nested run repeats it.
    explicit RunCounts(const settings::Settings& settings);

    // Then this process must outlive the program.
    [[nodiscard]] bool needs_verdict() const noexcept { return required_bytes_ != 0; }
    // The exit status for a run that has ended with this one. If it changes that, it says why.
    [[nodiscard]] int verdict(int status) const;

private:
    std::uint64_t required_bytes_ = 0;
    bool has_hosts_;
    OpenFile collector_;  // The program inherits it, which keeps the collector alive.
};

}  // namespace anyverbs::cli
