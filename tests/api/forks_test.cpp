// What a forked child can do with the objects that it inherits, while the parent's threads are using them.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "anyverbs/triggered.hpp"
#include "api/helpers.hpp"

namespace anyverbs::test {
namespace {

class SoftwareForks : public testing::Test {
    void SetUp() override {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
        GTEST_SKIP() << "a sanitizer's own locks stay taken in the child of a process with busy threads";
#endif
    }
};

void in_forked_child(const std::function<void()>& part) {
    const pid_t child = fork();
    if (child == 0) {
        alarm(std::chrono::duration_cast<std::chrono::seconds>(patience()).count());
        part();
        std::fflush(nullptr);
        _exit(testing::Test::HasFailure() ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0) << (WTERMSIG(status) == SIGALRM ? "the child hangs" : "the child failed");
}

std::jthread keep_doing(std::function<void()> step) {
    return std::jthread([step = std::move(step)](const std::stop_token& stop) {
        while (!stop.stop_requested()) step();
    });
}

TEST_F(SoftwareForks, AChildClosesAConnectionOnWhichThreadsWait) {
    in_a_process([] {
        Listener listener = listen("", 0);
        auto accepting = std::async(std::launch::async, [&] { return listener.accept(patience()); });
        Connection near = connect("", listener.local_address().port, patience());
        Connection far = accepting.get();
        const auto wait = [&] { EXPECT_EQ(text_of(far.receive(patience())), "wake"); };
        const std::array sleepers{std::jthread(wait), std::jthread(wait)};
        const std::jthread busy = keep_doing([&] { near.try_receive(); });
        std::this_thread::sleep_for(a_while);
        for (int i = 0; i < 20 && !HasFailure(); ++i) {
            in_forked_child([&] {
                EXPECT_EQ(near.finished(), 0U);
                near.close();
                far.close();
                listener.close();
            });
        }
        for (int i = 0; i < 2; ++i) near.send("wake");
    });
}

TEST_F(SoftwareForks, AChildClosesWhatThreadsAreChanging) {
    in_a_process([] {
        use(Backend::mlx5);
        const ProtectionDomain domain(Device::open(chosen_device()));
        MemoryPool pool(domain);
        void* buffer = pool.raw()->allocate(64);
        auto channel = cm::EventChannel::open();
        cm::Id id(channel);
        AddressTable peers(domain);
        Endpoint endpoint(peers);
        triggered::Memory memory(64);
        triggered::Stream stream = triggered::Stream::host();
        const std::array busy{keep_doing([&] { pool.raw()->deallocate(pool.raw()->allocate(64), 64); }),
                              keep_doing([&] { channel.try_next_event(); }),
                              keep_doing([&] { peers.remove(peers.insert(endpoint.address())); }),
                              keep_doing([] { triggered::Memory(64).close(); }),
                              keep_doing([&] { stream.launch([] {}), stream.synchronize(); })};
        for (int i = 0; i < 30 && !HasFailure(); ++i) {
            in_forked_child([&] {
                pool.raw()->deallocate(buffer, 64);
                pool.close();
                id.close();
                channel.close();
                endpoint.close();
                peers.close();
                memory.close();
                stream.close();
            });
        }
        pool.raw()->deallocate(buffer, 64);
    });
}

TEST_F(SoftwareForks, WhatWouldWaitForEverFailsAtOnce) {
    in_a_process([] {
        use(Backend::mlx5);
        const ProtectionDomain domain(Device::open(chosen_device()));
        CompletionChannel events(domain.device());
        CompletionQueue completions(domain.device());
        const MemoryPool pool(domain);
        auto channel = cm::EventChannel::open();
        cm::Id id(cm::PortSpace::tcp);
        id.bind("", 0);
        id.listen();
        const AddressTable peers(domain);
        Endpoint endpoint(peers);
        const triggered::QueuePair pair(domain);
        triggered::Stream stream = triggered::Stream::host();
        in_forked_child([&] {
            EXPECT_ERROR(EBADF, "parent process", events.next_event());
            EXPECT_ERROR(EBADF, "parent process", completions.next());
            EXPECT_ERROR(EBADF, "parent process", pool.raw()->allocate(64));
            EXPECT_ERROR(EBADF, "parent process", channel.next_event());
            EXPECT_ERROR(EBADF, "parent process", id.next_request());
            EXPECT_ERROR(EBADF, "parent process", endpoint.next());
            EXPECT_ERROR(EBADF, "parent process", pair.receives().next());
            EXPECT_ERROR(EBADF, "parent process", stream.launch([] {}), stream.synchronize());

            QueuePair own(domain, completions);
            own.connect(own.address());
            own.post(Work::write({}, {})).check();
            EXPECT_TRUE(completions.next(patience()).ok());
            EXPECT_FALSE(completions.try_next(a_while));
        });
    });
}

TEST_F(SoftwareForks, AChildThatDropsAListLeavesTheParentsWork) {
    in_a_process([] {
        use(Backend::mlx5);
        const ProtectionDomain domain(Device::open(chosen_device()));
        const auto region = MemoryRegion::allocate(domain, 16, Access::remote_write);
        triggered::QueuePair pair(domain);
        pair.connect(pair.address());
        triggered::List list;
        list.send(pair, Work::write(region.slice(0, 8), region.remote(8))).wait(pair.sends());
        in_forked_child([&] {
            EXPECT_ERROR(EBADF, "parent process", list.run());
            list.clear();
            pair.close();
        });
        region.as<std::uint64_t>()[0] = 7;
        list.run(patience());
        EXPECT_EQ(region.as<std::uint64_t>()[1], 7U);
    });
}

}  // namespace
}  // namespace anyverbs::test
