// Small payloads that arrive inside their completion entry.
#include <cstdlib>

#include "mlx5/raw_queues.hpp"

namespace anyverbs::test {
namespace {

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

}  // namespace
}  // namespace anyverbs::test
