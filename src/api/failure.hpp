// How errors get their cause: from our own checks, from the software NIC, or from what the errno usually means.
#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstdint>
#include <string>

#include "anyverbs/base/error.hpp"

namespace anyverbs::detail {

inline constexpr const char* no_free_descriptor = "the process has no free file descriptor. Raise `ulimit -n`";

[[noreturn]] void fail_with(const char* call, int number, fmt::string_view cause, fmt::format_args arguments);

// For what our own checks find.
template <class... Arguments>
[[noreturn]] void fail(const char* call, int number, fmt::format_string<Arguments...> cause,
                       const Arguments&... arguments) {
    fail_with(call, number, cause, fmt::make_format_args(arguments...));
}

// For a verbs call that failed. The hint stands in where the library gives no cause.
[[noreturn]] void refused(const char* call, int number, const std::string& hint = {});

// The software NIC's cause for this thread's last refused call, or "". Reading clears it.
const char* take_cause() noexcept;

// For a result that is 0, an errno, or -1 with errno set.
inline void check(const char* call, int result) {
    if (result != 0) refused(call, result > 0 ? result : errno);
}

template <class Raw>
Raw* check(const char* call, Raw* made) {
    if (made == nullptr) refused(call, errno);
    return made;
}

// Throws EINVAL, naming all four, if `value` is over `limit`.
void check_limit(const char* call, const char* what, std::uint64_t value, std::uint64_t limit,
                 const std::string& whose);

// Why a request has failed: the software NIC's own cause, or else what usually makes work end so.
std::string cause_of_work(Status status, std::uint32_t queue_pair, std::uint64_t id);
// The software NIC's latest explanation about a queue pair, or "".
std::string last_word_on(std::uint32_t queue_pair);

}  // namespace anyverbs::detail
