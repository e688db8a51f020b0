// For calls on which a card's library would crash, hang, or lose work in silence. Ours fail, and say so.
#pragma once

#include <fmt/core.h>

#include <atomic>
#include <cerrno>
#include <string_view>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"

namespace anyverbs::nic {

// Set by --check.
inline std::atomic<void (*)(std::string_view cause) noexcept> on_misuse{nullptr};

// As explained().
template <class Code, class... Arguments>
[[gnu::cold, gnu::noinline]] Code misused(Code code, fmt::format_string<Arguments...> cause,
                                          Arguments... arguments) noexcept {
    const Line line = Line().add<Arguments...>(cause, arguments...);
    if (const auto report = on_misuse.load()) {
        keep_cause(line.view());
        report(line.view());
        return code;
    }
    return explained(code, "{}", line.view());
}

// As refuse(), with EINVAL.
template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void refuse_misuse(fmt::format_string<Arguments...> cause,
                                                          Arguments... arguments) {
    const Line line = Line().add<Arguments...>(cause, arguments...);
    if (const auto report = on_misuse.load()) report(line.view());
    refuse(EINVAL, "{}", line.view());
}

[[noreturn]] inline void refuse_null(const char* name) {
    refuse_misuse("{} is null, and on hardware the call would crash", name);
}

}  // namespace anyverbs::nic
