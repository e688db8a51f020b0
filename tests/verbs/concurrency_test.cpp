// Progress without the program's help, threads, and fork.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <functional>
#include <future>
#include <vector>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

TEST(Progress, SendsCompleteWhileTheReceiverNeverCallsTheLibrary) {
    across(
        {.bytes = 4UL * mib},
        [](Side& side) {
            fill(side.bytes(), 1);
            side.barrier();
            side.run(side.work(IBV_WR_SEND, 8));
            side.run(side.work(IBV_WR_SEND, 4 * mib - 8, 8));
            side.barrier();
        },
        [](Side& side) {
            side.receive(8);
            side.receive(4 * mib - 8, 8);
            EXPECT_TRUE(stays_empty(side.receive_cq.get()));  // A receiver that polled and then stopped.
            side.barrier();
            side.barrier();
            side.received();
            side.received();
            EXPECT_TRUE(holds(side.bytes(), 1));
        });
}

TEST(Progress, WorkGoesOnWhileThePosterSleeps) {
    static constexpr std::size_t size = mib;
    across(
        {.bytes = 4 * size},
        [](Side& side) {
            fill(side.bytes(0, 2 * size), 1);
            side.barrier();
            side.post(side.work(IBV_WR_SEND, size).unsignalled());  // The receive is posted late.
            side.post(side.work(IBV_WR_RDMA_WRITE, size, size).unsignalled());
            side.post(side.work(IBV_WR_RDMA_READ, size, 2 * size).unsignalled());
            side.post(side.work(IBV_WR_SEND, size, 2 * size).unsignalled().flag(IBV_SEND_FENCE));
            side.barrier();
        },
        [](Side& side) {
            fill(side.bytes(2 * size, size), 1, 2 * size);
            side.barrier();
            side.barrier();
            side.receive(size);
            side.receive(size, 3 * size);
            side.received();
            side.received();
            EXPECT_TRUE(holds(side.bytes(0, 3 * size), 1));
            EXPECT_TRUE(holds(side.bytes(3 * size), 1, 2 * size));
        });
}

TEST(Progress, CompletedSendSurvivesTheSender) {
    for (const std::size_t size : {8UL, 1UL * mib}) {
        in_a_process([&] {
            Child sender(connected({.bytes = size}, [&](Side& side) {
                fill(side.bytes(), 1);
                side.run(side.work(IBV_WR_SEND, size));
            }));
            const Device device;
            Endpoint end(device, {.bytes = size});
            end.connect(sender.channel());
            end.receive(size);
            sender.channel().hear<char>();
            sender.kill();
            EXPECT_EQ(end.received().byte_len, size);
            EXPECT_TRUE(holds(end.bytes(), 1));
        });
    }
}

TEST(Progress, WaitingConnectionDoesNotHoldUpItsNeighbours) {
    const auto role = [](bool sends) {
        return [=](Side& side) {
            Endpoint second(side.device, side.options);
            second.connect(side.other);
            for (int i = 0; sends && i < 32; ++i) {
                side.post(side.work(IBV_WR_SEND, i == 0 ? 8 : 256 * kib));  // Never received.
            }
            second.receive(256UL * kib);
            second.run(second.work(IBV_WR_SEND, 256UL * kib));
            EXPECT_EQ(second.received().byte_len, 256 * kib);
            side.barrier();
        };
    };
    across({.bytes = 256UL * kib, .rnr_timer = 22}, role(true), role(false));
}

constexpr std::size_t threads = 4;

void in_threads(const std::function<void(std::size_t)>& body) {
    std::vector<std::future<void>> running;
    running.reserve(threads);
    for (std::size_t index = 0; index < threads; ++index) {
        running.push_back(std::async(std::launch::async, body, index));
    }
    for (auto& thread : running) {
        thread.get();
    }
}

TEST(Threads, ShareOneQueuePairAndItsCompletionQueues) {
    static constexpr std::size_t each = 500;
    for (const bool builders : {false, true}) {
        across(
            {.builders = builders, .bytes = threads * each * 8, .rnr_timer = 1},
            [](Side& side) {
                std::vector<std::atomic<int>> completed(threads * each);
                in_threads([&](std::size_t thread) {
                    for (std::size_t id = thread * each; id < (thread + 1) * each; ++id) {
                        store_word(side.bytes(8 * id), id);
                        side.post(side.work(IBV_WR_SEND, 8, 8 * id).id(id));
                        ++completed.at(side.sent().wr_id);  // Perhaps another thread's.
                    }
                });
                EXPECT_EQ(std::count(completed.begin(), completed.end(), 1), threads * each);
            },
            [](Side& side) {
                std::vector<std::atomic<int>> arrived(threads * each);
                in_threads([&](std::size_t thread) {
                    for (std::size_t id = thread * each; id < (thread + 1) * each; ++id) {
                        side.receive(8, 8 * id, id);
                        ++arrived.at(load_word(side.bytes(8 * side.received().wr_id)));
                    }
                });
                EXPECT_EQ(std::count(arrived.begin(), arrived.end(), 1), threads * each);
            });
    }
}

