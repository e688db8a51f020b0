// A refused control call: the errno that the C caller gets, and the cause that a person needs.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>

namespace anyverbs::nic {

class Refusal : public std::runtime_error {
public:
    Refusal(int code, const std::string& cause) : std::runtime_error(cause), code_(code) {}
    [[nodiscard]] int code() const noexcept { return code_; }

private:
    int code_;
};

// For asking more than the device or the memory allows, which programs also do to find out how much that is.
struct OverLimit : Refusal {
    using Refusal::Refusal;
};

[[noreturn]] void throw_refusal(int code, fmt::string_view cause, fmt::format_args arguments);

template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(int code, fmt::format_string<Arguments...> cause,
                                                   Arguments... arguments) {
    throw_refusal(code, cause, fmt::make_format_args(arguments...));
}

// Refuses with the errno of the system call that just failed while we tried to do `what`.
[[noreturn]] void refuse_errno(const char* what);

}  // namespace anyverbs::nic
