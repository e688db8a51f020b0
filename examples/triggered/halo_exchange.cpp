// Heat spreads along a rod, half of which is in each of two processes. After every step they exchange their edge cells,
// and the CPU only prepares: the stream computes, sends and waits. The result is checked against a serial run.
//
//     c++ -std=c++20 halo_exchange.cpp -lanyverbs           runs on host streams
//     nvcc -std=c++20 -x cu halo_exchange.cpp -lanyverbs    runs on a GPU
#include <anyverbs/backend.hpp>
#include <anyverbs/triggered.hpp>
#include <cstdio>
#include <vector>

#include "../cpp/processes.hpp"

namespace av = anyverbs;
namespace triggered = anyverbs::triggered;

namespace {

constexpr int cells = 256;  // In each process.
constexpr int steps = 400;
constexpr int batch = 20;  // Steps that are prepared at a time.

// Whole numbers, so that a GPU and a CPU must agree exactly. Each row has a halo cell at both ends.
using Heat = std::int64_t;
constexpr int row = cells + 2;

Heat at_first(int place) { return Heat{place * 7919 % 1000} << 20; }

ANYVERBS_ANYWHERE void relax(const Heat* before, Heat* after, int cell) {
    after[cell] = (before[cell - 1] + 2 * before[cell] + before[cell + 1]) / 4;
}

#ifdef __CUDACC__
__global__ void relax_row(const Heat* before, Heat* after) { relax(before, after, 1 + threadIdx.x); }

triggered::Stream make_stream() { return triggered::Stream::cuda(); }

void launch_step(triggered::Stream& stream, const Heat* before, Heat* after) {
    relax_row<<<1, cells, 0, static_cast<cudaStream_t>(stream.cuda_handle())>>>(before, after);
}
#else
triggered::Stream make_stream() { return triggered::Stream::host(); }

void launch_step(triggered::Stream& stream, const Heat* before, Heat* after) {
    stream.launch([=] {
        for (int cell = 1; cell <= cells; ++cell) relax(before, after, cell);
    });
}
#endif

std::vector<Heat> serial_run() {
    std::vector<Heat> before(2 * cells + 2);
    std::vector<Heat> after = before;
    for (int cell = 1; cell <= 2 * cells; ++cell) before[cell] = at_first(cell);
    for (int step = 0; step < steps; ++step, before.swap(after)) {
        for (int cell = 1; cell <= 2 * cells; ++cell) relax(before.data(), after.data(), cell);
    }
    return before;
}

// Hardware if there is some, and otherwise the software NIC.
av::Device open_mlx5() {
    for (const av::DeviceInfo& device : av::devices()) {
        if (device.name.starts_with("mlx5")) return av::Device::open(device.name);
    }
    av::use(av::Backend::mlx5);
    return av::Device::open();
}

template <int half>
void simulate(Line line) {
    constexpr int edge = half == 0 ? cells : 1;
    constexpr int halo = half == 0 ? cells + 1 : 0;

    // Two rows take turns. The peer is never more than a step ahead, so it never fills a halo that is being read.
    const av::ProtectionDomain domain(open_mlx5());
    const triggered::Memory memory(2 * row * sizeof(Heat));
    const av::MemoryRegion region = memory.region(domain);
    const auto cell_of = [&](int step, int cell) { return region.slice((step % 2 * row + cell) * sizeof(Heat), 8); };
    const std::span<Heat> rows = region.as<Heat>();
    for (int cell = 1; cell <= cells; ++cell) rows[cell] = at_first(half * cells + cell);

    triggered::QueuePair pair(domain, {.send_depth = batch, .receive_depth = batch});
    line.tell(pair.address());
    pair.connect(line.hear<av::Address>());
    line.meet();

    triggered::Stream stream = make_stream();
    auto* grid = static_cast<Heat*>(stream.address_of(memory));
    triggered::List exchange;
    for (int step = 0; step < steps; ++step) {
        pair.receive(cell_of(step, halo));
        exchange.send(pair, av::Work::send(cell_of(step, edge))).wait(pair.sends()).wait(pair.receives());
        stream.submit(exchange);
        launch_step(stream, grid + step % 2 * row, grid + (step + 1) % 2 * row);
        if ((step + 1) % batch != 0) continue;
        stream.synchronize(std::chrono::seconds(60));
        pair.sends().retire();
        pair.receives().retire();
    }

    const std::vector<Heat> expected = serial_run();
    for (int cell = 1; cell <= cells; ++cell) {
        if (rows[steps % 2 * row + cell] != expected[half * cells + cell]) throw std::runtime_error("a cell is wrong");
    }
    line.meet();
    if (half == 0) std::printf("After %d steps, all %d cells equal those of a serial run.\n", steps, 2 * cells);
}

}  // namespace

int main() {
#ifdef __CUDACC__
    // CUDA does not survive a fork, so a child looks for the GPU. 77 tells a test runner that this was skipped.
    if (fork() == 0) {
        const std::string fault = triggered::why_no_cuda();
        if (!fault.empty()) std::fprintf(stderr, "Skipped: %s.\n", fault.c_str());
        _exit(fault.empty() ? 0 : 1);
    }
    if (int status = 0; wait(&status) < 0 || status != 0) return 77;
#endif
    return in_two_processes(simulate<0>, simulate<1>);
}
