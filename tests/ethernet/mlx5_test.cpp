// What only ConnectX has: the three creation flags, and frames in raw rings.
#include <arpa/inet.h>

#include "ethernet/station.hpp"
#include "mlx5/rings.hpp"

namespace anyverbs::test {
namespace {

void on_mlx5(const std::function<void()>& part) {
    in_a_process([&] {
        SKIP_UNLESS(is_mlx5());
        part();
    });
}

TEST(CreateFlags, LetFramesLoopBackToTheirOwnContext) {
    on_mlx5([] {
        constexpr std::uint32_t unicast = MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_UC;
        constexpr std::uint32_t multicast = MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_MC;
        for (const std::uint32_t flags : {0U, unicast, multicast, unicast | multicast}) {
            SCOPED_TRACE(flags);
            Station station({.mlx5_flags = flags});
            const Station sibling({}, &station.device);
            station.steer(Rule().port(2000));
            for (const Station* sender : {&std::as_const(station), &sibling}) {
                EXPECT_EQ(passes(*sender, station, {.to = station.mac}), (flags & unicast) != 0);
                EXPECT_EQ(passes(*sender, station, {.to = group_mac}), (flags & multicast) != 0);
            }
        }
    });
}

TEST(CreateFlags, TurnTheChecksumsToTheInsideOfATunnel) {
    on_mlx5([] {
        const Station sender;
        for (const std::uint32_t flags : {0U, unsigned{MLX5DV_QP_CREATE_TUNNEL_OFFLOADS}}) {
            Station receiver({.mlx5_flags = flags});
            receiver.steer(Rule().to(receiver.mac));
            const auto is_flagged = [&](const Packet& packet) {
                EXPECT_TRUE(passes(sender, receiver, packet));
                return (receiver.inbox.last.wc_flags & IBV_WC_IP_CSUM_OK) != 0;
            };
            EXPECT_EQ(is_flagged(in_vxlan({.to = receiver.mac}, 1, {.protocol = tcp, .has_checksums = false})), !flags);
            EXPECT_EQ(is_flagged(in_gre({.to = receiver.mac}, 1, {})), flags != 0);
        }
    });
}

TEST(RawRings, SendAFrameWithAnInlineHeader) {
    on_mlx5([] {
        Station sender;
        Station receiver({.create_flags = IBV_QP_CREATE_CVLAN_STRIPPING});
        receiver.steer(
            Rule().to(receiver.mac).with(IBV_FLOW_SPEC_ACTION_TAG, ibv_flow_spec_action_tag{.tag_id = 0xabcdef}));
        SendRing sends(sender.qp.get());
        CompletionRing sent(sender.sent.get());
        CompletionRing received(receiver.inbox.cq.get());

        Frame frame = Packet{.to = receiver.mac, .vlan = 0x123, .has_checksums = false}.frame();
        sender.work_for(frame);
        Wqe wqe(sender.qp->qp_num, MLX5_OPCODE_SEND);
        wqe.put(0, 4).put(MLX5_ETH_WQE_L3_CSUM | MLX5_ETH_WQE_L4_CSUM, 1).put(0, 7).put(18, 2);
        for (std::size_t i = 0; i != 18; ++i) wqe.put(frame[i], 1);
        sends.post(wqe.pointer(sender.outbox.piece(18, frame.size() - 18)));
        sent.take(MLX5_CQE_REQ);

        const Cqe cqe = received.take(MLX5_CQE_RESP_SEND);
        CompletionRing own_sends(receiver.sent.get());
        must(receiver.work_for(frame).post(receiver.qp.get()));
        const std::uint64_t user_index = own_sends.take().field(33, 3);
        Frame expected = Packet{.to = receiver.mac}.frame();
        EXPECT_TRUE(same(receiver.inbox.region.bytes(0, cqe.length()), expected));
        EXPECT_EQ(cqe.qp_number(), 0xabcdefU) << "the flow's tag";
        EXPECT_EQ(cqe.field(33, 3), user_index) << "as in its other completions";
        EXPECT_EQ(cqe.field(28, 1), unsigned{MLX5_CQE_L2_OK | MLX5_CQE_L3_OK | MLX5_CQE_L4_OK});
        EXPECT_EQ(cqe.field(29, 1), 0x29U) << "UDP, IPv4 and a stripped VLAN";
        EXPECT_EQ(cqe.field(30, 2), 0x123U);
    });
}

}  // namespace
}  // namespace anyverbs::test
