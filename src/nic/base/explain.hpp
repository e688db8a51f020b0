// Says why something failed, at the place that knows.
#pragma once

#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <string_view>

#include "settings/settings.hpp"

namespace anyverbs::nic {

void enable_explanations(settings::Explain level) noexcept;
settings::Explain explanation_level() noexcept;

void print_explanation(fmt::string_view cause, fmt::format_args arguments, bool keep = true) noexcept;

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

// For what follows from a cause, and must not replace it as the thread's last.
template <class... Arguments>
[[gnu::cold, gnu::noinline]] void remark(fmt::format_string<Arguments...> text, Arguments... arguments) noexcept {
    print_explanation(text, fmt::make_format_args(arguments...), false);
}

// Each thread keeps its last explanation, printed or not, for the API to put in its errors. Taking it clears it, and so
// does the next control call.
void keep_cause(std::string_view cause) noexcept;
const char* take_last_cause() noexcept;

// Lines that differ only in their numbers have the same shape. A few of each are printed, and the rest
// counted until the process ends.
std::uint64_t shape_of(std::string_view line) noexcept;

// Prints whether or not explanations are on: for faults in the set-up, which no errno can describe.
void print_line(fmt::string_view text, fmt::format_args arguments) noexcept;
template <class... Arguments>
void warn(fmt::format_string<Arguments...> text, Arguments... arguments) noexcept {
    print_line(text, fmt::make_format_args(arguments...));
}
// The same for a want of resources that keeps traffic waiting, and so comes again and again: once in ten seconds.
void complain(std::string_view text) noexcept;

// Text of a bounded length, which can be made when memory has run out.
template <std::size_t Room>
class ShortText {
public:
    ShortText() noexcept { text_[0] = '\0'; }

    template <class... Arguments>
    ShortText& add(fmt::format_string<Arguments...> text, Arguments... arguments) noexcept {
        return add_formatted(text, fmt::make_format_args(arguments...));
    }
    ShortText& add_formatted(fmt::string_view text, fmt::format_args arguments) noexcept {
        try {
            length_ = fmt::vformat_to_n(&text_[length_], Room - 1 - length_, text, arguments).out - text_.data();
        } catch (const std::exception&) {  // The program's own error code matters more than our words.
        }
        text_[length_] = '\0';
        return *this;
    }
    [[nodiscard]] std::string_view view() const noexcept { return {text_.data(), length_}; }

private:
    std::array<char, Room> text_;
    std::size_t length_ = 0;
};
using Line = ShortText<640>;

}  // namespace anyverbs::nic
