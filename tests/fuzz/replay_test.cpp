// A target on its seeds, and on seeded mutations of them.
#include <gtest/gtest.h>

#include <random>

#include "fuzz/target.hpp"

namespace anyverbs::fuzz {
namespace {

TEST(Target, SurvivesItsSeedsAndTheirMutations) {
    const std::vector<Input> all = seeds();
    for (const Input& seed : all) ASSERT_NO_THROW(run(seed));
    std::mt19937 random(1);
    for (int round = 0; round < 1000; ++round) {
        Input input = all[random() % all.size()];
        for (unsigned changes = 1 + random() % 4; changes != 0; --changes) {
            std::uint8_t& byte = input[random() % input.size()];
            byte = random() % 2 == 0 ? random() : byte ^ 1U << random() % 8;
        }
        if (random() % 8 == 0) input.resize(random() % input.size());
        ASSERT_NO_THROW(run(input)) << "round " << round;
    }
}

}  // namespace
}  // namespace anyverbs::fuzz
