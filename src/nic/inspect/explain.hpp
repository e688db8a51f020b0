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

// Prints whether or not explanations are on: for faults in the set-up, which no errno can describe.
void warn(std::string_view text) noexcept;
void print_warning(fmt::string_view text, fmt::format_args arguments) noexcept;
template <class... Arguments>
void warn_with(fmt::format_string<Arguments...> text, Arguments... arguments) noexcept {
    print_warning(text, fmt::make_format_args(arguments...));
}
// The same for a want of resources that keeps traffic waiting, and so comes again and again: once in ten seconds.
void complain(std::string_view text) noexcept;

}  // namespace anyverbs::nic
