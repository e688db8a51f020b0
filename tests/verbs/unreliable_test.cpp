// Unreliable connections and datagrams. On an idle fabric nothing is lost without a reason.
#include <arpa/inet.h>

#include <array>
#include <functional>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr Options uc{.type = IBV_QPT_UC, .bytes = mib};
constexpr Options ud{.type = IBV_QPT_UD};
constexpr std::size_t grh_size = sizeof(ibv_grh);

Options with_builders(Options options, bool builders) {
    options.builders = builders;
    return options;
}

// The sender gets no word of the loss, and the message behind the lost one arrives.
void expect_dropped(const Options& options, const std::function<Work(Side&)>& doomed, bool has_receive = true) {
    const std::size_t header = options.type == IBV_QPT_UD ? grh_size : 0;
    across(
        options,
        [&](Side& side) {
            fill(side.bytes(0, kib), 1);
            side.barrier();
            side.run(side.work(IBV_WR_SEND));
            side.barrier();
            side.run(doomed(side));
            side.barrier();
            side.barrier();
            side.run(side.work(IBV_WR_SEND, 77));
            EXPECT_EQ(side.state(), IBV_QPS_RTS);
        },
        [&](Side& side) {
            // The first message between two processes can take long enough to find a receive that is posted later.
            const std::size_t aside = options.bytes / 2;
            side.receive(kib, aside);
            side.barrier();
            side.received();
            if (has_receive) {
                side.receive(kib);
            }
            side.barrier();
            side.barrier();
            EXPECT_TRUE(stays_empty(side.receive_cq.get()));
            EXPECT_TRUE(untouched(side.bytes(0, aside)) && untouched(side.bytes(aside + kib)));
            side.receive(kib);
            side.barrier();
            EXPECT_EQ(side.received().byte_len, header + 77);
        });
}

// The call may refuse it, or the completion.
void expect_unavailable(const Options& options, ibv_wr_opcode opcode) {
    const Loopback pair(options);
    if (pair.a.try_post(pair.a.work(opcode)) == 0) {
        pair.a.sent(IBV_WC_LOC_QP_OP_ERR);
    }
}

TEST(UnreliableConnection, CarriesSendsAndWrites) {
    static constexpr std::array<std::size_t, 5> sizes{0, 1, 33, 5000, 100UL * kib};
    for (const bool builders : {false, true}) {
        across(
            with_builders(uc, builders),
            [](Side& side) {
                for (const std::size_t size : sizes) {
                    fill(side.bytes(0, size), size);
                    side.barrier();
                    side.run(side.work(IBV_WR_RDMA_WRITE, size).to(side.peer.memory + mib / 4));
                    side.run(side.work(IBV_WR_RDMA_WRITE_WITH_IMM, size).to(side.peer.memory + mib / 2).immediate(5));
                    side.run(side.work(IBV_WR_SEND, size));
                    clear(side.bytes(0, size));  // A completion gives the buffer back, delivered or not.
                }
            },
            [](Side& side) {
                for (const std::size_t size : sizes) {
                    side.receive(0);
                    side.receive(size);
                    side.barrier();
                    EXPECT_EQ(ntohl(side.received().imm_data), 5U);
                    EXPECT_EQ(side.received().byte_len, size);
                    for (const std::size_t offset : {0U, mib / 4, mib / 2}) {
                        EXPECT_TRUE(holds(side.bytes(offset, size), size)) << size << " at " << offset;
                    }
                }
            });
    }
}

TEST(UnreliableConnection, DropsASendThatFindsNoReceive) {
    expect_dropped(
        uc, [](Side& side) { return side.work(IBV_WR_SEND); }, false);
}

TEST(UnreliableConnection, DropsAWriteOutOfBounds) {
    expect_dropped(uc, [](Side& side) { return side.work(IBV_WR_RDMA_WRITE).to(side.peer.memory + mib); });
}

