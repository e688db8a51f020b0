// Tells the user, the report and the run's supervisor what --check has found. Needs the control lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <new>
#include <string_view>
#include <unordered_map>

#include "nic/base/explain.hpp"
#include "nic/inspect/check/printer.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic::check {

using settings::FindingKind;

class Findings {
public:
    explicit Findings(const settings::Settings& settings) : printer(settings), ignored_(settings.ignored) {}

    // One of the same kind, from the same places, is only counted.
    template <class... Arguments>
    [[gnu::cold, gnu::noinline]] void add(Severity severity, FindingKind kind, std::initializer_list<Place> places,
                                          fmt::format_string<Arguments...> text, Arguments... arguments) noexcept {
        add_formatted(severity, kind, places, text, fmt::make_format_args(arguments...), "");
    }
    // The same, but on stderr it is only the words `brief`, in one line with others, when the process ends.
    template <class... Arguments>
    void add_briefly(std::string_view brief, Severity severity, FindingKind kind, std::initializer_list<Place> places,
                     fmt::format_string<Arguments...> text, Arguments... arguments) noexcept {
        add_formatted(severity, kind, places, text, fmt::make_format_args(arguments...), brief);
    }
    [[nodiscard]] bool wants(FindingKind kind) const noexcept { return (ignored_ & bit_of(kind)) == 0; }
    void sum_up() noexcept;
    void after_fork_child() noexcept;

    Printer printer;

private:
    struct Known {
        std::uint64_t repeats = 0;
        std::atomic<bool> was_printed{false};
    };

    void add_formatted(Severity severity, FindingKind kind, std::initializer_list<Place> places, fmt::string_view text,
                       fmt::format_args arguments, std::string_view brief) noexcept;

    std::uint32_t ignored_;
    std::unordered_map<std::uint64_t, Known> known_;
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
