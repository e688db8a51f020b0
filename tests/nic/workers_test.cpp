// Threads that share no queue do not wait for each other, and those that come to share one lose nothing.
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <thread>

#include "confinement.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

void exchange(const Endpoint& from, const Endpoint& to, int count) {
    for (int i = 1; i <= count; ++i) {
        to.receive();
        store_word(from.bytes(), i);
        from.run(from.work(IBV_WR_SEND));
        to.received();
        ASSERT_EQ(load_word(to.bytes()), static_cast<std::uint64_t>(i));
    }
}

TEST(Workers, ThreadInALongCopyHoldsUpNoOther) {
    if (!can_watch_system_calls || !direct_copy_works()) GTEST_SKIP() << "it must catch a thread in process_vm_writev";
    across(
        {.bytes = mib},
        [](Side& side) {
            const Loopback other;
            exchange(other.a, other.b, 10);
            int caught = 0;
            const auto write = [&] {
                for (int i = 0; i < 20; ++i) side.run(side.work(IBV_WR_RDMA_WRITE, mib));
            };
            watch_system_calls(write, [&](int call) {
                if (call == SYS_process_vm_writev && ++caught == 5) exchange(other.a, other.b, 100);
            });
            EXPECT_GE(caught, 5);
        },
        [](Side&) {});
}

TEST(Workers, MoreThreadsThanWorkersComeAndGo) {
    in_a_process([] {
        const Device keeps_it_started;
        std::vector<std::jthread> threads(40);
        for (std::jthread& thread : threads) {
            thread = std::jthread([] {
                for (int round = 0; round < 3; ++round) {
                    const Loopback pair;
                    exchange(pair.a, pair.b, 20);
                }
            });
        }
        threads.clear();
    });
}

TEST(Workers, QueuesAreJoinedAndPartedUnderTraffic) {
    in_a_process([] {
        const Device device;
        for (int round = 0; round < 10; ++round) {
            std::array<Endpoint, 4> ends{Endpoint(device), Endpoint(device), Endpoint(device), Endpoint(device)};
            for (std::size_t i = 0; i < ends.size(); ++i) ends.at(i).connect(ends.at(i ^ 1).card());
            const std::jthread first([&] { exchange(ends[0], ends[1], 300); });
            const std::jthread second([&] { exchange(ends[2], ends[3], 300); });
            for (std::size_t i = 0; i < ends.size(); ++i)
                create_qp(device.context.get(), describe_qp({}, device.pd.get(), ends.at(i).send_cq.get(),
                                                            ends.at((i + 2) % 4).receive_cq.get()));
        }
    });
}

TEST(Workers, AtomicsOfSeveralThreadsOnOneWordAreAtomic) {
    constexpr std::size_t threads = 4;
    constexpr std::size_t adds = 500;
    const auto role = [](bool adding) {
        return [adding](Side& side) {
            std::array<std::optional<Endpoint>, threads> ends;
            for (auto& end : ends) end.emplace(side.device).connect(side.other);
            std::vector<std::jthread> adders;
            for (std::size_t i = 0; adding && i < threads; ++i) {
                adders.emplace_back([&side, &end = *ends.at(i)] {
                    for (std::size_t add = 0; add < adds; ++add)
                        end.run(end.work(IBV_WR_ATOMIC_FETCH_AND_ADD).to(side.peer.memory).operands(1));
                });
            }
            adders.clear();
            side.barrier();
            EXPECT_EQ(load_word(side.bytes()), adding ? 0 : threads * adds);
        };
    };
    across({}, role(true), role(false));
}

