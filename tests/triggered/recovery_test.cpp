// Resetting a queue pair after an error.
#include "side.hpp"

namespace anyverbs::test {
namespace {

class Recovery : public testing::TestWithParam<Transport> {
protected:
    static Work write(const Side& side) { return Work::write(side.region.slice(0, 8), side.other.buffer.slice(8)); }

    // Both ends of a connection start again.
    static void start_again(Side& side) {
        side.meet();
        const std::uint32_t number = side.pair.number();
        if (side.pair.options().transport != Transport::dc_target) side.pair.reset();
        EXPECT_EQ(side.pair.number(), number);
        if (GetParam() == Transport::rc || GetParam() == Transport::xrc_initiator)
            side.pair.connect(side.other.address);
        side.meet();
    }
};

INSTANTIATE_TEST_SUITE_P(, Recovery,
                         testing::Values(Transport::rc, Transport::xrc_initiator, Transport::dc_initiator,
                                         Transport::srd));

TEST_P(Recovery, DropsOldWorkAndTakesNew) {
    constexpr unsigned rounds = 6;
    between(
        {.transport = GetParam(), .send_depth = 4, .receive_depth = 16},
        [](Side& side) {
            for (unsigned round = 0; round < rounds; ++round) {
                fill(side.bytes(0, 8), round);
                EXPECT_EQ(side.run(Work::send(side.region.slice(0, 8)).id(round)).check().id(), round);
                side.meet();
                EXPECT_EQ(side.run(Work::write(Slice{8, 8, 0x7777}, side.other.buffer)).status(),
                          Status::local_protection_error);
                side.pair.post(side.addressed(write(side)));
                start_again(side);
                EXPECT_FALSE(side.pair.sends().try_next());
            }
        },
        [](Side& side) {
            const bool keeps_receives = GetParam() == Transport::xrc_initiator || GetParam() == Transport::dc_initiator;
            for (unsigned round = 0; round < rounds; ++round) {
                side.pair.receive(side.region.slice(0, 8), round);
                EXPECT_EQ(side.arrival().check().id(), round);
                EXPECT_TRUE(holds(side.bytes(0, 8), round));
                if (!keeps_receives) side.pair.receive(side.region.slice(64, 8), 99);
                side.meet();
                start_again(side);
            }
        });
}

TEST_P(Recovery, TakesTheQueueBackFromKernels) {
    if (GetParam() == Transport::xrc_initiator) GTEST_SKIP() << "kernels do not build its requests";
    between(
        {.transport = GetParam(), .send_depth = 4},
        [](Side& side) {
            const triggered::Place theirs{side.other.buffer.address, side.other.buffer.key};
            Stream stream = Stream::host();
            for (int round = 0; round < 3; ++round) {
                triggered::KernelQueue queue = stream.hand_over(side.pair);
                if (side.route) queue = queue.to(stream.hand_over(side.route));
                for (int i = 0; i < 5; ++i)
                    ASSERT_EQ(queue.wait(queue.write_value(1, theirs)), triggered::Outcome::done);
                EXPECT_EQ(queue.wait(queue.write({8, 0x7777}, theirs, 8)), triggered::Outcome::failed);
                start_again(side);
            }
            side.run(write(side)).check();
        },
        [](Side& side) {
            for (int round = 0; round < 3; ++round) start_again(side);
        });
}

TEST(Resetting, WaitsForListsAndStreams) {
    alone({}, [](Side& side) {
        List list;
        list.send(side.pair, Work());
        EXPECT_REFUSED(EBUSY, "Clear the lists", side.pair.reset());
        list.clear();
        side.pair.receive({});
        side.stream.submit(list.wait(side.pair.receives()));
        EXPECT_REFUSED(EBUSY, "synchronize", side.pair.reset());
        side.pair.abort();
        side.stream.synchronize(patience());
        side.pair.reset();
        EXPECT_EQ(side.pair.state(), State::init);
    });
}

}  // namespace
}  // namespace anyverbs::test
