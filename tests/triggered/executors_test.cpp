// Values and memory, and the executors: the calling thread, streams of either kind, and kernels.
#include <dlfcn.h>
#include <sys/wait.h>

#include <bit>
#include <numeric>
#include <set>
#include <thread>

#include "kernels.hpp"
#include "side.hpp"
#include "stand_in.hpp"

namespace anyverbs::test {
namespace {

using triggered::Outcome;

// CUDA does not survive a fork, so a child looks for the GPU.
class NeedsItsStream : public testing::Environment {
    void SetUp() override {
        if (!stream_is("gpu")) return;
        if (fork() == 0) {
            const std::string fault = triggered::why_no_cuda();
            if (!fault.empty()) std::fprintf(stderr, "Skipped: %s.\n", fault.c_str());
            _exit(fault.empty() ? 0 : 1);
        }
        int status = 0;
        if (wait(&status); WIFEXITED(status) && WEXITSTATUS(status) == 1) std::exit(77);
    }
};
const auto* const environment = testing::AddGlobalTestEnvironment(new NeedsItsStream);

TEST(Values, EachConditionBlocksUntilItHolds) {
    struct Case {
        Condition condition;
        std::uint32_t value;
        std::uint32_t blocking;
        std::uint32_t passing;
    };
    in_a_process([] {
        triggered::Memory flags(8);
        Stream stream = make_stream();
        for (const auto& [condition, value, blocking, passing] :
             {Case{Condition::at_least, 5, 4, 5}, Case{Condition::at_least, 2, 0xfffffffe, 3},
              Case{Condition::at_least, 0xfffffffe, 0xfffffffd, 1}, Case{Condition::equal, 5, 6, 5},
              Case{Condition::any_set, 6, 9, 2}, Case{Condition::any_clear, ~6U, 6, 4}}) {
            flags.store(0, blocking);
            flags.store(4, 0);
            stream.submit(List().wait_value(flags, 0, condition, value, true).fence().write_value(flags, 4, 1));
            EXPECT_FALSE(stream.try_synchronize(a_while / 2)) << value;
            EXPECT_EQ(flags.load(4), 0);
            flags.store(0, passing);
            stream.synchronize(patience());
            EXPECT_EQ(flags.load(4), 1);
        }
    });
}

TEST(Values, LongListsAndCopiesRunInOrder) {
    in_a_process([] {
        const triggered::Memory memory(2 * kib);
        std::vector<std::uint32_t> words(List::longest_copy / 4);
        std::iota(words.begin(), words.end(), 1);
        List list;
        list.copy(memory, 4, words);
        words.assign(words.size(), 0);
        for (unsigned n = 1; n <= 300; ++n) list.write_value(memory, 0, n).wait_value(memory, 0, Condition::equal, n);
        Stream stream = make_stream();
        stream.submit(list);
        EXPECT_TRUE(list.operations().empty());
        stream.synchronize(patience());
        for (unsigned n = 0; n <= 257; ++n) ASSERT_EQ(memory.load(4 * n), n == 0 ? 300 : n % 257);
    });
}

TEST(Values, BadOnesAreRefused) {
    in_a_process([] {
        const triggered::Memory memory(2000);
        List list;
        EXPECT_REFUSED(EINVAL, "multiples of 4", list.write_value(memory, 2, 0));
        EXPECT_REFUSED(EINVAL, "multiples of 4", list.copy(memory, 0, "abc"));
        EXPECT_REFUSED(EINVAL, "at most 1024", list.copy(memory, 0, std::string(1028, 'x')));
        EXPECT_REFUSED(ERANGE, "2000", list.wait_value(memory, 2000, Condition::equal, 0));
        EXPECT_REFUSED(EINVAL, "no condition 4", list.wait_value(memory, 0, Condition{4}, 0));
        EXPECT_REFUSED(EINVAL, "never", list.wait_value(memory, 0, Condition::any_set, 0));
        EXPECT_REFUSED(EBADF, "closed", list.write_value(triggered::Memory(), 0, 0));
        EXPECT_TRUE(list.operations().empty());
        EXPECT_REFUSED(EINVAL, "one byte", triggered::Memory(0));
        EXPECT_REFUSED(EEXIST, "another Memory", triggered::Memory::in_place(memory.bytes()));
        EXPECT_REFUSED(EINVAL, "into a page", triggered::Memory::in_place(memory.bytes().subspan(8)));
    });
}

TEST(CallingThread, GoesOnAfterATimeout) {
    alone({}, [](Side& side) {
        const Work write = Work::write(side.region.slice(0, 8), side.other.buffer.slice(8));
        List list;
        list.send(side.pair, Work(write).id(1)).wait_value(side.flags, 0, Condition::equal, 1);
        list.send(side.pair, Work(write).id(2));
        EXPECT_REFUSED(ETIMEDOUT, "run", list.run(no_wait));
        EXPECT_EQ(list.operations().size(), 4);
        EXPECT_REFUSED(EINVAL, "a part of this list", side.stream.submit(list));
        EXPECT_EQ(side.pair.sends().next(patience()).id(), 1);
        side.flags.store(0, 1);
        list.run(no_wait);
        EXPECT_EQ(side.pair.sends().next(patience()).id(), 2);
    });
}

TEST(Streams, KeepWhatTheyWillTouch) {
    alone({}, [](Side& side) {
        const auto pages = std::make_shared<Mapping>(page_size());
        auto borrowed = triggered::Memory::in_place(pages->bytes(), pages);
        fill(side.bytes(0, 8), 4);
        List list;
        list.wait_value(side.flags, 0, Condition::equal, 1).write_value(borrowed, 0, 77);
        list.send(side.pair, Work::write(side.region.slice(0, 8), side.other.buffer.slice(8))).wait(side.pair.sends());
        side.stream.submit(list);
        side.pair.close();
        borrowed.close();
        EXPECT_EQ(pages.use_count(), 2);
        side.flags.store(0, 1);
        side.stream.synchronize(patience());
        EXPECT_TRUE(holds(side.bytes(8, 8), 4));
        EXPECT_EQ(load_word(pages->bytes()), 77);
        EXPECT_EQ(pages.use_count(), 1);
    });
}

TEST(Streams, ReportWhatAFunctionThrew) {
    in_a_process([] {
        Stream stream = make_stream();
        stream.launch([] { throw Error("kernel", EDOM, "no good"); });
        EXPECT_REFUSED(EDOM, "no good", stream.synchronize(patience()));
        EXPECT_REFUSED(EDOM, "no good", stream.launch([] {}));
    });
}

TEST(HostStreams, CanBeClosedWhileBlockedAndCannotWaitForThemselves) {
    in_a_process([] {
        const triggered::Memory flags(8);
        Stream stream = Stream::host();
        stream.launch([&] { EXPECT_REFUSED(EDEADLK, "runs it", stream.synchronize()); });
        stream.synchronize(patience());
        stream.submit(List().wait_value(flags, 0, Condition::equal, 1).write_value(flags, 4, 1));
        EXPECT_REFUSED(ETIMEDOUT, "synchronize", stream.synchronize(a_while));
        stream.close();
        EXPECT_EQ(flags.load(4), 0);
    });
}

TEST(WithoutAGpu, TheHostStandsInOrTheReasonIsGiven) {
    if (!stream_is("host")) GTEST_SKIP() << "there is a driver";
    in_a_process([] {
        const bool has_gpu = triggered::why_no_cuda().empty();
        EXPECT_EQ(Stream::open().is_cuda(), has_gpu);
        if (has_gpu) return;
        EXPECT_REFUSED(ENODEV, triggered::why_no_cuda(), Stream::cuda());
        EXPECT_REFUSED(ENODEV, "host stream", Stream::from_cuda(nullptr));
        EXPECT_REFUSED(EOPNOTSUPP, triggered::why_no_gdrcopy(), triggered::Memory(8, Placement::gpu));
        EXPECT_EQ(Side(nullptr, {}, Placement::prefer_gpu).pair.placement(), Placement::host);
    });
}

class Kernels : public testing::Test {
protected:
    void SetUp() override {
        if (stream_is("stand-in")) GTEST_SKIP() << "the stand-in runs no kernel";
    }

