// What ConnectX adds to dma-bufs, for which a memfd stands.
#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "mlx5/devx.hpp"

namespace anyverbs::test {
namespace {

template <class Result, class... Arguments>
Result call_newer(const char* name, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(dlvsym(RTLD_DEFAULT, name, "MLX5_1.25"))(arguments...);
}

// NCCL gives up on any other answer to the second.
TEST(Mlx5DmaBuf, IsOfferedWithoutADataDirectPath) {
    in_a_process([] {
        const Device device;
        const Mapping memory(page_size(), Memory::memfd);
        const auto error = [&](int file, int own_access) {
            return refusal(
                call_newer<ibv_mr*>("mlx5dv_reg_dmabuf_mr", device.pd.get(), 0UL, 8UL, 0UL, file, 0, own_access));
        };
        EXPECT_EQ(error(-1, 0), EBADF);
        std::array<char, 64> path{};
        EXPECT_EQ(call_newer<int>("mlx5dv_get_data_direct_sysfs_path", device.context.get(), path.data(), path.size()),
                  ENODEV);
        EXPECT_EQ(error(memory.file(), 0), 0);
        EXPECT_EQ(error(memory.file(), 1), EINVAL);
    });
}

TEST(Mlx5DmaBuf, GetsASmallMessageOnlyIfTheCpuHasItAtTheIova) {
    in_a_process([] {
        const Mapping memory(page_size(), Memory::memfd);
        for (const std::uint64_t iova : {reinterpret_cast<std::uint64_t>(memory.data()), std::uint64_t{0}}) {
            const Loopback pair;
            const auto mr = own(ibv_reg_dmabuf_mr(pair.device.pd.get(), 0, 64, iova, memory.file(), full_access));
            must(post_receive(pair.b.qp.get(), {{iova, 8, mr->lkey}}));
            store_word(pair.a.bytes(), iova + 1);
            pair.a.run(pair.a.work(IBV_WR_SEND));
            pair.b.received(iova != 0 ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR);
            EXPECT_EQ(load_word(memory.bytes()) == iova + 1, iova != 0);
        }
    });
}

TEST(Mlx5DmaBuf, HoldsACompletionRingAndAKey) {
    with_devx([](DevxSide& side) {
        const Mapping file(std::size_t{64} * kib, Memory::memfd);
        const Bytes memory = file.bytes(std::size_t{8} * kib);
        mlx5dv_devx_umem_in wanted{reinterpret_cast<void*>(std::size_t{8} * kib),
                                   memory.size(),
                                   IBV_ACCESS_LOCAL_WRITE,
                                   page_size(),
                                   MLX5DV_UMEM_MASK_DMABUF,
                                   file.file()};
        const Devx<mlx5dv_devx_umem> umem(mlx5dv_devx_umem_reg_ex(side.device.context.get(), &wanted));
        ASSERT_TRUE(umem);
        const std::size_t record = side.cq.memory.record_offset();
        std::ranges::fill(memory.first(record), 0xff);
        const Created cq(
            side.device,
            Mailbox(side.cq.command).set(at::context + Field{0x20, 32}, umem->umem_id).set({0x2c0, 32}, umem->umem_id));
        const Created key(side.device, describe_key(side.device, 1, 0, 4 * kib)
                                           .set({0x61, 1}, 1)
                                           .set({0x320, 32}, umem->umem_id)
                                           .set({0x340, 64}, 32 * kib));
        must(cq.error | key.error);
        CompletionRing ring(mlx5dv_cq{memory.data(), reinterpret_cast<__be32*>(&memory[record]), 256, 64,
                                      side.uar->base_addr, cq.number()});
        DevxQp qp(side.device, *side.uar, cq.number());
        qp.connect(side.device.address(qp.number()));
        fill(side.memory.bytes(0, 100), 4);
        qp.sends.post(
            qp.wqe(MLX5_OPCODE_RDMA_WRITE).remote({16, key.number() << 8U}).pointer(side.memory.piece(0, 100)));
        ring.take(MLX5_CQE_REQ);
        EXPECT_TRUE(holds(memory.subspan(32 * kib + 16, 100), 4));
    });
}

}  // namespace
}  // namespace anyverbs::test
