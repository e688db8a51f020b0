// A card goes on working while its process is stopped.
#include "stopped.hpp"

#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// The target plays `before`, is stopped while `meanwhile` runs, and then plays `after`.
void while_stopped(const Options& options, const Role& before, const Role& meanwhile, const Role& after) {
    in_a_process([&] {
        Child target(connected(options, [&](Side& side) {
            before(side);
            side.barrier();
            side.barrier();
            after(side);
        }));
        connected(options, [&](Side& side) {
            side.barrier();
            target.stop();
            meanwhile(side);
            target.resume();
            side.barrier();
        })(target.channel());
    });
}

TEST_F(Stopped, ProcessTakesMoreSendsThanAChannelHolds) {
    constexpr std::size_t count = 1000;
    for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
        for (const bool shared : {false, true}) {
            if (shared && type == IBV_QPT_UC) continue;
            SCOPED_TRACE(testing::Message() << "type " << type << ", shared " << shared);
            const std::size_t header = type == IBV_QPT_UD ? 40 : 0;
            while_stopped(
                {.type = type, .depth = count, .shared_receives = shared},
                [](Side& side) {
                    for (std::size_t i = 0; i < count; ++i) side.receive(64, 64 * i, i);
                },
                [](Side& side) {
                    fill(side.bytes(), 1);
                    for (std::size_t i = 0; i < count; ++i) side.run(side.work(IBV_WR_SEND, 24, 64 * i));
                },
                [&](Side& side) {
                    for (std::size_t i = 0; i < count; ++i) {
                        ASSERT_EQ(side.received().wr_id, i);
                        ASSERT_TRUE(holds(side.bytes(64 * i + header, 24), 1, 64 * i));
                    }
                });
        }
    }
}

TEST_F(Stopped, ProcessTakesASendOfManySegments) {
    static constexpr std::size_t size = 5UL * mib + 3;
    while_stopped(
        {.bytes = size}, [](Side& side) { side.receive(size); },
        [](Side& side) {
            fill(side.bytes(), 1);
            side.run(side.work(IBV_WR_SEND, size));
        },
        [](Side& side) {
            EXPECT_EQ(side.received().byte_len, size);
            EXPECT_TRUE(holds(side.bytes(0, size), 1));
        });
}

TEST_F(Stopped, ProcessRunsOutOfReceives) {
    while_stopped(
        {.rnr_retries = 1}, [](Side& side) { side.receive(); },
        [](Side& side) {
            side.run(side.work(IBV_WR_SEND));
            side.run(side.work(IBV_WR_SEND), IBV_WC_RNR_RETRY_EXC_ERR);
        },
        [](Side& side) {
            side.received();
            side.receive();
            EXPECT_TRUE(stays_empty(side.receive_cq.get()));
        });
}

TEST_F(Stopped, ProcessGetsItsEventWhenItGoesOn) {
    while_stopped(
        {},
        [](Side& side) {
            side.receive();
            must(ibv_req_notify_cq(side.receive_cq.get(), 0));
        },
        [](Side& side) { side.run(side.work(IBV_WR_SEND)); },
        [](Side& side) {
            EXPECT_EQ(next_notified(side.channel.get()), side.receive_cq.get());
            side.received();
        });
}

TEST_F(Stopped, ProcessGetsTheLastMessageOfASenderThatDoesNotWait) {
    while_stopped(
        {}, [](Side& side) { side.receive(); },
        [](Side& side) {
            side.post(side.work(IBV_WR_SEND));
            side.qp.reset();
        },
        [](Side& side) { side.received(); });
}

// It has never answered us, and a debugger holds its threads.
TEST_F(Stopped, ProcessAtABreakpointTakesTheFirstRequestsOfAConnection) {
    in_a_process([] {
        Child target([](Channel& other) {
            const Device device;
            Endpoint end(device);
            end.connect(other.exchange(end.card()));
            end.receive();
            other.barrier();
            other.barrier();
            end.received();
            EXPECT_EQ(load_word(end.bytes(64)), 5U);
        });
        const Device device;
        Endpoint end(device);
        const Card card = target.channel().exchange(end.card());
        target.channel().barrier();
        std::vector<pid_t> threads;
        for (const auto& entry :
             std::filesystem::directory_iterator("/proc/" + std::to_string(target.pid()) + "/task")) {
            const pid_t thread = threads.emplace_back(std::stoi(entry.path().filename()));
            must(static_cast<int>(ptrace(PTRACE_SEIZE, thread, 0, 0) | ptrace(PTRACE_INTERRUPT, thread, 0, 0)));
            ASSERT_EQ(waitpid(thread, nullptr, __WALL), thread);
        }
        end.connect(card);
        end.run(end.work(IBV_WR_SEND));
        end.run(end.work(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 64).operands(5));
        end.run(end.work(IBV_WR_RDMA_READ, 8, 64));
        EXPECT_EQ(load_word(end.bytes(64)), 5U);
        for (const pid_t thread : threads) must(static_cast<int>(ptrace(PTRACE_DETACH, thread, 0, 0)));
        target.channel().barrier();
    });
}