    static Job job_for(Side& side, Job::Kind kind) {
        Job job{.kind = kind,
                .local = {side.region.slice().address, side.region.slice().key},
                .remote = {side.other.buffer.address, side.other.buffer.key},
                .words = static_cast<std::uint64_t*>(side.stream.address_of(side.memory)),
                .results = static_cast<std::uint32_t*>(side.stream.address_of(side.flags))};
        if (kind != Job::Kind::run_list) job.queue = side.stream.hand_over(side.pair);
        job.queue.timeout_ns = Timeout(patience()).count();
        return job;
    }

    static void expect_job(Side& side, const Job& job, unsigned threads, Outcome outcome, Status status = {}) {
        for (unsigned thread = 0; thread < threads; ++thread) side.flags.store(4 * thread, 0xff);
        if (side.stream.is_cuda()) {
            void* library = dlopen(std::getenv("TEST_KERNELS"), RTLD_NOW);
            ASSERT_NE(library, nullptr) << dlerror();
            must(reinterpret_cast<decltype(&launch_job)>(dlsym(library, "launch_job"))(&job, threads,
                                                                                       side.stream.cuda_handle()));
        } else {
            side.stream.launch([&] {
                std::vector<std::jthread> crowd(threads);
                for (unsigned thread = 0; thread < threads; ++thread)
                    crowd[thread] = std::jthread(&Job::run, &job, thread);
            });
        }
        side.stream.synchronize(4 * patience());
        for (unsigned thread = 0; thread < threads; ++thread) {
            EXPECT_EQ(side.flags.load(4 * thread) & 0xff, static_cast<unsigned>(outcome));
            EXPECT_EQ(triggered::status_of(side.flags.load(4 * thread) >> 8), status);
        }
    }
};

TEST_F(Kernels, FireAPreparedList) {
    const auto play = [](Side& side) {
        side.pair.receive(side.region.slice(64, 8), 1);
        fill(side.bytes(0, 8), 6);
        Job job = job_for(side, Job::Kind::run_list);
        List list;
        list.send(side.pair, Work::send(side.region.slice(0, 8))).wait(side.pair.sends()).wait(side.pair.receives());
        job.list = side.stream.hand_over(list);
        expect_job(side, job, 1, Outcome::done);
        EXPECT_TRUE(holds(side.bytes(64, 8), 6));
        EXPECT_EQ(side.pair.sends().retire() + side.pair.receives().retire(), 2);

        for (unsigned i = 0; i <= triggered::KernelList::capacity; ++i) list.fence();
        EXPECT_REFUSED(EINVAL, "65", side.stream.hand_over(list));
        EXPECT_REFUSED(EBUSY, "has been used", side.stream.hand_over(side.pair));
    };
    between({}, play, play);
}

TEST_F(Kernels, ManyThreadsShareOneQueue) {
    const unsigned threads = stream_is("gpu") ? 48 : 4;
    const auto each_slot = [&](const auto& visit) {
        for (unsigned n = 0; n < threads * Job::rounds; ++n) visit(Job::slot(n / Job::rounds, n % Job::rounds));
    };
    between(
        {.send_depth = 24},
        [&](Side& side) {
            expect_job(side, job_for(side, Job::Kind::crowd), threads, Outcome::done);
            std::set<std::uint64_t> seen;
            each_slot([&](std::uint64_t at) { seen.insert(load_word(side.bytes(8 * (at + 2), 8))); });
            EXPECT_EQ(seen.size(), threads * Job::rounds);
            EXPECT_REFUSED(EBUSY, "handed over", side.pair.post(Work()));
            EXPECT_REFUSED(EBUSY, "handed over", side.pair.sends().try_next());
            side.meet();
        },
        [&](Side& side) {
            side.meet();
            EXPECT_EQ(load_word(side.bytes(8 * Job::counter, 8)), threads * Job::rounds);
            each_slot([&](std::uint64_t at) {
                EXPECT_EQ(load_word(side.bytes(8 * at, 8)), 1000 + at);
                EXPECT_EQ(load_word(side.bytes(8 * (at + 1), 8)), ~at);
            });
        });
}

TEST_F(Kernels, BuildEachKindOfRequest) {
    between(
        {},
        [](Side& side) {
            expect_job(side, job_for(side, Job::Kind::each_request), 1, Outcome::done);
            EXPECT_EQ(load_word(side.bytes(8, 8)), 0x1122334455667788);
            EXPECT_EQ(load_word(side.bytes(24, 8)), 100);
        },
        [](Side& side) {
            for (int i = 0; i < 3; ++i) side.pair.receive(side.region.slice(0, 8));
            EXPECT_EQ(side.arrival().check().length(), 8);
            EXPECT_EQ(load_word(side.bytes(0, 8)), 0x1122334455667788);
            EXPECT_EQ(side.arrival().check().immediate(), 71);
            EXPECT_EQ(side.arrival().check().immediate(), 72);
        });
}

TEST_F(Kernels, LearnOfFailuresAndTimeouts) {
    const auto failing = [](Side& side) {
        expect_job(side, job_for(side, Job::Kind::bad_key), 1, Outcome::failed, Status::remote_access_error);
    };
    between({.send_depth = 8}, failing, idle);
    const auto unheard = [](Side& side) {
        Job job = job_for(side, Job::Kind::each_request);
        job.queue.timeout_ns = 2'000'000;
        expect_job(side, job, 1, Outcome::timed_out);
    };
    between({.send_depth = 2}, unheard, idle);
}

TEST(KernelQueues, WriteWhatTheReadBeforeHasFetched) {
    between(
        {},
        [](Side& side) {
            const triggered::KernelQueue queue = Stream::host().hand_over(side.pair);
            const triggered::Place here{side.region.slice().address, side.region.slice().key};
            const triggered::Place there{side.other.buffer.address, side.other.buffer.key};
            for (std::uint64_t round = 1; round <= 500; ++round) {
                queue.write_value(round, there);
                queue.read(here, there, 8);
                queue.write(here, there + 64, 8);
                ASSERT_EQ(queue.wait(queue.read(here + 64, there + 64, 8)), Outcome::done);
                ASSERT_EQ(load_word(side.bytes(64, 8)), round);
            }
        },
        idle);
}

TEST(KernelQueues, GoOnAfterALengthThatCannotBeWritten) {
    alone({}, [](Side& side) {
        const triggered::KernelQueue queue = Stream::host().hand_over(side.pair);
        const triggered::Place from{side.region.slice().address, side.region.slice().key};
        const triggered::Place to{side.other.buffer.address + 64, side.other.buffer.key};
        constexpr std::uint32_t length = (1U << 31) + 8;
        for (const auto ticket :
             {queue.write(from, to, length), queue.read(from, to, length), queue.send(from, length)}) {
            EXPECT_EQ(ticket, triggered::KernelQueue::too_long);
            EXPECT_EQ(queue.wait(ticket), Outcome::failed);
        }
        EXPECT_EQ(queue.wait(queue.write_value(5, to + 8)), Outcome::done);
        EXPECT_TRUE(untouched(side.bytes(64, 8)));
    });
}

class Driver : public testing::Test {
protected:
    using Step = StandIn::Step;
    using Kind = Step::Kind;

