// The builders that mlx5 adds for raw WQEs and for memcpy.
#include "mlx5/rings.hpp"

namespace anyverbs::test {
namespace {

class RawWqe : public testing::TestWithParam<Kind> {};
INSTANTIATE_TEST_SUITE_P(, RawWqe, testing::Values(Kind::rc, Kind::uc, Kind::ud, Kind::dc),
                         testing::PrintToStringParamName());

TEST_P(RawWqe, IsCopiedAndTakesItsFlagsFromItself) {
    constexpr std::size_t length = 60;
    between(
        {.kind = GetParam(), .operations = MLX5DV_QP_EX_WITH_RAW_WQE},
        [](Party& party) {
            party.barrier();
            for (std::uint32_t i = 0; i < 4; ++i) {
                const bool signalled = i % 2 == 1;
                fill(party.bytes(0, length), i);
                Wqe wqe(party, MLX5_OPCODE_SEND_IMM, signalled ? signal_bit : 0, i);
                wqe.inline_data(party.bytes(0, length)).set(1, 0xbeef, 2).set(8, 0xff, 1);
                const auto build = [&] {
                    party.builder()->wr_id = i;
                    mlx5dv_wr_raw_wqe(party.direct(), wqe.bytes().data());
                    clear(wqe.bytes());
                };
                must(party.batch(build, signalled ? 0 : IBV_SEND_SIGNALED));
                if (!signalled) continue;
                const ibv_wc done = party.sent();
                EXPECT_EQ(done.wr_id, i);
                EXPECT_EQ(done.opcode, IBV_WC_DRIVER2);
            }
        },
        [](Party& party) {
            for (std::size_t i = 0; i < 4; ++i) party.receive(200, 200 * i);
            party.barrier();
            for (std::size_t i = 0; i < 4; ++i) {
                EXPECT_EQ(be32toh(party.received().imm_data), i);
                EXPECT_TRUE(holds(party.bytes(200 * i + party.prefix(), length), i));
            }
        });
}

TEST_P(RawWqe, NoOperationCompletesAndAnUnknownOneFails) {
    toward_idle_peer({.kind = GetParam(), .operations = MLX5DV_QP_EX_WITH_RAW_WQE}, [](Party& party) {
        const auto post = [&](std::uint8_t opcode) {
            must(party.batch([&] { mlx5dv_wr_raw_wqe(party.direct(), Wqe(party, opcode).bytes().data()); }));
        };
        post(MLX5_OPCODE_NOP);
        EXPECT_EQ(party.sent().opcode, IBV_WC_DRIVER2);
        post(0x7f);
        party.sent(IBV_WC_LOC_QP_OP_ERR);
    });
}

class Memcpy : public testing::TestWithParam<Kind> {
protected:
    static void with_party(const Play& play) {
        toward_idle_peer({.kind = GetParam(), .operations = MLX5DV_QP_EX_WITH_MEMCPY}, play);
    }
    static int try_copy(const Party& party, const ibv_sge& to, const ibv_sge& from, std::size_t length) {
        return party.batch([&] { mlx5dv_wr_memcpy(party.direct(), to.lkey, to.addr, from.lkey, from.addr, length); });
    }
};
INSTANTIATE_TEST_SUITE_P(, Memcpy, testing::Values(Kind::rc, Kind::dc), testing::PrintToStringParamName());

TEST_P(Memcpy, CopiesBetweenLocalRegions) {
    with_party([](Party& party) {
        constexpr std::size_t length = 50'001;
        const Region source(party.device.pd.get(), length, 0);
        fill(source.bytes(), 1);
        must(try_copy(party, party.memory.piece(3, length), source.piece(0, length), length));
        EXPECT_EQ(party.sent().opcode, IBV_WC_DRIVER3);
        EXPECT_TRUE(untouched(party.bytes(0, 3)));
        EXPECT_TRUE(holds(party.bytes(3, length), 1));
        EXPECT_TRUE(untouched(party.bytes(3 + length)));
    });
}

TEST_P(Memcpy, LengthIsFromOneToTheAdvertisedLimit) {
    with_party([](Party& party) {
        mlx5dv_context found{.comp_mask = MLX5DV_CONTEXT_MASK_WR_MEMCPY_LENGTH};
        must(mlx5dv_query_device(party.device.context.get(), &found));
        for (const std::size_t length : {std::size_t{0}, found.max_wr_memcpy_length + 1}) {
            EXPECT_EQ(try_copy(party, party.memory.piece(0, 8), party.memory.piece(8, 8), length), EINVAL);
        }
    });
}

TEST_P(Memcpy, ChecksBothKeys) {
    for (const bool bad_source : {true, false}) {
        with_party([&](Party& party) {
            const Region read_only(party.device.pd.get(), 100, 0);
            fill(read_only.bytes(), 1);
            must(bad_source ? try_copy(party, party.memory.piece(0, 101), read_only.piece(0, 101), 101)
                            : try_copy(party, read_only.piece(0, 8), party.memory.piece(0, 8), 8));
            party.sent(IBV_WC_LOC_PROT_ERR);
            EXPECT_TRUE(holds(read_only.bytes(), 1));
        });
    }
}

}  // namespace
}  // namespace anyverbs::test
