// What the NIC makes of WQEs that fail, are malformed or are nonsense.
#include <algorithm>
#include <random>

#include "cm/ids.hpp"
#include "mlx5/raw_queues.hpp"

namespace anyverbs::test {
namespace {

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
