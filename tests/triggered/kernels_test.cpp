// Lists and send queues in the hands of kernels. On a host stream, those are threads.
#include "kernels.hpp"

#include <dlfcn.h>

#include <bit>
#include <set>
#include <thread>

#include "side.hpp"

namespace anyverbs::test {
namespace {

using triggered::KernelQueue;
using triggered::Outcome;

triggered::Place place_of(const Side& side) { return {side.region.slice().address, side.region.slice().key}; }
triggered::Place peers_place(const Side& side) { return {side.other.buffer.address, side.other.buffer.key}; }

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
        if (side.route) job.queue = job.queue.to(side.stream.hand_over(side.route));
        job.queue.timeout_ns = Timeout(patience()).count();
        return job;
    }

    static void expect_job(Side& side, const Job& job, unsigned threads, Outcome outcome, Status status = {}) {
        for (unsigned thread = 0; thread < threads; ++thread) side.flags.store(4 * thread, 0xff);
        if (side.stream.is_cuda()) {
            void* library = dlopen(std::getenv("TEST_KERNELS"), RTLD_NOW);
            ASSERT_NE(library, nullptr) << dlerror();
            const auto launch = reinterpret_cast<decltype(&launch_job)>(dlsym(library, "launch_job"));
            const int cuda_error = launch(&job, threads, side.stream.cuda_handle());
            ASSERT_EQ(cuda_error, 0);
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

class OrderedKernels : public Kernels, public testing::WithParamInterface<Transport> {};
INSTANTIATE_TEST_SUITE_P(, OrderedKernels, testing::Values(Transport::rc, Transport::dc_initiator),
                         [](const auto& transport) { return transport.param == Transport::rc ? "Rc" : "Dc"; });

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

TEST_P(OrderedKernels, ManyThreadsShareOneQueue) {
    const unsigned threads = stream_is("gpu") ? 48 : 4;
    const auto each_slot = [&](const auto& visit) {
        for (unsigned n = 0; n < threads * Job::rounds; ++n) visit(Job::slot(n / Job::rounds, n % Job::rounds));
    };
    between(
        {.transport = GetParam(), .send_depth = 24},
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

TEST_P(OrderedKernels, BuildEachKindOfRequest) {
    between(
        {.transport = GetParam()},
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

TEST_P(OrderedKernels, LearnOfFailuresAndTimeouts) {
    const auto failing = [](Side& side) {
        expect_job(side, job_for(side, Job::Kind::bad_key), 1, Outcome::failed, Status::remote_access_error);
    };
    between({.transport = GetParam(), .send_depth = 8}, failing, idle);
    const auto unheard = [](Side& side) {
        Job job = job_for(side, Job::Kind::each_request);
        job.queue.timeout_ns = 2'000'000;
        expect_job(side, job, 1, Outcome::timed_out);
    };
    between({.transport = GetParam(), .send_depth = 2}, unheard, idle);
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

TEST_F(Kernels, ShareOneQueueOnEfa) {
    const unsigned threads = stream_is("gpu") ? 48 : 4;
    setenv("ANYVERBS_REORDER", "1", 1);  // NOLINT(concurrency-mt-unsafe)
    between(
        {.transport = Transport::srd, .send_depth = 8},
        [&](Side& side) {
            expect_job(side, job_for(side, Job::Kind::unordered_crowd), threads, Outcome::done);
            for (unsigned n = 0; n < threads * Job::rounds; ++n)
                ASSERT_EQ(load_word(side.bytes(8 * (Job::slot(0, n) + 2), 8)), 1000 + Job::slot(0, n));
            side.meet();
        },
        [&](Side& side) {
            side.meet();
            for (unsigned n = 0; n < threads * Job::rounds; ++n)
                ASSERT_EQ(load_word(side.bytes(8 * (Job::slot(0, n) + 1), 8)), ~Job::slot(0, n));
        });
    unsetenv("ANYVERBS_REORDER");  // NOLINT(concurrency-mt-unsafe)
}

TEST(KernelQueues, OnEfaSendRefuseAndFailAsSrdDoes) {
    alone({.transport = Transport::srd}, [](Side& side) {
        Stream stream = Stream::host();
        const KernelQueue unaddressed = stream.hand_over(side.pair);
        const KernelQueue queue = unaddressed.to(stream.hand_over(side.route));
        EXPECT_EQ(unaddressed.send(place_of(side), 8), KernelQueue::refused);
        EXPECT_EQ(queue.wait(queue.fetch_add(place_of(side), peers_place(side), 1)), Outcome::failed);
        const auto arrival = [&](const auto& post) {
            side.pair.receive(side.region.slice(64, 8));
            EXPECT_EQ(queue.wait(post()), Outcome::done);
            return side.pair.receives().next(patience()).check();
        };
        EXPECT_EQ(arrival([&] { return queue.send(place_of(side), 8); }).length(), 8);
        EXPECT_EQ(arrival([&] { return queue.send({}, 0, 71); }).immediate(), 71);
        EXPECT_EQ(arrival([&] { return queue.write({}, peers_place(side), 0, 72); }).immediate(), 72);
        EXPECT_EQ(queue.wait(queue.write(place_of(side), {8, 0x7777}, 8)), Outcome::failed);
        EXPECT_EQ(triggered::status_of(queue.syndrome()), Status::remote_access_error);
    });
}

// The test sets the flag that such a GPU's stream would.
TEST(KernelQueues, ReadBackWhatAGpuMayHaveReordered) {
    for (const Transport transport : {Transport::rc, Transport::dc_initiator}) {
        between(
            {.transport = transport, .send_depth = 4},
            [](Side& side) {
                Stream stream = Stream::host();
                KernelQueue queue = stream.hand_over(side.pair);
                if (side.route) queue = queue.to(stream.hand_over(side.route));
                auto bytes = std::bit_cast<std::array<std::uint8_t, sizeof queue>>(queue);
                bytes.at(sizeof queue.timeout_ns + offsetof(detail::ring::SendRing, reads_back)) = 1;
                queue = std::bit_cast<KernelQueue>(bytes);
                for (std::uint64_t round = 0; round < 20; ++round) {
                    queue.write_value(round, peers_place(side));
                    const KernelQueue::Ticket ticket = queue.read(place_of(side), peers_place(side), 8);
                    ASSERT_EQ(ticket, 3 * round + 2);
                    ASSERT_EQ(queue.wait(ticket), Outcome::done);
                    ASSERT_EQ(load_word(side.bytes(0, 8)), round);
                }
            },
            idle);
    }
}

}  // namespace
}  // namespace anyverbs::test