TEST(UnreliableConnection, NeedsNoPeerToComplete) {
    across_unconnected(
        uc,
        [](Side& side) {
            side.connect(side.peer);
            side.run(side.work(IBV_WR_SEND));
            EXPECT_EQ(side.run(side.work(IBV_WR_RDMA_WRITE)).opcode, IBV_WC_RDMA_WRITE);
        },
        [](Side&) {});
}

TEST(UnreliableConnection, HasNoReadsOrAtomics) {
    expect_unavailable(uc, IBV_WR_RDMA_READ);
    expect_unavailable(uc, IBV_WR_ATOMIC_FETCH_AND_ADD);
}

TEST(Datagrams, ArriveBehindRoomForAHeader) {
    for (const bool builders : {false, true}) {
        across(
            with_builders(ud, builders),
            [](Side& side) {
                for (const std::uint32_t size : {0U, 1U, 33U, side.device.mtu()}) {
                    fill(side.bytes(0, size), size);
                    side.barrier();
                    EXPECT_EQ(side.run(side.work(IBV_WR_SEND_WITH_IMM, size).immediate(size)).opcode, IBV_WC_SEND);
                }
            },
            [](Side& side) {
                for (const std::uint32_t size : {0U, 1U, 33U, side.device.mtu()}) {
                    must(post_receive(side.qp.get(),
                                      {side.memory.piece(0, grh_size), side.memory.piece(kib, size + 1)}));
                    side.barrier();
                    const ibv_wc got = side.received();
                    EXPECT_EQ(got.byte_len, grh_size + size);
                    EXPECT_EQ(got.qp_num, side.qp->qp_num);
                    EXPECT_EQ(got.src_qp, side.peer.address.qp_number);
                    EXPECT_EQ(got.slid, side.peer.address.lid);
                    EXPECT_EQ(ntohl(got.imm_data), size);
                    EXPECT_EQ((got.wc_flags & IBV_WC_GRH) != 0, side.device.ethernet());
                    EXPECT_TRUE(holds(side.bytes(kib, size), size) && untouched(side.bytes(kib + size)));
                }
            });
    }
}

Owned<ibv_ah> handle_for(const Device& device, const Address& address, bool global) {
    ibv_ah_attr route = device.route_to(address, global);
    return own(ibv_create_ah(device.pd.get(), &route));
}

ibv_grh header_in(const Endpoint& end) {
    ibv_grh header{};
    copy(end.bytes(0, grh_size), {reinterpret_cast<std::uint8_t*>(&header), grh_size});
    return header;
}

TEST(Datagrams, GlobalHeaderNamesBothEnds) {
    Loopback pair(ud);
    pair.a.ah = handle_for(pair.device, pair.a.peer.address, true);
    pair.b.receive(kib);
    pair.a.run(pair.a.work(IBV_WR_SEND));
    EXPECT_NE(pair.b.received().wc_flags & IBV_WC_GRH, 0U);
    ibv_gid gid = pair.device.gid;
    if (IN6_IS_ADDR_V4MAPPED(&gid)) {  // An IPv4 header fills the second half.
        const Bytes address = Bytes(gid.raw).last(4);
        EXPECT_EQ(be64toh(load_word(pair.b.bytes(16))) >> 24U & 0xffU, 0x45U);
        EXPECT_TRUE(same(pair.b.bytes(32, 4), address) && same(pair.b.bytes(36, 4), address));
    } else {
        const ibv_grh header = header_in(pair.b);
        EXPECT_EQ(ntohl(header.version_tclass_flow) >> 28U, 6U);
        EXPECT_EQ(header.next_hdr, pair.device.ethernet() ? IPPROTO_UDP : 0x1b);
        EXPECT_TRUE(same(pair.b.bytes(8, 16), gid.raw) && same(pair.b.bytes(24, 16), gid.raw));
    }
}

