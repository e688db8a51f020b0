// Writes findings to stderr and to the report. Reading symbols can take longer than a peer will wait for an answer, so
// that is done without the control lock: by the program's thread on its way out of a call, or else by a thread of
// ours.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "nic/inspect/check/stacks.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic::check {

enum class Severity : std::uint8_t {
    error,   // It breaks the rules of verbs.
    advice,  // It is allowed, and probably not meant.
};

struct Place {
    const char* role;    // "posted", "created"...
    const Stack* stack;  // Null if it is not known.
};

struct Finding {
    Severity severity;
    settings::FindingKind kind;
    std::string message;
    std::vector<Place> places;
    std::string brief;
    std::atomic<bool>* was_printed;
};

// There is one, for good.
class Printer {
public:
    explicit Printer(const settings::Settings& settings);

    void queue(Finding finding);
    // Without the control lock. Returns once all that is queued has been written.
    void catch_up() noexcept {
        if (is_behind_) print_queued();
    }
    // The same, as the process ends.
    void sum_up() noexcept;

private:
    [[gnu::cold, gnu::noinline]] void print_queued() noexcept;
    void print(const Finding& finding);
    void append_to_report(const std::string& line) const;

    std::string report_;
    std::vector<settings::Suppression> suppressions_;
    bool prints_all_advice_;
    std::mutex printing_;  // It guards the next two.
    std::vector<std::string> briefs_;
    std::uint64_t suppressed_ = 0;  // Unless a supervisor counts them.
    std::mutex queueing_;           // Taken after `printing_`.
    std::deque<Finding> queued_;
    std::atomic<bool> is_behind_{false};
};

}  // namespace anyverbs::nic::check
