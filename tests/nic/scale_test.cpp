// A job of many processes, under the limits that an ordinary user has.
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <deque>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr std::size_t ranks = 24;
constexpr rlim_t descriptors = 96;
#else
constexpr std::size_t ranks = 256;
constexpr rlim_t descriptors = 1024;
#endif

struct Job {
    pthread_barrier_t barrier;
    std::array<std::array<Address, ranks>, ranks> addresses;  // By owner, and then by peer.
};

// Each rank sends its number to every rank, and checks that it hears from each once.
void take_part(Job& job, std::size_t rank, ibv_qp_type type) {
    const Options options{
        .type = type, .depth = type == IBV_QPT_UD ? std::uint32_t{ranks} : 1, .pieces = 1, .timeout = 22};
    constexpr std::size_t place = 64;
    const Device device;
    const Region memory(device.pd.get(), (ranks + 1) * place);
    const auto channel = own(ibv_create_comp_channel(device.context.get()));
    const auto cq = device.create_cq(2 * ranks, channel.get());
    std::vector<Owned<ibv_qp>> queue_pairs;
    for (std::size_t peer = 0; peer < ranks; ++peer) {
        if (peer == 0 || type != IBV_QPT_UD)
            queue_pairs.push_back(
                create_qp(device.context.get(), describe_qp(options, device.pd.get(), cq.get(), cq.get())));
        job.addresses.at(rank).at(peer) = device.address(queue_pairs.back()->qp_num);
    }
    const auto to = [&](std::size_t peer) { return queue_pairs.at(peer % queue_pairs.size()).get(); };
    pthread_barrier_wait(&job.barrier);
    for (std::size_t peer = 0; peer < ranks; ++peer) {
        if (peer < queue_pairs.size()) bring_up(to(peer), device, options, job.addresses.at(peer).at(rank));
        must(post_receive(to(peer), {memory.piece(peer * place, place)}, peer));
    }
    pthread_barrier_wait(&job.barrier);
    ibv_ah_attr route = device.route_to(device.address(0));
    const auto ah = own(ibv_create_ah(device.pd.get(), &route));
    store_word(memory.bytes(ranks * place), rank);
    for (std::size_t peer = 0; peer < ranks; ++peer) {
        Work send(IBV_WR_SEND, {memory.piece(ranks * place, 8)});
        if (type == IBV_QPT_UD) send.to(ah.get(), job.addresses.at(peer).at(rank).qp_number, test_qkey);
        must(send.post(to(peer)));
    }
    std::vector<int> heard(ranks);
    for (std::size_t left = 2 * ranks; left != 0;) {
        must(ibv_req_notify_cq(cq.get(), 0));
        for (ibv_wc wc{}; ibv_poll_cq(cq.get(), 1, &wc) == 1; --left) {
            must(wc.status);
            if (wc.opcode == IBV_WC_RECV) ++heard.at(load_word(memory.bytes(wc.wr_id * place + wc.byte_len - 8)));
        }
        if (left != 0) next_notified(channel.get());
    }
    EXPECT_EQ(heard, std::vector<int>(ranks, 1));
    pthread_barrier_wait(&job.barrier);
}

void run_job(ibv_qp_type type) {
    ASSERT_NE(geteuid(), 0U) << "root has no limit on descriptors in flight. Give --ordinary-user";
    const rlimit limit{descriptors, descriptors};
    must(setrlimit(RLIMIT_NOFILE, &limit));
    const Mapping shared(sizeof(Job), Memory::shared_anonymous);
    Job& job = *reinterpret_cast<Job*>(shared.data());
    pthread_barrierattr_t between_processes{};
    must(pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED));
    must(pthread_barrier_init(&job.barrier, &between_processes, ranks));
    std::deque<Child> children;
    for (std::size_t rank = 0; rank < ranks; ++rank)
        children.emplace_back([&](Channel&) { take_part(job, rank, type); });
    // The others would wait at the barrier for one that has failed.
    siginfo_t first{};
    must(waitid(P_ALL, 0, &first, WEXITED | WNOWAIT));
    for (Child& child : children) first.si_status == 0 ? child.join() : child.kill();
    EXPECT_EQ(first.si_status, 0);
}

TEST(Scale, ProcessesConnectAllToAll) {
    Child([](Channel&) { run_job(IBV_QPT_RC); }).join(8 * patience());
}

TEST(Scale, NoDatagramIsLostAllToAll) {
    Child([](Channel&) { run_job(IBV_QPT_UD); }).join(8 * patience());
}

}  // namespace
}  // namespace anyverbs::test
