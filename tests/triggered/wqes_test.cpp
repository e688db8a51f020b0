// What preparing writes into the rings and the lists.
#include <cstring>

#include "rings.hpp"

namespace anyverbs::test {
namespace {

using triggered::Operation;

TEST(Lists, AreThreeAndTwoOperationsThatPlainCodeCanCarryOut) {
    const auto sender = [](Side& side) {
        const Rings rings(side.pair);
        fill(side.bytes(0, 100), 9);
        for (std::uint32_t n = 0; n < 2 * rings.completions.cqe_cnt; ++n) {
            const Work write = Work::write(side.region.slice(0, 100), side.other.buffer);
            const std::array chain{Work(write).signaled(false), Work(write).id(n)};
            List list;
            const auto steps = list.send(side.pair, chain).wait(side.pair.sends()).operations();
            ASSERT_EQ(steps.size(), 5);
            const auto is = [](const Operation& step, Operation::Kind kind, const void* address, std::uint64_t value) {
                return step.kind == kind && step.address == address && step.value == value;
            };
            const auto* doorbell = static_cast<char*>(rings.pair.bf.reg) + n % 2 * rings.pair.bf.size;
            const auto last_wqe = rings.at<std::uint64_t>((2 * n + 1) % rings.pair.sq.wqe_cnt * 4);
            EXPECT_TRUE(is(steps[0], Operation::Kind::write_32, &rings.pair.dbrec[MLX5_SND_DBR], htobe32(2 * n + 2)));
            EXPECT_EQ(steps[1].kind, Operation::Kind::fence);
            EXPECT_TRUE(is(steps[2], Operation::Kind::write_64, doorbell, last_wqe));
            const bool is_odd = n >= rings.completions.cqe_cnt;
            const auto* word = static_cast<char*>(rings.completions.buf) + n % rings.completions.cqe_cnt * 64 + 60;
            EXPECT_TRUE(is(steps[3], Operation::Kind::wait, word, is_odd ? 0x01000000 : 0xfeffffff));
            EXPECT_EQ(steps[3].condition, is_odd ? Condition::any_set : Condition::any_clear);
            EXPECT_TRUE(steps[3].flush);
            EXPECT_TRUE(is(steps[4], Operation::Kind::write_32, steps[4].address, 0));

            const triggered::KernelList own = Stream::host().hand_over(list);
            const auto word_of = [&](int i) {
                return std::atomic_ref(*static_cast<std::uint32_t*>(own.operations[i].address));
            };
            word_of(0) = own.operations[0].value;
            std::atomic_ref(*static_cast<std::uint64_t*>(own.operations[2].address)) = own.operations[2].value;
            wait_until([&] { return (word_of(3) >> 24 & 1) == (is_odd ? 1 : 0); });
            word_of(4) = 0;
            EXPECT_EQ(side.pair.sends().next(no_wait).check().id(), n);
        }
        side.meet();
    };
    between({.send_depth = 3}, sender, [](Side& side) {
        side.meet();
        EXPECT_TRUE(holds(side.bytes(0, 100), 9));
    });
}

// Returns the unit after the control segment.
std::size_t expect_control(const Side& side, std::size_t block, int opcode, unsigned units, int flags,
                           std::uint32_t immediate = 0) {
    mlx5_wqe_ctrl_seg expected{};
    mlx5dv_set_ctrl_seg(&expected, block, opcode, 0, side.pair.number(), flags, units, 0, htobe32(immediate));
    EXPECT_EQ(std::memcmp(&Rings(side.pair).at<char>(4 * block), &expected, sizeof expected), 0) << "block " << block;
    return 4 * block + 1;
}

bool points_to(const mlx5_wqe_data_seg& segment, const Slice& slice) {
    return Slice{be64toh(segment.addr), be32toh(segment.byte_count), be32toh(segment.lkey)} == slice;
}

bool points_to(const mlx5_wqe_raddr_seg& segment, const RemoteBuffer& buffer) {
    return be64toh(segment.raddr) == buffer.address && be32toh(segment.rkey) == buffer.key && segment.reserved == 0;
}

constexpr int signal = MLX5_WQE_CTRL_CQ_UPDATE;

TEST(Wqes, AreTheSameAloneAsInAChain) {
    alone({}, [](Side& side) {
        const Rings rings(side.pair);
        const auto second_of = [&](List& list) {
            const auto wqe = rings.at<std::array<std::uint64_t, 6>>(8);
            const auto doorbell = list.operations().back().value;
            list.clear();
            std::memset(static_cast<char*>(rings.pair.sq.buf) + 128, 0, 64);
            return std::pair(wqe, doorbell);
        };
        const Work before = Work::invalidate(77);
        for (const Work& work :
             {Work::send(here), Work::send(here).immediate(3).solicited(), Work::read(here, there),
              Work::write(here, there).fenced(), Work::write(here, there).immediate(4).signaled(false)}) {
            List list;
            const auto chained = second_of(list.send(side.pair, std::array{before, work}));
            EXPECT_EQ(second_of(list.send(side.pair, before).send(side.pair, work)), chained);
        }
    });
}

TEST(Wqes, OfRcDecodeByTheSystemsHeader) {
    alone({.send_pieces = 3, .inline_size = 64}, [](Side& side) {
        const std::array pieces{here, Slice{}, here.slice(3)};
        const std::string text(61, 'x');
        const std::array chain{Work::send(pieces).signaled(false),
                               Work::send(here).immediate(0x21222324).solicited(),
                               Work().invalidating(0x31323334),
                               Work::write(here, there).fenced(),
                               Work::write(here, there).immediate(5),
                               Work::read(here, there),
                               Work::compare_swap(here, there, 0x4142, 0x5152),
                               Work::fetch_add(here, there, 0x6162),
                               Work::send(Slice::unregistered(text)).inlined(),
                               Work()};
        List list;
        list.send(side.pair, chain);
        const Rings rings(side.pair);
        using Data = mlx5_wqe_data_seg;
        std::size_t unit = expect_control(side, 0, MLX5_OPCODE_SEND, 3, 0);
        EXPECT_TRUE(points_to(rings.at<Data>(unit), here) && points_to(rings.at<Data>(unit + 1), here.slice(3)));
        expect_control(side, 1, MLX5_OPCODE_SEND_IMM, 2, signal | MLX5_WQE_CTRL_SOLICITED, 0x21222324);
        expect_control(side, 2, MLX5_OPCODE_SEND_INVAL, 1, signal, 0x31323334);
        for (const std::size_t next : {expect_control(side, 3, MLX5_OPCODE_RDMA_WRITE, 3, signal | MLX5_WQE_CTRL_FENCE),
                                       expect_control(side, 4, MLX5_OPCODE_RDMA_WRITE_IMM, 3, signal, 5),
                                       expect_control(side, 5, MLX5_OPCODE_RDMA_READ, 3, signal)}) {
            EXPECT_TRUE(points_to(rings.at<mlx5_wqe_raddr_seg>(next), there) &&
                        points_to(rings.at<Data>(next + 1), here));
        }
        unit = expect_control(side, 6, MLX5_OPCODE_ATOMIC_CS, 4, signal);
        EXPECT_TRUE(points_to(rings.at<mlx5_wqe_raddr_seg>(unit), there) && points_to(rings.at<Data>(unit + 2), here));
        EXPECT_EQ(be64toh(rings.at<mlx5_wqe_atomic_seg>(unit + 1).compare), 0x4142);
        EXPECT_EQ(be64toh(rings.at<mlx5_wqe_atomic_seg>(unit + 1).swap_add), 0x5152);
        unit = expect_control(side, 7, MLX5_OPCODE_ATOMIC_FA, 4, signal);
        EXPECT_EQ(be64toh(rings.at<mlx5_wqe_atomic_seg>(unit + 1).swap_add), 0x6162);
        const auto& inlined = rings.at<mlx5_wqe_inl_data_seg>(expect_control(side, 8, MLX5_OPCODE_SEND, 6, signal));
        EXPECT_EQ(be32toh(inlined.byte_count), MLX5_INLINE_SEG | 61);
        EXPECT_EQ(std::string(reinterpret_cast<const char*>(&inlined + 1), 61), text);
        expect_control(side, 10, MLX5_OPCODE_SEND, 1, signal);
    });
}

TEST(Wqes, OfKeysDecodeByTheSystemsHeader) {
    alone({}, [](Side& side) {
        MemoryWindow window(side.domain);
        const Work bind = window.bind(side.region, 8, 24, Access::remote_read | Access::remote_atomic);
        List list;
        list.send(side.pair, bind)
            .send(side.pair, Work::invalidate(77))
            .send(side.pair, Work())
            .send(side.pair, Work());
        const Rings rings(side.pair);
        constexpr int common = MLX5_WQE_UMR_CTRL_FLAG_INLINE | MLX5_WQE_UMR_CTRL_FLAG_TRNSLATION_OFFSET;
        constexpr int after_key = signal | MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE;

        const auto& binding =
            rings.at<mlx5_wqe_umr_ctrl_seg>(expect_control(side, 0, MLX5_OPCODE_UMR, 12, signal, window.raw()->rkey));
        EXPECT_EQ(binding.flags, common | MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE);
        EXPECT_EQ(be16toh(binding.klm_octowords), 4);
        EXPECT_EQ(be64toh(binding.mkey_mask), 0x203c6041);
        const auto& key = rings.at<mlx5_wqe_mkey_context_seg>(4);
        EXPECT_EQ(key.access_flags,
                  MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ | MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC);
        EXPECT_EQ(be32toh(key.qpn_mkey), side.pair.number() << 8 | (window.remote().key & 0xff));
        EXPECT_EQ(std::tuple(key.free, be64toh(key.start_addr), be64toh(key.len)),
                  std::tuple(0, window.remote().address, 24));
        const auto& entry = rings.at<mlx5_wqe_umr_klm_seg>(8);
        EXPECT_EQ((Slice{be64toh(entry.address), be32toh(entry.byte_count), be32toh(entry.mkey)}),
                  side.region.slice(8, 24));

        const auto& freeing =
            rings.at<mlx5_wqe_umr_ctrl_seg>(expect_control(side, 3, MLX5_OPCODE_UMR, 8, after_key, 77));
        EXPECT_EQ(freeing.flags, common | MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN);
        EXPECT_EQ(std::pair(freeing.klm_octowords, be64toh(freeing.mkey_mask)), std::pair(__be16{}, 0x20006000UL));
        EXPECT_EQ(rings.at<mlx5_wqe_mkey_context_seg>(16).free, MLX5_WQE_MKEY_CONTEXT_FREE);
        EXPECT_EQ(be32toh(rings.at<mlx5_wqe_mkey_context_seg>(16).qpn_mkey), 0xffffff00);
        expect_control(side, 5, MLX5_OPCODE_SEND, 1, after_key);
        expect_control(side, 6, MLX5_OPCODE_SEND, 1, signal);
    });
}

TEST_P(EachTransport, WqesNameTheirDestinationAsTheSystemsHeaderSays) {
    const Transport transport = GetParam();
    const bool is_dc = transport == Transport::dc_initiator;
    const auto sender = [&](Side& side) {
        List list;
        list.send(side.pair, side.addressed(Work::send(here)));
        const Rings rings(side.pair);
        const unsigned between = side.route ? 3 : transport == Transport::xrc_initiator ? 1 : 0;
        expect_control(side, 0, MLX5_OPCODE_SEND, 2 + between, signal);
        EXPECT_TRUE(points_to(rings.at<mlx5_wqe_data_seg>(1 + between), here));
        if (between == 1) {
            EXPECT_EQ(be32toh(rings.at<__be32>(1)), side.other.shared_queue);
        }
        if (between != 3) return;
        const mlx5_wqe_av& vector = rings.at<mlx5_wqe_datagram_seg>(1).av;
        EXPECT_EQ(is_dc ? be64toh(vector.key.dc_key) : be32toh(vector.key.qkey.qkey), side.other.address.key);
        EXPECT_EQ(be32toh(vector.dqp_dct), MLX5_EXTENDED_UD_AV | side.other.address.number);
        if (side.other.address.lid != 0) {
            EXPECT_EQ(be16toh(vector.rlid), side.other.address.lid);
        }
    };
    between({.transport = transport, .key = is_dc ? 0x0102030405060708UL : 0x01020304UL}, sender, idle);
}

}  // namespace
}  // namespace anyverbs::test
