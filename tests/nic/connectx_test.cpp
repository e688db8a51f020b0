// What programs have come to expect from ConnectX, beyond the specification.
#include <cstdlib>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// UCX polls, arms and sleeps, with no second poll.
TEST(Arming, AnnouncesWhatCameSinceTheLastEventAndIsNotPolled) {
    in_a_process([] {
        const Loopback pair;
        const auto event_on_arming = [&](int solicited_only) {
            must(ibv_req_notify_cq(pair.b.receive_cq.get(), solicited_only));
            return readable_within(a_while, pair.b.channel->fd) && next_notified(pair.b.channel.get()) != nullptr;
        };
        const auto send = [&](unsigned flags) {
            pair.b.receive();
            pair.a.run(pair.a.work(IBV_WR_SEND).flag(flags));
        };
        send(IBV_SEND_SOLICITED);
        EXPECT_TRUE(event_on_arming(1));
        send(0);
        EXPECT_FALSE(event_on_arming(1));
        EXPECT_TRUE(event_on_arming(0));
        EXPECT_FALSE(event_on_arming(0));
    });
}

// UCX finds the routing header by this, as ConnectX reports it.
TEST(Ethernet, DatagramsTellTheirPacketTypeInTheServiceLevel) {
    in_a_process([] {
        must(setenv("ANYVERBS_LINK", "ethernet", 1));
        const Loopback pair({.type = IBV_QPT_UD});
        pair.b.receive(48);
        pair.a.run(pair.a.work(IBV_WR_SEND));
        EXPECT_EQ(pair.b.received().sl, 0xa);
    });
}

}  // namespace
}  // namespace anyverbs::test
