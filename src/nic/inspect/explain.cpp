#include "nic/inspect/explain.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "nic/base/system.hpp"

namespace anyverbs::nic {
namespace {

std::atomic<bool> explaining{false};

struct Cause {
    std::array<char, 400> text;
    bool fresh;
};
thread_local Cause last_cause;

void format_cause(fmt::string_view cause, fmt::format_args arguments) noexcept {
    try {
        *fmt::vformat_to_n(last_cause.text.data(), last_cause.text.size() - 1, cause, arguments).out = '\0';
        last_cause.fresh = true;
    } catch (const std::exception&) {
        last_cause.fresh = false;
    }
}

}  // namespace

// One write from the stack: lines of different processes stay whole, and it works when memory has run out.
void print_line(fmt::string_view text, fmt::format_args arguments) noexcept {
    const int saved_errno = errno;
    std::array<char, 1024> line{};
    try {
        char* end = fmt::format_to(line.data(), "anyverbs[{}]: ", getpid());
        end = fmt::vformat_to_n(end, static_cast<std::size_t>(&line.back() - end), text, arguments).out;
        *end++ = '\n';
        write_bytes(STDERR_FILENO, line.data(), static_cast<std::size_t>(end - line.data()));
    } catch (const std::exception&) {  // The program's own error code matters more than our words.
    }
    errno = saved_errno;
}

void enable_explanations(bool enabled) noexcept { explaining = enabled; }

void print_explanation(fmt::string_view cause, fmt::format_args arguments) noexcept {
    format_cause(cause, arguments);
    if (explaining) print_line(cause, arguments);
}

void keep_cause(std::string_view cause) noexcept { format_cause("{}", fmt::make_format_args(cause)); }

const char* take_last_cause() noexcept { return std::exchange(last_cause.fresh, false) ? last_cause.text.data() : ""; }

void complain(std::string_view text) noexcept {
    static std::atomic<std::uint64_t> quiet_until_ns{0};
    if (now_ns() < quiet_until_ns) return;
    quiet_until_ns = now_ns() + 10'000'000'000;
    warn("{}", text);
}

}  // namespace anyverbs::nic
