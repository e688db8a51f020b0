// The NIC shares a process with the program, and must leave its descriptors, locks, handlers and settings alone.
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <filesystem>
#include <fstream>
#include <future>
#include <set>
#include <thread>

#include "confinement.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

std::set<int> open_descriptors() {
    std::set<int> found;
    for (int number = 0; number < 1024; ++number) {
        if (fcntl(number, F_GETFD) >= 0) found.insert(number);
    }
    return found;
}

// `take_over` is given each descriptor that the NIC has opened, and puts an empty file of the program's in `files`.
void expect_undisturbed_by(const std::function<void(int, std::vector<Descriptor>&)>& take_over) {
    const auto answer = [](Side& side) {
        side.barrier();
        side.barrier();
        side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD));
    };
    in_two_processes(connected({}, answer), [&](Channel& other) {
        const std::set<int> before = open_descriptors();
        std::vector<Descriptor> files;
        connected({}, [&](Side& side) {
            side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD));
            side.barrier();
            for (const int number : open_descriptors()) {
                if (!before.contains(number)) take_over(number, files);
            }
            side.barrier();
            side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD));
            Endpoint later(side.device);
            later.connect(later.card());
            later.run(later.work(IBV_WR_RDMA_WRITE));
        })(other);
        EXPECT_GT(files.size(), 5U);
        for (const Descriptor& file : files) {
            struct stat status {};
            EXPECT_EQ(fstat(file.get(), &status), 0);
            EXPECT_TRUE(S_ISREG(status.st_mode) && status.st_size == 0);
        }
    });
}

class OtherDescriptors : public testing::Test {
    void SetUp() override {
        if (!can_watch_system_calls) GTEST_SKIP() << "ThreadSanitizer takes the attempt for a race";
    }
};

TEST_F(OtherDescriptors, MayBeClosedOneByOne) {
    expect_undisturbed_by([](int number, std::vector<Descriptor>& files) {
        number % 2 == 0 ? close(number) : syscall(SYS_close, number);
        files.emplace_back(memfd_create("log", 0));
    });
}

// The NIC thread gets descriptors whenever a peer comes.
void expect_peer_met_despite(const std::function<void(const std::set<int>&)>& close_all_but) {
    const auto closing = [&](Channel& other) {
        const std::set<int> own = open_descriptors();
        const Device device;
        Endpoint end(device);
        other.tell(end.card());
        while (!other.has_news()) {
            close_all_but(own);
            const Descriptor file(memfd_create("log", 0));  // It gets any number that was closed by mistake.
            ASSERT_EQ(lseek(file.get(), 0, SEEK_END), 0);
        }
        end.connect(other.hear<Card>());
        other.barrier();
        end.run(end.work(IBV_WR_ATOMIC_FETCH_AND_ADD));
        other.barrier();
    };
    const auto coming = [](Channel& other) {
        const Device device;
        Endpoint end(device);
        end.connect(other.hear<Card>());
        usleep(1000);  // The greeting is taken in the background.
        other.tell(end.card());
        other.barrier();
        end.run(end.work(IBV_WR_ATOMIC_FETCH_AND_ADD));
        other.barrier();
    };
    for (int round = 0; round != 40 && !testing::Test::HasFailure(); ++round) in_two_processes(closing, coming);
}

TEST_F(OtherDescriptors, MayBeClosedWhileAPeerComes) {
    expect_peer_met_despite([](const std::set<int>& own) {
        for (int number = 0; number != 40; ++number) {
            if (!own.contains(number)) close(number);
        }
    });
}

TEST_F(OtherDescriptors, MayBeClosedAsARangeWhileAPeerComes) {
    expect_peer_met_despite([](const std::set<int>& own) { closefrom(*own.rbegin() + 1); });
}

TEST_F(OtherDescriptors, MayBeClosedAsARange) {
    expect_undisturbed_by([](int number, std::vector<Descriptor>& files) {
        const int own = fcntl(STDIN_FILENO, F_DUPFD, 900);
        close_range(number, number, number % 2 == 0 ? 0 : CLOSE_RANGE_UNSHARE);
        closefrom(800);
        EXPECT_LT(fcntl(own, F_GETFD), 0);
        files.emplace_back(memfd_create("log", 0));
    });
}

TEST_F(OtherDescriptors, MayBeReplaced) {
    expect_undisturbed_by([](int number, std::vector<Descriptor>& files) {
        // Far from `number`, which is free again if the NIC had it only for a moment.
        const Descriptor file(fcntl(Descriptor(memfd_create("log", 0)).get(), F_DUPFD, 900));
        files.emplace_back(number % 2 == 0 ? dup2(file.get(), number) : dup3(file.get(), number, 0));
        EXPECT_EQ(files.back().get(), number);
    });
}

