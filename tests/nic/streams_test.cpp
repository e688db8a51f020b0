// Streams of writes and reads to ordinary memory, which go through the ring or share system calls as timing decides.
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "confinement.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr std::size_t area = 80UL * kib;
constexpr std::uint32_t depth = 64;
constexpr Options roomy{.bytes = 2 * area * depth, .depth = 2 * depth};

void post_chain(const Endpoint& end, std::vector<Work> chain) {
    std::vector<ibv_send_wr> requests;
    requests.reserve(chain.size());
    for (Work& work : chain) requests.push_back(work.request());
    for (std::size_t i = 0; i < requests.size(); ++i)
        requests[i].next = i + 1 != requests.size() ? &requests[i + 1] : nullptr;
    ibv_send_wr* refused = nullptr;
    must(ibv_post_send(end.qp.get(), requests.data(), &refused));
}

void post_all(const Endpoint& end, const std::vector<Work>& works, bool chained) {
    if (chained) return post_chain(end, works);
    for (const Work& work : works) end.post(work);
}

// As Endpoint::sent(), but it does not sleep at first. That would count against the ring, which would then not be used.
ibv_wc spin_until_sent(const Endpoint& end) {
    ibv_wc wc{};
    for (int polls = 0; polls < 100'000; ++polls) {
        if (ibv_poll_cq(end.send_cq.get(), 1, &wc) != 1) continue;
        EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
        return wc;
    }
    return end.sent();
}

// Writes pieces and reads them back, with nothing but the queue's order between the two.
void write_and_read_back(const Endpoint& end, std::mt19937& random) {
    const std::size_t limit = (area - 64) >> random() % 14;
    const std::uint64_t seed = random();
    std::vector<std::pair<std::size_t, std::size_t>> pieces;
    std::vector<Work> works;
    for (std::size_t i = 0; i < depth; ++i) {
        const auto [offset, length] = pieces.emplace_back(i * area + random() % 64, 1 + random() % limit);
        fill(end.bytes(offset, length), seed + i);
        works.push_back(end.work(IBV_WR_RDMA_WRITE, length, offset).id(i));
    }
    for (const auto& [offset, length] : pieces)
        works.push_back(
            end.work(IBV_WR_RDMA_READ, length, offset + depth * area).to(end.peer.memory + offset).id(works.size()));
    post_all(end, works, random() % 2 == 0);

    for (std::size_t i = 0; i < works.size(); ++i) ASSERT_EQ(spin_until_sent(end).wr_id, i);
    for (std::size_t i = 0; i < depth; ++i)
        ASSERT_TRUE(holds(end.bytes(pieces[i].first + depth * area, pieces[i].second), seed + i)) << i;
}

void stream(Side& side) {
    std::mt19937 random(1);
    for (int round = 0; round < 150 && !testing::Test::HasFailure(); ++round) write_and_read_back(side, random);
}

// Its system calls become so slow that the ring wins, however busy the machine is.
Role favouring_ring(const Role& role) {
    return [=](Side& side) {
        if (!can_watch_system_calls) return role(side);
        watch_system_calls([&] { role(side); },
                           [](int call) {
                               if (call == SYS_process_vm_writev || call == SYS_process_vm_readv)
                                   std::this_thread::sleep_for(std::chrono::microseconds(20));
                           });
    };
}

void sleep_through(Side& /*side*/) {}

void confine_to(int cpu) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    must(sched_setaffinity(0, sizeof one, &one));
}