TEST(SharedQueue, TakesAScatteredReadJustAfterAQueuePairIsDestroyed) {
    in_a_process([] {
        must(setenv("ANYVERBS_NIC", "mlx5", 1));
        const Loopback pair({.depth = 512, .signal_all = true});
        fill(pair.b.bytes(), 1);
        pair.a.run(pair.a.work(IBV_WR_RDMA_READ, 8, 64));
        ibv_cq* cq = pair.a.send_cq.get();
        auto other = create_qp(pair.device.context.get(), describe_qp(pair.a.options, pair.device.pd.get(), cq, cq));
        bring_up(other.get(), pair.device, {}, {}, IBV_QPS_INIT);
        for (int i = 0; i < 300; ++i) must(post_receive(other.get(), {pair.a.memory.piece(0, 8)}));
        must(move_to(other.get(), IBV_QPS_ERR));
        other.reset();
        EXPECT_EQ(pair.a.run(pair.a.work(IBV_WR_RDMA_READ)).qp_num, pair.a.qp->qp_num);
        EXPECT_TRUE(holds(pair.a.bytes(0, 8), 1));
        EXPECT_TRUE(stays_empty(cq));
    });
}

TEST(Huge, EveryOneOf65536QueuePairsReachesAnotherProcess) {
    const auto part = [](Channel& other) {
        constexpr std::size_t count = 65'536;
        const Options options{.depth = 1, .pieces = 1, .inline_bytes = 0, .timeout = 20};
        const Device device;
        const Region memory(device.pd.get(), 16 * count);
        const auto cq = device.create_cq(2 * count);
        ibv_qp_init_attr_ex description = describe_qp(options, device.pd.get(), cq.get(), cq.get());
        std::vector<Owned<ibv_qp>> queue_pairs;
        // Each exchange waits until the other process has had a core, which on a busy machine takes a millisecond.
        std::array<Address, 1024> batch{};
        while (queue_pairs.size() < count) {
            std::size_t i = queue_pairs.size();
            for (Address& ours : batch)
                ours = device.address(queue_pairs.emplace_back(create_qp(device.context.get(), description))->qp_num);
            for (const Address& theirs : other.exchange(batch)) {
                bring_up(queue_pairs[i].get(), device, options, theirs);
                must(post_receive(queue_pairs[i].get(), {memory.piece(16 * i, 8)}));
                store_word(memory.bytes(16 * i + 8), i);
                ++i;
            }
        }
        EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &description)), ENOMEM);
        other.barrier();
        for (std::size_t i = 0; i < count; ++i)
            must(Work(IBV_WR_SEND, {memory.piece(16 * i + 8, 8)}).post(queue_pairs[i].get()));
        for (std::size_t i = 0; i < 2 * count; ++i) next(cq.get(), IBV_WC_SUCCESS);
        for (std::size_t i = 0; i < count; ++i) ASSERT_EQ(load_word(memory.bytes(16 * i)), i);
        other.barrier();
    };
    in_two_processes(part, part);
}

TEST(SharedQueue, LosesExactlyTheCompletionsOfTheQueuePairsThatAreDestroyed) {
    in_a_process([] {
        constexpr std::size_t count = 1000;
        const Device device;
        const auto cq = device.create_cq(count);
        const Region memory(device.pd.get(), 8);
        const auto flushed = [&](std::uint64_t id) {
            auto qp = create_qp(device.context.get(), describe_qp({.depth = 1}, device.pd.get(), cq.get(), cq.get()));
            bring_up(qp.get(), device, {}, {}, IBV_QPS_INIT);
            must(post_receive(qp.get(), {memory.piece(0, 8)}, id));
            must(move_to(qp.get(), IBV_QPS_ERR));
            return qp;
        };
        std::vector<Owned<ibv_qp>> queue_pairs;
        while (queue_pairs.size() < static_cast<std::size_t>(cq->cqe))
            queue_pairs.push_back(flushed(queue_pairs.size()));
        const std::size_t full = queue_pairs.size();
        // The new ones take the room, and the addresses, of the old.
        for (std::size_t i = 0; i < full; i += 2) queue_pairs[i].reset();
        for (std::size_t i = 0; i < full; i += 2) queue_pairs[i] = flushed(full + i);
        queue_pairs[1].reset();
        for (std::size_t i = 3; i < full; i += 2) ASSERT_EQ(next(cq.get()).wr_id, i);
        for (std::size_t i = 0; i < full; i += 2) ASSERT_EQ(next(cq.get()).wr_id, full + i);
        EXPECT_TRUE(stays_empty(cq.get()));
    });
}

}  // namespace
}  // namespace anyverbs::test
