// The dynamically connected transport.
#include <arpa/inet.h>

#include <array>
#include <cstring>

#include "cm/ids.hpp"
#include "mlx5/party.hpp"

namespace anyverbs::test {
namespace {

const Wishes dc{.kind = Kind::dc};
const Wishes impatient{.kind = Kind::dc, .options = {.timeout = 10, .retries = 1}};

// Tries every bit of the mask the other way, each time on a new queue pair.
void check_mask(mlx5dv_dc_type type, ibv_qp_state from, ibv_qp_state to, int optional) {
    SCOPED_TRACE(testing::Message() << "from state " << from << " to " << to);
    const Device device;
    const auto cq = device.create_cq(8);
    const auto srq = create_srq(device.pd.get(), 8);
    Blueprint plan = type == MLX5DV_DCTYPE_DCT ? describe_target(device.pd.get(), cq.get(), srq.get())
                                               : describe_sender(dc, device.pd.get(), cq.get(), cq.get());
    for (int bit = 0; bit <= IBV_QP_DEST_QPN; bit = bit == 0 ? IBV_QP_STATE : 2 * bit) {
        const auto qp = own(Blueprint(plan).create());
        bring_up_dc(qp.get(), type, device, {}, from);
        Transition step = dc_transition(type, to, device);
        step.attributes.cur_qp_state = from;
        step.attributes.alt_ah_attr = step.attributes.ah_attr;
        step.attributes.alt_port_num = port_number;
        step.mask = (from == to ? IBV_QP_STATE : step.mask) ^ bit;
        const bool allowed = (bit & ~optional) == 0;
        EXPECT_EQ(step.apply(qp.get()), allowed ? 0 : EINVAL) << "with bit " << bit << " flipped";
        // A target cannot be queried before RTR.
        EXPECT_EQ(type == MLX5DV_DCTYPE_DCT ? qp->state : state_of(qp.get()), allowed ? to : from)
            << "with bit " << bit << " flipped";
    }
}

TEST(DcStates, InitiatorTakesExactMasks) {
    in_a_process([] {
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_RESET, IBV_QPS_INIT, 0);
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_INIT, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT);
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QP_PKEY_INDEX | IBV_QP_AV);
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_MIN_RNR_TIMER);
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_RTS, IBV_QPS_RTS, IBV_QP_MIN_RNR_TIMER);
    });
}

TEST(DcStates, TargetTakesExactMasks) {
    in_a_process([] {
        check_mask(MLX5DV_DCTYPE_DCT, IBV_QPS_RESET, IBV_QPS_INIT, 0);
        check_mask(MLX5DV_DCTYPE_DCT, IBV_QPS_INIT, IBV_QPS_RTR, 0);
    });
}

TEST(DcStates, InitiatorCanAlwaysBeResetAndFailsFromAnyOtherState) {
    in_a_process([] {
        const Device device;
        const Party party(device, dc);
        ibv_qp* const qp = party.qp.get();
        EXPECT_EQ(move_to(qp, IBV_QPS_ERR), EINVAL);
        EXPECT_EQ(move_to(qp, IBV_QPS_RESET), 0);
        EXPECT_EQ(dc_transition(MLX5DV_DCTYPE_DCI, IBV_QPS_RTR, device).apply(qp), EINVAL);
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
            bring_up_dc(qp, MLX5DV_DCTYPE_DCI, device, {}, state);
            EXPECT_EQ(move_to(qp, IBV_QPS_SQD), EINVAL);
            EXPECT_EQ(move_to(qp, IBV_QPS_RESET), 0);
            bring_up_dc(qp, MLX5DV_DCTYPE_DCI, device, {}, state);
            EXPECT_EQ(move_to(qp, IBV_QPS_ERR), 0);
            EXPECT_EQ(party.state(), IBV_QPS_ERR);
            EXPECT_EQ(move_to(qp, IBV_QPS_RESET), 0);
        }
    });
}

TEST(DcStates, TargetGetsItsNumberAtReadyToReceiveAndStaysThere) {
    in_a_process([] {
        const Device device;
        const Party party(device, dc);
        const auto target = own(describe_target(device.pd.get(), party.receive_cq.get(), party.srq.get()).create());
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR}) {
            EXPECT_EQ(target->qp_num, 0U);
            bring_up_dc(target.get(), MLX5DV_DCTYPE_DCT, device, {}, state);
            for (const ibv_qp_state illegal : {IBV_QPS_RESET, IBV_QPS_ERR, state}) {
                EXPECT_EQ(move_to(target.get(), illegal), EINVAL);
            }
            EXPECT_EQ(dc_transition(MLX5DV_DCTYPE_DCT, IBV_QPS_RTS, device).apply(target.get()), EINVAL);
        }
        EXPECT_NE(target->qp_num, 0U);
        EXPECT_NE(target->qp_num, party.target->qp_num);
        EXPECT_EQ(state_of(target.get()), IBV_QPS_RTR);
    });
}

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

