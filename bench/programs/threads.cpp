// Threads that each have a completion queue, queue pairs and memory of their own.
#include <array>
#include <atomic>
#include <thread>

#include "verbs_scale.hpp"

namespace anyverbs::bench {
namespace {

constexpr std::size_t depth = 256;
constexpr std::size_t batch = 16;
constexpr std::size_t messages = 8'000'000;

// What the two ends of a thread's traffic share. They may be in two processes.
struct alignas(256) Lane {
    std::array<Card, 2> cards;
    std::atomic<int> step;
    std::atomic<bool> is_over;
    double seconds;

    void meet(int parties, int& passed) {
        ++step;
        for (passed += parties; step < passed;) sched_yield();
    }
};

class End {
public:
    explicit End(const Device& device, ibv_cq* shared = nullptr)
        : own_cq_(shared != nullptr
                      ? nullptr
                      : own(ibv_create_cq(device.context.get(), 2 * depth, nullptr, nullptr, 0), "ibv_create_cq")),
          cq(shared != nullptr ? shared : own_cq_.get()),
          mr(own(ibv_reg_mr(device.pd.get(), page_.data(), page_.bytes(),
                            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE),
                 "ibv_reg_mr")),
          qp(own(create_queue_pair(device, cq, depth, 1), "ibv_create_qp")) {}

private:
    SharedFile page_;
    Owned<ibv_cq> own_cq_;

public:
    ibv_cq* cq;
    Owned<ibv_mr> mr;
    Owned<ibv_qp> qp;
};

void send_to_self(const Device& device, Lane& lane, Lane& all, int threads) {
    const End from(device);
    const End to(device, from.cq);
    connect(from.qp.get(), device.address_of(to.qp.get()), device.link);
    connect(to.qp.get(), device.address_of(from.qp.get()), device.link);
    int passed = 0;
    all.meet(threads, passed);
    lane.seconds = seconds_of([&] {
        for (std::size_t sent = 0; sent < messages; sent += batch) {
            for (std::size_t i = 0; i < batch; ++i) post_one_receive(to.qp.get(), *to.mr);
            for (std::size_t i = 0; i < batch; ++i) post_one(from.qp.get(), IBV_WR_SEND, *from.mr);
            await_completions(from.cq, 2 * batch);
        }
    });
}

// An end yields whenever it has to wait, since it shares its core with the other.
void take_part(const Device& device, Lane& lane, Lane& all, int parties, bool sends, ibv_wr_opcode opcode) {
    const End end(device);
    lane.cards.at(sends ? 0 : 1) = {device.address_of(end.qp.get()), *end.mr};
    int passed = 0;
    all.meet(parties, passed);
    const Card peer = lane.cards.at(sends ? 1 : 0);
    connect(end.qp.get(), peer.address, device.link);
    for (std::size_t i = 0; i < depth; ++i) post_one_receive(end.qp.get(), *end.mr);
    all.meet(parties, passed);
    std::size_t posted = 0;
    const double seconds = seconds_of([&] {
        for (std::size_t done = 0; done < messages && (sends || opcode == IBV_WR_SEND);) {
            for (; sends && posted < messages && posted - done < depth / 2; ++posted)
                post_one(end.qp.get(), opcode, *end.mr, peer.memory);
            const std::size_t found = poll_some(end.cq, batch);
            for (std::size_t i = 0; !sends && i < found; ++i) post_one_receive(end.qp.get(), *end.mr);
            if (found == 0) sched_yield();
            done += found;
        }
    });
    if (sends) {
        lane.seconds = seconds;
        lane.is_over = true;
    }
    while (!lane.is_over) usleep(10'000);
}

}  // namespace

void measure_threads(std::string_view traffic, const std::vector<std::size_t>& cpus) {
    if (traffic != "local" && traffic != "send" && traffic != "write")
        throw std::invalid_argument("the traffic is local, send or write");
    const Pages<Lane> lanes(cpus.size() + 1, MAP_SHARED);
    Lane& all = lanes[cpus.size()];
    const int count = static_cast<int>(cpus.size());
    Children processes;
    for (const bool sends : {true, false}) {
        if (!sends && traffic == "local") break;
        processes.start([&] {
            const Device device;
            std::vector<std::jthread> threads;
            for (std::size_t i = 0; i < cpus.size(); ++i) {
                threads.emplace_back([&, i] {
                    pin(cpus[i]);
                    if (traffic == "local") return send_to_self(device, lanes[i], all, count);
                    take_part(device, lanes[i], all, 2 * count, sends,
                              traffic == "send" ? IBV_WR_SEND : IBV_WR_RDMA_WRITE);
                });
            }
        });
    }
    processes.join();
    double longest = 0;
    for (std::size_t i = 0; i < cpus.size(); ++i) longest = std::max(longest, lanes[i].seconds);
    report("messages_per_second", static_cast<double>(messages * cpus.size()) / longest);
}

}  // namespace anyverbs::bench
