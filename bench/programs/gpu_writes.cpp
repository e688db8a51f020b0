// Writes of 1 MiB between the GPU memory of two processes, beside the same bytes staged through pinned host memory.
// Usage: gpu-writes [DEVICE]. With `--name` it prints the name of the GPU.
#include <array>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string_view>

#include "../../examples/cpp/processes.hpp"
#include "anyverbs/anyverbs.hpp"
#include "gpu/cuda.hpp"

namespace {

using namespace anyverbs;
namespace cuda = test::cuda;

constexpr std::size_t length = 1 << 20;
constexpr int depth = 8;

const char* device_name = "";

struct Side {
    explicit Side(Line line) {
        line.tell(pair.address());
        pair.connect(line.hear<Address>());
        line.tell(region.remote());
        remote = line.hear<RemoteBuffer>();
    }

    cuda::Buffer buffer{length};
    Device device = Device::open(device_name);
    ProtectionDomain domain{device};
    CompletionQueue completions{device};
    MemoryRegion region{domain, {buffer.data(), length}, Access::remote_write};
    QueuePair pair{domain, completions};
    RemoteBuffer remote;
};

// In GB/s, over half a second. A round moves `depth` buffers.
double rate_of(const std::function<void()>& round) {
    using Clock = std::chrono::steady_clock;
    round();
    const Clock::time_point start = Clock::now();
    double bytes = 0;
    for (; Clock::now() - start < std::chrono::milliseconds(500); bytes += depth * length) round();
    return bytes / std::chrono::duration<double, std::nano>(Clock::now() - start).count();
}

void measure(Line line) {
    Side side(line);
    void* pinned = nullptr;
    cuda::call("cuMemAllocHost_v2", &pinned, length);
    const auto stage = [&] {
        for (int i = 0; i < depth; ++i) {
            cuda::call("cuMemcpy", pinned, side.buffer.address(), length);
            cuda::call("cuMemcpy", side.buffer.address(), pinned, length);
        }
    };
    const auto send = [&] {
        for (int i = 0; i < depth; ++i) side.pair.post(Work::write(side.region, side.remote)).check();
        for (int i = 0; i < depth; ++i) side.completions.next(std::chrono::seconds(20)).check();
    };
    for (int round = 0; round < 3; ++round) {
        const double written = rate_of(send);
        const double staged = rate_of(stage);
        std::printf("writes %.2f GB/s, staged copies %.2f GB/s, ratio %.2f\n", written, staged, written / staged);
    }
    cuda::call("cuMemFreeHost", pinned);
    line.meet();
}

void lend(Line line) {
    const Side side(line);
    line.meet();
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc > 1) device_name = argv[1];
    if (device_name != std::string_view("--name")) return in_two_processes(measure, lend);
    std::array<char, 256> name{};
    int version = 0;
    cuda::call("cuDeviceGetName", name.data(), 255, cuda::open_gpu());
    cuda::call("cuDriverGetVersion", &version);
    std::printf("%s, with a driver for CUDA %d.%d\n", name.data(), version / 1000, version % 1000 / 10);
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
