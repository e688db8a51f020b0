// Verbs on a GPU's memory, registered by its pointer or as a dma-buf. Any device should pass the first suite.
#include <array>
#include <optional>

#include "gpu/checks.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

const auto* const environment = testing::AddGlobalTestEnvironment(new NeedsGpu);

constexpr std::size_t gpu_bytes = std::size_t{8} * mib;
// The first is too long for a completion of ConnectX to hold, and the last for one segment.
constexpr std::array<std::size_t, 4> lengths{65, 4097, 300'000, 2 * mib + 3};

enum class Way : std::uint8_t { pointer, dma_buf };

struct OnGpu {
    OnGpu(const Device& device, Way way, unsigned access = full_access) {
        const Descriptor file(way == Way::dma_buf ? buffer.export_dma_buf() : -1);
        // Not every GPU makes dma-bufs.
        mr = own(file.get() >= 0
                     ? ibv_reg_dmabuf_mr(device.pd.get(), 0, buffer.size(), buffer.address(), file.get(),
                                         static_cast<int>(access))
                     : ibv_reg_mr_iova2(device.pd.get(), buffer.data(), buffer.size(), buffer.address(), access));
    }
    [[nodiscard]] ibv_sge piece(std::size_t offset, std::size_t length) const {
        return {buffer.address() + offset, static_cast<std::uint32_t>(length), mr->lkey};
    }
    [[nodiscard]] Remote remote() const { return {buffer.address(), mr->rkey}; }

    cuda::Buffer buffer{gpu_bytes};
    Owned<ibv_mr> mr;
};

using GpuRole = std::function<void(Side&, OnGpu&, Remote theirs)>;

void between_gpus(Way way, const Options& options, const GpuRole& first, const GpuRole& second) {
    const auto role = [way](const GpuRole& play) {
        return [way, &play](Side& side) {
            OnGpu gpu(side.device, way);
            play(side, gpu, side.other.exchange(gpu.remote()));
            side.barrier();
        };
    };
    across(options, role(first), role(second));
}

class GpuMemory : public testing::TestWithParam<Way> {};
INSTANTIATE_TEST_SUITE_P(, GpuMemory, testing::Values(Way::pointer, Way::dma_buf),
                         [](const auto& way) { return way.param == Way::pointer ? "ByPointer" : "AsDmaBuf"; });

TEST_P(GpuMemory, IsWrittenAndReadByAPeer) {
    between_gpus(
        GetParam(), {},
        [](Side& side, OnGpu& gpu, Remote theirs) {
            for (const std::size_t length : lengths) {
                fill(gpu.buffer, 1, length, length);
                side.run(Work(IBV_WR_RDMA_WRITE, {gpu.piece(1, length)}).to(theirs + 5));
                side.barrier();
                side.run(Work(IBV_WR_RDMA_READ, {gpu.piece(4 * mib + 7, length)}).to(theirs + 5));
                EXPECT_TRUE(holds(gpu.buffer, 4 * mib + 7, length, length));
                side.barrier();
            }
        },
        [](Side& side, OnGpu& gpu, Remote) {
            for (const std::size_t length : lengths) {
                side.barrier();
                EXPECT_TRUE(holds(gpu.buffer, 5, length, length));
                EXPECT_EQ(gpu.buffer.get(5 + length, 1).front(), 0);
                side.barrier();
            }
        });
}

TEST_P(GpuMemory, HoldsAMessageByTheTimeOfItsCompletion) {
    between_gpus(
        GetParam(), {},
        [](Side& side, OnGpu& gpu, Remote) {
            for (const std::size_t length : lengths) {
                fill(gpu.buffer, 0, length, length);
                fill(side.bytes(0, 16), 9);
                side.run(Work(IBV_WR_SEND, {gpu.piece(0, length), side.memory.piece(0, 16)}));
            }
        },
        [](Side& side, OnGpu& gpu, Remote) {
            for (const std::size_t length : lengths) {
                must(post_receive(side.qp.get(), {gpu.piece(3, length), side.memory.piece(0, 16)}));
                EXPECT_EQ(side.received().byte_len, length + 16);
                EXPECT_TRUE(holds(gpu.buffer, 3, length, length));
                EXPECT_TRUE(holds(side.bytes(0, 16), 9));
            }
        });
}

TEST_P(GpuMemory, IsWrittenBeforeAFlagOnTheHost) {
    constexpr std::uint64_t rounds = 20;
    between_gpus(
        GetParam(), {},
        [](Side& side, OnGpu&, Remote theirs) {
            for (std::uint64_t round = 1; round <= rounds; ++round) {
                fill(side.bytes(8, 40'000), round);
                store_word(side.bytes(), round);
                side.post(Work(IBV_WR_RDMA_WRITE, {side.memory.piece(8, 40'000)}).to(theirs).unsignalled());
                side.run(side.work(IBV_WR_RDMA_WRITE));
                side.barrier();
            }
        },
        [](Side& side, OnGpu& gpu, Remote) {
            for (std::uint64_t round = 1; round <= rounds; ++round) {
                wait_until([&] { return load_word(side.bytes()) == round; });
                EXPECT_TRUE(holds(gpu.buffer, 0, 40'000, round));
                side.barrier();
            }
        });
}

TEST_P(GpuMemory, TakesAtomics) {
    SKIP_UNLESS(limits().atomic_cap != IBV_ATOMIC_NONE);
    between_gpus(
        GetParam(), {},
        [](Side& side, OnGpu&, Remote theirs) {
            for (std::size_t i = 0; i < 16; ++i)
                side.post(Work(IBV_WR_ATOMIC_FETCH_AND_ADD, {side.memory.piece(8 * i, 8)}).to(theirs + 8).operands(3));
            for (std::size_t i = 0; i < 16; ++i) {
                side.sent();
                EXPECT_EQ(load_word(side.bytes(8 * i)), 3 * i);
            }
            side.run(side.work(IBV_WR_ATOMIC_CMP_AND_SWP).to(theirs + 8).operands(48, 1000));
            side.barrier();
        },
        [](Side& side, OnGpu& gpu, Remote) {
            side.barrier();
            EXPECT_EQ(load_word(gpu.buffer, 8), 1000);
        });
}

TEST_P(GpuMemory, SendsAndReceivesDatagrams) {
    between_gpus(
        GetParam(), {.type = IBV_QPT_UD},
        [](Side& side, OnGpu& gpu, Remote) {
            fill(gpu.buffer, 0, 500, 4);
            side.barrier();
            side.run(side.work(IBV_WR_SEND).from({gpu.piece(0, 500)}));
        },
        [](Side& side, OnGpu& gpu, Remote) {
            must(post_receive(side.qp.get(), {gpu.piece(0, 540)}));
            side.barrier();
            side.received();
            EXPECT_TRUE(holds(gpu.buffer, 40, 500, 4));
        });
}

TEST_P(GpuMemory, ServesQueuePairsOfItsOwnProcess) {
    in_a_process([] {
        const Loopback pair;
        const OnGpu gpu(pair.device, GetParam());
        fill(gpu.buffer, 0, mib, 2);
        pair.a.run(Work(IBV_WR_RDMA_WRITE, {gpu.piece(0, mib)}).to(gpu.remote() + mib));
        pair.a.run(Work(IBV_WR_RDMA_READ, {pair.a.memory.piece(0, 1000)}).to(gpu.remote() + mib));
        fill(pair.b.bytes(0, 1000), 3);
        pair.a.run(pair.a.work(IBV_WR_RDMA_READ).from({gpu.piece(0, 1000)}));
        EXPECT_TRUE(holds(gpu.buffer, 0, 1000, 3));
        EXPECT_TRUE(holds(gpu.buffer, mib, mib, 2));
        EXPECT_TRUE(holds(pair.a.bytes(0, 1000), 2));
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(gpu.remote() + (gpu_bytes - 4)), IBV_WC_REM_ACCESS_ERR);
    });
}

// What only the stand-in can bring about.
class StandInGpu : public testing::Test {
    void SetUp() override {
        if (!is_stand_in()) GTEST_SKIP() << "it needs the stand-in";
    }
};

// The same, for a driver that maps nothing.
class CopiedGpu : public testing::Test {
    void SetUp() override {
        if (!is_stand_in() || StandIn().can_map_dma_bufs) GTEST_SKIP() << "it needs a stand-in that copies";
    }
};

TEST_F(StandInGpu, IsCopiedOnlyIfItCannotBeMapped) {
    in_a_process([] {
        const Loopback pair;
        const OnGpu gpu(pair.device, Way::pointer);
        EXPECT_EQ(gpu.mr->addr, gpu.buffer.data());
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(gpu.remote()));
        EXPECT_EQ(cuda::find_stand_in()->copies == 0, cuda::find_stand_in()->can_map_dma_bufs);
    });
}

TEST_F(StandInGpu, RefusesWhatACardCouldNotPin) {
    in_a_process([] {
        const Device device;
        const cuda::Buffer buffer(mib);
        EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), buffer.data(), std::size_t{1024} * mib, 0)), EFAULT);
        cuda::find_stand_in()->memory_is_managed = true;
        EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), buffer.data(), mib, 0)), EFAULT);
    });
}

