// What the dynamically connected transport carries, and between whom.
#include "mlx5/dc.hpp"

#include <arpa/inet.h>

#include <array>
#include <cstring>

#include "cm/ids.hpp"

namespace anyverbs::test {
namespace {

TEST(Dc, ABindOrInvalidationTakesNoAddress) {
    constexpr std::uint64_t on_keys = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
    in_loopback({.kind = Kind::dc, .options = {.more_builders = on_keys}}, [](Party& party, Party&) {
        const auto mr = party.device.enrol(party.bytes(), full_access | IBV_ACCESS_MW_BIND);
        const auto window = own(ibv_alloc_mw(party.device.pd.get(), IBV_MW_TYPE_2));
        const std::uint32_t key = ibv_inc_rkey(window->rkey);
        const ibv_mw_bind_info range{mr.get(), party.memory.remote().address, 100, IBV_ACCESS_REMOTE_READ};
        for (Work work : {Work(IBV_WR_BIND_MW, {}).binding(window.get(), key, range),
                          Work(IBV_WR_LOCAL_INV, {}).invalidating(key)}) {
            EXPECT_EQ(party.batch([&] { party.add(work); }), EINVAL);
            const auto with_xrc_setter = [&] {
                work.build(party.builder());
                ibv_wr_set_xrc_srqn(party.builder(), 1);
            };
            EXPECT_EQ(party.batch(with_xrc_setter), EINVAL);
            must(party.batch([&] { work.build(party.builder()); }));
            party.sent();
        }
    });
}

TEST(Dc, SendsArriveThroughTheSharedQueue) {
    static constexpr std::array<std::size_t, 6> lengths{0, 1, 33, 4096, 4097, 60'000};
    between(
        dc,
        [](Party& party) {
            for (const std::size_t length : lengths) {
                fill(party.bytes(0, length), length);
                Work work = party.work(IBV_WR_SEND_WITH_IMM, length).immediate(length).id(length);
                const ibv_wc done = party.run(work.flag(length == 33 ? IBV_SEND_INLINE : 0));
                EXPECT_EQ(done.opcode, IBV_WC_SEND);
                EXPECT_EQ(done.wr_id, length);
                EXPECT_EQ(done.qp_num, party.qp->qp_num);
            }
        },
        [](Party& party) {
            for (const std::size_t length : lengths) {
                party.receive(party.memory.size(), 0, length);
                const ibv_wc done = party.received();
                EXPECT_EQ(done.opcode, IBV_WC_RECV);
                EXPECT_EQ(done.wr_id, length);
                EXPECT_EQ(done.byte_len, length);
                EXPECT_EQ(ntohl(done.imm_data), length);
                EXPECT_EQ(done.qp_num, party.target->qp_num);
                EXPECT_TRUE(holds(party.bytes(0, length), length));
            }
        });
}

TEST(Dc, HasTheOneSidedOperationsOfRc) {
    constexpr std::size_t length = 10'000;
    for (const Memory memory : {Memory::ordinary, Memory::memfd}) {
        between(
            {.kind = Kind::dc, .options = {.memory = memory}},
            [](Party& party) {
                fill(party.bytes(0, length), 1);
                EXPECT_EQ(party.run(party.work(IBV_WR_RDMA_WRITE, length)).opcode, IBV_WC_RDMA_WRITE);
                clear(party.bytes(0, length));
                EXPECT_EQ(party.run(party.work(IBV_WR_RDMA_READ, length)).opcode, IBV_WC_RDMA_READ);
                EXPECT_TRUE(holds(party.bytes(0, length), 1));
                party.run(party.work(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, length).operands(5));
                party.run(party.work(IBV_WR_ATOMIC_CMP_AND_SWP, 8, length).operands(5, 9));
                EXPECT_EQ(load_word(party.bytes(length)), 5U);
                party.run(party.work(IBV_WR_RDMA_WRITE_WITH_IMM, 100).immediate(7));
            },
            [](Party& party) {
                party.receive(0);
                const ibv_wc done = party.received();
                EXPECT_EQ(done.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
                EXPECT_EQ(ntohl(done.imm_data), 7U);
                EXPECT_TRUE(holds(party.bytes(0, length), 1));
                EXPECT_EQ(load_word(party.bytes(length)), 9U);
            });
    }
}

TEST(Dc, OneInitiatorAlternatesBetweenTwoTargetsWithTheirOwnKeys) {
    constexpr std::uint32_t count = 40;
    constexpr std::uint64_t second_key = 42;
    between(
        dc,
        [](Party& party) {
            const std::array<Destination, 2> targets{
                {{party.peer.address.qp_number}, {party.other->hear<std::uint32_t>(), second_key}}};
            must(party.batch([&] {
                for (std::uint32_t i = 0; i < count; ++i) {
                    party.add(party.work(IBV_WR_SEND_WITH_IMM).immediate(i).id(i), targets.at(i % 2));
                }
            }));
            for (std::uint32_t i = 0; i < count; ++i) EXPECT_EQ(party.sent().wr_id, i);
            party.barrier();
        },
        [](Party& party) {
            const auto second = party.another_target(second_key);
            for (std::uint32_t i = 0; i < count; ++i) party.receive();
            party.other->tell(second->qp_num);
            for (std::uint32_t i = 0; i < count; ++i) {
                const ibv_wc done = party.received();
                EXPECT_EQ(ntohl(done.imm_data), i);
                EXPECT_EQ(done.qp_num, (i % 2 == 0 ? party.target : second)->qp_num);
            }
            party.barrier();
        });
}

TEST(Dc, OneInitiatorReachesSeveralProcessesAndCompletesInOrder) {
    constexpr std::uint32_t rounds = 200;
    const Part serve = [](Channel& parent) {
        const Device device;
        const Party party(device, dc);
        parent.tell(party.card());
        for (std::uint32_t round = 0; round < rounds; ++round) {
            party.receive();
            EXPECT_EQ(ntohl(party.received().imm_data), round);
            EXPECT_GE(load_word(party.bytes(64)), round + 1) << "the write before it has landed";
        }
        parent.barrier();
    };
    in_a_process([&] {
        std::array<Child, 3> servers{Child(serve), Child(serve), Child(serve)};
        const Device device;
        Party party(device, dc);
        std::vector<Card> cards;
        cards.reserve(servers.size());
        for (Child& server : servers) cards.push_back(server.channel().hear<Card>());
        party.connect(cards[0]);
        for (std::uint32_t round = 0; round < rounds; ++round) {
            store_word(party.bytes(), round + 1);
            for (std::size_t i = 0; i < cards.size(); ++i) {
                const Destination to{cards[i].address.qp_number};
                party.post(party.work(IBV_WR_RDMA_WRITE).to(cards[i].memory + 64).unsignalled(), to);
                party.post(party.work(IBV_WR_SEND_WITH_IMM).immediate(round).id(i), to);
            }
            for (std::size_t i = 0; i < cards.size(); ++i) EXPECT_EQ(party.sent().wr_id, i);
        }
        for (Child& server : servers) server.channel().barrier();
    });
}

TEST(Dc, ManyInitiatorsShareOneTarget) {
    static constexpr std::uint32_t initiators = 8;
    constexpr std::uint32_t each = 20;
    constexpr std::size_t length = 20'000;
    between(
        dc,
        [](Party& first) {
            std::vector<std::unique_ptr<Party>> parties;
            for (std::uint32_t i = 0; i < initiators; ++i) {
                Party& party = *parties.emplace_back(std::make_unique<Party>(first.device, dc));
                party.connect(first.peer);
                fill(party.bytes(0, length), i);
                for (std::uint32_t n = 0; n < each; ++n) {
                    party.post(party.work(IBV_WR_SEND_WITH_IMM, length).immediate(n * initiators + i));
                }
            }
            for (std::uint32_t n = 0; n < each * initiators; ++n) parties[n % initiators]->sent();
        },
        [](Party& party) {
            std::array<std::uint32_t, initiators> seen{};
            for (std::size_t slot = 0; slot < 3; ++slot) party.receive(length, slot * length, slot);
            for (std::uint32_t n = 0; n < each * initiators; ++n) {
                const ibv_wc done = party.received();
                const std::uint32_t from = ntohl(done.imm_data) % initiators;
                EXPECT_EQ(ntohl(done.imm_data) / initiators, seen.at(from)++);
                EXPECT_TRUE(holds(party.bytes(done.wr_id * length, length), from));
                party.receive(length, done.wr_id * length, done.wr_id);
            }
        });
}

// The connection manager finds the path and carries the target's number. A reserved number stands in for a queue pair.
void meet_through_the_manager(Channel& other, bool active) {
    const Events events;
    const Device device;
    Party party(device, dc);
    std::uint32_t reserved = 0;
    must(mlx5dv_reserved_qpn_alloc(device.context.get(), &reserved));
    Card mine = party.card();
    rdma_conn_param parameters = carrying({reinterpret_cast<std::uint8_t*>(&mine), sizeof mine});
    parameters.qp_num = reserved;

    const Id listener = active ? Id() : events.listener();
    Id id;
    if (active) {
        id = events.routed({peer_host(), other.hear<std::uint16_t>()});
        must(rdma_connect(id.get(), &parameters));
    } else {
        other.tell(port_of(listener.get()));
    }
    {
        const Event event = events.expect(active ? RDMA_CM_EVENT_CONNECT_RESPONSE : RDMA_CM_EVENT_CONNECT_REQUEST);
        std::memcpy(&party.peer, event->param.conn.private_data, sizeof party.peer);
        if (!active) id.reset(event->id);
    }
    ibv_qp_attr path{.qp_state = IBV_QPS_RTR};
    int mask = 0;
    must(rdma_init_qp_attr(id.get(), &path, &mask));
    party.connect(party.peer);
    party.dc_route = own(ibv_create_ah(device.pd.get(), &path.ah_attr));
    must(active ? rdma_establish(id.get()) : rdma_accept(id.get(), &parameters));
    if (!active) events.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_EQ(other.exchange(reserved), path.dest_qp_num);

    party.receive(100, 100);
    fill(party.bytes(0, 100), active ? 1 : 2);
    party.run(party.work(IBV_WR_SEND, 100));
    party.received();
    EXPECT_TRUE(holds(party.bytes(100, 100), active ? 2 : 1));
    other.barrier();
    if (active) must(rdma_disconnect(id.get()));
    events.expect(RDMA_CM_EVENT_DISCONNECTED);
    must(mlx5dv_reserved_qpn_dealloc(device.context.get(), reserved));
}

TEST(Dc, ConnectsThroughTheConnectionManager) {
    in_two_processes([](Channel& other) { meet_through_the_manager(other, true); },
                     [](Channel& other) { meet_through_the_manager(other, false); });
}

}  // namespace
}  // namespace anyverbs::test
