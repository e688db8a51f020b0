// Writes findings to stderr and to the report. Reading symbols can take longer than a peer will wait for an answer, so
// that is done without the control lock: by the program's thread on its way out of a call, or else by a thread of
// ours.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "nic/inspect/check/stacks.hpp"

namespace anyverbs::nic::check {

struct Place {
    const char* role;    // "posted", "created"...
    const Stack* stack;  // Null if it is not known.
};

struct Finding {
    const char* severity;
    std::string_view kind;
    std::string message;
    std::vector<Place> places;
};

// There is one, for good.
class Printer {
public:
    explicit Printer(std::string report);

    void queue(Finding finding);
    // Without the control lock. Returns once all that is queued has been written.
    void catch_up() noexcept {
        if (is_behind_) print_queued();
    }

private:
    [[gnu::cold, gnu::noinline]] void print_queued() noexcept;
    void print(const Finding& finding) const;
    void append_to_report(const std::string& line) const;

    std::string report_;
    std::mutex printing_;
    std::mutex queueing_;  // Taken after `printing_`.
    std::deque<Finding> queued_;
    std::atomic<bool> is_behind_{false};
};

}  // namespace anyverbs::nic::check
