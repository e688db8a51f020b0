// What the C++ API adds to hand-written verbs: 8-byte writes to another process's shareable memory, the device's
// cheapest operation. Both loops use the same queue pair and memory, in alternating bursts.
#include <array>
#include <atomic>

#include "anyverbs/anyverbs.hpp"
#include "support.hpp"

namespace anyverbs::bench {
namespace {

constexpr std::size_t batch_size = 32;
constexpr std::size_t burst = 32'000;
constexpr int bursts = 61;

struct Offer {
    Address address;
    RemoteBuffer buffer;
    std::atomic<int> stage;
};

struct Side {
    Side(Offer& own, const Offer& other) {
        own.address = pair.address();
        own.buffer = region.remote();
        own.stage = 1;
        while (other.stage < 1) usleep(100);
        pair.connect(other.address);
        remote = other.buffer;
        own.stage = 2;
        while (other.stage < 2) usleep(100);
    }

    ProtectionDomain domain{Device::open()};
    CompletionQueue completions{domain.device()};
    QueuePair pair{domain, completions};
    MemoryRegion region = MemoryRegion::allocate(domain, 8 * batch_size, Access::remote_write);
    RemoteBuffer remote;
};

void await_in_c(ibv_cq* queue) {
    ibv_wc completion;
    int count = 0;
    while ((count = ibv_poll_cq(queue, 1, &completion)) == 0) {
    }
    require(count == 1 && completion.status == IBV_WC_SUCCESS, "ibv_poll_cq");
}

void await_in_cpp(CompletionQueue& queue) {
    Completion completion;
    int count = 0;
    while ((count = queue.poll({&completion, 1})) == 0) {
    }
    require(count == 1 && completion.ok(), "poll");
}

// Requests are made once, as a tuned program would; only the id changes.
template <std::size_t count>
[[gnu::noinline, gnu::aligned(64)]] void in_c(Side& side) {
    ibv_qp* pair = side.pair.raw();
    ibv_cq* queue = side.completions.raw();
    const ibv_mr* region = side.region.raw();
    std::array<ibv_sge, count> pieces{};
    std::array<ibv_send_wr, count> requests{};
    for (std::size_t i = 0; i < count; ++i) {
        pieces[i] = {reinterpret_cast<std::uintptr_t>(region->addr) + 8 * i, 8, region->lkey};
        requests[i] = {.next = i + 1 < count ? &requests[i + 1] : nullptr,
                       .sg_list = &pieces[i],
                       .num_sge = 1,
                       .opcode = IBV_WR_RDMA_WRITE,
                       .send_flags = i + 1 < count ? 0U : unsigned{IBV_SEND_SIGNALED},
                       .wr = {.rdma = {side.remote.address + 8 * i, side.remote.key}}};
    }
    for (std::size_t done = 0; done < burst; done += count) {
        requests.back().wr_id = done;
        ibv_send_wr* refused;
        require(ibv_post_send(pair, requests.data(), &refused) == 0, "ibv_post_send");
        await_in_c(queue);
    }
}

template <std::size_t count>
[[gnu::noinline, gnu::aligned(64)]] void in_cpp(Side& side) {
    std::array<Work, count> batch;
    for (std::size_t i = 0; i < count; ++i) {
        batch[i] = Work::write(side.region.slice(8 * i, 8), side.remote.slice(8 * i)).signaled(i + 1 == count);
    }
    for (std::size_t done = 0; done < burst; done += count) {
        batch.back().id(done);
        (count == 1 ? side.pair.post(batch[0]) : side.pair.post(batch)).check();
        await_in_cpp(side.completions);
    }
}

template <std::size_t count>
void compare(Side& side) {
    std::vector<double> c_seconds;
    std::vector<double> cpp_seconds;
    for (int i = 0; i < bursts; ++i) {
        c_seconds.push_back(seconds_of([&] { in_c<count>(side); }));
        cpp_seconds.push_back(seconds_of([&] { in_cpp<count>(side); }));
    }
    report("c_per_second", burst / median(c_seconds));
    report("cpp_per_second", burst / median(cpp_seconds));
}

void run(std::string_view mode) {
    if (mode != "single" && mode != "batch") throw std::invalid_argument("usage: api-overhead single|batch");
    const Pages<Offer> offers(2, MAP_SHARED);
    Children children;
    children.start([&] {
        const Side target(offers[1], offers[0]);
        while (offers[0].stage < 3) usleep(20'000);
    });
    children.start([&] {
        Side side(offers[0], offers[1]);
        mode == "single" ? compare<1>(side) : compare<batch_size>(side);
        offers[0].stage = 3;
    });
    children.join();
}

}  // namespace
}  // namespace anyverbs::bench

int main(int argc, char** argv) {
    return anyverbs::bench::exit_status_of([&] { anyverbs::bench::run(argc == 2 ? argv[1] : ""); });
}