TEST(StandardStreams, StayClosed) {
    in_a_process([] {
        close(STDIN_FILENO);
        const Loopback pair;
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
        EXPECT_LT(fcntl(STDIN_FILENO, F_GETFD), 0);
    });
}

TEST(EventDescriptors, AreNeverWritableAndCostOneEach) {
    in_a_process([] {
        const Loopback pair;
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
        rdma_event_channel* events = rdma_create_event_channel();
        const auto polled = [](int descriptor) {
            pollfd state{descriptor, POLLIN | POLLOUT, 0};
            poll(&state, 1, 0);
            return state.revents;
        };
        for (const int descriptor : {pair.a.channel->fd, pair.device.context->async_fd, events->fd})
            EXPECT_EQ(polled(descriptor), 0);
        rdma_destroy_event_channel(events);

        must(ibv_req_notify_cq(pair.a.send_cq.get(), 0));
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
        wait_until([&] { return polled(pair.a.channel->fd) == POLLIN; });
        next_notified(pair.a.channel.get());
        EXPECT_EQ(polled(pair.a.channel->fd), 0);

        const std::size_t before = open_descriptors().size();
        const auto channel = own(ibv_create_comp_channel(pair.device.context.get()));
        EXPECT_EQ(open_descriptors().size(), before + 1);
    });
}

TEST(SharedRegions, CostNoDescriptorEach) {
    in_a_process([] {
        const Device device;
        const std::size_t before = open_descriptors().size();
        std::deque<Region> regions;
        for (int count = 0; count < 100; ++count)
            regions.emplace_back(device.pd.get(), kib, full_access, Memory::dev_shm);
        EXPECT_LE(open_descriptors().size(), before + regions.size() + 8);  // Each Mapping keeps one itself.
    });
}

void lock_byte(int file, off_t byte) {
    struct flock range {
        .l_type = F_WRLCK, .l_start = byte, .l_len = byte == 0 ? 0 : 1
    };
    must(fcntl(file, F_SETLK, &range));
}

// The lock of an open file conflicts with our own record locks too.
bool is_locked(int file, off_t byte) {
    struct flock range {
        .l_type = F_WRLCK, .l_start = byte, .l_len = 1
    };
    must(fcntl(file, F_OFD_GETLK, &range));
    return range.l_type != F_UNLCK;
}

bool maps_twice(const Mapping& memory) {
    struct stat status {};
    must(fstat(memory.file(), &status));
    std::ifstream maps("/proc/self/maps");
    int count = 0;
    for (std::string line; std::getline(maps, line);)
        count += line.find(' ' + std::to_string(status.st_ino) + ' ') != std::string::npos ? 1 : 0;
    return count > 1;
}

TEST(RecordLocks, OutliveAPeersMappingOfTheFile) {
    const Mapping database(page_size(), Memory::memfd);
    across(
        {},
        [&](Side& side) {
            lock_byte(database.file(), 1);
            const auto remote = side.other.hear<Remote>();
            wait_until([&] { return side.run(side.work(IBV_WR_RDMA_READ).to(remote)), maps_twice(database); });
            side.barrier();
            side.barrier();
            EXPECT_TRUE(is_locked(database.file(), 1));
        },
        [&](Side& side) {
            lock_byte(database.file(), 2);
            auto region = side.device.enrol(database.bytes());
            side.other.tell(remote_of(region.get()));
            side.barrier();
            region.reset();
            side.barrier();
            EXPECT_TRUE(is_locked(database.file(), 2));
        });
}

TEST(RecordLocks, NeitherHinderNorEndWithAnXrcDomain) {
    in_a_process([] {
        const Mapping name(1, Memory::shared_file);
        lock_byte(name.file(), 0);
        const Device device;
        ibv_xrcd_init_attr wanted{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, name.file(), O_CREAT};
        own(ibv_open_xrcd(device.context.get(), &wanted)).reset();
        EXPECT_TRUE(is_locked(name.file(), 1));
    });
}

TEST(Handlers, AreTheProgramsOwnAndGetNoneOfOurFaults) {
    in_a_process([] {
        const Loopback pair({.memory = Memory::memfd});
        const auto crash = [](int) { _exit(7); };
        const auto earlier = std::signal(SIGBUS, crash);
        EXPECT_EQ(std::signal(SIGBUS, crash), +crash);
        must(ftruncate(pair.b.memory.file(), 0));
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, kib), IBV_WC_REM_ACCESS_ERR);
        std::signal(SIGBUS, earlier);
    });
}