TEST(Datagrams, CanBeAnsweredFromTheirCompletion) {
    for (const bool global : {false, true}) {
        across(
            ud,
            [&](Side& side) {
                side.ah = handle_for(side.device, side.peer.address, global);
                side.receive(kib);
                side.barrier();
                side.run(side.work(IBV_WR_SEND));
                EXPECT_EQ(side.received().byte_len, grh_size + 21);
            },
            [](Side& side) {
                side.receive(kib);
                side.barrier();
                ibv_wc got = side.received();
                ibv_grh header = header_in(side);
                const auto back = own(ibv_create_ah_from_wc(side.device.pd.get(), &got, &header, port_number));
                side.run(side.work(IBV_WR_SEND, 21).to(back.get(), got.src_qp, test_qkey));
            });
    }
}

TEST(Datagrams, AreDroppedWithoutAReceive) {
    expect_dropped(
        ud, [](Side& side) { return side.work(IBV_WR_SEND); }, false);
}

TEST(Datagrams, AreDroppedForAWrongKeyOrNumber) {
    expect_dropped(ud,
                   [](Side& side) { return side.work(IBV_WR_SEND).to(side.ah.get(), side.peer.address.qp_number, 1); });
    expect_dropped(ud, [](Side& side) {
        return side.work(IBV_WR_SEND).to(side.ah.get(), side.peer.address.qp_number ^ 0x800U, test_qkey);
    });
}

TEST(Datagrams, KeyWithItsTopBitSetMeansTheSendersOwn) {
    const Loopback pair(ud);
    pair.b.receive(kib);
    pair.a.run(pair.a.work(IBV_WR_SEND).to(pair.a.ah.get(), pair.b.qp->qp_num, 0x80000000));
    EXPECT_EQ(pair.b.received().byte_len, grh_size + 8);
}

TEST(Datagrams, LongerThanTheMtuFail) {
    const Loopback pair(ud);
    pair.b.receive(32UL * kib);
    pair.a.run(pair.a.work(IBV_WR_SEND, pair.device.mtu() + 1), IBV_WC_LOC_LEN_ERR);
    EXPECT_TRUE(stays_empty(pair.b.receive_cq.get()));
}

TEST(Datagrams, SendErrorStopsOnlyTheSendQueue) {
    const Loopback pair(ud);
    const Endpoint& a = pair.a;
    a.receive(kib);
    a.run(a.work(IBV_WR_SEND).from({a.memory.piece(a.memory.size(), 8)}), IBV_WC_LOC_PROT_ERR);
    ASSERT_EQ(a.state(), IBV_QPS_SQE);
    a.run(a.work(IBV_WR_SEND), IBV_WC_WR_FLUSH_ERR);
    pair.b.run(pair.b.work(IBV_WR_SEND));
    a.received();
    must(move_to(a.qp.get(), IBV_QPS_RTS));
    pair.b.receive(kib);
    a.run(a.work(IBV_WR_SEND));
    pair.b.received();
}

TEST(Datagrams, ReceiveMustHoldTheHeaderToo) {
    const Loopback pair(ud);
    pair.b.receive(grh_size + 7);
    pair.a.run(pair.a.work(IBV_WR_SEND, 8));
    pair.b.received(IBV_WC_LOC_LEN_ERR);
    EXPECT_EQ(pair.a.state(), IBV_QPS_RTS);
}

TEST(Datagrams, HaveNoRemoteAccess) { expect_unavailable(ud, IBV_WR_RDMA_WRITE); }

TEST(Datagrams, BurstArrivesWholeIfReceivesAreThere) {
    static constexpr std::uint32_t count = 500;
    across(
        {.type = IBV_QPT_UD, .bytes = mib, .depth = count},
        [](Side& side) {
            side.barrier();
            for (std::uint32_t i = 0; i < count; ++i) {
                side.run(side.work(IBV_WR_SEND_WITH_IMM, kib).immediate(i));
            }
            side.barrier();
        },
        [](Side& side) {
            for (std::size_t i = 0; i < count; ++i) {
                side.receive(2UL * kib, 2 * i * kib);
            }
            side.barrier();
            side.barrier();
            for (std::uint32_t i = 0; i < count; ++i) {
                ASSERT_EQ(ntohl(side.received().imm_data), i);
            }
        });
}

