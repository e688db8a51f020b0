// Frames between two queue pairs, and what the card does to them.
#include <algorithm>

#include "ethernet/station.hpp"

namespace anyverbs::test {
namespace {

Frame bare(const Mac& to, std::size_t length) { return Frame(to.begin(), to.end()) + filler(length - to.size()); }

TEST(Frames, ArriveAsTheyWereSentAtEveryLength) {
    between_stations([](Station& sender, Station& receiver) {
        receiver.steer(Rule().to(receiver.mac));
        for (const std::size_t length : {60, 61, 64, 65, 127, 1514, 4097, 9018}) {
            const Frame frame = bare(receiver.mac, length);
            sender.send(frame, length <= 64 ? IBV_SEND_INLINE : 0);
            EXPECT_EQ(receiver.inbox.take(), frame);
            EXPECT_EQ(receiver.inbox.last.opcode, IBV_WC_RECV);
        }
    });
}

TEST(Frames, ArePaddedToSixtyBytesAndLostBeyondTheMtu) {
    between_stations([](Station& sender, Station& receiver) {
        receiver.steer(Rule().to(receiver.mac));
        sender.send(bare(receiver.mac, 9019));
        sender.send(bare(receiver.mac, 20));
        EXPECT_EQ(receiver.inbox.take(), bare(receiver.mac, 20) + Frame(40));
    });
}

TEST(Frames, AreGatheredFromPieces) {
    between_stations([](Station& sender, Station& receiver) {
        receiver.steer(Rule().to(receiver.mac));
        const Frame frame = bare(receiver.mac, 100);
        must(
            sender.work_for(frame).from({sender.outbox.piece(0, 5), sender.outbox.piece(5, 95)}).post(sender.qp.get()));
        EXPECT_EQ(receiver.inbox.take(), frame);
    });
}

TEST(Frames, FailWhenShorterThanAHeader) {
    between_stations([](Station& sender, Station& receiver) {
        receiver.steer(Rule(0, 0, IBV_FLOW_ATTR_SNIFFER));
        const int refused = sender.work_for(bare(receiver.mac, 13)).post(sender.qp.get());
        if (refused == 0) next(sender.sent.get(), IBV_WC_LOC_LEN_ERR);
        EXPECT_TRUE(receiver.inbox.stays_empty());
    });
}

TEST(Frames, DoNotWaitForAReceive) {
    between_stations(
        [](Station& sender, Station& receiver) {
            receiver.steer(Rule().to(receiver.mac));
            sender.send(bare(receiver.mac, 70));
            receiver.post(0);
            sender.send(bare(receiver.mac, 80));
            EXPECT_EQ(receiver.inbox.take().size(), 80U);
        },
        {.receives = 0});
}

TEST(Frames, FailOnlyTheReceiveThatIsTooShort) {
    between_stations(
        [](Station& sender, Station& receiver) {
            receiver.steer(Rule().to(receiver.mac));
            must(post_receive(receiver.qp.get(), {receiver.inbox.region.piece(0, 99)}));
            receiver.post(1);
            for (int i = 0; i != 2; ++i) sender.send(bare(receiver.mac, 100));
            next(receiver.inbox.cq.get(), IBV_WC_LOC_LEN_ERR);
            EXPECT_TRUE(untouched(receiver.inbox.region.bytes(99, 100)));
            EXPECT_EQ(receiver.inbox.take().size(), 100U);
        },
        {.receives = 0});
}

TEST(Frames, ReturnToTheirPortOnlyIfTheyAreForIt) {
    between_stations([](Station& sender, Station& receiver) {
        receiver.steer(Rule(0, 0, IBV_FLOW_ATTR_ALL_DEFAULT));
        EXPECT_TRUE(passes(sender, receiver, {.to = receiver.mac}));
        EXPECT_TRUE(passes(sender, receiver, {.to = group_mac}));
        EXPECT_FALSE(passes(sender, receiver, {.to = {2, 9, 9, 9, 9, 9}}));
        EXPECT_FALSE(passes(receiver, receiver, {.to = receiver.mac}));
    });
}

TEST(Frames, CannotBeWritesOrReads) {
    between_stations([](Station& sender, Station&) {
        if (Work(IBV_WR_RDMA_WRITE, {sender.outbox.piece(0, 64)}).post(sender.qp.get()) != 0) return;
        EXPECT_NE(next(sender.sent.get()).status, IBV_WC_SUCCESS);
    });
}

TEST(Checksums, AreFilledInOnRequest) {
    between_stations([](Station& sender, Station& receiver) {
        receiver.steer(Rule().to(receiver.mac));
        for (const std::uint8_t protocol : {tcp, udp}) {
            for (Packet packet : {Packet{.payload = filler(33)}, Packet{.vlan = 5, .payload = filler(1400)},
                                  Packet{.source = "fd00::1", .destination = "fd00::2"}}) {
                packet.to = receiver.mac;
                packet.protocol = protocol;
                const Frame right = packet.frame();
                packet.has_checksums = false;
                sender.send(packet.frame(), IBV_SEND_IP_CSUM);
                EXPECT_EQ(receiver.inbox.take(), right);
                sender.send(packet);
                EXPECT_EQ(receiver.inbox.take(), packet.frame());
            }
        }
    });
}

TEST(Checksums, AreFlaggedOnlyWhenBothAreRightInIpv4) {
    between_stations([](Station& sender, Station& receiver) {
        receiver.steer(Rule().to(receiver.mac));
        const auto is_flagged = [&](const Frame& frame) {
            sender.send(frame);
            receiver.inbox.take();
            return (receiver.inbox.last.wc_flags & IBV_WC_IP_CSUM_OK) != 0;
        };
        for (const std::uint8_t protocol : {tcp, udp}) {
            const Frame right = Packet{.to = receiver.mac, .protocol = protocol}.frame();
            EXPECT_TRUE(is_flagged(right));
            for (const std::size_t place : {std::size_t{22}, right.size() - 1}) {
                Frame wrong = right;
                wrong[place] ^= 1;
                EXPECT_FALSE(is_flagged(wrong)) << place;
            }
        }
        EXPECT_FALSE(is_flagged(Packet{.to = receiver.mac, .source = "fd00::1", .destination = "fd00::2"}.frame()));
    });
}

TEST(Vlan, IsStrippedOnRequest) {
    between_stations(
        [](Station& sender, Station& receiver) {
            receiver.steer(Rule().to(receiver.mac));
            sender.send({.to = receiver.mac, .vlan = 0x2005});
            EXPECT_EQ(receiver.inbox.take(), Packet{.to = receiver.mac}.frame());
            EXPECT_TRUE(passes(sender, receiver, {.to = receiver.mac}));
        },
        {.create_flags = IBV_QP_CREATE_CVLAN_STRIPPING});
}

TEST(Fcs, IsScatteredOnRequest) {
    between_stations(
        [](Station& sender, Station& receiver) {
            receiver.steer(Rule().to(group_mac));
            sender.send(bare(group_mac, 60));
            EXPECT_EQ(receiver.inbox.take(),
                      (bare(group_mac, 60) + Frame{0xb7, 0x36, 0x5, 0x48}));  // From zlib's crc32.
        },
        {.create_flags = IBV_QP_CREATE_SCATTER_FCS});
}

void expect_segments(Station& sender, Station& receiver, Packet whole, std::uint16_t mss) {
    constexpr std::uint8_t first_only = 0x80;  // CWR
    constexpr std::uint8_t last_only = 0x09;   // PSH and FIN
    whole.to = receiver.mac;
    whole.protocol = tcp;
    whole.sequence = 0xffffff00;
    whole.tcp_flags |= first_only | last_only;
    Packet head = whole;
    head.payload.clear();
    Frame header = head.frame();
    Work work = sender.work_for(whole.payload);
    ibv_send_wr& request = work.flag(IBV_SEND_IP_CSUM).request();
    request.opcode = IBV_WR_TSO;
    request.tso = {header.data(), static_cast<std::uint16_t>(header.size()), mss};
    must(work.post(sender.qp.get()));
    std::ranges::fill(header, 0);
    EXPECT_EQ(next(sender.sent.get(), IBV_WC_SUCCESS).opcode, IBV_WC_TSO);

    for (std::size_t offset = 0; offset < whole.payload.size(); offset += mss, ++whole.identification) {
        const std::size_t end = std::min(offset + mss, whole.payload.size());
        Packet segment = whole;
        segment.payload.assign(whole.payload.data() + offset, whole.payload.data() + end);
        segment.sequence += offset;
        if (offset != 0) segment.tcp_flags &= ~first_only;
        if (end != whole.payload.size()) segment.tcp_flags &= ~last_only;
        ASSERT_EQ(receiver.inbox.take(), segment.frame()) << offset;
        receiver.post(receiver.inbox.last.wr_id);
    }
    EXPECT_TRUE(receiver.inbox.stays_empty());
}

TEST(Tso, CutsAPayloadIntoSegments) {
    between_stations(
        [](Station& sender, Station& receiver) {
            receiver.steer(Rule().to(receiver.mac));
            expect_segments(sender, receiver, {.payload = filler(100)}, 1460);
            expect_segments(sender, receiver, {.vlan = 3, .payload = filler(3000)}, 1000);
            expect_segments(sender, receiver, {.source = "fd00::1", .destination = "::2", .payload = filler(4321)},
                            999);
            expect_segments(sender, receiver, {.payload = filler(std::size_t{250} * kib)}, 8960);
        },
        {.tso_header = 128});
}

}  // namespace
}  // namespace anyverbs::test
