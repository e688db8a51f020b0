// GoogleTest's usual main, with the option --ordinary-user, and an alarm that ends a test stuck inside the library.
#include <gtest/gtest.h>
#include <unistd.h>

#include <chrono>

#include "support/deadline.hpp"
#include "support/user.hpp"

namespace {

class Watchdog : public testing::EmptyTestEventListener {
    void OnTestStart(const testing::TestInfo& /*test*/) override {
        const auto limit = std::chrono::duration_cast<std::chrono::seconds>(8 * anyverbs::test::patience());
        alarm(static_cast<unsigned>(limit.count()));
    }
    void OnTestEnd(const testing::TestInfo& /*test*/) override { alarm(0); }
};

}  // namespace

int main(int argc, char** argv) {
    testing::InitGoogleTest(&argc, argv);
    if (argc > 1 && argv[1] == std::string("--ordinary-user")) anyverbs::test::become_ordinary_user();
    testing::UnitTest::GetInstance()->listeners().Append(new Watchdog);  // GoogleTest owns its listeners.
    return RUN_ALL_TESTS();
}