TEST_F(StandInGpu, CanHaveAWindow) {
    SKIP_UNLESS(offers(IBV_DEVICE_MEM_WINDOW));
    in_a_process([] {
        const Loopback pair;
        const OnGpu gpu(pair.device, Way::pointer, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
        const auto window = own(ibv_alloc_mw(pair.device.pd.get(), IBV_MW_TYPE_2));
        const std::uint32_t key = ibv_inc_rkey(window->rkey);
        const ibv_mw_bind_info range{gpu.mr.get(), gpu.buffer.address() + 100, 200, IBV_ACCESS_REMOTE_WRITE};
        pair.b.run(Work(IBV_WR_BIND_MW, {}).binding(window.get(), key, range));
        fill(pair.a.bytes(0, 200), 6);
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, 200).to({range.addr, key}));
        EXPECT_TRUE(holds(gpu.buffer, 100, 200, 6));
    });
}

TEST_F(CopiedGpu, ThatIsFreedFailsAndSparesItsSuccessor) {
    in_a_process([] {
        const Loopback pair;
        std::optional<cuda::Buffer> buffer(std::in_place, mib);
        const auto mr = pair.device.enrol({buffer->data(), buffer->size()});
        buffer.emplace(mib);
        store_word(pair.a.bytes(), 7);
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(remote_of(mr.get())), IBV_WC_REM_ACCESS_ERR);
        EXPECT_EQ(load_word(*buffer, 0), 0);
    });
}