void recover(Party& party) {
    EXPECT_EQ(party.state(), IBV_QPS_ERR);
    must(move_to(party.qp.get(), IBV_QPS_RESET));
    party.connect(party.peer);
}

// No public source gives the status that hardware reports.
void expect_wrong_key(const Party& party) {
    const ibv_wc done = next(party.send_cq.get());
    EXPECT_NE(done.status, IBV_WC_SUCCESS);
    if (on_anyverbs()) {
        EXPECT_EQ(done.status, IBV_WC_REM_ACCESS_ERR);
    }
}

TEST(DcErrors, KeyThatDiffersInEitherHalfDeliversNothingAndTheTargetKeepsServing) {
    for (const Memory memory : {Memory::ordinary, Memory::memfd}) {
        between(
            {.kind = Kind::dc, .options = {.memory = memory}},
            [](Party& party) {
                fill(party.bytes(0, 100), 1);
                party.barrier();
                for (const unsigned bit : {0U, 32U, 63U}) {
                    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
                        // A request with the right key comes first, in case the NIC remembers the target.
                        party.run(party.work(IBV_WR_RDMA_WRITE, 8, 1000));
                        party.post(party.work(opcode, 100),
                                   Destination{party.peer.address.qp_number, test_dc_key ^ std::uint64_t{1} << bit});
                        expect_wrong_key(party);
                        recover(party);
                    }
                }
                EXPECT_TRUE(holds(party.bytes(0, 100), 1));
                party.barrier();
                party.barrier();
                party.run(party.work(IBV_WR_SEND, 100));
            },
            [](Party& party) {
                party.receive(100, 0, 1);
                party.barrier();
                party.barrier();
                EXPECT_TRUE(stays_empty(party.receive_cq.get()));
                EXPECT_TRUE(untouched(party.bytes()));
                party.barrier();
                EXPECT_EQ(party.received().wr_id, 1U);
                EXPECT_TRUE(holds(party.bytes(0, 100), 1));
            });
    }
}

TEST(DcErrors, AccessNeedsTheRightsOfBothTheTargetAndTheRegion) {
    for (const auto& [opcode, right] :
         {std::pair{IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE}, std::pair{IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ},
          std::pair{IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC}}) {
        const unsigned rest = ~unsigned{right};
        for (const Options& options : {Options{.mr_access = full_access & rest}, {.qp_access = remote_access & rest}}) {
            between(
                {.kind = Kind::dc, .options = options},
                [opcode = opcode](Party& party) {
                    fill(party.bytes(0, 8), 1);
                    Work work = party.work(opcode);
                    party.post(opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? work.operands(1) : work);
                    const ibv_wc_status status = next(party.send_cq.get()).status;
                    EXPECT_TRUE(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR) << status;
                    EXPECT_TRUE(holds(party.bytes(0, 8), 1));
                    recover(party);
                    party.run(party.work(IBV_WR_SEND, 0));
                },
                [](Party& party) {
                    party.receive(0);
                    party.received();
                    EXPECT_TRUE(untouched(party.bytes()));
                });
        }
    }
}

TEST(DcErrors, FailureFlushesTheWorkForAllTargets) {
    between(
        dc,
        [](Party& party) {
            const Destination second{party.other->hear<std::uint32_t>()};
            fill(party.bytes(0, 8), 1);
            must(party.batch([&] {
                party.add(party.work(IBV_WR_RDMA_WRITE).to({party.peer.memory.address, party.peer.memory.key ^ 1U}));
                party.add(party.work(IBV_WR_RDMA_WRITE), second);
                party.add(party.work(IBV_WR_RDMA_WRITE).unsignalled());
            }));
            party.sent(IBV_WC_REM_ACCESS_ERR);
            party.sent(IBV_WC_WR_FLUSH_ERR);
            party.sent(IBV_WC_WR_FLUSH_ERR);
            party.run(party.work(IBV_WR_RDMA_WRITE), IBV_WC_WR_FLUSH_ERR);
            recover(party);
            party.run(party.work(IBV_WR_RDMA_READ));
            EXPECT_TRUE(untouched(party.bytes(0, 8)));
            party.barrier();
        },
        [](Party& party) {
            const auto second = party.another_target(test_dc_key);
            party.other->tell(second->qp_num);
            party.barrier();
        });
}

TEST(DcErrors, TargetThatIsGoneOrIsNoTargetExhaustsTheRetries) {
    between(
        impatient,
        [](Party& party) {
            for (const std::uint32_t number : party.other->hear<std::array<std::uint32_t, 2>>()) {
                party.post(party.work(IBV_WR_RDMA_WRITE), Destination{number});
                party.sent(IBV_WC_RETRY_EXC_ERR);
                recover(party);
            }
        },
        [](Party& party) {
            const std::uint32_t gone = party.another_target(test_dc_key)->qp_num;
            party.other->tell(std::array{gone, party.qp->qp_num});
        });
}

