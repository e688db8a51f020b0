// The work queues that mlx5dv_init_obj exposes.
#include "mlx5/raw_queues.hpp"

#include <bit>
#include <deque>

namespace anyverbs::test {
namespace {

INSTANTIATE_TEST_SUITE_P(, Raw, testing::Values(Kind::rc, Kind::uc, Kind::ud, Kind::dc),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, RawReliable, testing::Values(Kind::rc, Kind::dc), testing::PrintToStringParamName());

TEST_P(Raw, RingsHaveTheShapeOfTheHardware) {
    in_loopback(wishes({.depth = 50}), [](Party& party, Party&) {
        const Rings rings(party);
        const mlx5dv_qp& qp = rings.sends.view;
        EXPECT_EQ(qp.sq.stride, block_size);
        EXPECT_TRUE(std::has_single_bit(qp.sq.wqe_cnt) && qp.sq.wqe_cnt >= 50) << qp.sq.wqe_cnt;
        EXPECT_EQ(qp.rq.wqe_cnt, party.srq ? 0U : 64U);
        EXPECT_EQ(rings.receives.stride, party.srq ? 128U : 64U);
        EXPECT_TRUE(qp.bf.size == 0 || qp.bf.size == 256) << qp.bf.size;
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(qp.sq.buf) % block_size, 0U);
        EXPECT_EQ(load_record(&qp.dbrec[0]) | load_record(&qp.dbrec[1]), 0U);
        EXPECT_EQ(view_of(party.qp.get()).sq.buf, qp.sq.buf) << "a second export gives the same ring";
        EXPECT_NE(rings.sent.view.cqn, rings.received.view.cqn);
    });
}

TEST(RawAddress, HoldsTheLidAndTheGid) {
    in_a_process([] {
        Device device;
        ibv_ah_attr route = device.route_to(device.address(0), true);
        const auto ah = own(ibv_create_ah(device.pd.get(), &route));
        const Bytes vector = address_vector_of(ah.get());
        EXPECT_TRUE(same(vector.subspan(32), device.gid.raw));
        if (!device.ethernet()) {
            EXPECT_EQ(big_endian(vector, 14, 2), device.port.lid);
        }
    });
}

TEST_P(Raw, StoresAloneMoveAMessageAndNothingMovesBeforeThem) {
    constexpr std::size_t length = 300;
    for (const bool lent : {false, true}) {
        Wishes wanted = wishes();
        wanted.lent_memory = lent;
        wanted.cqe_size = lent ? 128 : 64;
        between(
            wanted, exported([](Party& party, Rings& rings) {
                fill(party.bytes(0, length), 1);
                party.barrier();
                rings.sends.write(Wqe(party, MLX5_OPCODE_SEND_IMM, signal_bit, 0x01020304)
                                      .pointer(party.memory.piece(0, 100))
                                      .pointer(party.memory.piece(100, length - 100)));
                EXPECT_TRUE(rings.sent.stays_empty());
                party.barrier();
                party.barrier();
                fill(party.bytes(0, length), 2);
                rings.sends.ring();
                const Cqe cqe = rings.sent.take(MLX5_CQE_REQ);
                EXPECT_EQ(cqe.send_opcode(), MLX5_OPCODE_SEND_IMM);
                EXPECT_EQ(cqe.qp_number(), party.qp->qp_num);
                EXPECT_EQ(cqe.counter(), 0U);
            }),
            exported([](Party& party, Rings& rings) {
                const unsigned slot = rings.receives.post({party.memory.piece(0, 200), party.memory.piece(1000, 200)});
                party.barrier();
                party.barrier();
                EXPECT_FALSE(rings.received.ready());
                EXPECT_TRUE(untouched(party.bytes()));
                party.barrier();
                const Cqe cqe = rings.received.take(MLX5_CQE_RESP_SEND_IMM);
                const std::size_t first = 200 - party.prefix();
                EXPECT_TRUE(holds(party.bytes(party.prefix(), first), 2));
                EXPECT_TRUE(holds(party.bytes(1000, length - first), 2, first));
                EXPECT_EQ(cqe.length(), party.prefix() + length);
                EXPECT_EQ(cqe.immediate(), 0x01020304U);
                EXPECT_EQ(cqe.qp_number(), party.receiver()->qp_num);
                EXPECT_EQ(cqe.counter(), slot);
                if (party.wishes.kind != Kind::ud) return;
                EXPECT_EQ(cqe.field(25, 3), party.peer.address.qp_number);
                EXPECT_EQ((cqe.field(24, 1) & 0x30U) != 0, party.device.ethernet()) << "the GRH bits";
                if (!party.device.ethernet()) {
                    EXPECT_EQ(cqe.field(22, 2), party.peer.address.lid);
                }
            }));
    }
}

TEST_P(RawReliable, WritesReadsAndAtomics) {
    static constexpr std::size_t length = 10'000;
    between(wishes(), exported([](Party& party, Rings& rings) {
                const auto run = [&](Wqe wqe) {
                    const unsigned index = rings.sends.post(wqe);
                    const Cqe cqe = rings.sent.take(MLX5_CQE_REQ);
                    EXPECT_EQ(cqe.counter(), index);
                    EXPECT_EQ(cqe.send_opcode(), wqe.bytes()[3]);
                    return cqe;
                };
                const auto atomic = [&](std::uint8_t opcode, std::uint64_t operand, std::uint64_t compare) {
                    run(Wqe(party, opcode)
                            .remote(party.peer.memory + length)
                            .operands(operand, compare)
                            .pointer(party.memory.piece(length, 8)));
                    return load_word(party.bytes(length));
                };
                fill(party.bytes(0, length), 1);
                run(one_sided(party, MLX5_OPCODE_RDMA_WRITE, length));
                clear(party.bytes());
                EXPECT_EQ(run(one_sided(party, MLX5_OPCODE_RDMA_READ, length).set(11, signal_bit | 0x80U, 1)).length(),
                          length);
                EXPECT_TRUE(holds(party.bytes(0, length), 1));
                EXPECT_EQ(atomic(MLX5_OPCODE_ATOMIC_FA, 5, 0), 0U);
                EXPECT_EQ(atomic(MLX5_OPCODE_ATOMIC_CS, 7, 4), 5U);
                EXPECT_EQ(atomic(MLX5_OPCODE_ATOMIC_CS, 9, 5), 5U);
                run(Wqe(party, MLX5_OPCODE_NOP, signal_bit | 0x20U));
                run(Wqe(party, MLX5_OPCODE_RDMA_WRITE_IMM, signal_bit, 77)
                        .remote(party.peer.memory + 2 * length)
                        .inline_data(party.bytes(0, 50)));
            }),
            exported([](Party& party, Rings& rings) {
                rings.receives.post({});
                const Cqe cqe = rings.received.take(MLX5_CQE_RESP_WR_IMM);
                EXPECT_EQ(cqe.immediate(), 77U);
                EXPECT_EQ(cqe.length(), 50U);
                EXPECT_TRUE(holds(party.bytes(0, length), 1));
                EXPECT_EQ(load_word(party.bytes(length)), 9U);
                EXPECT_TRUE(holds(party.bytes(2 * length, 50), 1));
            }));
}

TEST(RawRc, SendInvalidatesAWindow) {
    in_loopback({}, [](Party& party, Party& peer) {
        const auto mr = peer.device.enrol(peer.bytes(), full_access | IBV_ACCESS_MW_BIND);
        const auto window = own(ibv_alloc_mw(peer.device.pd.get(), IBV_MW_TYPE_2));
        const std::uint32_t key = ibv_inc_rkey(window->rkey);
        const ibv_mw_bind_info range{mr.get(), party.peer.memory.address, 100, IBV_ACCESS_REMOTE_READ};
        must(Work(IBV_WR_BIND_MW, {}).binding(window.get(), key, range).post(peer.qp.get()));
        peer.sent();

        Rings ours(party);
        Rings theirs(peer);
        party.peer.memory.key = key;
        theirs.receives.post({});
        ours.sends.post(one_sided(party, MLX5_OPCODE_RDMA_READ, 100));
        ours.sends.post(Wqe(party, MLX5_OPCODE_SEND_INVAL, 0x80, key));
        ours.sends.post(one_sided(party, MLX5_OPCODE_RDMA_READ, 100));
        EXPECT_EQ(theirs.received.take(MLX5_CQE_RESP_SEND_INV).immediate(), key);
        ours.sent.take(MLX5_CQE_REQ);
        EXPECT_EQ(ours.sent.take(MLX5_CQE_REQ_ERR).syndrome(), MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
    });
}

// WQEs of one to five blocks, so that some cross the ring's end; bursts, with and without a doorbell for each.
TEST_P(Raw, IndexesWrapAndTheCompletionRingLaps) {
    constexpr std::uint32_t burst = 32;
    constexpr std::uint32_t bursts = 900;
    constexpr std::size_t room = 300;
    const auto length_of = [](std::uint32_t number) { return number * 37 % 241; };
    in_loopback(wishes({.inline_bytes = 240}), [&](Party& party, Party& peer) {
        Rings ours(party);
        Rings theirs(peer);
        fill(party.bytes(0, 2 * room), 1);
        bool crossed = false;
        for (std::uint32_t first = 0; first < burst * bursts; first += burst) {
            std::deque<unsigned> slots;
            std::deque<unsigned> signalled;
            for (std::uint32_t i = 0; i < burst; ++i) {
                slots.push_back(theirs.receives.post({peer.memory.piece(i * room, room)}));
            }
            for (std::uint32_t number = first; number < first + burst; ++number) {
                const bool signal = number % 4 == 3;
                Wqe wqe(party, MLX5_OPCODE_SEND_IMM, signal ? signal_bit : 0, number);
                const unsigned index = ours.sends.write(wqe.inline_data(party.bytes(number % room, length_of(number))));
                crossed |= index % ours.sends.view.sq.wqe_cnt + wqe.blocks() > ours.sends.view.sq.wqe_cnt;
                if (signal) signalled.push_back(index);
                if (signal || first / burst % 2 == 0) ours.sends.ring(first / burst % 4 == 0);
            }
            for (const unsigned index : signalled) ASSERT_EQ(ours.sent.take(MLX5_CQE_REQ).counter(), index);
            for (std::uint32_t i = 0; i < burst; ++i) {
                const Cqe cqe = theirs.received.take(MLX5_CQE_RESP_SEND_IMM);
                ASSERT_EQ(cqe.immediate(), first + i);
                ASSERT_EQ(cqe.counter(), slots[i]);
                ASSERT_EQ(cqe.length(), peer.prefix() + length_of(first + i));
                ASSERT_TRUE(holds(peer.bytes(i * room + peer.prefix(), length_of(first + i)), 1, (first + i) % room));
            }
            // A shared queue is a list, so its slots may come back in any order.
            std::rotate(slots.begin(), slots.begin() + 5, slots.end());
            for (const unsigned slot : slots) theirs.receives.recycle(slot);
        }
        EXPECT_TRUE(crossed);
        EXPECT_GT(ours.sends.produced, 65536U);
        EXPECT_GT(ours.sent.consumed, 3 * ours.sent.view.cqe_cnt);
    });
}

TEST_P(RawReliable, ReceiveCounterWrapsWhileTheSenderWaitsForReceives) {
    constexpr std::uint32_t count = 66'000;
    constexpr std::uint32_t window = 500;
    between(
        wishes({.depth = 1000, .pieces = 1, .inline_bytes = 0, .rnr_timer = 1}),
        [](Party& party) {
            for (std::uint32_t i = 0; i < count; ++i) {
                Work work = party.work(IBV_WR_SEND_WITH_IMM, 0).immediate(i);
                party.post(i % window == window - 1 ? work : work.unsignalled());
                if (i % window == window - 1) party.sent();
            }
        },
        exported([](Party&, Rings& rings) {
            for (std::uint32_t i = 0; i < window; ++i) rings.receives.post({});
            for (std::uint32_t i = 0; i < count; ++i) {
                const Cqe cqe = rings.received.take(MLX5_CQE_RESP_SEND_IMM);
                ASSERT_EQ(cqe.immediate(), i);
                rings.receives.recycle(cqe.counter());
                rings.receives.post({});
            }
        }));
}

TEST(RawRc, QueuePairsThatMayShareARegisterAreAllServed) {
    in_a_process([] {
        const Device device;
        std::deque<Party> parties;
        std::deque<Rings> rings;
        for (int i = 0; i < 40; ++i) {
            Party& party = parties.emplace_back(device, Wishes{});
            party.connect(party.card());
            rings.emplace_back(party);
        }
        for (int round = 0; round < 3; ++round) {
            for (std::size_t i = 0; i < parties.size(); ++i) rings[i].sends.write(Wqe(parties[i], MLX5_OPCODE_NOP));
            for (Rings& one : rings) one.sends.ring();
            for (Rings& one : rings) EXPECT_EQ(one.sent.take(MLX5_CQE_REQ).counter(), round);
            EXPECT_TRUE(rings[0].sent.stays_empty());  // Long enough for the NIC to back off.
        }
    });
}

TEST_P(Raw, LibraryKeepsPostingAndPollingOnExportedQueues) {
    const Play play = [](Party& party) {
        const auto exchange = [&](std::uint64_t id, const std::function<void()>& before_polling) {
            party.receive(200, 1000, id);
            party.barrier();
            fill(party.bytes(0, 100), id);
            party.post(party.work(IBV_WR_SEND, 100).id(id));
            before_polling();
            EXPECT_EQ(party.sent().wr_id, id);
            EXPECT_EQ(party.received().wr_id, id);
            EXPECT_TRUE(holds(party.bytes(1000 + party.prefix(), 100), id));
        };
        for (std::uint64_t id = 0; id < 3; ++id) exchange(id, [] {});
        Rings rings(party);
        EXPECT_EQ(rings.sent.consumed, 3U) << "the records count what came before the export";
        for (std::uint64_t id = 3; id < 600; ++id) {
            const std::uint32_t index = load_record(&rings.sends.view.dbrec[1]);
            exchange(id, [&] {
                const mlx5dv_qp& view = rings.sends.view;
                const Bytes ring = bytes_at(view.sq.buf, view.sq.wqe_cnt * block_size);
                EXPECT_EQ(big_endian(ring, index % view.sq.wqe_cnt * block_size, 4), index << 8U | MLX5_OPCODE_SEND);
                EXPECT_EQ(rings.sent.peek().counter(), index);
                EXPECT_EQ(rings.received.peek().length(), party.prefix() + 100);
            });
            ASSERT_EQ(load_record(rings.receives.record), id + 1);
            ASSERT_EQ(load_record(&rings.sent.view.dbrec[0]), ++rings.sent.consumed);
            ASSERT_EQ(load_record(&rings.received.view.dbrec[0]), ++rings.received.consumed);
        }
    };
    between(wishes(), play, play);
}

TEST_P(Raw, WorkThatIsQueuedAtTheExportSurvivesIt) {
    in_loopback(wishes(), [](Party& party, Party& peer) {
        for (std::uint64_t id = 0; id < 2; ++id) peer.receive(200, 200 * id, id);
        fill(party.bytes(0, 100), 1);
        party.post(party.work(IBV_WR_SEND, 100).id(7));
        Rings ours(party);
        Rings theirs(peer);
        EXPECT_EQ(party.sent().wr_id, 7U);
        ++ours.sent.consumed;
        const unsigned index = ours.sends.post(send_of(party, 100));
        EXPECT_EQ(ours.sent.take(MLX5_CQE_REQ).counter(), index);
        for (std::uint64_t id = 0; id < 2; ++id) {
            EXPECT_EQ(peer.received().wr_id, id);
            EXPECT_TRUE(holds(peer.bytes(200 * id + peer.prefix(), 100), 1));
        }
    });
}

TEST_P(Raw, ResetStartsTheRingAgain) {
    in_loopback(wishes(), [](Party& party, Party&) {
        CompletionRing sent(party.send_cq.get());
        for (int life = 0; life < 3; ++life) {
            SendRing sends(party.qp.get());
            EXPECT_EQ(sends.post(Wqe(party, MLX5_OPCODE_NOP)), 0U);
            EXPECT_EQ(sent.take(MLX5_CQE_REQ).counter(), 0U);
            sends.post(Wqe(party, 0x7f));
            sent.take(MLX5_CQE_REQ_ERR);
            must(move_to(party.qp.get(), IBV_QPS_RESET));
            party.connect(party.peer);
        }
        EXPECT_TRUE(sent.stays_empty());
    });
}

}  // namespace
}  // namespace anyverbs::test