    void SetUp() override {
        if (!stream_is("stand-in")) GTEST_SKIP() << "only the stand-in shows what it was given";
    }

    static void* symbol(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

    // Nothing may be left behind.
    static void with_driver(const std::function<void(StandIn&)>& play) {
        in_a_process([&] {
            StandIn& driver = *reinterpret_cast<decltype(&stand_in)>(symbol("stand_in"))();
            play(driver);
            EXPECT_EQ(driver.held, 0);
        });
    }

    static std::uint64_t on_gpu(const void* address) {
        return reinterpret_cast<std::uintptr_t>(address) + StandIn::bias;
    }
    static Work write(const Side& side) { return Work::write(side.region.slice(0, 8), side.other.buffer.slice(8)); }
};

TEST_F(Driver, GetsThreeOperationsForASendAndTwoForAWaitOnPagesRegisteredOnce) {
    with_driver([](StandIn& driver) {
        Side side(nullptr, {});
        List list;
        list.send(side.pair, std::array{write(side).signaled(false), write(side)}).wait(side.pair.sends());
        const std::vector steps(list.operations().begin(), list.operations().end());
        side.finish(list);
        const std::vector<Step> expected{{Kind::write_32, on_gpu(steps[0].address), steps[0].value},
                                         {Kind::system_barrier},
                                         {Kind::write_64, on_gpu(steps[2].address), steps[2].value},
                                         {Kind::wait_nor, on_gpu(steps[3].address), 0xfeffffff, true},
                                         {Kind::write_32, on_gpu(steps[4].address), 0}};
        EXPECT_TRUE(driver.batches == std::vector<std::vector<Step>>{expected});
        EXPECT_EQ(driver.registrations, 3);  // The record and flags, the doorbell, and the completion ring.
        side.run(write(side)).check();

        Side second(nullptr, {});
        second.stream = Stream::from_cuda(side.stream.cuda_handle());
        second.run(write(second)).check();
        EXPECT_EQ(driver.registrations, 5);  // Its doorbell is in the same page.
        EXPECT_REFUSED(ENODEV, "from 0 to 0", Stream::cuda(1));
    });
}

TEST_F(Driver, GetsLongListsInPartsAndOnlyTheFlushesThatAreNeeded) {
    with_driver([](StandIn& driver) {
        Side side(nullptr, {});
        List list;
        for (int i = 0; i < 102; ++i) {
            list.send(side.pair, write(side)).wait(side.pair.sends());
            if (i == 1) list.write_value(side.flags, 0, 1);
        }
        side.finish(list);
        EXPECT_EQ(side.pair.sends().retire(), 102);
        std::vector<std::size_t> sizes;
        std::vector<std::size_t> flushes;
        std::size_t index = 0;
        for (const auto& batch : driver.batches) {
            sizes.push_back(batch.size());
            for (const Step& step : batch) {
                if (step.flush) flushes.push_back(index);
                ++index;
            }
        }
        EXPECT_EQ(sizes, (std::vector<std::size_t>{255, 255, 1}));
        EXPECT_EQ(flushes, (std::vector<std::size_t>{8, 509}));
    });
}

TEST_F(Driver, IsAskedOnlyForWhatTheGpuHas) {
    with_driver([](StandIn& driver) {
        driver.has_64_bits = driver.can_flush = false;
        Side side(nullptr, {});
        side.run(write(side)).check();
        const std::vector<Step> steps = driver.batches.at(0);
        ASSERT_EQ(steps.size(), 6);
        EXPECT_EQ(steps[1].kind, Kind::system_barrier);
        EXPECT_EQ(steps[3].address, steps[2].address + 4);

        driver.has_nor = false;
        List list;
        list.send(side.pair, write(side)).wait(side.pair.sends());
        EXPECT_REFUSED(EOPNOTSUPP, "NOR", Stream::cuda().submit(list));
        list.run(patience());
        EXPECT_EQ(side.pair.sends().retire(), 1);
    });
}

TEST_F(Driver, FreesNothingBehindABatchThatMayBlock) {
    with_driver([](StandIn& driver) {
        triggered::Memory flags(8);
        Stream owner = Stream::cuda();
        Stream stream = Stream::from_cuda(owner.cuda_handle());
        stream.submit(List().write_value(triggered::Memory(8), 0, 1));
        owner.synchronize(patience());
        stream.submit(List().wait_value(flags, 0, Condition::equal, 1));
        EXPECT_EQ(driver.batches_at_last_free, 1);
        flags.store(0, 1);
        stream.synchronize(patience());
    });
}

TEST_F(Driver, GetsNothingForAGraph) {
    with_driver([](StandIn& driver) {
        Side side(nullptr, {});
        List list;
        list.send(side.pair, write(side)).wait(side.pair.sends());
        driver.is_capturing = true;
        EXPECT_REFUSED(EOPNOTSUPP, "CUDA graph", side.stream.submit(list));
        EXPECT_REFUSED(EOPNOTSUPP, "CUDA graph", side.stream.launch([] {}));
        driver.is_capturing = false;
        side.finish(list);
        EXPECT_EQ(side.pair.sends().retire(), 1);
    });
}

TEST_F(Driver, GivesKernelsTheGpusAddresses) {
    with_driver([](StandIn& /*driver*/) {
        Side side(nullptr, {});
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(side.stream.address_of(side.flags)), on_gpu(side.flags.raw()));
        const triggered::KernelList list = side.stream.hand_over(List().write_value(side.flags, 8, 1).fence());
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(list.operations[0].address), on_gpu(side.flags.raw() + 8));

        // The ring, its record and doorbell, the completions and their record, and the counters.
        const auto words = std::bit_cast<std::array<std::uint64_t, 10>>(side.stream.hand_over(side.pair));
        EXPECT_EQ(std::ranges::count(words, StandIn::bias >> 48, [](std::uint64_t word) { return word >> 48; }), 6);
        side.stream.synchronize(patience());
    });
}

TEST_F(Driver, GpuMemoryOfYourOwnServesOnlyItsStreams) {
    with_driver([](StandIn& driver) {
        Side side(nullptr, {});
        const triggered::Memory mapped(8, Placement::gpu);
        void* start = side.stream.address_of(mapped);
        const auto own = triggered::Memory::on_gpu(start, 8);
        List list;
        list.write_value(own, 4, 5);
        EXPECT_REFUSED(EFAULT, "only a CUDA stream", Stream::host().submit(list));
        EXPECT_REFUSED(EFAULT, "CPU cannot", own.load(0));
        EXPECT_REFUSED(EOPNOTSUPP, "software NIC cannot reach", own.region(side.domain));
        side.finish(list);
        EXPECT_EQ(mapped.load(4), 5);
        EXPECT_REFUSED(EFAULT, "not GPU memory", triggered::Memory::on_gpu(side.stream.address_of(side.flags), 8));
        driver.memory_is_managed = true;
        EXPECT_REFUSED(EINVAL, "managed", triggered::Memory::on_gpu(start, 8));
    });
}

TEST_F(Driver, GdrcopyThatCannotServeLeavesTheHost) {
    const auto expect_host = [](int number, const char* words) {
        EXPECT_REFUSED(number, words, Side(nullptr, {}, Placement::gpu));
        EXPECT_EQ(Side(nullptr, {}, Placement::prefer_gpu).pair.placement(), Placement::host);
    };
    with_driver([&](StandIn& driver) {
        driver.gdrcopy_version = 3;
        expect_host(EOPNOTSUPP, "version 3.6");
    });
    with_driver([&](StandIn& driver) {
        driver.gdrcopy_can_pin = false;
        expect_host(EINVAL, "cannot be pinned");
    });
}

TEST(Gdrcopy, PlacesRecordsAndFlagsOnTheGpu) {
    if (stream_is("host")) GTEST_SKIP() << "it needs a driver";
    in_a_process([] {
        if (const std::string fault = triggered::why_no_gdrcopy(); !fault.empty() && stream_is("gpu")) {
            GTEST_SKIP() << fault;
        }
        Side side(nullptr, {}, Placement::prefer_gpu);
        if (side.domain.device().info().software) {
            EXPECT_EQ(side.pair.placement(), Placement::gpu);
        }
        triggered::Memory flags(8, Placement::gpu);
        EXPECT_EQ(flags.load(4), 0);
        side.stream.submit(List().wait_value(flags, 0, Condition::equal, 1).write_value(flags, 4, 2));
        flags.store(0, 1);
        side.pair.receive({}, 3);
        side.run(Work()).check();
        EXPECT_EQ(side.arrival().check().id(), 3);
        EXPECT_EQ(flags.load(4), 2);
    });
}

}  // namespace
}  // namespace anyverbs::test
