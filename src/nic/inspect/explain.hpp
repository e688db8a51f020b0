// Says why something failed, at the place that knows, when the user has asked with --explain.
#pragma once

#include <fmt/core.h>

#include <string_view>

namespace anyverbs::nic {

void enable_explanations(bool enabled) noexcept;
void print_explanation(fmt::string_view cause, fmt::format_args arguments) noexcept;

template <class... Arguments>
[[gnu::cold, gnu::noinline]] void explain(fmt::format_string<Arguments...> cause, Arguments... arguments) noexcept {
    print_explanation(cause, fmt::make_format_args(arguments...));
}

// For the data path, which does not throw: explains, and gives back the code to return.
template <class Code, class... Arguments>
[[gnu::cold, gnu::noinline]] Code explained(Code code, fmt::format_string<Arguments...> cause,
                                            Arguments... arguments) noexcept {
    print_explanation(cause, fmt::make_format_args(arguments...));
    return code;
}

// Each thread keeps its last explanation, printed or not, for the API to put in its errors. Taking it clears it.
void keep_cause(std::string_view cause) noexcept;
const char* take_last_cause() noexcept;

// Prints whether or not explanations are on: for faults in the set-up, which no errno can describe.
void print_line(fmt::string_view text, fmt::format_args arguments) noexcept;
template <class... Arguments>
void warn(fmt::format_string<Arguments...> text, Arguments... arguments) noexcept {
    print_line(text, fmt::make_format_args(arguments...));
}
// The same for a want of resources that keeps traffic waiting, and so comes again and again: once in ten seconds.
void complain(std::string_view text) noexcept;

}  // namespace anyverbs::nic
