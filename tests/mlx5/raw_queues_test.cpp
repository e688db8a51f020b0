// The rings that mlx5dv_init_obj exposes.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <deque>
#include <random>

#include "cm/ids.hpp"
#include "mlx5/rings.hpp"

namespace anyverbs::test {
namespace {

using RawPlay = std::function<void(Party&, Rings&)>;

Play exported(const RawPlay& play) {
    return [=](Party& party) {
        Rings rings(party);
        play(party, rings);
    };
}

Wqe send_of(const Party& party, std::size_t length, std::uint8_t flags = signal_bit) {
    return Wqe(party, MLX5_OPCODE_SEND, flags).pointer(party.memory.piece(0, length));
}

Wqe one_sided(const Party& party, std::uint8_t opcode, std::size_t length, std::size_t offset = 0) {
    return Wqe(party, opcode).remote(party.peer.memory + offset).pointer(party.memory.piece(offset, length));
}

class Raw : public testing::TestWithParam<Kind> {
protected:
    static Wishes wishes(const Options& options = {}) {
        return {.kind = GetParam(), .flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, .options = options};
    }
};
INSTANTIATE_TEST_SUITE_P(, Raw, testing::Values(Kind::rc, Kind::uc, Kind::ud, Kind::dc),
                         testing::PrintToStringParamName());

class RawReliable : public Raw {};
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

TEST(RawCq, IsLargerThanAskedForAndStartsInvalid) {
    in_a_process([] {
        const Device device;
        for (const std::uint16_t size : {64, 128}) {
            for (const std::uint32_t depth : {1U, 63U, 64U}) {
                const auto cq = create_direct_cq(device.context.get(), depth, size);
                const CompletionRing ring(cq.get());
                EXPECT_EQ(ring.view.cqe_size, size);
                EXPECT_EQ(ring.view.cqe_cnt, std::bit_ceil(depth + 1));
                EXPECT_EQ(ring.view.cqe_cnt, cq->cqe + 1U);
                for (std::uint32_t i = 0; i < ring.view.cqe_cnt; ++i) EXPECT_EQ(ring.entry(i).back(), 0xf0);
            }
        }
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

TEST(RawCq, ExportingOnlyItShowsTheLibrarysWork) {
    in_loopback({}, [](Party& party, Party& peer) {
        CompletionRing ring(peer.receive_cq.get());
        std::uint64_t last_time = 0;
        for (unsigned i = 0; i < 3; ++i) {
            peer.receive(100);
            party.run(party.work(IBV_WR_SEND, 100));
            const Cqe cqe = ring.take(MLX5_CQE_RESP_SEND);
            EXPECT_EQ(cqe.counter(), i);
            EXPECT_GT(cqe.field(48, 8), std::exchange(last_time, cqe.field(48, 8)));
        }
    });
}

TEST(RawCq, IsNotPurgedWhenAQueuePairIsResetOrDestroyed) {
    in_loopback({}, [](Party& party, Party&) {
        Rings rings(party);
        const std::uint32_t number = party.qp->qp_num;
        rings.sends.post(one_sided(party, MLX5_OPCODE_RDMA_WRITE, 8));
        rings.sent.peek();
        must(move_to(party.qp.get(), IBV_QPS_RESET));
        party.qp.reset();
        EXPECT_EQ(load_record(&rings.sent.view.dbrec[0]), 0U);
        EXPECT_EQ(rings.sent.take(MLX5_CQE_REQ).qp_number(), number);
    });
}

TEST(RawCq, KeepsThePayloadOfAQueuePairThatIsReset) {
    in_loopback({}, [](Party& party, Party& peer) {
        const CompletionRing ring(peer.receive_cq.get());
        must(post_receive(peer.qp.get(), {peer.memory.piece(0, 8)}));
        fill(party.bytes(0, 8), 1);
        party.run(party.work(IBV_WR_SEND, 8));
        ring.peek();
        must(move_to(peer.qp.get(), IBV_QPS_RESET));
        peer.received();
        EXPECT_TRUE(holds(peer.bytes(0, 8), 1));
    });
}

TEST(RawRc, WritingOverAnUnfinishedWqeIsAnError) {
    in_loopback({.options = {.depth = 8}}, [](Party& party, Party& peer) {
        Rings rings(party);
        rings.sends.post(send_of(party, 100));
        EXPECT_TRUE(rings.sent.stays_empty());  // It waits for a receive.
        for (std::uint32_t i = 0; i < rings.sends.view.sq.wqe_cnt; ++i)
            rings.sends.post(Wqe(party, MLX5_OPCODE_NOP, 0));
        EXPECT_TRUE(rings.sent.stays_empty());
        must(post_receive(peer.qp.get(), {peer.memory.piece(0, 100)}));
        rings.sent.take(MLX5_CQE_REQ);
        EXPECT_EQ(rings.sent.take(MLX5_CQE_REQ_ERR).syndrome(), MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
    });
}

TEST(RawCq, OverrunIsAnError) {
    in_loopback({}, [](Party& party, Party&) {
        Rings rings(party);
        const auto failed = [&] { return readable_within({}, party.device.context->async_fd); };
        // The entries are read, but the record never says so.
        for (; !failed(); ++rings.sent.consumed) {
            ASSERT_LE(rings.sent.consumed, rings.sent.view.cqe_cnt);
            rings.sends.post(Wqe(party, MLX5_OPCODE_NOP));
            wait_until([&] { return rings.sent.ready() || failed(); });
        }
        EXPECT_GE(rings.sent.consumed, rings.sent.view.cqe_cnt - 1);
        const ibv_async_event event = party.device.next_event();
        EXPECT_EQ(event.event_type, IBV_EVENT_CQ_ERR);
        EXPECT_EQ(event.element.cq, party.send_cq.get());
    });
}

TEST(RawCq, IsArmedByStores) {
    in_loopback({}, [](Party& party, Party& peer) {
        Rings ours(party);
        Rings theirs(peer);
        const auto send = [&](std::uint8_t flags) {
            theirs.receives.post({peer.memory.piece(0, 100)});
            ours.sends.post(send_of(party, 100, flags));
            theirs.received.peek();
        };
        const auto quiet = [&] { return !readable_within(a_while, peer.channel->fd); };
        const auto notified = [&] {
            EXPECT_EQ(next_notified(peer.channel.get()), peer.receive_cq.get());
            ++theirs.received.events;
            theirs.received.take(MLX5_CQE_RESP_SEND);
        };
        for (int round = 0; round < 5; ++round) {
            theirs.received.arm();
            EXPECT_TRUE(quiet());
            send(0);
            notified();
        }
        send(0);
        EXPECT_TRUE(quiet()) << "one event for each request";
        theirs.received.arm();  // Behind an entry that is there already.
        notified();

        theirs.received.arm(true);
        send(0);
        EXPECT_TRUE(quiet());
        theirs.received.take(MLX5_CQE_RESP_SEND);
        send(solicit_bit);
        notified();
    });
}

TEST(RawCq, TwoThatShareARegisterAreBothArmed) {
    in_loopback({}, [](Party& party, Party& peer) {
        Rings rings(party);
        rings.receives.post({});
        rings.sent.arm();
        rings.received.arm();
        rings.sends.post(Wqe(party, MLX5_OPCODE_NOP));
        EXPECT_EQ(next_notified(party.channel.get()), party.send_cq.get());
        peer.run(peer.work(IBV_WR_SEND, 0));
        EXPECT_EQ(next_notified(party.channel.get()), party.receive_cq.get());
    });
}

// Sends `length` bytes, and checks whether they wait in the entry, under `bits`, until the library polls.
void check_receive_scatter(const Wishes& wishes, std::size_t length, unsigned bits) {
    SCOPED_TRACE(testing::Message() << length << " bytes, entries of " << wishes.cqe_size);
    between(
        wishes,
        [&](Party& party) {
            fill(party.bytes(0, length), 1);
            party.barrier();
            party.run(party.work(IBV_WR_SEND, length));
        },
        [&](Party& party) {
            const CompletionRing ring(party.receive_cq.get());
            must(party.srq ? post_receive(party.srq.get(), {party.memory.piece(0, 10), party.memory.piece(10, 90)})
                           : post_receive(party.qp.get(), {party.memory.piece(0, 10), party.memory.piece(10, 90)}));
            party.barrier();
            const Cqe cqe = ring.peek();
            ASSERT_EQ(cqe.scatter(), bits);
            EXPECT_TRUE(holds(bits != 0 ? cqe.payload() : party.bytes(0, length), 1));
            EXPECT_EQ(static_cast<bool>(untouched(party.bytes())), bits != 0);
            EXPECT_EQ(party.received().byte_len, length);
            EXPECT_TRUE(holds(party.bytes(0, length), 1));
            EXPECT_TRUE(untouched(party.bytes(length)));
        });
}

TEST(Scatter, SmallReceiveWaitsInTheEntryUntilItIsPolled) {
    for (const Kind kind : {Kind::rc, Kind::uc}) {
        check_receive_scatter({.kind = kind}, 1, 0x4);
        check_receive_scatter({.kind = kind}, 32, 0x4);
        check_receive_scatter({.kind = kind}, 33, 0);
        check_receive_scatter({.kind = kind, .cqe_size = 128}, 64, 0x8);
        check_receive_scatter({.kind = kind, .cqe_size = 128}, 65, 0);
    }
    check_receive_scatter({.options = {.shared_receives = true}}, 32, 0x4);
}

TEST(Scatter, CannotReachABufferByATranslatedAddress) {
    for (const std::uint32_t first : {8U, 4U}) {
        for (const std::uint32_t flags : {0U, unsigned{MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE}}) {
            in_loopback({.flags = flags}, [&](Party& party, Party& peer) {
                const auto moved =
                    own(ibv_reg_mr_iova(peer.qp->pd, peer.bytes().data(), 64, 4096, IBV_ACCESS_LOCAL_WRITE));
                must(post_receive(peer.qp.get(), {{4096, first, moved->lkey}, {4096 + first, 8, moved->lkey}}));
                fill(party.bytes(0, 8), 1);
                party.run(party.work(IBV_WR_SEND, 8));
                peer.received(flags != 0 ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR);
                EXPECT_TRUE(flags != 0 ? holds(peer.bytes(0, 8), 1) : untouched(peer.bytes(0, 8)));
            });
        }
    }
}

TEST(Scatter, DcTargetNeedsEntriesOf128Bytes) {
    check_receive_scatter({.kind = Kind::dc}, 32, 0);
    check_receive_scatter({.kind = Kind::dc, .cqe_size = 128}, 64, 0x8);
}

TEST(Scatter, IsTurnedOffByTheFlagOrByTheEnvironment) {
    check_receive_scatter({.flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE}, 32, 0);
    in_a_process([] {
        must(setenv("MLX5_SCATTER_TO_CQE", "0", 1));
        check_receive_scatter({}, 32, 0);
    });
}

TEST(Scatter, OfResponsesNeedsEveryRequestSignalledOrTheFlag) {
    const auto check = [](const Wishes& wishes, bool expected) {
        in_loopback(wishes, [&](Party& party, Party& peer) {
            CompletionRing ring(party.send_cq.get());
            fill(peer.bytes(0, 100), 1);
            for (const auto& [opcode, length] : {std::pair{IBV_WR_RDMA_READ, 32U}, std::pair{IBV_WR_RDMA_READ, 33U},
                                                 std::pair{IBV_WR_ATOMIC_FETCH_AND_ADD, 8U}}) {
                clear(party.bytes(0, 100));
                party.post(party.work(opcode, length));
                const bool scattered = expected && length <= 32;
                EXPECT_EQ(ring.peek().scatter(), scattered ? 0x4U : 0U) << length;
                EXPECT_EQ(static_cast<bool>(untouched(party.bytes(0, 100))), scattered) << length;
                party.sent();
                ++ring.consumed;
                EXPECT_TRUE(holds(party.bytes(0, length), 1));
            }
        });
    };
    check({}, false);
    check({.options = {.signal_all = true}}, true);
    check({.flags = MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE}, true);
    check({.flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, .options = {.signal_all = true}}, false);
}

// The faulty WQE is unsignalled and lies between two good ones. The library then names the syndrome of a second try.
void check_syndrome(const Wishes& wishes, const std::function<Wqe(Party&, Party&)>& faulty, unsigned syndrome,
                    ibv_wc_status status) {
    SCOPED_TRACE(ibv_wc_status_str(status));
    Wishes wanted = wishes;
    wanted.operations = MLX5DV_QP_EX_WITH_RAW_WQE;
    in_loopback(wanted, [&](Party& party, Party& peer) {
        Rings rings(party);
        rings.sends.write(Wqe(party, MLX5_OPCODE_NOP, 0));
        const unsigned index = rings.sends.write(faulty(party, peer).set(11, 0, 1));
        const unsigned after = rings.sends.post(Wqe(party, MLX5_OPCODE_NOP, 0));
        const Cqe cqe = rings.sent.take(MLX5_CQE_REQ_ERR);
        EXPECT_EQ(cqe.syndrome(), syndrome);
        EXPECT_EQ(cqe.qp_number(), party.qp->qp_num);
        EXPECT_EQ(cqe.counter(), index);
        const Cqe flushed = rings.sent.take(MLX5_CQE_REQ_ERR);
        EXPECT_EQ(flushed.syndrome(), MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
        EXPECT_EQ(flushed.counter(), after);
        EXPECT_NE(party.state(), IBV_QPS_RTS);
    });
    in_loopback(wanted, [&](Party& party, Party& peer) {
        const Rings rings(party);
        must(party.batch([&] { mlx5dv_wr_raw_wqe(party.direct(), faulty(party, peer).bytes().data()); }));
        party.sent(status);
    });
}

TEST_P(Raw, MalformedWqesGiveErrorEntries) {
    const auto bad_operation = [](const std::function<Wqe(Party&, Party&)>& faulty) {
        check_syndrome(wishes(), faulty, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, IBV_WC_LOC_QP_OP_ERR);
    };
    bad_operation([](Party& party, Party&) { return send_of(party, 8).set(3, 0x7f, 1); });
    bad_operation([](Party& party, Party&) { return send_of(party, 8).set(4, party.qp->qp_num ^ 1U, 3); });
    bad_operation([](Party& party, Party&) { return Wqe(party, MLX5_OPCODE_RDMA_WRITE); });
    if (GetParam() == Kind::uc || GetParam() == Kind::ud) {
        bad_operation([](Party& party, Party&) { return one_sided(party, MLX5_OPCODE_RDMA_READ, 8); });
    }
    const auto unknown_key = [](Party& party, Party&) {
        ibv_sge piece = party.memory.piece(0, 8);
        piece.lkey ^= 1U;
        return Wqe(party, MLX5_OPCODE_SEND).pointer(piece);
    };
    check_syndrome(wishes(), unknown_key, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, IBV_WC_LOC_PROT_ERR);
}

TEST_P(RawReliable, SyndromesNameWhatThePeerAnswered) {
    check_syndrome(
        wishes(),
        [](Party& party, Party&) {
            party.peer.memory.key ^= 1U;
            return one_sided(party, MLX5_OPCODE_RDMA_WRITE, 8);
        },
        MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR);
    check_syndrome(
        wishes(),
        [](Party& party, Party& peer) {
            peer.receive(99);
            return send_of(party, 100);
        },
        MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, IBV_WC_REM_INV_REQ_ERR);
    check_syndrome(
        wishes(),
        [](Party& party, Party& peer) {
            peer.receive(100, peer.memory.size());
            return send_of(party, 100);
        },
        MLX5_CQE_SYNDROME_REMOTE_OP_ERR, IBV_WC_REM_OP_ERR);
    check_syndrome(
        wishes({.rnr_retries = 0}), [](Party& party, Party&) { return send_of(party, 100); },
        MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR);
    check_syndrome(
        wishes({.timeout = 8, .retries = 0}),
        [](Party& party, Party& peer) {
            (peer.target ? peer.target : peer.qp).reset();
            return send_of(party, 100);
        },
        MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, IBV_WC_RETRY_EXC_ERR);
}

TEST(RawUd, LongerThanTheMtuIsALengthError) {
    check_syndrome(
        {.kind = Kind::ud}, [](Party& party, Party&) { return send_of(party, party.device.mtu() + 1); },
        MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, IBV_WC_LOC_LEN_ERR);
}

TEST(RawRc, ShortReceiveFailsAndTheRestAreFlushed) {
    between(
        {},
        [](Party& party) {
            party.barrier();
            party.run(party.work(IBV_WR_SEND, 100), IBV_WC_REM_INV_REQ_ERR);
        },
        exported([](Party& party, Rings& rings) {
            for (int i = 0; i < 3; ++i) rings.receives.post({party.memory.piece(0, 99)});
            party.barrier();
            for (unsigned i = 0; i < 3; ++i) {
                const Cqe cqe = rings.received.take(MLX5_CQE_RESP_ERR);
                EXPECT_EQ(cqe.syndrome(), i == 0 ? MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR : MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
                EXPECT_EQ(cqe.counter(), i);
                EXPECT_EQ(cqe.qp_number(), party.qp->qp_num);
            }
            const unsigned late = rings.receives.post({party.memory.piece(0, 99)});
            const Cqe cqe = rings.received.take(MLX5_CQE_RESP_ERR);
            EXPECT_EQ(cqe.syndrome(), MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
            EXPECT_EQ(cqe.counter(), late);
        }));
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

Wqe random_wqe(const Party& party, std::mt19937& random) {
    constexpr std::array<std::uint8_t, 9> opcodes{0x01, 0x08, 0x09, 0x0a, 0x0b, 0x10, 0x11, 0x12, 0x25};
    const std::uint8_t opcode = opcodes.at(random() % opcodes.size());
    Wqe wqe(party, opcode);
    if (opcode == 0x08 || opcode == 0x09 || opcode >= 0x10) wqe.remote(party.peer.memory);
    if (opcode == 0x11 || opcode == 0x12) wqe.operands(1);
    for (auto pieces = opcode == 0x25 ? 8 : 1 + random() % 2; pieces > 0; --pieces) {
        random() % 3 == 0 ? wqe.inline_data(party.bytes(0, random() % 40)) : wqe.pointer(party.memory.piece(0, 8));
    }
    const Bytes bytes = wqe.bytes();
    for (auto changes = random() % 4; changes > 0; --changes) {
        // Half of the changes hit the opcode or the size, on which the rest of the decoding depends.
        const std::size_t at = random() % 2 == 0 ? 3 + random() % 2 * 4 : random() % bytes.size();
        bytes[at] ^= random() % 2 == 0 ? 1U << random() % 8 : random();
    }
    bytes[11] |= signal_bit;
    return wqe;
}

TEST_P(Raw, DamagedWqesAlwaysCompleteAndTouchOnlyRegisteredMemory) {
    ONLY_ON_ANYVERBS();  // A damaged address could name another host.
    in_a_process([] {
        const Device device;
        std::mt19937 random(1);
        std::array<int, 2> outcomes{};
        const Wishes wanted = wishes({.bytes = 3000, .depth = 16, .timeout = 4, .retries = 0, .rnr_retries = 0});
        for (int round = 0; round < 300; ++round) {
            SCOPED_TRACE(round);
            Party party(device, wanted);
            party.memory.mr = device.enrol(party.bytes(1000, 1000));
            party.connect(party.card());
            party.receive(1000);
            fill(party.bytes(1000, 1000), 1);
            Rings rings(party);
            rings.sends.post(random_wqe(party, random));
            const Cqe cqe = rings.sent.take();
            ASSERT_TRUE(cqe.opcode() == MLX5_CQE_REQ || cqe.opcode() == MLX5_CQE_REQ_ERR);
            ASSERT_EQ(cqe.qp_number(), party.qp->qp_num);
            ASSERT_EQ(cqe.counter(), 0U);
            ASSERT_TRUE(untouched(party.bytes(0, 1000)));
            ASSERT_TRUE(untouched(party.bytes(2000)));
            ++outcomes.at(cqe.opcode() == MLX5_CQE_REQ ? 0 : 1);
        }
        EXPECT_GT(std::ranges::min(outcomes), 10) << "both outcomes should be common";
    });
}

// Whatever the NIC makes of these, it must live, and go on serving other queues.
TEST_P(Raw, NonsenseInRingsAndRecordsHarmsNoOtherQueue) {
    ONLY_ON_ANYVERBS();
    in_loopback(wishes(), [](Party& bystander, Party&) {
        Rings healthy(bystander);
        std::mt19937 random(2);
        for (int round = 0; round < 40; ++round) {
            Party party(bystander.device, wishes({.depth = 16, .timeout = 4, .retries = 0, .rnr_retries = 0}));
            party.connect(party.card());
            Rings rings(party);
            if (round % 2 == 0) {
                fill({rings.receives.start, 16 * rings.receives.stride}, round);
                __atomic_store_n(rings.receives.record, random(), __ATOMIC_RELEASE);
                rings.sends.post(send_of(party, 100));
            } else {
                fill(bytes_at(rings.sends.view.sq.buf, rings.sends.view.sq.wqe_cnt * block_size), round);
                rings.sends.produced = 1 + random() % 0xffff;
                rings.sends.ring();
            }
            rings.sent.peek();
            healthy.sends.post(Wqe(bystander, MLX5_OPCODE_NOP));
            healthy.sent.take(MLX5_CQE_REQ);
        }
    });
}

}  // namespace
}  // namespace anyverbs::test
