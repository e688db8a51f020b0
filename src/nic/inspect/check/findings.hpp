// Tells the user, the report and the run's supervisor what --check has found. Needs the control lock.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <new>
#include <unordered_set>

#include "nic/base/explain.hpp"
#include "nic/inspect/check/printer.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic::check {

using settings::FindingKind;

enum class Severity : std::uint8_t {
    error,   // It breaks the rules of verbs.
    advice,  // It is allowed, and probably not meant.
};

class Findings {
public:
    explicit Findings(const settings::Settings& settings) : printer(settings.report), ignored_(settings.ignored) {}

    // One of the same kind, from the same places, is only counted.
    template <class... Arguments>
    [[gnu::cold, gnu::noinline]] void add(Severity severity, FindingKind kind, std::initializer_list<Place> places,
                                          fmt::format_string<Arguments...> text, Arguments... arguments) noexcept {
        add_formatted(severity, kind, places, text, fmt::make_format_args(arguments...));
    }
    [[nodiscard]] bool wants(FindingKind kind) const noexcept { return (ignored_ & bit_of(kind)) == 0; }
    void sum_up() noexcept;
    void after_fork_child() noexcept { repeats_ = 0; }

    Printer printer;

private:
    void add_formatted(Severity severity, FindingKind kind, std::initializer_list<Place> places, fmt::string_view text,
                       fmt::format_args arguments) noexcept;

    std::uint32_t ignored_;
    std::unordered_set<std::uint64_t> known_;
    std::uint64_t repeats_ = 0;
};

// The program must not fail because its checks have run out of memory.
template <class Action>
void despite_memory(Action action) noexcept {
    try {
        action();
    } catch (const std::bad_alloc&) {
        complain("out of memory: some checks are left out");
    }
}

}  // namespace anyverbs::nic::check
