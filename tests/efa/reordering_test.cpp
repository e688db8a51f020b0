// The order in which SRD messages arrive.
#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "efa/station.hpp"

namespace anyverbs::test {
namespace {

constexpr std::uint32_t burst = 64;
using Order = std::array<std::uint32_t, burst>;

struct Orders {
    Order completed;
    Order arrived;
    bool operator==(const Orders&) const = default;
};

// One batch, in two new processes with these settings.
Orders orders_with(const char* reorder, const char* seed) {
    const Mapping shared(sizeof(Orders), Memory::shared_anonymous);
    auto& orders = *reinterpret_cast<Orders*>(shared.data());
    in_a_process([&] {
        must(setenv("ANYVERBS_REORDER", reorder, 1) | setenv("ANYVERBS_SEED", seed, 1));
        between_stations(
            {.depth = burst},
            [&](Station& station) {
                std::vector<Work> batch;
                for (std::uint32_t i = 0; i < burst; ++i) {
                    batch.push_back(station.work(IBV_WR_SEND_WITH_IMM).immediate(i).id(i));
                }
                station.barrier();
                must(station.try_post(batch));
                for (std::uint32_t& id : orders.completed) id = station.sent().wr_id;
            },
            [&](Station& station) {
                for (std::uint32_t i = 0; i < burst; ++i) station.receive();
                station.barrier();
                for (std::uint32_t& number : orders.arrived) number = station.received().imm_data;
            });
    });
    return orders;
}

TEST(Reordering, IsRealAndRepeatsWithItsSeed) {
    Order posted{};
    std::iota(posted.begin(), posted.end(), 0);
    EXPECT_EQ(orders_with("0", "7").arrived, posted);

    const Orders first = orders_with("1", "7");
    for (const Order& order : {first.arrived, first.completed}) {
        EXPECT_NE(order, posted);
        EXPECT_TRUE(std::ranges::is_permutation(order, posted));
    }
    for (int run = 0; run < 3; ++run) {
        const Orders again = orders_with("1", "7");
        EXPECT_EQ(again.arrived, first.arrived);
        EXPECT_EQ(again.completed, first.completed);
    }
    EXPECT_NE(orders_with("1", "8").arrived, first.arrived);
}

TEST(Reordering, HoldsNothingBackFromASenderThatMakesNoMoreCalls) {
    in_a_process([] {
        must(setenv("ANYVERBS_REORDER", "1", 1));
        between_stations(
            {},
            [](Station& station) {
                for (int i = 0; i < 20; ++i) {
                    station.post(station.work(IBV_WR_SEND));
                    station.barrier();
                }
            },
            [](Station& station) {
                for (int i = 0; i < 20; ++i) {
                    station.receive();
                    station.received();
                    station.barrier();
                }
            });
    });
}

// Requests are posted one by one, and receives are so few that many sends have to wait and be tried again.
TEST(Reordering, EachMessageArrivesExactlyOnceAndIntact) {
    constexpr std::uint32_t count = 40 * burst;
    constexpr std::size_t room = 1000;
    const auto length_of = [](std::uint32_t number) { return number * 61 % room; };
    in_a_process([&] {
        must(setenv("ANYVERBS_REORDER", "1", 1));
        between_stations(
            {.depth = burst},
            [&](Station& station) {
                std::vector<int> completions(count);
                for (std::uint32_t first = 0; first < count; first += burst) {
                    for (std::uint32_t number = first; number < first + burst; ++number) {
                        const std::size_t offset = number % burst * room;
                        fill(station.bytes(offset, length_of(number)), number);
                        station.post(
                            station.work(IBV_WR_SEND_WITH_IMM, length_of(number), offset).immediate(number).id(number));
                    }
                    for (std::uint32_t i = 0; i < burst; ++i) ++completions.at(station.sent().wr_id);
                }
                EXPECT_EQ(completions, std::vector(count, 1));
            },
            [&](Station& station) {
                std::vector<std::uint32_t> arrivals;
                for (std::size_t slot = 0; slot < 24; ++slot) station.receive(room, slot * room, slot);
                while (arrivals.size() < count) {
                    const Arrival done = station.received();
                    arrivals.push_back(done.imm_data);
                    ASSERT_EQ(done.byte_len, length_of(done.imm_data));
                    ASSERT_TRUE(holds(station.bytes(done.wr_id * room, done.byte_len), done.imm_data));
                    station.receive(room, done.wr_id * room, done.wr_id);
                }
                EXPECT_TRUE(stays_empty(station.receive_cq()));
                EXPECT_FALSE(std::ranges::is_sorted(arrivals));
                std::ranges::sort(arrivals);
                EXPECT_EQ(std::ranges::adjacent_find(arrivals), arrivals.end());
            });
    });
}

}  // namespace
}  // namespace anyverbs::test