// The first requests of a connection take the ring, whatever they are.
void warm_up(const Endpoint& end) {
    for (int i = 0; i < 10; ++i) {
        end.run(end.work(IBV_WR_RDMA_WRITE));
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

TEST(Streams, KeepTheirOrderAndTheirBytes) {
    across(roomy, stream, sleep_through);
    across(roomy, favouring_ring(stream), sleep_through);
}

TEST(Streams, DoSoOnOneCore) {
    in_a_process([] {
        confine_to(sched_getcpu());
        across(roomy, stream, sleep_through);
        across(roomy, favouring_ring(stream), sleep_through);
    });
}

// The requester never polls for the last burst, and sleeps.
TEST(Streams, ArriveOnOneCoreWithoutAPoll) {
    constexpr std::uint64_t rounds = 40;
    const Role write = [](Side& side) {
        for (std::uint64_t round = 1; round <= rounds; ++round) {
            store_word(side.bytes(), round);
            for (std::size_t i = 0; i < depth; ++i)
                side.post(side.work(IBV_WR_RDMA_WRITE, 4096).to(side.peer.memory + i * area));
            side.barrier();
            for (std::size_t i = 0; i < depth; ++i) spin_until_sent(side);
        }
    };
    const Role watch = [](Side& side) {
        for (std::uint64_t round = 1; round <= rounds; ++round) {
            wait_until([&] { return load_word(side.bytes((depth - 1) * area)) == round; });
            for (std::size_t i = 0; i < depth; ++i) ASSERT_EQ(load_word(side.bytes(i * area)), round);
            side.barrier();
        }
    };
    in_a_process([&] {
        confine_to(sched_getcpu());
        across(roomy, favouring_ring(write), watch);
    });
}

// Each piece is written with the number of its request, and read back a lap later.
void stream_while(const Endpoint& end, std::size_t length, const std::function<bool(std::size_t)>& goes_on) {
    constexpr std::size_t lap = depth / 2;
    std::size_t count = 0;
    for (; goes_on(count); ++count) {
        const std::size_t offset = count % lap * area;
        if (count >= lap) {
            spin_until_sent(end);
            spin_until_sent(end);
            ASSERT_EQ(load_word(end.bytes(depth * area + offset + length - 8)), count - lap);
        }
        store_word(end.bytes(offset + length - 8), count);
        end.post(end.work(IBV_WR_RDMA_WRITE, length, offset));
        end.post(end.work(IBV_WR_RDMA_READ, length, depth * area + offset).to(end.peer.memory + offset));
    }
    for (std::size_t left = 2 * std::min(count, lap); left != 0; --left) spin_until_sent(end);
}

pid_t nic_thread() {
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        std::ifstream(task.path() / "comm") >> name;
        if (name == "anyverbs-nic") return std::stoi(task.path().filename());
    }
    return 0;
}

// By a timer, which finds that thread at any instruction. The rest of the process then stops too.
void stop_thread_after(pid_t thread, long delay_ns) {
    sigevent event{.sigev_signo = SIGSTOP, .sigev_notify = SIGEV_THREAD_ID};
    event._sigev_un._tid = thread;
    timer_t timer{};
    const itimerspec when{.it_value = {0, delay_ns}};
    must(timer_create(CLOCK_MONOTONIC, &event, &timer));
    must(timer_settime(timer, 0, &when, nullptr));
}

bool has_stopped(const Child& child) {
    siginfo_t news{};
    must(waitid(P_PID, child.pid(), &news, WSTOPPED | WNOHANG | WNOWAIT));
    return news.si_pid != 0;
}

// It takes a new pair of processes each time, since a stop keeps a stream out of the ring for a while.
void stream_through_a_stop(const Role& stop_soon, std::size_t length) {
    Child target(Host::same, connected(roomy, stop_soon));
    connected(roomy, [&](Side& side) {
        warm_up(side);
        side.barrier();
        std::size_t end = SIZE_MAX;
        stream_while(side, length, [&](std::size_t count) {
            if (count % 256 == 0 && end == SIZE_MAX && has_stopped(target)) end = count + 100;
            return count < end;
        });
        target.resume();
        stream_while(side, length, [](std::size_t count) { return count < 100; });
        side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(1));  // Only the ring has this one.
    })(target.channel());
}

TEST(Streams, CompleteWhereverTheirTargetIsStopped) {
    if (!direct_copy_works()) GTEST_SKIP() << "a proxy needs process_vm_writev";
    const Role sleep = [](Side& side) {
        side.barrier();
        stop_thread_after(nic_thread(), 3'000'000);
    };
    for (std::size_t round = 0; round < 24 && !HasFailure(); ++round)
        in_a_process([&] {
            stream_through_a_stop(sleep, std::array<std::size_t, 4>{8, 1000, 4096, area}.at(round % 4));
        });
}