TEST_F(CopiedGpu, IsNotWrittenAfterItsWorkHasFailed) {
    in_a_process([] {
        const Loopback pair;
        const OnGpu gpu(pair.device, Way::pointer);
        fill(pair.b.bytes(0, 4096), 7);
        cuda::find_stand_in()->is_blocked = true;
        pair.a.post(Work(IBV_WR_RDMA_READ, {gpu.piece(0, 4096)}).to(pair.b.memory.remote()));
        EXPECT_TRUE(stays_empty(pair.a.send_cq.get()));
        ibv_qp_attr error{.qp_state = IBV_QPS_ERR};
        must(ibv_modify_qp(pair.a.qp.get(), &error, IBV_QP_STATE));
        const std::jthread kernel([] {
            std::this_thread::sleep_for(std::chrono::milliseconds(100));
            cuda::find_stand_in()->is_blocked = false;
        });
        pair.a.sent(IBV_WC_WR_FLUSH_ERR);
        EXPECT_FALSE(cuda::find_stand_in()->is_blocked);
    });
}

TEST_F(CopiedGpu, IsReadInFewCopiesAndAfreshForEachMessage) {
    between_gpus(
        Way::pointer, {},
        [](Side& side, OnGpu& gpu, Remote theirs) {
            for (std::size_t part = 0; part < 3; ++part) {
                fill(gpu.buffer, part * mib, mib, part);
                const int before = cuda::find_stand_in()->copies;
                side.run(Work(IBV_WR_RDMA_WRITE, {gpu.piece(part * mib, mib)}).to(theirs + part * mib));
                EXPECT_LE(cuda::find_stand_in()->copies - before, 8);
            }
            side.barrier();
        },
        [](Side& side, OnGpu& gpu, Remote) {
            side.barrier();
            for (std::size_t part = 0; part < 3; ++part) EXPECT_TRUE(holds(gpu.buffer, part * mib, mib, part));
        });
}

TEST_F(CopiedGpu, NeedsItsPointerAsTheIovaOfADmaBuf) {
    in_a_process([] {
        const Device device;
        const cuda::Buffer buffer(mib);
        const Descriptor file(buffer.export_dma_buf());
        EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(device.pd.get(), 0, mib, 0, file.get(), 0)), EOPNOTSUPP);
    });
}