TEST(RightToTrace, IsGivenOnlyWhenAskedFor) {
    if (!can_watch_system_calls) GTEST_SKIP() << "system calls cannot be watched under ThreadSanitizer";
    for (const bool asked : {false, true}) {
        in_a_process([asked] {
            setenv("ANYVERBS_DIRECT_COPY", asked ? "on" : "", 1);
            constexpr long set_ptracer = 0x59616d61;
            bool given = false;
            watch_system_call_arguments(
                [] { const Loopback pair; },
                [&](int call, long first) { given |= call == SYS_prctl && first == set_ptracer; });
            EXPECT_EQ(given, asked);
        });
    }
}

TEST(ForkedChild, DestroysWhatOtherThreadsWereUsing) {
    in_a_process([] {
        std::optional<Loopback> pair(std::in_place, Options{.builders = true});
        ibv_cq_init_attr_ex wanted{.cqe = 4};
        auto extended = own(ibv_create_cq_ex(pair->device.context.get(), &wanted));
        ibv_cq* cq = ibv_cq_ex_to_cq(extended.get());
        auto failed = create_qp(pair->device.context.get(), describe_qp({}, pair->device.pd.get(), cq, cq));
        bring_up(failed.get(), pair->device, {}, pair->a.card().address, IBV_QPS_INIT);
        must(post_receive(failed.get(), {pair->a.memory.piece(0, 8)}));
        must(move_to(failed.get(), IBV_QPS_ERR));
        must(ibv_req_notify_cq(pair->a.send_cq.get(), 0));
        pair->a.run(pair->a.work(IBV_WR_RDMA_WRITE));

        ibv_qp_ex* builder = ibv_qp_to_qp_ex(pair->a.qp.get());
        ibv_poll_cq_attr plain{};
        std::promise<void> holding;
        std::promise<void> forked;
        std::jthread holder([&] {
            ibv_cq* notified = nullptr;
            void* context = nullptr;
            must(ibv_get_cq_event(pair->a.channel.get(), &notified, &context));
            must(ibv_start_poll(extended.get(), &plain));
            ibv_wr_start(builder);
            holding.set_value();
            forked.get_future().wait();
            ibv_wr_abort(builder);
            ibv_end_poll(extended.get());
            ibv_ack_cq_events(notified, 1);
        });
        holding.get_future().wait();
        Child([&](Channel&) {
            EXPECT_EQ(ibv_start_poll(extended.get(), &plain), ENOENT);
            EXPECT_EQ(pair->a.try_post(pair->a.work(IBV_WR_RDMA_WRITE)), EINVAL);
            failed.reset();
            extended.reset();
            pair.reset();
            _exit(testing::Test::HasFailure() ? 1 : 0);
        }).join();
        forked.set_value();
    });
}

TEST(ForkedChild, DestroysAnIdWhoseEventNobodyHasRead) {
    in_a_process([] {
        rdma_event_channel* channel = rdma_create_event_channel();
        rdma_cm_id* id = nullptr;
        must(rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP));
        sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
        must(rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&address), 2000));
        Child([&](Channel&) { _exit(rdma_destroy_id(id)); }).join();
        EXPECT_TRUE(readable_within({}, channel->fd));
        must(rdma_destroy_id(id));
        rdma_destroy_event_channel(channel);
    });
}

TEST(ManyThreads, EachEarnTheQuickWayIntoTheLock) {
    if (!can_watch_system_calls) GTEST_SKIP() << "system calls cannot be watched under ThreadSanitizer";
    in_a_process([] {
        const Loopback pair;
        const auto work = [&] {
            for (int count = 0; count < 20'000; ++count) must(ibv_req_notify_cq(pair.a.send_cq.get(), 0));
        };
        std::promise<void> done;
        std::vector<std::jthread> earlier;
        for (const std::shared_future<void> end = done.get_future(); earlier.size() < 16;) {
            std::promise<void> worked;
            earlier.emplace_back([&, end] { work(), worked.set_value(), end.wait(); });
            worked.get_future().wait();
        }
        // Only revoking a bias takes a membarrier, and the last thread has had one.
        int revocations = 0;
        watch_system_calls(work, [&](int call) { revocations += call == SYS_membarrier ? 1 : 0; });
        done.set_value();
        EXPECT_GT(revocations, 0);
    });
}

}  // namespace
}  // namespace anyverbs::test
