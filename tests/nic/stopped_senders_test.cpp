// A sender that is stopped or killed while it works in its peer's memory does that peer no harm.
#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "stopped.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// The adder says how many atomics it has posted, and how many have completed.
void interrupt_a_proxy(bool kills) {
    const Mapping counts(16, Memory::shared_anonymous);
    auto ends = Channel::pair();
    Child adder([&](Channel&) {
        connected({}, [&](Side& side) {
            for (std::uint64_t count = 1; !side.other.has_news(); ++count) {
                store_word(counts.bytes(), count);
                side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(1));
                ASSERT_EQ(load_word(side.bytes()), count - 1);
                store_word(counts.bytes(8), count);
            }
            side.barrier();
        })(ends.first);
    });
    Child target([&](Channel& parent) {
        const Device device;
        Endpoint end(device);
        Owned<ibv_mr> spare = device.enrol(end.bytes());
        end.connect(ends.second);
        parent.barrier();
        parent.barrier();
        spare.reset();
        create_qp(device.context.get(), describe_qp({}, device.pd.get(), end.send_cq.get(), end.receive_cq.get()));
        parent.barrier();
        for (int step = 0; step < 2 && !kills; ++step) ends.second.barrier();
        std::this_thread::sleep_for(a_while);
        EXPECT_LE(load_word(end.bytes()), load_word(counts.bytes()));
        EXPECT_GE(load_word(end.bytes()), load_word(counts.bytes(8)));
    });
    target.channel().barrier();
    target.stop();
    const std::uint64_t before = load_word(counts.bytes(8));
    // A target that was stopped while it served one takes no more.
    happens_within(std::chrono::milliseconds(100), [&] { return load_word(counts.bytes(8)) > before + 20; });
    kills ? adder.kill() : adder.stop();
    target.resume();
    target.channel().barrier();
    target.channel().barrier();
    if (!kills) adder.resume();
}

TEST_F(Stopped, ProxyDelaysNoControlCallAndLosesNoAtomic) {
    for (int round = 0; round < 20; ++round) interrupt_a_proxy(false);
}

TEST_F(Stopped, ProxyThatIsKilledDoublesNoAtomic) {
    for (int round = 0; round < 20; ++round) interrupt_a_proxy(true);
}

TEST_F(Stopped, WriterDelaysNoControlCallAndWritesNothingAfterIt) {
    for (int round = 0; round < 40; ++round) {
        in_a_process([round] {
            const Options options{.bytes = round % 4 < 2 ? 256UL * kib : 4UL * kib,
                                  .memory = round % 2 == 0 ? Memory::ordinary : Memory::memfd};
            Child writer(connected(options, [](Side& side) {
                fill(side.bytes(), 1);
                do {
                    side.post(side.work(IBV_WR_RDMA_WRITE, side.memory.size()));
                } while (next(side.send_cq.get()).status == IBV_WC_SUCCESS);
                side.barrier();
            }));
            connected(options, [&](Side& side) {
                wait_until([&] { return load_word(side.bytes()) != 0; });
                std::this_thread::sleep_for(std::chrono::milliseconds(3));  // It has to ask for the mapping.
                writer.stop();
                side.memory.mr.reset();
                clear(side.bytes());
                writer.resume();
                side.barrier();
                EXPECT_TRUE(untouched(side.bytes()));
            })(writer.channel());
        });
    }
}

// On the writer's core the target leaves its half of a long copy alone. On another it could take that up later.
TEST_F(Stopped, WriterLeavesNoCopyForItsTargetToFinish) {
    cpu_set_t others;
    must(sched_getaffinity(0, sizeof others, &others));
    if (!can_watch_system_calls || CPU_COUNT(&others) < 2) GTEST_SKIP() << "it needs two cores, and to watch a call";
    in_a_process([&] {
        cpu_set_t one{};
        CPU_SET(sched_getcpu(), &one);
        CPU_XOR(&others, &others, &one);
        must(sched_setaffinity(0, sizeof one, &one));
        const Options options{.bytes = 256UL * kib};
        Child writer(connected(options, [](Side& side) {
            side.run(side.work(IBV_WR_RDMA_WRITE));
            fill(side.bytes(), 1);
            bool has_stopped = false;
            watch_system_calls(
                [&] { side.run(side.work(IBV_WR_RDMA_WRITE, side.memory.size()), IBV_WC_REM_ACCESS_ERR); },
                [&](int call) {
                    if (call == SYS_process_vm_writev && !std::exchange(has_stopped, true)) kill(getpid(), SIGSTOP);
                });
        }));
        connected(options, [&](Side& side) {
            ASSERT_EQ(waitpid(writer.pid(), nullptr, WUNTRACED), writer.pid());
            side.memory.mr.reset();
            must(sched_setaffinity(0, sizeof others, &others));
            EXPECT_TRUE(stays_empty(side.receive_cq.get()));
            EXPECT_TRUE(untouched(side.bytes()));
            writer.resume();
        })(writer.channel());
    });
}

}  // namespace
}  // namespace anyverbs::test
