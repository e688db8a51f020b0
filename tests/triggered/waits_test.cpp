// Waits, and the completions that come back.
#include <deque>
#include <random>
#include <thread>

#include "rings.hpp"

namespace anyverbs::test {
namespace {

TEST(Waits, BlockOnEveryLapWithEitherSizeOfEntry) {
    for (const char* size : {"64", "128"}) {
        setenv("MLX5_CQE_SIZE", size, 1);
        constexpr unsigned entries = 2 * 4;
        between(
            {.receive_depth = 1},
            [](Side& side) {
                for (unsigned n = 0; n < entries; ++n) {
                    fill(side.bytes(0, 8), n);
                    side.meet();
                    side.run(Work::send(side.region.slice(0, 8))).check();
                }
            },
            [](Side& side) {
                ASSERT_EQ(side.pair.receives().raw()->cqe, 1);
                for (unsigned n = 0; n < entries; ++n) {
                    side.pair.receive(side.region.slice(0, 8), n);
                    side.stream.submit(List().wait(side.pair.receives()));
                    EXPECT_FALSE(side.stream.try_synchronize(a_while / 4)) << n;
                    side.meet();
                    side.stream.synchronize(patience());
                    EXPECT_TRUE(holds(side.bytes(0, 8), n));
                    EXPECT_EQ(side.pair.receives().next(no_wait).id(), n);
                }
            });
    }
    unsetenv("MLX5_CQE_SIZE");
}

TEST(Waits, ReleaseOnErrorsInEvenAndOddLaps) {
    const auto sender = [](Side& side) {
        const Work bad = Work::write(side.region.slice(0, 8), {side.other.buffer.address, 8, 0x7777}).id(50);
        EXPECT_EQ(side.run(Work(bad).signaled(false)).status(), Status::remote_access_error);
        for (unsigned n = 1; n < 5; ++n) {
            const Completion completion = side.run(Work().id(n));
            EXPECT_EQ(std::pair(completion.status(), completion.id()), std::pair(Status::flushed, n + 0UL));
        }
        side.finish(List().send(side.pair, bad).wait(side.pair.sends()));
        EXPECT_REFUSED(EIO, "with id 50", side.pair.sends().retire());
        EXPECT_REFUSED(EINVAL, "Call reset()", side.pair.connect(side.other.address));
    };
    between({.send_depth = 1}, sender, idle);
    alone({}, [](Side& side) {
        side.pair.receive({}, 8);
        side.stream.submit(List().wait(side.pair.receives()));
        side.pair.abort();
        side.stream.synchronize(patience());
        const Completion completion = side.pair.receives().next(no_wait);
        EXPECT_EQ(std::pair(completion.status(), completion.id()), std::pair(Status::flushed, 8UL));
    });
}

// Requests of 1 to 4 blocks, until the 16-bit index has wrapped.
TEST(Polling, GivesTheRightIdsAcrossWrapsChainsAndUnsignalledWork) {
    const auto sender = [](Side& side) {
        std::mt19937 random(7);
        std::deque<std::uint64_t> expected;
        const Rings rings(side.pair);
        List list;
        std::uint64_t id = 0;
        for (std::uint64_t blocks = 0; blocks < 70'000;) {
            for (int chains = 0; chains < 30; ++chains) {
                std::vector<Work> chain(1 + random() % 8);
                for (Work& work : chain) {
                    const std::uint32_t length = 1 + random() % 200;
                    const bool signaled = &work == &chain.back() || random() % 3 == 0;
                    work = Work::write(side.region.slice(0, length), side.other.buffer).inlined().signaled(signaled);
                    work.id(++id);
                    blocks += (32 + 4 + length + 63) / 64;
                    if (signaled) expected.push_back(id);
                }
                list.send(side.pair, chain);
            }
            side.finish(list);
            wait_until([&] {
                std::array<Completion, 100> found{};
                for (const Completion& one : std::span(found).first(side.pair.sends().poll(found))) {
                    if (!one.ok() || one.id() != expected.front()) give_up("wrong at " + std::to_string(one.id()));
                    expected.pop_front();
                }
                return expected.empty();
            });
            ASSERT_EQ(be32toh(rings.pair.dbrec[MLX5_SND_DBR]), blocks % 65536);
        }
    };
    between({.send_depth = 240, .inline_size = 200}, sender, idle);
}

TEST(Polling, WithholdsEntriesWhoseWaitsHaveNotPassed) {
    alone({}, [](Side& side) {
        for (unsigned id = 0; id < 4; ++id) side.pair.receive({}, id);
        List list;
        list.wait(side.pair.sends()).wait(side.pair.receives()).write_value(side.flags, 4, 1);
        list.wait_value(side.flags, 0, Condition::equal, 1).wait(side.pair.sends()).wait(side.pair.receives());
        side.stream.submit(list);
        side.pair.post(std::array{Work().id(0), Work().id(1), Work().id(2), Work().id(3)});
        wait_until([&] { return side.flags.load(4) == 1; });
        std::this_thread::sleep_for(a_while);
        std::array<Completion, 8> found{};
        for (auto& queue : std::array{side.pair.sends(), side.pair.receives()}) {
            EXPECT_EQ(queue.poll(found), 1);
            EXPECT_EQ(queue.poll(found), 0);
        }
        side.flags.store(0, 1);
        side.stream.synchronize(patience());
        for (auto& queue : std::array{side.pair.sends(), side.pair.receives()}) {
            EXPECT_EQ(queue.retire(), 1);
            EXPECT_EQ(queue.next(patience()).id(), 2);
            side.finish(List().wait(queue));
            EXPECT_EQ(queue.next(no_wait).id(), 3);
            EXPECT_REFUSED(ETIMEDOUT, "next", queue.next(no_wait));
        }
    });
}

TEST(Clearing, InAnyOrderLeavesOtherListsWaitingForTheirOwnSends) {
    alone({.send_depth = 16}, [](Side& side) {
        std::mt19937 random(11);
        for (std::uint64_t first = 0; first < 400; first += 4) {
            std::array<List, 4> lists;
            for (unsigned i = 0; i < 8; ++i) {
                const Work write = Work::write(side.region.slice(0, 8), side.other.buffer.slice(8)).id(first + i / 2);
                lists[i / 2].send(side.pair, write).wait(side.pair.sends());
            }
            for (unsigned n = random() % 8; n != 0; --n) lists[random() % 4].clear();
            for (unsigned i = 0; i < 4; ++i) {
                if (lists[i].operations().empty()) continue;
                i % 2 == 0 ? side.finish(lists[i]) : lists[i].run(patience());
                std::array<Completion, 3> found{};
                ASSERT_EQ(side.pair.sends().retire(found), 2);
                EXPECT_EQ(std::pair(found[0].check().id(), found[1].check().id()), std::pair(first + i, first + i));
            }
        }
    });
}

TEST(Clearing, LeavesAWaitThatHasFiredWhereItIs) {
    alone({}, [](Side& side) {
        for (unsigned id = 0; id < 3; ++id) side.pair.receive({}, id);
        List early;
        early.wait(side.pair.receives());
        side.stream.submit(List().wait(side.pair.receives()));
        early.wait(side.pair.receives()).clear();
        side.pair.post(std::array{Work(), Work(), Work()});
        side.stream.synchronize(patience());
        EXPECT_EQ(side.pair.receives().retire(), 2);
        EXPECT_EQ(side.arrival().id(), 2);
    });
}

}  // namespace
}  // namespace anyverbs::test
