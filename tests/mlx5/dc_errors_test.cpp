// How DC requests fail, and how streams confine a failure.
#include <array>

#include "cm/ids.hpp"
#include "mlx5/dc.hpp"

namespace anyverbs::test {
namespace {

const Wishes impatient{.kind = Kind::dc, .options = {.timeout = 10, .retries = 1}};
// Four streams, of which two in error stop the initiator.
const Wishes streamed{.kind = Kind::dc, .streams = mlx5dv_dci_streams{2, 1}};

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

}  // namespace
}  // namespace anyverbs::test
