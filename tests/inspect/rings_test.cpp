// Work that a program writes to a ring is inspected like any other.
#include "efa/rings.hpp"

#include <sys/mman.h>

#include <anyverbs/fault.hpp>

#include "inspect/transcript.hpp"
#include "mlx5/devx.hpp"

namespace anyverbs::test {
namespace {

class CheckRings : public testing::Test {
    Settings settings_{{"RUN_RECORD", ""}, {"NIC", "mlx5"}};
};

std::string stderr_with_devx(const std::function<void(DevxSide&)>& play) {
    return stderr_of([&] { with_devx(play); });
}

Wqe write(const DevxSide& side, const ibv_sge& from, std::uint8_t flags = signal_bit) {
    return side.qp.wqe(MLX5_OPCODE_RDMA_WRITE, flags).remote(side.peer.memory + 4096).pointer(from);
}

Wqe read(const DevxSide& side, std::size_t remote_offset) {
    return side.qp.wqe(MLX5_OPCODE_RDMA_READ).remote(side.peer.memory + remote_offset).pointer(side.memory.piece(0, 8));
}

// A query takes in all that has been rung.
void settle(const DevxSide& side) { must(side.qp.created.query(0x50b).error); }

TEST_F(CheckRings, SaysNothingOfAProgramThatWaitsForItsCompletions) {
    EXPECT_EQ(stderr_with_devx([](DevxSide& side) {
                  for (std::uint64_t round = 0; round != 600; ++round) {
                      fill(side.memory.bytes(0, 64), round);
                      side.run(round % 3 == 0 ? read(side, 128) : write(side, side.memory.piece(0, 64)));
                  }
              }),
              "");
}

TEST_F(CheckRings, FindsABufferThatChangesBehindAnInlineHeader) {
    const std::string text = stderr_with_devx([](DevxSide& side) {
        const anyverbs::Fault slow("delay=200ms");
        side.twin.receive(side.memory.piece(kib, 128));
        side.qp.sends.post(
            side.qp.wqe(MLX5_OPCODE_SEND).inline_data(side.memory.bytes(0, 8)).pointer(side.memory.piece(64, 64)));
        settle(side);
        fill(side.memory.bytes(64, 64), 1);
        side.cq.ring.take();
    });
    EXPECT_TRUE(says(text, "buffer-changed"));
}

TEST_F(CheckRings, FindsARegionThatGoesUnderAnEntry) {
    const std::string text = stderr_with_devx([](DevxSide& side) {
        const anyverbs::Fault slow("delay=200ms");
        auto region = side.device.enrol(side.memory.bytes(0, 64));
        side.qp.sends.post(write(side, piece_of(region.get(), 0, 64)));
        region.reset();
        side.cq.ring.take(MLX5_CQE_REQ_ERR);
    });
    EXPECT_TRUE(says(text, "region-in-use"));
}

TEST_F(CheckRings, FindsStaleMemoryInASendAndInAReceive) {
    for (const bool in_receive : {false, true}) {
        const std::string text = stderr_with_devx([in_receive](DevxSide& side) {
            const Region stale(side.device.pd.get(), page_size());
            ASSERT_NE(mmap(stale.data(), stale.size(), PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS,
                           -1, 0),
                      MAP_FAILED);
            side.twin.receive((in_receive ? stale : side.memory).piece(0, 64));
            side.qp.sends.post(side.qp.wqe(MLX5_OPCODE_SEND).pointer((in_receive ? side.memory : stale).piece(0, 64)));
            side.cq.ring.take();
        });
        EXPECT_TRUE(says(text, in_receive ? "a receive uses 64 bytes" : "a send or a write uses 64 bytes"));
    }
}

TEST_F(CheckRings, FindsASendOfWhatAnUnfencedReadBrings) {
    for (const bool is_fenced : {false, true}) {
        const std::string text = stderr_with_devx([is_fenced](DevxSide& side) {
            fill(side.memory.bytes(128, 8), 1);
            side.qp.sends.write(read(side, 128));
            side.qp.sends.post(
                write(side, side.memory.piece(0, 8), signal_bit | (is_fenced ? MLX5_WQE_CTRL_FENCE : 0)));
            side.cq.ring.take();
            side.cq.ring.take();
        });
        EXPECT_EQ(count_in(text, "missing-fence") != 0, !is_fenced) << text;
    }
}

TEST_F(CheckRings, FindsADestroyedObjectAndReportsALeakOnce) {
    const std::string text = stderr_with_devx([](DevxSide& side) {
        mlx5dv_devx_obj* gone = Created(side.device, side.cq.command).object.get();
        EXPECT_EQ(mlx5dv_devx_obj_destroy(gone), EINVAL);
        const Device other;
        std::ignore = allocate_uar(other).release();
    });
    EXPECT_TRUE(says(text, "bad-handle"));
    EXPECT_EQ(count_in(text, "1 UAR was still there"), 1) << text;
}

TEST_F(CheckRings, FindsABufferThatChangesUnderAnEntryOfEfa) {
    const Settings efa{{"NIC", "efa"}};
    const std::string text = stderr_of([] {
        alone({}, [](Station& station) {
            const anyverbs::Fault slow("delay=200ms");
            DirectPath rings(station);
            rings.write(rings.entry(RingOperation::write, 77)
                            .remote(station.peer.memory + kib, 64)
                            .buffer(station.memory.piece(0, 64)));
            rings.ring();
            state_of(station.qp.get());
            fill(station.bytes(0, 64), 1);
            rings.sent.take();
        });
    });
    EXPECT_TRUE(says(text, "RDMA write with wr_id 77 changed"));
}

TEST(InspectedRings, ChaosLetsAWriteOvertakeAReadAndKeepsTheirCompletions) {
    const Settings settings{{"CHAOS", "1"}, {"NIC", "mlx5"}};
    with_devx([](DevxSide& side) {
        std::uint64_t value = 0;
        wait_until([&] {
            store_word(side.memory.bytes(8), ++value);
            const unsigned first = side.qp.sends.write(read(side, 4096));
            const unsigned second = side.qp.sends.post(write(side, side.memory.piece(8, 8)));
            const Cqe fetched = side.cq.ring.take(MLX5_CQE_REQ);
            EXPECT_EQ(std::pair(fetched.counter(), fetched.send_opcode()),
                      std::pair(first, unsigned{MLX5_OPCODE_RDMA_READ}));
            EXPECT_EQ(side.cq.ring.take(MLX5_CQE_REQ).counter(), second);
            EXPECT_EQ(load_word(side.memory.bytes(4096)), value);
            return load_word(side.memory.bytes()) == value;
        });
    });
}

TEST(InspectedRings, RulesFailEntriesAndCommands) {
    const Settings settings{{"NIC", "mlx5"}};
    with_devx([](DevxSide& side) {
        const anyverbs::Fault command("fail=ENOMEM call=mlx5dv_devx_obj_create");
        EXPECT_EQ(Created(side.device, side.cq.command).error, ENOMEM);
        const anyverbs::Fault entry("status=REM_ACCESS_ERR op=atomic");
        side.run(write(side, side.memory.piece(0, 8)));
        const Wqe masked = side.qp.wqe(MLX5_OPCODE_ATOMIC_MASKED_FA)
                               .remote(side.peer.memory)
                               .masked(4, {1, 0})
                               .pointer(side.memory.piece(8, 4));
        EXPECT_EQ(side.run(masked, MLX5_CQE_REQ_ERR).syndrome(), MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
    });
    const Settings efa{{"NIC", "efa"}};
    alone({}, [](Station& station) {
        const anyverbs::Fault rule("status=RNR_RETRY_EXC_ERR op=send");
        DirectPath rings(station);
        EXPECT_EQ(rings.run(rings.entry(RingOperation::send)).status(), static_cast<unsigned>(Fault::not_ready));
    });
}

}  // namespace
}  // namespace anyverbs::test
