// Values and memory, and the executors: the calling thread, and streams of either kind.
#include <dlfcn.h>
#include <sys/wait.h>

#include <bit>
#include <numeric>

#include "gpu/checks.hpp"
#include "side.hpp"

namespace anyverbs::test {
namespace {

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
        EXPECT_EQ(driver.registrations, 4);  // The record, the flags, the doorbell, and the completion ring.
        side.run(write(side)).check();

        Side second(nullptr, {});
        second.stream = Stream::from_cuda(side.stream.cuda_handle());
        second.run(write(second)).check();
        EXPECT_EQ(driver.registrations, 7);  // Its doorbell is in the same page.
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
        const auto words = std::bit_cast<std::array<std::uint64_t, sizeof(triggered::KernelQueue) / 8>>(
            side.stream.hand_over(side.pair));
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

TEST_F(Driver, ThatMayReorderWhatTheNicWritesGetsAFlushOrARefusal) {
    in_a_process([] {
        StandIn& driver = *cuda::find_stand_in();
        driver.orders_remote_writes = driver.can_flush = false;
        Side side(nullptr, {});
        side.run(write(side)).check();
        const cuda::Buffer buffer(page_size());
        const MemoryRegion region(side.domain, {buffer.data(), buffer.size()});
        List list;
        list.send(side.pair, write(side)).wait(side.pair.sends());
        EXPECT_REFUSED(EOPNOTSUPP, "may reorder", side.stream.submit(list));
        driver.can_flush = true;
        side.stream = Stream::cuda();
        EXPECT_REFUSED(EOPNOTSUPP, "a kernel cannot flush", side.stream.hand_over(list));
        side.finish(list);
        EXPECT_TRUE(driver.batches.back().at(3).flush);
    });
}

TEST(GpuPayloads, AreThereWhenTheirWaitHasPassed) {
    if (stream_is("host")) GTEST_SKIP() << "it needs a driver";
    for (const Transport transport : {Transport::rc, Transport::srd}) {
        alone({.transport = transport}, [](Side& side) {
            const cuda::Buffer buffer(mib);
            const auto memory = triggered::Memory::on_gpu(buffer.data(), buffer.size());
            const MemoryRegion region = memory.region(side.domain);
            side.pair.receive(region.slice(64, 8));
            List list;
            list.write_value(memory, 0, 77).send(side.pair, side.addressed(Work::send(region.slice(0, 8))));
            side.finish(
                list.wait(side.pair.sends()).wait(side.pair.receives()).wait_value(memory, 64, Condition::equal, 77));
            EXPECT_EQ(side.pair.sends().retire() + side.pair.receives().retire(), 2);
        });
    }
}

TEST(Gdrcopy, PlacesFlagsOnTheGpu) {
    if (stream_is("host")) GTEST_SKIP() << "it needs a driver";
    in_a_process([] {
        if (const std::string fault = triggered::why_no_gdrcopy(); !fault.empty() && stream_is("gpu")) {
            GTEST_SKIP() << fault;
        }
        Side side(nullptr, {}, Placement::prefer_gpu);
        EXPECT_EQ(side.pair.placement(), Placement::gpu);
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
