#include "support/deadline.hpp"

#include <poll.h>

#include <cerrno>
#include <cstdlib>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace anyverbs::test {

void give_up(const std::string& why, Here here) {
    throw std::runtime_error(std::string(here.file) + ":" + std::to_string(here.line) + ": " + why);
}

void must(int result, Here here) {
    if (result != 0) {
        give_up("the call failed: " + std::generic_category().message(result > 0 ? result : errno), here);
    }
}

std::chrono::milliseconds patience() {
    static const char* const seconds = secure_getenv("TEST_PATIENCE_SECONDS");
    return std::chrono::seconds(seconds == nullptr ? 20 : std::stoi(seconds));
}

bool happens_within(std::chrono::milliseconds limit, const std::function<bool()>& condition) {
    const auto start = Clock::now();
    for (;;) {
        // Read before the condition, so that being descheduled in between does not count against it.
        const auto waited = Clock::now() - start;
        if (condition()) {
            return true;
        }
        if (waited > limit) {
            return false;
        }
        // The other side may need this core.
        if (waited > std::chrono::microseconds(50)) {
            std::this_thread::sleep_for(std::chrono::microseconds(20));
        }
    }
}

void wait_until(const std::function<bool()>& condition, Here here) {
    if (!happens_within(patience(), condition)) {
        give_up("timed out", here);
    }
}

bool readable_within(std::chrono::milliseconds limit, int descriptor) {
    pollfd wanted{descriptor, POLLIN, 0};
    int ready = 0;
    do {
        ready = poll(&wanted, 1, static_cast<int>(limit.count()));
    } while (ready < 0 && errno == EINTR);
    return ready > 0;
}

}  // namespace anyverbs::test