// The receiver is stopped and continued at random moments, so the proxy and the responder keep taking over.
TEST_F(Stopped, NothingIsLostOrDoubledAcrossManyStops) {
    constexpr std::size_t rounds = 150;
    constexpr std::size_t burst = 32;
    in_a_process([] {
        const Options options{.bytes = burst * 8 * kib + 8};
        Child target(connected(options, [](Side& side) {
            for (std::size_t i = 0; i < burst; ++i) side.receive(8UL * kib, i * 8 * kib, i);
            for (std::size_t i = 0; i < rounds * burst; ++i) {
                const std::size_t place = side.received().wr_id;
                ASSERT_EQ(load_word(side.bytes(place * 8 * kib)), i);
                side.receive(8UL * kib, place * 8 * kib, place);
            }
        }));
        connected(options, [&](Side& side) {
            const std::jthread stopper([&](const std::stop_token& end) {
                for (unsigned turn = 0; !end.stop_requested(); ++turn) {
                    kill(target.pid(), SIGSTOP);
                    std::this_thread::sleep_for(std::chrono::milliseconds(3));
                    kill(target.pid(), SIGCONT);
                    std::this_thread::sleep_for(std::chrono::microseconds(turn * 37 % 500));
                }
            });
            for (std::size_t round = 0; round < rounds; ++round) {
                for (std::size_t i = 0; i < burst; ++i) {
                    store_word(side.bytes(i * 8 * kib), round * burst + i);
                    side.post(side.work(IBV_WR_SEND, i % 3 == 0 ? 8 * kib : 8, i * 8 * kib));
                }
                for (std::size_t i = 0; i < burst; ++i) side.sent();
            }
        })(target.channel());
    });
}

// Its NIC thread goes on at the same moment, and the sender is still acting for it.
TEST_F(Stopped, ProcessFindsWithItsFirstPollWhatHasCompletedForTheSender) {
    static constexpr int rounds = 60;
    in_a_process([] {
        Child target(connected({}, [](Side& side) {
            for (int round = 0; round < rounds; ++round) {
                side.receive();
                side.barrier();
                kill(getpid(), SIGSTOP);
                ibv_wc wc{};
                ASSERT_EQ(ibv_poll_cq(side.receive_cq.get(), 1, &wc), 1);
                side.other.tell('.');
            }
        }));
        connected({}, [&](Side& side) {
            for (int round = 0; round < rounds; ++round) {
                side.barrier();
                ASSERT_EQ(waitpid(target.pid(), nullptr, WUNTRACED), target.pid());
                side.run(side.work(IBV_WR_SEND));
                kill(target.pid(), SIGCONT);
                while (!side.other.has_news()) {
                    for (int i = 0; i < 32; ++i) side.post(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 64));
                    for (int i = 0; i < 32; ++i) side.sent();
                }
                side.other.hear<char>();
            }
        })(target.channel());
    });
}

// The receiver begins a long send, a proxy goes on with it, and the receiver ends it.
TEST_F(Stopped, ReceiveThatBothHaveWorkedOnIsNotUsedAgain) {
    static constexpr std::size_t size = 24UL * mib;
    in_a_process([] {
        const Options options{.bytes = size + 8};
        Child target(connected(options, [](Side& side) {
            for (int round = 1; round <= 4; ++round) {
                clear(side.bytes(0, 8));
                side.receive(size);
                side.receive(8, size);
                side.barrier();
                while (load_word(side.bytes()) == 0) std::this_thread::yield();
                kill(getpid(), SIGSTOP);
                side.received();
                side.barrier();
                side.received();
                EXPECT_TRUE(holds(side.bytes(size), round, size));
                EXPECT_TRUE(holds(side.bytes(0, 8), round));
            }
        }));
        connected(options, [&](Side& side) {
            for (int round = 1; round <= 4; ++round) {
                fill(side.bytes(), round);
                side.barrier();
                side.post(side.work(IBV_WR_SEND, size));
                ibv_wc wc{};
                int found = 0;
                const auto poll = [&] { found += ibv_poll_cq(side.send_cq.get(), 1, &wc); };
                while (waitpid(target.pid(), nullptr, WUNTRACED | WNOHANG) == 0) poll();
                for (const auto end = Clock::now() + std::chrono::milliseconds(1 + round); Clock::now() < end;) poll();
                target.resume();
                if (found == 0) side.sent();
                side.barrier();
                target.stop();
                side.run(side.work(IBV_WR_SEND, 8, size));
                target.resume();
            }
        })(target.channel());
    });
}

