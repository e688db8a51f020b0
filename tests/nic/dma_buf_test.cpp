// Regions of a dma-buf, for which a memfd stands.
#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

TEST(DmaBuf, ProbesGetTheAnswersOfACard) {
    in_a_process([] {
        const Device device;
        EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(device.pd.get(), 0, 0, 0, -1, 0)), EBADF);
        EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(device.pd.get(), 0, 4096, 0, -1, IBV_ACCESS_REMOTE_WRITE)), EBADF);
        EXPECT_EQ(access("/sys/module/nvidia_peermem/version", R_OK), 0);
        std::ostringstream symbols;
        symbols << std::ifstream("/proc/kallsyms").rdbuf();
        for (const char* name : {"ib_umem_dmabuf_get", "ib_register_peer_memory_client"})
            EXPECT_NE(symbols.str().find(name), std::string::npos);
    });
}

TEST(DmaBuf, RefusesWhatLinuxDoes) {
    in_a_process([] {
        const Device device;
        const Mapping memory(2 * page_size(), Memory::memfd);
        const auto error = [&](std::uint64_t offset, std::size_t length, std::uint64_t iova, int access, int file) {
            return refusal(ibv_reg_dmabuf_mr(device.pd.get(), offset, length, iova, file, access));
        };
        EXPECT_EQ(error(8, 8, 8, IBV_ACCESS_RELAXED_ORDERING, memory.file()), 0);
        EXPECT_EQ(error(8, 8, 0, 0, memory.file()), EINVAL);
        EXPECT_EQ(error(0, 0, 0, 0, memory.file()), EINVAL);
        EXPECT_EQ(error(8, memory.size(), 8, 0, memory.file()), EINVAL);
        EXPECT_EQ(error(0, 8, 0, IBV_ACCESS_MW_BIND, memory.file()), EINVAL);
        EXPECT_EQ(error(0, 8, 0, IBV_ACCESS_REMOTE_WRITE, memory.file()), EINVAL);
        EXPECT_EQ(error(0, 8, 0, 0, Descriptor(open("/dev/null", O_RDWR)).get()), EINVAL);
        const auto mr = own(ibv_reg_dmabuf_mr(device.pd.get(), 0, 8, 0, memory.file(), 0));
        EXPECT_NE(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_PD, device.pd.get(), nullptr, 0, 0), 0);
    });
}

TEST(DmaBuf, StartsAtItsIovaAndOutlivesItsDescriptor) {
    constexpr std::uint64_t iova = 0x7000'0018;
    constexpr std::size_t length = 40'000;
    across(
        {},
        [](Side& side) {
            const Remote theirs{iova, side.other.hear<std::uint32_t>()};
            fill(side.bytes(0, length), 1);
            side.run(side.work(IBV_WR_RDMA_WRITE, length).to(theirs));
            side.barrier();
            side.receive(length);
            clear(side.bytes());
            side.barrier();
            side.received();
            EXPECT_TRUE(holds(side.bytes(0, length), 1));
            const std::uint64_t first = load_word(side.bytes());
            side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).to(theirs).operands(1));
            side.run(side.work(IBV_WR_RDMA_READ).to(theirs));
            EXPECT_EQ(load_word(side.bytes()), first + 1);
            side.run(side.work(IBV_WR_RDMA_WRITE, length).to(theirs + 1), IBV_WC_REM_ACCESS_ERR);
            side.barrier();
        },
        [](Side& side) {
            const std::size_t offset = page_size() + iova % page_size();
            Owned<ibv_mr> mr;
            {
                const Mapping memory(offset + length, Memory::memfd);
                mr = own(ibv_reg_dmabuf_mr(side.device.pd.get(), offset, length, iova, memory.file(), full_access));
                side.other.tell(mr->rkey);
                side.barrier();
                EXPECT_TRUE(holds(memory.bytes(offset, length), 1));
            }
            side.barrier();
            side.run(Work(IBV_WR_SEND, {{iova, length, mr->lkey}}));
            side.barrier();
        });
}

}  // namespace
}  // namespace anyverbs::test
