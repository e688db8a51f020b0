// The ways to wait for a completion, on any device.
#include <fcntl.h>

#include <thread>

#include "api/helpers.hpp"

namespace anyverbs::test {
namespace {

TEST(Waiting, TimesOutSleepsAndWakesEventLoops) {
    between(
        {},
        [](Party& host) {
            for (int i = 0; i < 4; ++i) {
                host.peer.barrier();
                std::this_thread::sleep_for(a_while);
                host.run(Work()).check();
            }
        },
        [](Party& host) {
            for (int i = 0; i < 4; ++i) host.pair.post(Receive()).check();
            EXPECT_ERROR(ETIMEDOUT, "CompletionQueue::next", host.completions.next(a_while));
            host.peer.barrier();
            host.completions.next().check();

            host.completions.arm();
            EXPECT_FALSE(readable_within({}, host.completions.descriptor()));
            host.peer.barrier();
            EXPECT_TRUE(readable_within(patience(), host.completions.descriptor()));
            EXPECT_TRUE(host.completions.try_next());

            std::thread second([&] { host.next().check(); });
            host.peer.barrier();
            host.peer.barrier();
            host.next().check();
            second.join();
        });
}

TEST(Waiting, SharedChannelNamesTheQueue) {
    in_a_process([] {
        const ProtectionDomain domain(Device::open(chosen_device()));
        CompletionChannel channel(domain.device());
        CompletionQueue quiet(domain.device(), {.channel = &channel});
        CompletionQueue busy(domain.device(), {.depth = 4, .channel = &channel});
        busy.resize(100);
        EXPECT_GE(busy.depth(), 100U);
        QueuePair pair(domain, busy);
        pair.connect(pair.address());
        quiet.arm();
        busy.arm();
        EXPECT_EQ(channel.try_next_event(), nullptr);
        pair.post(Work::write({}, {})).check();
        EXPECT_EQ(channel.next_event(patience()), busy.raw());
        EXPECT_TRUE(busy.try_next());
    });
}

}  // namespace
}  // namespace anyverbs::test