Address group_on(const Device& device) {
    Address group{.qp_number = 0xffffff, .lid = 0xc001};
    const char* on_ethernet = IN6_IS_ADDR_V4MAPPED(&device.gid) ? "::ffff:239.255.7.7" : "ff05::707";
    inet_pton(AF_INET6, device.ethernet() ? on_ethernet : "ff12:401b:ffff::707", &group.gid);
    return group;
}

TEST(Multicast, EachMemberGetsOneCopyUntilItLeaves) {
    SKIP_UNLESS(limits().max_mcast_grp > 0);
    const auto member = [](bool leaves) {
        return [=](Channel& sender) {
            const Loopback pair(ud);  // Only `a` joins.
            const Address group = group_on(pair.device);
            for (std::size_t i = 0; i < 4; ++i) {
                pair.a.receive(kib, i * kib);
                pair.b.receive(kib, i * kib);
            }
            must(ibv_attach_mcast(pair.a.qp.get(), &group.gid, group.lid));
            must(ibv_attach_mcast(pair.a.qp.get(), &group.gid, group.lid));  // Changes nothing.
            sender.barrier();
            const ibv_wc got = pair.a.received();
            EXPECT_NE(got.wc_flags & IBV_WC_GRH, 0U);
            EXPECT_TRUE(holds(pair.a.bytes(grh_size, 100), 1));
            if (leaves) {
                must(ibv_detach_mcast(pair.a.qp.get(), &group.gid, group.lid));
            }
            sender.barrier();
            if (!leaves) {
                EXPECT_EQ(pair.a.received().byte_len, grh_size + 50);
                must(ibv_detach_mcast(pair.a.qp.get(), &group.gid, group.lid));
            }
            sender.barrier();
            EXPECT_TRUE(stays_empty(pair.a.receive_cq.get()) && stays_empty(pair.b.receive_cq.get()));
        };
    };
    Child staying(member(false));
    Child leaving(Host::same, member(true));
    const Device device;
    Endpoint sender(device, ud);
    sender.connect({group_on(device)});
    sender.ah = handle_for(device, sender.peer.address, true);
    fill(sender.bytes(0, 100), 1);
    for (const std::size_t size : {100U, 50U}) {
        staying.channel().barrier();
        leaving.channel().barrier();
        sender.run(sender.work(IBV_WR_SEND, size));
    }
    staying.channel().barrier();
    leaving.channel().barrier();
}

TEST(Multicast, MembershipRules) {
    SKIP_UNLESS(limits().max_mcast_grp > 0);
    const Loopback pair(ud);
    const Endpoint reliable(pair.device);
    const Address group = group_on(pair.device);
    ibv_qp* const qp = pair.a.qp.get();
    EXPECT_EQ(ibv_attach_mcast(reliable.qp.get(), &group.gid, group.lid), EINVAL);
    EXPECT_EQ(ibv_attach_mcast(qp, &pair.device.gid, group.lid), EINVAL);
    EXPECT_EQ(ibv_detach_mcast(qp, &group.gid, group.lid), EINVAL);
    must(ibv_attach_mcast(qp, &group.gid, group.lid));
    ASSERT_EQ(ibv_destroy_qp(qp), EBUSY);
    EXPECT_EQ(ibv_detach_mcast(qp, &group.gid, group.lid), 0);
}

TEST(AddressHandles, NeedARealPortAndOnEthernetAGlobalRoute) {
    const Device device;
    ibv_ah_attr route = device.route_to(device.address(0));
    route.port_num = 200;
    EXPECT_EQ(refusal(ibv_create_ah(device.pd.get(), &route)), EINVAL);
    route.port_num = port_number;
    route.is_global = 0;
    EXPECT_EQ(refusal(ibv_create_ah(device.pd.get(), &route)), device.ethernet() ? EINVAL : 0);
}

}  // namespace
}  // namespace anyverbs::test