TEST(DcErrors, KilledTargetExhaustsTheRetries) {
    in_a_process([] {
        Child victim([](Channel& parent) {
            const Device device;
            const Party party(device, dc);
            parent.tell(party.card());
            parent.barrier();
        });
        const Device device;
        Party party(device, impatient);
        party.connect(victim.channel().hear<Card>());
        victim.kill();
        party.run(party.work(IBV_WR_SEND), IBV_WC_RETRY_EXC_ERR);
    });
}

TEST(DcErrors, EmptySharedQueueIsNotReady) {
    toward_idle_peer({.kind = Kind::dc, .options = {.rnr_retries = 1}},
                     [](Party& party) { party.run(party.work(IBV_WR_SEND), IBV_WC_RNR_RETRY_EXC_ERR); });
}

// Four streams, of which two in error stop the initiator.
const Wishes streamed{.kind = Kind::dc, .streams = mlx5dv_dci_streams{2, 1}};

// Writes word `stream`, with a key that is right or wrong.
void write_on(const Party& party, std::uint16_t stream, bool right = true) {
    Work work = party.work(IBV_WR_RDMA_WRITE, 8, stream * 8U).id(stream);
    if (!right) work.to({party.peer.memory.address, party.peer.memory.key ^ 1U});
    party.post(work, Destination{party.peer.address.qp_number, test_dc_key, stream});
}

TEST(DciStreams, ErrorFlushesOnlyItsStreamUntilItIsReset) {
    toward_idle_peer(streamed, [](Party& party) {
        fill(party.bytes(0, 32), 1);
        write_on(party, 1, false);
        write_on(party, 1);
        write_on(party, 2);
        EXPECT_EQ(party.sent(IBV_WC_REM_ACCESS_ERR).wr_id, 1U);
        EXPECT_EQ(party.sent(IBV_WC_WR_FLUSH_ERR).wr_id, 1U);
        EXPECT_EQ(party.sent().wr_id, 2U);
        EXPECT_EQ(party.state(), IBV_QPS_RTS);
        write_on(party, 1);
        party.sent(IBV_WC_WR_FLUSH_ERR);

        party.run(party.work(IBV_WR_RDMA_READ, 32).from({party.memory.piece(64, 32)}));
        EXPECT_TRUE(untouched(party.bytes(64, 16)));
        EXPECT_TRUE(holds(party.bytes(80, 8), 1, 16));
        must(mlx5dv_dci_stream_id_reset(party.qp.get(), 1));
        write_on(party, 1);
        party.sent();
    });
}

TEST(DcErrors, SendThatFailsHalfWayGivesItsReceiveToAnotherInitiator) {
    constexpr std::size_t half = std::size_t{3} * mib;
    for (Wishes wishes : {dc, streamed}) {
        wishes.options = {.bytes = 2 * half, .rnr_retries = 3};
        between(
            wishes,
            [&](Party& party) {
                ibv_sge bad = party.memory.piece(half, 8);
                bad.lkey ^= 1U;
                party.barrier();
                party.run(party.work(IBV_WR_SEND).from({party.memory.piece(0, half), bad}), IBV_WC_LOC_PROT_ERR);
                if (!wishes.streams) {
                    must(move_to(party.qp.get(), IBV_QPS_RESET));
                    bring_up_dc(party.qp.get(), MLX5DV_DCTYPE_DCI, party.device);
                }
                Party another(party.device, wishes);
                another.connect(party.peer);
                another.run(another.work(IBV_WR_SEND));
                party.barrier();
            },
            [](Party& party) {
                must(post_receive(party.srq.get(), {party.memory.piece(0, 2 * half)}));
                party.barrier();
                EXPECT_EQ(party.received().byte_len, 8U);
                party.barrier();
            });
    }
}

TEST(DciStreams, TooManyInErrorAtOnceStopTheInitiator) {
    toward_idle_peer(streamed, [](Party& party) {
        const auto fail = [&](std::uint16_t stream) {
            write_on(party, stream, false);
            party.sent(IBV_WC_REM_ACCESS_ERR);
            return party.state();
        };
        EXPECT_EQ(fail(1), IBV_QPS_RTS);
        must(mlx5dv_dci_stream_id_reset(party.qp.get(), 1));
        EXPECT_EQ(fail(2), IBV_QPS_RTS);
        EXPECT_EQ(fail(3), IBV_QPS_ERR);
        write_on(party, 0);
        party.sent(IBV_WC_WR_FLUSH_ERR);
        EXPECT_NE(mlx5dv_dci_stream_id_reset(party.qp.get(), 2), 0);

        recover(party);
        write_on(party, 2);
        party.sent();
    });
}

TEST(DciStreams, OnlyAnInitiatorWithStreamsResetsThem) {
    for (const Kind kind : {Kind::rc, Kind::dc}) {
        in_loopback({.kind = kind},
                    [](Party& party, Party&) { EXPECT_NE(mlx5dv_dci_stream_id_reset(party.qp.get(), 0), 0); });
    }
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