TEST(Threads, EachDriveAConnectionOfTheirOwn) {
    const auto role = [](Side& side) {
        std::vector<std::unique_ptr<Endpoint>> ends;
        for (std::size_t thread = 0; thread < threads; ++thread) {
            ends.emplace_back(std::make_unique<Endpoint>(side.device, side.options))->connect(side.other);
        }
        in_threads([&](std::size_t thread) {
            const Endpoint& end = *ends[thread];
            for (std::size_t round = 0; round < 100; ++round) {
                const std::size_t size = round % 10 == 0 ? 80 * kib : 1 + round;
                fill(end.bytes(0, size), round + thread);
                end.receive(size, mib / 4);
                end.run(end.work(IBV_WR_SEND, size));
                end.run(end.work(IBV_WR_RDMA_WRITE, size).to(end.peer.memory + mib / 2));
                end.run(end.work(IBV_WR_RDMA_READ, size, 3 * mib / 4).to(end.peer.memory + mib / 2));
                end.received();
                ASSERT_TRUE(holds(end.bytes(mib / 4, size), round + thread));
                ASSERT_TRUE(holds(end.bytes(3 * mib / 4, size), round + thread));
            }
        });
        side.barrier();
    };
    across({.bytes = mib, .rnr_timer = 1}, role, role);
}

TEST(Threads, CreateUseAndDestroyAtTheSameTime) {
    const Device shared;
    in_threads([&](std::size_t thread) {
        for (std::size_t round = 0; round < 15; ++round) {
            const Device own_device;
            Endpoint a(shared, {.bytes = kib});
            Endpoint b(own_device, {.bytes = kib});
            a.connect(b.card());
            b.connect(a.card());
            fill(a.bytes(), thread + round);
            b.receive(kib);
            a.run(a.work(IBV_WR_SEND, kib));
            b.received();
            ASSERT_TRUE(holds(b.bytes(), thread + round));
        }
    });
}

// ThreadSanitizer must see each descriptor closed, or it takes the next use of its number for a race.
TEST(Threads, TakeEachOthersDescriptorNumbers) {
    const Device device;
    in_threads([&](std::size_t) {
        for (std::size_t round = 0; round < 500; ++round) {
            ibv_comp_channel* channel = ibv_create_comp_channel(device.context.get());
            ASSERT_NE(channel, nullptr);
            ASSERT_EQ(ibv_destroy_comp_channel(channel), 0);
            std::FILE* file = std::fopen("/dev/null", "re");
            ASSERT_NE(file, nullptr);
            std::fclose(file);
        }
    });
}

TEST(Connections, ManyShareOneCompletionQueue) {
    static constexpr std::size_t count = 200;
    const auto role = [](Side& side) {
        const auto cq = side.device.create_cq(2 * count);
        const Options small{.depth = 1, .pieces = 1};
        std::vector<Owned<ibv_qp>> qps;
        for (std::size_t i = 0; i < count; ++i) {
            qps.push_back(
                create_qp(side.device.context.get(), describe_qp(small, side.device.pd.get(), cq.get(), cq.get())));
            bring_up(qps[i].get(), side.device, small, side.other.exchange(side.device.address(qps[i]->qp_num)));
            must(post_receive(qps[i].get(), {side.memory.piece(8 * (count + i), 8)}, i));
        }
        side.barrier();
        for (std::size_t i = 0; i < count; ++i) {
            store_word(side.bytes(8 * i), i);
            must(side.work(IBV_WR_SEND, 8, 8 * i).id(i).post(qps[i].get()));
        }
        for (std::size_t i = 0; i < 2 * count; ++i) {
            const ibv_wc got = next(cq.get(), IBV_WC_SUCCESS);
            EXPECT_EQ(got.qp_num, qps.at(got.wr_id)->qp_num);
        }
        for (std::size_t i = 0; i < count; ++i) {
            EXPECT_EQ(load_word(side.bytes(8 * (count + i))), i);
        }
        side.barrier();
    };
    across({}, role, role);
}

void trade(Side& side, std::uint64_t seed) {
    fill(side.bytes(0, 5000), seed);
    side.receive(5000, 5000);
    side.barrier();
    side.run(side.work(IBV_WR_RDMA_WRITE, 5000).to(side.peer.memory + 10000));
    side.run(side.work(IBV_WR_SEND, 5000));
    side.received();
    EXPECT_TRUE(holds(side.bytes(5000, 5000), seed) && holds(side.bytes(10000, 5000), seed));
    side.barrier();
}

void trade_thrice(Side& side) {
    for (std::uint64_t seed = 1; seed <= 3; ++seed) {
        trade(side, seed);
    }
}

TEST(Fork, ParentGoesOnAndTheChildKeepsItsOwnCopyOfMemory) {
    across({}, trade_thrice, [](Side& side) {
        trade(side, 1);
        Child child([&](Channel& parent) {
            parent.barrier();
            EXPECT_TRUE(holds(side.bytes(10000, 5000), 1));
        });
        trade(side, 2);
        child.channel().barrier();
        child.join();
        trade(side, 3);
    });
}

TEST(Fork, ChildOpensItsOwnDeviceAndConnectsToItsParent) {
    across({}, trade_thrice, [](Side& side) {
        trade(side, 1);
        Child child(Host::same, connected({}, trade_thrice));
        trade(side, 2);
        Side second(side.device, {}, child.channel());
        second.connect(second.other);
        trade_thrice(second);
        second.barrier();
        child.join();
        trade(side, 3);
    });
}

}  // namespace
}  // namespace anyverbs::test