// Each side's driver is held up in turn, as by a kernel that waits for a message on another queue pair.
class BlockedGpu : public CopiedGpu, public testing::WithParamInterface<std::tuple<ibv_wr_opcode, bool>> {};
INSTANTIATE_TEST_SUITE_P(, BlockedGpu,
                         testing::Combine(testing::Values(IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ,
                                                          IBV_WR_ATOMIC_FETCH_AND_ADD),
                                          testing::Bool()));

TEST_P(BlockedGpu, HoldsUpOnlyItsOwnQueuePairAndLosesNothing) {
    const ibv_wr_opcode opcode = std::get<0>(GetParam());
    const bool is_at_requester = std::get<1>(GetParam());
    const bool is_atomic = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    const bool fetches = is_atomic || opcode == IBV_WR_RDMA_READ;
    const std::size_t length = is_atomic ? 8 : 100'000;
    const auto beside = [](Side& side) {
        auto other = std::make_unique<Endpoint>(side.device);
        other->qp = create_qp(side.device.context.get(),
                              describe_qp({}, side.device.pd.get(), side.send_cq.get(), side.receive_cq.get()));
        other->connect(side.other);
        return other;
    };
    setenv("MLX5_SCATTER_TO_CQE", "0", 1);  // NOLINT(concurrency-mt-unsafe)
    between_gpus(
        Way::pointer, {},
        [&](Side& side, OnGpu& gpu, Remote theirs) {
            const auto other = beside(side);
            fill(gpu.buffer, 0, length, 1);
            cuda::find_stand_in()->is_blocked = is_at_requester;
            side.barrier();
            Work work(opcode, {gpu.piece(0, length)});
            side.post((is_atomic ? work.to(theirs).operands(1) : work.to(theirs)).id(1));
            EXPECT_TRUE(stays_empty(side.send_cq.get()));
            other->post(other->work(IBV_WR_ATOMIC_FETCH_AND_ADD).id(2));
            EXPECT_EQ(side.sent().wr_id, 2);
            EXPECT_TRUE(stays_empty(side.send_cq.get()));
            side.barrier();
            cuda::find_stand_in()->is_blocked = false;
            EXPECT_EQ(side.sent().wr_id, 1);
            EXPECT_TRUE(holds(gpu.buffer, 0, length, fetches ? 2 : 1));
            side.barrier();
        },
        [&](Side& side, OnGpu& gpu, Remote) {
            const auto other = beside(side);
            fill(gpu.buffer, 0, length, 2);
            const std::uint64_t before = load_word(gpu.buffer, 0);
            must(post_receive(side.qp.get(), {gpu.piece(0, length)}));
            cuda::find_stand_in()->is_blocked = !is_at_requester;
            side.barrier();
            side.barrier();
            cuda::find_stand_in()->is_blocked = false;
            side.barrier();
            if (is_atomic) {
                EXPECT_EQ(load_word(gpu.buffer, 0), before + 1);
            } else {
                EXPECT_TRUE(holds(gpu.buffer, 0, length, fetches ? 2 : 1));
            }
        });
    unsetenv("MLX5_SCATTER_TO_CQE");  // NOLINT(concurrency-mt-unsafe)
}

TEST_F(CopiedGpu, ThatIsHeldUpCostsItsPeerNoRetries) {
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
        between_gpus(
            Way::pointer, {.timeout = 15, .retries = 2},  // 0.4 s in all.
            [opcode](Side& side, OnGpu&, Remote theirs) {
                side.barrier();
                side.run(side.work(opcode, 20'000).to(theirs));
            },
            [](Side& side, OnGpu&, Remote) {
                cuda::find_stand_in()->is_blocked = true;
                side.barrier();
                std::this_thread::sleep_for(std::chrono::milliseconds(1200));
                cuda::find_stand_in()->is_blocked = false;
            });
    }
}

TEST_F(CopiedGpu, LandsALateWriteOnlyOnce) {
    in_a_process([] {
        const Loopback pair;
        const OnGpu gpu(pair.device, Way::pointer);
        StandIn& driver = *cuda::find_stand_in();
        driver.is_blocked = true;
        pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE).to(gpu.remote()));
        EXPECT_TRUE(stays_empty(pair.a.send_cq.get()));
        driver.is_blocked = false;
        pair.a.sent();
        EXPECT_EQ(driver.copies, 1);
    });
}

}  // namespace
}  // namespace anyverbs::test
