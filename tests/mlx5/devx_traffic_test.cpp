// Work on queues and keys that DevX has made.
#include <sys/mman.h>

#include <array>
#include <cstring>
#include <list>

#include "inspect/transcript.hpp"
#include "mlx5/devx.hpp"

namespace anyverbs::test {
namespace {

constexpr std::uint8_t wait_opcode = 0x0f;
constexpr std::uint8_t dump_opcode = 0x23;

Wqe write(const DevxSide& side, Remote to, std::size_t length = 8) {
    return side.qp.wqe(MLX5_OPCODE_RDMA_WRITE).remote(to).pointer(side.memory.piece(0, length));
}

TEST(DevxTraffic, AQueuePairTalksToOneFromVerbs) {
    in_two_processes(
        [](Channel& other) {
            DevxSide side({}, {.user_index = 0xabcde});
            side.connect(other);
            fill(side.memory.bytes(0, 8 * kib), 1);
            side.qp.receive(side.memory.piece(32 * kib, 100));
            EXPECT_EQ(side.run(side.qp.wqe(MLX5_OPCODE_SEND).pointer(side.memory.piece(0, 8 * kib))).field(33, 3),
                      0xabcde);
            other.barrier();
            const Cqe arrival = side.cq.ring.take(MLX5_CQE_RESP_SEND);
            EXPECT_EQ(arrival.length(), 100);
            EXPECT_EQ(arrival.qp_number(), side.qp.number());
            EXPECT_TRUE(holds(side.memory.bytes(32 * kib, 100), 1));
            other.barrier();
        },
        [](Channel& other) {
            const Device device;
            Endpoint side(device);
            side.connect(other);
            side.receive(8 * kib);
            side.received();
            EXPECT_TRUE(holds(side.bytes(0, 8 * kib), 1));
            other.barrier();
            side.run(side.work(IBV_WR_SEND, 100));
            other.barrier();
        });
}

TEST(DevxTraffic, ARecordWithoutADoorbellStartsNothing) {
    with_devx([](DevxSide& side) {
        side.qp.sends.write(side.qp.wqe(MLX5_OPCODE_NOP));
        side.qp.sends.record();
        EXPECT_TRUE(side.cq.ring.stays_empty());
        side.qp.sends.ring();
        side.cq.ring.take(MLX5_CQE_REQ);
    });
}

// What the NIC says of a program that makes a mistake, and then waits in vain.
std::string said_of(const std::function<void(DevxSide&)>& mistake) {
    return stderr_of([&] {
        DevxSide side;
        side.connect_twins();
        mistake(side);
    });
}

TEST(DevxTraffic, ADoorbellWithoutARecordIsExplained) {
    const auto mistake = [](DevxSide& side) {
        side.qp.sends.write(side.qp.wqe(MLX5_OPCODE_NOP));
        std::atomic_ref(*static_cast<std::uint64_t*>(side.uar->reg_addr)) =
            *static_cast<std::uint64_t*>(side.qp.sends.view.sq.buf);
        EXPECT_TRUE(side.cq.ring.stays_empty());
        side.run(side.qp.wqe(MLX5_OPCODE_NOP));
    };
    EXPECT_GE(count_in(said_of(mistake), "its doorbell record counts only 0"), 1U);
}

TEST(DevxTraffic, ADoorbellOfAnotherUarIsExplained) {
    const auto mistake = [](DevxSide& side) {
        const auto other = allocate_uar(side.device);
        const DevxQp stranger(side.device, *other, side.cq.created.number());
        std::atomic_ref(static_cast<std::uint32_t*>(other->reg_addr)[1]) = htobe32(side.qp.number() << 8 | 1);
        EXPECT_TRUE(side.cq.ring.stays_empty());
        side.run(side.qp.wqe(MLX5_OPCODE_NOP));
    };
    EXPECT_GE(count_in(said_of(mistake), "is not that of its uar_page"), 1U);
}

TEST(DevxTraffic, MoreReceivesThanTheRingHoldsAreExplained) {
    const auto mistake = [](DevxSide& side) {
        for (int count = 0; count < 65; ++count) side.twin.receive(side.memory.piece(64, 8));
        side.qp.sends.post(side.qp.wqe(MLX5_OPCODE_SEND, 0).pointer(side.memory.piece(0, 8)));
        side.cq.ring.take(MLX5_CQE_RESP_SEND);
    };
    EXPECT_GE(count_in(said_of(mistake), "have been written over"), 1U);
}

TEST(DevxTraffic, AFailureNamesItsWqe) {
    const auto mistake = [](DevxSide& side) {
        for (int count = 0; count < 3; ++count) side.run(side.qp.wqe(MLX5_OPCODE_NOP));
        side.run(write(side, {8, 0x1234}), MLX5_CQE_REQ_ERR);
    };
    EXPECT_GE(count_in(said_of(mistake), "RDMA write with wr_id 3 completes"), 1U);
}

TEST(DevxTraffic, AProtectedRingStillGetsItsCompletions) {
    with_devx([](DevxSide& side) {
        const Umem& memory = side.cq.memory;
        ASSERT_EQ(mprotect(memory.data(), page_size(), PROT_READ), 0);
        side.run(side.qp.wqe(MLX5_OPCODE_NOP));
    });
}

TEST(DevxTraffic, OneRegisterLosesNoWorkOfItsQueuePairs) {
    with_devx([](DevxSide& side) {
        std::list<DevxQp> pairs;
        for (int count = 0; count != 32; ++count) {
            const DevxQp& qp = pairs.emplace_back(side.device, *side.uar, side.cq.created.number());
            qp.connect(side.device.address(qp.number()));
        }
        for (unsigned round = 0; round != 100; ++round) {
            for (DevxQp& qp : pairs) qp.sends.post(qp.wqe(MLX5_OPCODE_NOP));
            for (std::size_t count = 0; count != pairs.size(); ++count)
                ASSERT_EQ(side.cq.ring.take(MLX5_CQE_REQ).counter(), round);
        }
    });
}

TEST(DevxTraffic, AResetStartsTheRingAgain) {
    with_devx([](DevxSide& side) {
        EXPECT_EQ(side.run(write(side, {side.peer.memory.address, 0}), MLX5_CQE_REQ_ERR).syndrome(),
                  MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
        for (const DevxQp* qp : {&side.qp, &side.twin}) must(qp->created.modify(Mailbox(16, 0x50a)).error);
        side.connect_twins();
        side.qp.sends.produced = 0;
        EXPECT_EQ(side.run(write(side, side.peer.memory + 8)).counter(), 0);
    });
}

TEST(DevxTraffic, AMessageOverLogMsgMaxFails) {
    in_a_process([] {
        DevxSide side;
        side.connect_twins(at::log_msg_max, 10);
        side.run(write(side, side.peer.memory + 4096, 1024));
        EXPECT_EQ(side.run(write(side, side.peer.memory + 4096, 1025), MLX5_CQE_REQ_ERR).syndrome(),
                  MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR);
    });
}

// A DC initiator, and a target on the same device that takes its receives from `shared`.
struct DcPair {
    DcPair(DevxSide& on, const DevxRmp& shared)
        : side(on), target(side.device, describe_dct(side.device, arrivals.created.number(), shared.created.number())) {
        must(target.error);
        initiator.connect(side.card().address);
    }

    void send(const ibv_sge& piece) {
        initiator.sends.post(initiator.wqe(MLX5_OPCODE_SEND).toward(route.get(), target.number()).pointer(piece));
        side.cq.ring.take(MLX5_CQE_REQ);
    }

    DevxSide& side;
    DevxCq arrivals{side.device, *side.uar};
    Created target;
    DevxQp initiator{side.device, *side.uar, side.cq.created.number(), {.initiator = true}};
    ibv_ah_attr attributes = side.device.route_to(side.card().address);
    Owned<ibv_ah> route = own(ibv_create_ah(side.device.pd.get(), &attributes));
};

TEST(DevxTraffic, AListFollowsItsLinksAndACycleDoesNot) {
    for (const bool cyclic : {false, true}) {
        with_devx([cyclic](DevxSide& side) {
            DevxRmp shared(side.device, cyclic);
            DcPair pair(side, shared);
            for (unsigned turn = 0; turn != 40; ++turn) {
                const unsigned slot = (cyclic ? turn : 7 * turn) % 16;
                shared.receive(slot, side.memory.piece(kib + std::size_t{slot} * 64, 64), 7 * (turn + 1) % 16);
                fill(side.memory.bytes(0, 64), turn);
                pair.send(side.memory.piece(0, 64));
                ASSERT_EQ(pair.arrivals.ring.take(MLX5_CQE_RESP_SEND).counter() % 16, slot);
                ASSERT_TRUE(holds(side.memory.bytes(kib + std::size_t{slot} * 64, 64), turn));
            }
        });
    }
}

TEST(DevxTraffic, ABasicCycleHasEntriesWithoutAHeader) {
    with_devx([](DevxSide& side) {
        DevxRmp shared(side.device, true);
        shared.created = Created(side.device, Mailbox(shared.command).set({0x120, 1}, 1).set({0x38c, 4}, 4));
        must(shared.created.error);
        DcPair pair(side, shared);
        for (unsigned turn = 0; turn != 20; ++turn) {
            const std::size_t landing = kib + std::size_t{turn} * 64;
            write_receive(shared.memory.bytes(std::size_t{turn % 16} * 16), side.memory.piece(landing, 64),
                          shared.memory.record(), turn + 1);
            fill(side.memory.bytes(0, 64), turn);
            pair.send(side.memory.piece(0, 64));
            pair.arrivals.ring.take(MLX5_CQE_RESP_SEND);
            ASSERT_TRUE(holds(side.memory.bytes(landing, 64), turn));
        }
    });
}

TEST(DevxKeys, OneOfEqualEntriesMayReachFarOutsideItsRegion) {
    with_devx([](DevxSide& side) {
        // As UCX makes its key for atomics: from a multiple of 2 GiB, with a spare entry, and shifted.
        constexpr std::uint32_t huge = 1U << 31U;
        const std::uint64_t address = side.peer.memory.address;
        const std::uint64_t base = address - address % huge;
        const std::uint32_t lkey = side.memory.mr->lkey;
        const Created key(side.device, describe_key(side.device, 3, base + 24, address - base + side.memory.size(),
                                                    {{lkey, base, huge}, {lkey, base + huge, huge}})
                                           .set(at::context + Field{0x38, 8}, 0x5a));
        must(key.error);
        const Remote shifted{address + 24, key.number() << 8U | 0x5aU};
        side.run(side.qp.wqe(MLX5_OPCODE_ATOMIC_FA).remote(shifted + 64).operands(5).pointer(side.memory.piece(0, 8)));
        EXPECT_EQ(load_word(side.memory.bytes(64)), 5);
        EXPECT_EQ(side.run(write(side, {shifted.address - 8, shifted.key}), MLX5_CQE_REQ_ERR).syndrome(),
                  MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
    });
}

TEST(DevxKeys, AListJoinsManyPiecesUntilItIsDestroyed) {
    with_devx([](DevxSide& side) {
        std::vector<KeyEntry> entries;
        for (std::uint64_t piece = 0; piece != 200; ++piece)
            entries.push_back({side.memory.mr->lkey, side.peer.memory.address + 32 * kib - piece * 16, 10});
        Created key(side.device, describe_key(side.device, 2, 0, 2000, entries));
        must(key.error);
        fill(side.memory.bytes(0, 2000), 3);
        side.run(write(side, {0, key.number() << 8U}, 2000));
        for (std::size_t piece = 0; piece != 200; ++piece)
            ASSERT_TRUE(holds(side.memory.bytes(32 * kib - piece * 16, 10), 3, piece * 10));
        key.object.reset();
        side.run(write(side, {0, key.number() << 8U}), MLX5_CQE_REQ_ERR);
    });
}

TEST(DevxKeys, OneOverAUmemStartsWhereItIsTold) {
    with_devx([](DevxSide& side) {
        const Umem memory(side.device, 16 * kib);
        const Created key(side.device, describe_key(side.device, 1, 0x7000, 4 * kib)
                                           .set({0x61, 1}, 1)
                                           .set({0x320, 32}, memory.umem->umem_id)
                                           .set({0x340, 64}, 8 * kib));
        must(key.error);
        fill(side.memory.bytes(0, 100), 4);
        side.run(write(side, {0x7010, key.number() << 8U}, 100));
        EXPECT_TRUE(holds(memory.bytes(8 * kib + 16, 100), 4));
        EXPECT_EQ(mlx5dv_devx_umem_dereg(memory.umem.get()), EBUSY);
    });
}

TEST(DevxTraffic, ARingThatIsUnmappedHarmsNothingThatTakesItsPlace) {
    with_devx([](DevxSide& side) {
        const Umem& ring = side.cq.memory;
        ASSERT_NE(
            mmap(ring.data(), ring.size(), PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
            MAP_FAILED);
        store_word(side.memory.bytes(), 7);
        side.qp.sends.post(write(side, side.peer.memory + 8));
        side.qp.sends.post(write(side, side.peer.memory + 16));
        wait_until([&] { return load_word(side.memory.bytes(16)) == 7; });
        EXPECT_TRUE(untouched(ring.bytes()));
    });
}

TEST(RingWork, AQueueThatIgnoresAnOverrunWritesOverItsOldest) {
    with_devx(
        [](DevxSide& side) {
            for (int count = 0; count != 11; ++count) side.qp.sends.post(side.qp.wqe(MLX5_OPCODE_NOP));
            side.cq.ring.consumed = 10;
            wait_until([&] { return big_endian(side.cq.ring.entry(10), 60, 2) == 10; });
            EXPECT_TRUE(side.cq.ring.ready());
            EXPECT_EQ(side.qp.created.query(0x50b).output.get(at::state), 3);
        },
        {.log_size = 2, .ignores_overrun = true});
}

TEST(RingWork, ADumpChecksItsBufferAndSendsNothing) {
    with_devx([](DevxSide& side) {
        ibv_sge piece = side.memory.piece(0, 1);
        EXPECT_EQ(side.run(side.qp.wqe(dump_opcode).pointer(piece)).send_opcode(), dump_opcode);
        EXPECT_EQ(side.qp.created.query(0x50b).output.get(at::qpc + Field{0x3c8, 24}), first_psn);
        ++piece.lkey;
        EXPECT_EQ(side.run(side.qp.wqe(dump_opcode).pointer(piece), MLX5_CQE_REQ_ERR).syndrome(),
                  MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
    });
}

TEST(RingWork, AWaitHoldsItsQueueUntilThatCompletionOfAnother) {
    with_devx([](DevxSide& side) {
        DevxCq own_cq(side.device, *side.uar);
        DevxQp companion(side.device, *side.uar, own_cq.created.number());
        companion.connect(side.device.address(companion.number()));
        const auto wait_for = [&](std::uint32_t index, std::uint32_t cq) {
            return companion.wqe(wait_opcode).put(0, 8).put(index, 4).put(cq, 4).set(7, 2, 1);
        };
        companion.sends.post(wait_for(1, side.cq.created.number()));
        companion.sends.post(companion.wqe(MLX5_OPCODE_ATOMIC_FA)
                                 .remote(side.peer.memory + 8)
                                 .operands(1)
                                 .pointer(side.memory.piece(0, 8)));
        side.run(side.qp.wqe(MLX5_OPCODE_NOP));
        EXPECT_TRUE(own_cq.ring.stays_empty());
        EXPECT_EQ(load_word(side.memory.bytes(8)), 0);
        side.run(side.qp.wqe(MLX5_OPCODE_NOP));
        own_cq.ring.take(MLX5_CQE_REQ);
        own_cq.ring.take(MLX5_CQE_REQ);
        EXPECT_EQ(load_word(side.memory.bytes(8)), 1);
        companion.sends.post(wait_for(0, side.cq.created.number()));
        own_cq.ring.take(MLX5_CQE_REQ);
        companion.sends.post(wait_for(0, 0x4321));
        EXPECT_EQ(own_cq.ring.take(MLX5_CQE_REQ_ERR).syndrome(), MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
    });
}

struct MaskedCase {
    std::uint8_t opcode;
    std::size_t width;
    std::array<std::uint64_t, 4> operands;
    std::size_t offset;
    std::uint64_t after;
};

constexpr std::uint64_t before = 0x00ff'00ff'ffff'fffe;
constexpr std::uint8_t adds = MLX5_OPCODE_ATOMIC_MASKED_FA;
constexpr std::uint8_t swaps = MLX5_OPCODE_ATOMIC_MASKED_CS;
constexpr std::array<MaskedCase, 9> masked_cases{{
    {adds, 4, {3, 0}, 0, 0x00ff'00ff'0000'0001},
    {adds, 4, {1, 0}, 4, 0x00ff'0100'ffff'fffe},
    {adds, 8, {2, 0}, 0, 0x00ff'0100'0000'0000},
    {adds, 8, {2, 0x8000}, 0, 0x00ff'00ff'ffff'0000},
    {adds, 8, {0x0f00'0000'0000'000f, UINT64_MAX}, 0, 0x0fff'00ff'ffff'fff1},
    {swaps, 4, {7, 0xffff'fffe, UINT32_MAX, UINT32_MAX}, 0, 0x00ff'00ff'0000'0007},
    {swaps, 4, {7, 0, UINT32_MAX, 2}, 0, before},
    {swaps, 8, {0, 0, 0xff00, 0}, 0, 0x00ff'00ff'ffff'00fe},
    {swaps, 8, {UINT64_MAX, 0xfe, 0xffULL << 56U, 0xff}, 0, 0xffff'00ff'ffff'fffe},
}};

void run_masked_cases(DevxSide& side) {
    for (std::size_t index = 0; index != masked_cases.size(); ++index) {
        const auto& [opcode, width, words, offset, after] = masked_cases[index];
        Wqe wqe = side.qp.wqe(opcode).remote(side.peer.memory + (8 * index + offset));
        opcode == adds ? wqe.masked(width, {words[0], words[1]})
                       : wqe.masked(width, {words[0], words[1], words[2], words[3]});
        store_word(side.memory.bytes(), 0);
        side.run(wqe.pointer(side.memory.piece(0, width)));
        // Only eight bytes come in the host's order.
        EXPECT_EQ(load_word(side.memory.bytes()), width == 8 ? before : htobe32(before >> 8 * offset)) << index;
    }
}

class MaskedAtomics : public testing::TestWithParam<Memory> {};

// The target is made by verbs, and makes no call.
void be_target_of_masked_cases(Channel& other, Memory memory) {
    const Device device;
    Endpoint side(device, {.memory = memory});
    for (std::size_t index = 0; index != masked_cases.size(); ++index) store_word(side.bytes(8 * index), before);
    side.connect(other);
    other.barrier();
    for (std::size_t index = 0; index != masked_cases.size(); ++index)
        EXPECT_EQ(load_word(side.bytes(8 * index)), masked_cases[index].after) << index;
}

TEST_P(MaskedAtomics, ChangeOnlyWhatTheirMasksAllow) {
    in_two_processes(
        [](Channel& other) {
            DevxSide side;
            side.connect(other);
            run_masked_cases(side);
            other.barrier();
        },
        [](Channel& other) { be_target_of_masked_cases(other, GetParam()); });
}

INSTANTIATE_TEST_SUITE_P(, MaskedAtomics, testing::Values(Memory::ordinary, Memory::memfd),
                         [](const auto& one) { return name_of(one.param); });

TEST(RingWork, AMaskedAtomicNeedsItsModeAndAnAlignedWord) {
    for (const bool has_mode : {false, true}) {
        in_a_process([has_mode] {
            DevxSide side;
            side.connect_twins(at::atomic_mode, has_mode ? 3 : 1);
            side.run(side.qp.wqe(MLX5_OPCODE_ATOMIC_FA)
                         .remote(side.peer.memory + 8)
                         .operands(1)
                         .pointer(side.memory.piece(0, 8)));
            const Wqe wqe = side.qp.wqe(adds)
                                .remote(side.peer.memory + (has_mode ? 10 : 8))
                                .masked(4, {1, 0})
                                .pointer(side.memory.piece(0, 4));
            EXPECT_EQ(side.run(wqe, MLX5_CQE_REQ_ERR).syndrome(), MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
            EXPECT_EQ(load_word(side.memory.bytes(8)), 1);
        });
    }
}

}  // namespace
}  // namespace anyverbs::test