// The target's program keeps changing an unrelated queue pair, and a timer stops it.
TEST(Streams, CompleteThoughTheirTargetIsStoppedInItsOwnWork) {
    if (!direct_copy_works()) GTEST_SKIP() << "a stopped target needs process_vm_writev";
    const Role keep_busy = [](Side& side) {
        const Owned<ibv_qp> other =
            create_qp(side.device.context.get(),
                      describe_qp({}, side.device.pd.get(), side.send_cq.get(), side.receive_cq.get()));
        Transition init = transition_to(IBV_QPS_INIT, side.device, {}, side.peer.address);
        side.barrier();
        stop_thread_after(gettid(), 4'000'000);
        for (ibv_wc wc{}; !side.other.has_news();) {
            for (int i = 0; i < 20; ++i) {
                must(i % 2 == 0 ? init.apply(other.get()) : move_to(other.get(), IBV_QPS_RESET));
                ASSERT_EQ(ibv_poll_cq(side.receive_cq.get(), 1, &wc), 0);
            }
        }
    };
    for (int round = 0; round < 40 && !HasFailure(); ++round)
        in_a_process([&] { stream_through_a_stop(keep_busy, 2048); });
}

// The target clears each word that it finds, as a mailbox does, and then stops in place of its NIC thread.
TEST(Streams, StoreNoWordTwiceAcrossAStop) {
    if (!direct_copy_works()) GTEST_SKIP() << "a proxy needs process_vm_writev";
    static constexpr std::size_t writes = 2000;
    static constexpr std::size_t size = 64;
    static constexpr std::uint32_t burst = 250;
    constexpr Options mailboxes{.bytes = size * writes, .depth = burst + 1};
    const Role clear_words = [](Side& side) {
        std::size_t next = 0;
        const auto last_word = [&](std::size_t index) { return side.bytes(size * index + size - 8, 8); };
        const auto clear_arrived = [&] {
            for (; next != writes && load_word(last_word(next)) != 0; ++next) store_word(last_word(next), 0);
        };
        must(prctl(PR_SET_TIMERSLACK, 1));
        must(setpriority(PRIO_PROCESS, nic_thread(), 5));
        side.barrier();
        // Preferably in the middle of a burst, where it has taken the core from the NIC thread.
        for (; next < 4UL * burst || (next % burst == 0 && next != writes); clear_arrived())
            std::this_thread::sleep_for(std::chrono::microseconds(20));
        must(raise(SIGSTOP));
        side.barrier();
        clear_arrived();
        EXPECT_EQ(next, writes);
        EXPECT_TRUE(untouched(side.bytes()));
    };
    for (int round = 0; round < 60 && !HasFailure(); ++round) {
        in_a_process([&] {
            confine_to(sched_getcpu());
            Child target(Host::same, connected(mailboxes, clear_words));
            connected(mailboxes, [&](Side& side) {
                for (int i = 0; i < 10; ++i) side.run(side.work(IBV_WR_RDMA_WRITE));
                store_word(side.bytes(size - 8), 1);
                side.barrier();
                for (std::size_t i = 0; i < writes; ++i) {
                    Work write = side.work(IBV_WR_RDMA_WRITE, size).to(side.peer.memory + size * i);
                    const bool is_last = (i + 1) % burst == 0;
                    side.post(is_last ? write : write.unsignalled());
                    if (is_last) spin_until_sent(side);
                }
                wait_until([&] { return has_stopped(target); });
                target.resume();
                side.barrier();
            })(target.channel());
        });
    }
}

TEST(Streams, EndAtTheRequestThatFails) {
    for (const bool chained : {false, true}) {
        for (const int rounds_before : {0, 10}) {
            constexpr std::size_t bad = 5;
            const Role write = [&](Side& side) {
                warm_up(side);
                for (int round = 0; round < rounds_before; ++round) {
                    post_all(side, std::vector(depth, side.work(IBV_WR_RDMA_WRITE, 4096)), chained);
                    for (std::size_t i = 0; i < depth; ++i) spin_until_sent(side);
                }
                fill(side.bytes(), 3);
                std::vector<Work> works;
                for (std::size_t i = 0; i < 2 * bad; ++i)
                    works.push_back(side.work(IBV_WR_RDMA_WRITE, 1000, i * 1000).id(i));
                works[bad].to(side.peer.memory + (roomy.bytes - 999));
                post_all(side, works, chained);
                for (std::size_t i = 0; i < works.size(); ++i)
                    EXPECT_EQ(side.sent(i < bad    ? IBV_WC_SUCCESS
                                        : i == bad ? IBV_WC_REM_ACCESS_ERR
                                                   : IBV_WC_WR_FLUSH_ERR)
                                  .wr_id,
                              i);
                side.barrier();
            };
            across(roomy, write, [](Side& side) {
                side.barrier();
                EXPECT_TRUE(holds(side.bytes(0, bad * 1000), 3));
                EXPECT_TRUE(untouched(side.bytes(bad * 1000)));
            });
        }
    }
}

