// What only SRD carries: reads, writes and unsolicited writes.
#include "efa/station.hpp"

namespace anyverbs::test {
namespace {

TEST(Srd, SendOfExactlyTheMtuFits) {
    alone({}, [](Station& station) {
        const std::uint32_t length = station.device.port.max_msg_sz;
        fill(station.bytes(0, length), 1);
        station.receive(length, length);
        station.run(station.work(IBV_WR_SEND, length));
        EXPECT_EQ(station.received().byte_len, length);
        EXPECT_TRUE(holds(station.bytes(length, length), 1));
    });
}

TEST(Srd, RdmaNeedsTheBuildersAndOnePiece) {
    alone({}, [](Station& station) {
        const ibv_sge piece = station.memory.piece(0, 8);
        for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ}) {
            EXPECT_EQ(station.work(opcode).post(station.qp.get()), EINVAL);
            EXPECT_EQ(station.try_post({station.work(opcode).from({piece, piece})}), EINVAL);
            EXPECT_EQ(station.try_post({station.work(opcode).flag(IBV_SEND_INLINE)}), EINVAL);
        }
        EXPECT_EQ(station.work(IBV_WR_ATOMIC_FETCH_AND_ADD).post(station.qp.get()), EINVAL);
    });
}

TEST(Srd, RdmaLongerThanTheLimitFails) {
    alone({}, [](Station& station) {
        const std::size_t length = efa_limits(station.device).max_rdma_size + std::size_t{1};
        const Region huge(station.device.pd.get(), length, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
        const Work read = Work(IBV_WR_RDMA_READ, {huge.piece(0, length)}).to(huge.remote());
        EXPECT_TRUE(failed_with(station.attempt(read), Fault::too_long));
    });
}

TEST(Srd, WritesAndReadsAPeerThatMakesNoCallAndAReadCompletesAsASend) {
    constexpr std::size_t length = std::size_t{3} * mib + 1;
    for (const Memory memory : {Memory::ordinary, Memory::memfd}) {
        between_stations(
            {.bytes = length, .memory = memory},
            [](Station& station) {
                fill(station.bytes(), 1);
                EXPECT_EQ(station.run(station.work(IBV_WR_RDMA_WRITE, length)).opcode, IBV_WC_RDMA_WRITE);
                clear(station.bytes());
                EXPECT_EQ(station.run(station.work(IBV_WR_RDMA_READ, length)).opcode, IBV_WC_SEND);
                EXPECT_TRUE(holds(station.bytes(), 1));
                station.barrier();
            },
            [](Station& station) {
                station.barrier();
                EXPECT_TRUE(holds(station.bytes(), 1));
                EXPECT_TRUE(stays_empty(station.receive_cq()));
            });
    }
}

TEST(Srd, WriteWithImmediateConsumesAReceiveUnlessItIsUnsolicited) {
    static constexpr std::size_t length = 100'000;
    for (const bool unsolicited : {false, true}) {
        between_stations(
            {.bytes = 2 * length, .unsolicited = unsolicited},
            [](Station& station) {
                fill(station.bytes(0, length), 1);
                station.barrier();
                const Work write = station.work(IBV_WR_RDMA_WRITE_WITH_IMM, length).immediate(9);
                EXPECT_EQ(station.run(write).opcode, IBV_WC_RDMA_WRITE);
                station.run(station.work(IBV_WR_SEND));
            },
            [&](Station& station) {
                station.receive(8, length, 1);
                station.receive(8, length, 2);
                station.barrier();
                const Arrival written = station.received();
                EXPECT_EQ(written.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
                EXPECT_EQ(written.imm_data, 9U);
                EXPECT_EQ(written.byte_len, length);
                EXPECT_EQ(written.unsolicited, unsolicited);
                EXPECT_EQ(written.wr_id, unsolicited ? 0U : 1U);
                EXPECT_EQ(written.slid, number_of(station.ah.get()));
                EXPECT_EQ(written.src_qp, station.peer.address.qp_number);
                EXPECT_TRUE(holds(station.bytes(0, length), 1));
                const Arrival message = station.received();
                EXPECT_FALSE(message.unsolicited);
                EXPECT_EQ(message.wr_id, unsolicited ? 1U : 2U);
            });
    }
}

TEST(Srd, OnlyAnUnsolicitedWriteNeedsNoReceive) {
    alone({.rnr_retries = 0, .unsolicited = true}, [](Station& station) {
        station.run(station.work(IBV_WR_RDMA_WRITE_WITH_IMM));
        EXPECT_TRUE(station.received().unsolicited);
    });
    alone({.rnr_retries = 0}, [](Station& station) {
        EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_RDMA_WRITE_WITH_IMM)), Fault::not_ready));
    });
}

}  // namespace
}  // namespace anyverbs::test
