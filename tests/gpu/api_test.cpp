// The C++ API on a GPU's memory, with the reliable endpoint of the first device: SRD or DC.
#include "api/dl_tensor.hpp"
#include "endpoint/side.hpp"
#include "gpu/checks.hpp"

namespace anyverbs::test {
namespace {

const auto* const environment = testing::AddGlobalTestEnvironment(new NeedsGpu);

constexpr std::size_t long_transfer = mib + 5;

struct GpuSide : Side {
    GpuSide() { region = MemoryRegion(domain, {buffer.data(), buffer.size()}, shared); }
    GpuSide(const GpuSide&) = delete;
    ~GpuSide() { region.close(); }

    cuda::Buffer buffer{std::size_t{4} * mib};
};

TEST(GpuTensors, RegisterIfTheyAreContiguous) {
    in_a_process([] {
        const Side side;
        const cuda::Buffer buffer(mib);
        const std::array<std::int64_t, 2> shape{3, 5};
        Tensor tensor{buffer.data(), 2, {2, 16, 1}, shape.data(), nullptr, 256};
        const MemoryRegion region = MemoryRegion::of_tensor(side.domain, tensor);
        EXPECT_EQ(region.slice().address, buffer.address() + 256);
        EXPECT_EQ(region.size(), 30);
        EXPECT_TRUE(region.as().empty());
        if (const StandIn* driver = cuda::find_stand_in()) {
            EXPECT_EQ(driver->synchronous_pointers, 1);
        }
        const std::array<std::int64_t, 2> strides{10, 2};
        tensor.strides = strides.data();
        EXPECT_THROW(MemoryRegion::of_tensor(side.domain, tensor), Error);
    });
}

TEST(GpuEndpoints, SendWriteAndRead) {
    in_two_processes(
        [](Channel& other) {
            GpuSide side;
            const Peer peer = side.meet(other);
            fill(side.buffer, 0, long_transfer, 1);
            EXPECT_THROW(static_cast<void>(side.endpoint.send(peer, side.region.slice(0, 8), {.inlined = true})),
                         Error);
            ASSERT_TRUE(side.endpoint.write(peer, side.region.slice(0, long_transfer), side.remote.slice(64),
                                            {.context = side.fresh()}));
            EXPECT_TRUE(side.next().ok());
            ASSERT_TRUE(side.endpoint.read(peer, side.region.slice(std::size_t{2} * mib, long_transfer),
                                           side.remote.slice(64), {.context = side.fresh()}));
            EXPECT_TRUE(side.next().ok());
            EXPECT_TRUE(holds(side.buffer, std::size_t{2} * mib, long_transfer, 1));
            EXPECT_TRUE(side.send(peer, side.region.slice(0, 8)).ok());
            other.barrier();
        },
        [](Channel& other) {
            GpuSide side;
            side.meet(other);
            side.expect();
            EXPECT_EQ(side.next().length, 8);
            EXPECT_TRUE(holds(side.buffer, 0, 8, 1));
            EXPECT_TRUE(holds(side.buffer, 64, long_transfer, 1));
            other.barrier();
        });
}

TEST(GpuEndpoints, WaitForADriverThatIsHeldUp) {
    if (!is_stand_in() || StandIn().can_map_dma_bufs) GTEST_SKIP() << "it needs a stand-in that copies";
    in_a_process([] {
        GpuSide side;
        const Peer self = side.table.insert(side.endpoint.address());
        const MemoryRegion host = MemoryRegion::allocate(side.domain, 100'000, shared);
        fill(host.as<std::uint8_t>(), 5);
        for (const bool reads : {true, false}) {
            cuda::find_stand_in()->is_blocked = true;
            const OperationOptions options{.context = side.fresh()};
            ASSERT_TRUE(reads ? side.endpoint.read(self, side.region.slice(0, host.size()), host.remote(), options)
                              : side.endpoint.write(self, side.region.slice(0, host.size()), host.remote(), options));
            EXPECT_FALSE(side.endpoint.try_next(a_while));
            cuda::find_stand_in()->is_blocked = false;
            EXPECT_TRUE(side.next().ok());
            EXPECT_TRUE(holds(side.buffer, 0, host.size(), 5) && holds(host.as<std::uint8_t>(), 5));
            if (reads) clear(host.as<std::uint8_t>());
        }
    });
}

}  // namespace
}  // namespace anyverbs::test