TEST_F(Stopped, ProcessThatWasCopyingALongSendHasItFinishedByTheSender) {
    in_a_process([] {
        constexpr int rounds = 20;
        const Options options{.bytes = 4UL * mib};
        Child target(connected(options, [](Side& side) {
            for (int round = 1; round <= rounds; ++round) {
                clear(side.bytes());
                side.receive(side.memory.size());
                side.barrier();
                side.received();
                EXPECT_TRUE(holds(side.bytes(), round));
            }
        }));
        connected(options, [&](Side& side) {
            int finished = 0;
            for (int round = 1; round <= rounds; ++round) {
                fill(side.bytes(), round);
                side.barrier();
                side.post(side.work(IBV_WR_SEND, side.memory.size()));
                std::this_thread::sleep_for(std::chrono::microseconds(10 * round));
                target.stop();
                ibv_wc wc{};
                // It may also have been stopped between two copies.
                const bool is_over = happens_within(std::chrono::seconds(1),
                                                    [&] { return ibv_poll_cq(side.send_cq.get(), 1, &wc) == 1; });
                if (is_over) clear(side.bytes());
                target.resume();
                EXPECT_EQ((is_over ? wc : side.sent()).status, IBV_WC_SUCCESS);
                finished += is_over ? 1 : 0;
            }
            EXPECT_GE(finished, rounds * 3 / 4);
        })(target.channel());
    });
}

// The shared queue, the XRC target and the sender are in three processes.
TEST_F(Stopped, XrcTargetHoldsUpNoOtherTraffic) {
    const Mapping file(page_size(), Memory::memfd);
    const auto open_domain = [&](const Device& device) {
        ibv_xrcd_init_attr wanted{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file.file(), O_CREAT};
        return own(ibv_open_xrcd(device.context.get(), &wanted));
    };
    in_a_process([&] {
        Child target([&](Channel& sender) {
            const Device device;
            const auto domain = open_domain(device);
            const auto qp =
                create_qp(device.context.get(),
                          {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain.get()});
            bring_up(qp.get(), device, {.type = IBV_QPT_XRC_RECV}, sender.exchange(device.address(qp->qp_num)),
                     IBV_QPS_RTR);
            sender.barrier();
            sender.barrier();
        });
        Child receiver(connected({}, [&](Side& side) {
            const auto domain = open_domain(side.device);
            ibv_srq_init_attr_ex wanted{.attr = {1, 1},
                                        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                        .srq_type = IBV_SRQT_XRC,
                                        .pd = side.device.pd.get(),
                                        .xrcd = domain.get(),
                                        .cq = side.receive_cq.get()};
            const auto queue = own(ibv_create_srq_ex(side.device.context.get(), &wanted));
            std::uint32_t number = 0;
            must(ibv_get_srq_num(queue.get(), &number));
            must(post_receive(queue.get(), {side.memory.piece(64, 8)}));
            side.receive();
            side.other.tell(number);
            side.received();
            side.received();
        }));
        connected({}, [&](Side& side) {
            const Options options{.type = IBV_QPT_XRC_SEND};
            const auto qp = create_qp(side.device.context.get(),
                                      describe_qp(options, side.device.pd.get(), side.send_cq.get(), nullptr));
            bring_up(qp.get(), side.device, options, target.channel().exchange(side.device.address(qp->qp_num)));
            target.channel().barrier();
            const auto number = side.other.hear<std::uint32_t>();
            target.stop();
            must(Work(IBV_WR_SEND, {side.memory.piece(0, 8)}).to_srq(number).post(qp.get()));
            side.post(side.work(IBV_WR_SEND));
            side.sent();
            side.sent();
            target.resume();
            target.channel().barrier();
        })(receiver.channel());
    });
}

}  // namespace
}  // namespace anyverbs::test
