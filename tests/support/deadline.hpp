// No test waits for ever, and one that gives up says where it was.
#pragma once

#include <chrono>
#include <functional>
#include <string>

namespace anyverbs::test {

using Clock = std::chrono::steady_clock;

// As a default argument, the line of the test that called a helper.
struct Here {
    explicit Here(const char* in = __builtin_FILE(), int at = __builtin_LINE()) : file(in), line(at) {}
    const char* file;
    int line;
};

// Ends the test, or this process's part in it, with a failure.
[[noreturn]] void give_up(const std::string& why, Here here = Here());

// Gives up unless a call that reports failure by a non-zero result succeeded.
void must(int result, Here here = Here());

// How long to wait for what should happen: 20 seconds, or TEST_PATIENCE_SECONDS.
std::chrono::milliseconds patience();

// How long to watch for what should not happen. A slow machine can only make such a check miss a fault.
inline constexpr std::chrono::milliseconds a_while{20};

bool happens_within(std::chrono::milliseconds limit, const std::function<bool()>& condition);
void wait_until(const std::function<bool()>& condition, Here here = Here());
bool readable_within(std::chrono::milliseconds limit, int descriptor);

}  // namespace anyverbs::test