TEST(Chains, ShareASystemCall) {
    if (!can_watch_system_calls || !direct_copy_works()) GTEST_SKIP() << "the calls cannot be made or counted";
    across(
        roomy,
        [](Side& side) {
            warm_up(side);
            fill(side.bytes(), 4);
            for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
                std::vector<Work> chain;
                const std::size_t shift = opcode == IBV_WR_RDMA_READ ? depth * area : 0;
                for (std::size_t i = 0; i < 16; ++i)
                    chain.push_back(side.work(opcode, 4096, shift + i * area).to(side.peer.memory + i * area));
                int copies = 0;
                watch_system_calls(
                    [&] { post_chain(side, chain); },
                    [&](int call) { copies += call == SYS_process_vm_writev || call == SYS_process_vm_readv ? 1 : 0; });
                EXPECT_EQ(copies, 1);
                for (std::size_t i = 0; i < chain.size(); ++i) side.sent();
            }
            for (std::size_t i = 0; i < 16; ++i) EXPECT_TRUE(holds(side.bytes((depth + i) * area, 4096), 4, i * area));
        },
        sleep_through);
}

// A card starts the write only once all but max_rd_atomic of the reads have completed.
TEST(Reads, BeyondTheLimitStillHoldBackWhatFollows) {
    in_a_process([] {
        must(setenv("ANYVERBS_DIRECT_COPY", "off", 1));
        across(
            roomy,
            [](Side& side) {
                side.barrier();
                warm_up(side);
                std::vector<Work> chain(depth, side.work(IBV_WR_RDMA_READ, 64, 2 * area));
                chain.front() = side.work(IBV_WR_RDMA_READ, 64, area);
                chain.push_back(side.work(IBV_WR_RDMA_WRITE, 64, area).to(side.peer.memory + 3 * area));
                post_chain(side, chain);
                for (std::size_t i = 0; i < chain.size(); ++i) side.sent();
                side.barrier();
            },
            [](Side& side) {
                fill(side.bytes(area, 64), 5);
                side.barrier();
                side.barrier();
                EXPECT_TRUE(holds(side.bytes(3 * area, 64), 5));
            });
    });
}

// The copies differ by length, and by where the target lies in its page beside the source.
TEST(ShortMessages, OfEveryLengthAndPlaceLandExactly) {
    std::vector<std::size_t> lengths{2047, 2048, 4096, 20'000};
    for (std::size_t length = 1; length <= 272; ++length) lengths.push_back(length);
    const auto for_each = [&](const std::function<void(std::size_t, std::size_t)>& action) {
        for (const std::size_t shift : {0, 3, 16, 64})
            for (const std::size_t length : lengths) action(area + shift, length);
    };
    across(
        roomy,
        [&](Side& side) {
            for_each([&](std::size_t, std::size_t length) {
                fill(side.bytes(0, length), length);
                side.run(side.work(IBV_WR_SEND, length).flag(length <= 64 && length % 16 == 0 ? IBV_SEND_INLINE : 0));
            });
        },
        [&](Side& side) {
            for_each([&](std::size_t offset, std::size_t length) {
                side.receive(length, offset);
                ASSERT_EQ(side.received().byte_len, length);
                ASSERT_TRUE(holds(side.bytes(offset, length), length)) << length << " at " << offset;
                clear(side.bytes(offset, length));
                ASSERT_TRUE(untouched(side.bytes(offset - 64, length + 128))) << length << " at " << offset;
            });
        });
}

}  // namespace
}  // namespace anyverbs::test
