// What a correct program can meet is explained only if it then fails, or gets no further.
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <iterator>

#include "cm/ids.hpp"
#include "efa/station.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

class Held : public testing::Test {
    Settings settings_{{"QUIET", ""}};
};

// What a process says that does the part, and then exits with that status.
std::string until_exit(const std::function<void()>& part, int status) {
    return stderr_of([&] {
        const pid_t child = fork();
        if (child == 0) {
            part();
            std::exit(testing::Test::HasFailure() ? 99 : status);
        }
        int ended = 0;
        waitpid(child, &ended, 0);
        EXPECT_EQ(WEXITSTATUS(ended), status);
    });
}

void expect_only_on_failure(const std::function<void()>& part, const std::string& words) {
    EXPECT_EQ(until_exit(part, 0), "");
    const std::string text = until_exit(part, 1);
    EXPECT_TRUE(says(text, "possibly unrelated"));
    EXPECT_TRUE(says(text, words));
}

TEST_F(Held, AFullQueue) {
    expect_only_on_failure(
        [] {
            const Loopback pair({.depth = 2});
            while (post_receive(pair.a.qp.get(), {pair.a.memory.piece(0, 8)}) == 0) {
            }
        },
        "receive refused: all 2 slots are held");
    expect_only_on_failure(
        [] {
            const Loopback pair({.depth = 2});
            while (pair.a.try_post(pair.a.work(IBV_WR_RDMA_WRITE)) == 0) {
            }
        },
        "send refused: all 2 slots are held");
}

TEST_F(Held, AWalkOverThePorts) {
    const auto walk = [] {
        const Device device;
        ibv_port_attr port{};
        EXPECT_EQ(ibv_query_port(device.context.get(), 2, &port), EINVAL);
    };
    EXPECT_EQ(until_exit(walk, 0), "");
    EXPECT_TRUE(says(until_exit(walk, 1), "has no port 2"));
}

TEST_F(Held, AReceiverThatIsNotReadyOnEfa) {
    const Settings efa{{"NIC", "efa"}};
    expect_only_on_failure(
        [] {
            const Device device;
            Station station(device, {.rnr_retries = 0});
            station.learn(station.card());
            EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_SEND)), Fault::not_ready));
        },
        "it had no receive posted");
}

TEST_F(Held, ASearchForAFreePort) {
    const auto search = [](bool goes_on) {
        return [goes_on] {
            const Events events;
            const Id first = events.bound(local_host());
            const Id second = events.create();
            EXPECT_EQ(failure(rdma_bind_addr(second.get(), Ip(local_host(), port_of(first.get())).get())), EADDRINUSE);
            if (goes_on) must(rdma_bind_addr(second.get(), Ip(local_host()).get()));
        };
    };
    EXPECT_EQ(until_exit(search(true), 1), "");
    const std::string text = until_exit(search(false), 1);
    EXPECT_TRUE(says(text, "rdma_bind_addr refused (EADDRINUSE)"));
    EXPECT_FALSE(says(text, "unrelated"));
}

// All at once, since each has to wait.
TEST_F(Held, IsExplainedWhenTheProgramGetsNoFurther) {
    const Transcript transcript;
    const auto until_told = [&](const char* words) { wait_until([&] { return says(transcript.text(), words); }); };
    Child first_queue_pair([&](Channel&) {
        transcript.take_stderr();
        const Device device;
        const Owned<ibv_cq> cq = own(ibv_create_cq(device.context.get(), 1, nullptr, nullptr, 0));
        ibv_qp_init_attr_ex wanted = describe_qp({.inline_bytes = 4096}, device.pd.get(), cq.get(), cq.get());
        EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &wanted)), EINVAL);
        until_told("max_inline_data is 4096");
    });
    Child never_polls([&](Channel&) {
        transcript.take_stderr();
        const Loopback recovers({.type = IBV_QPT_UC});
        recovers.a.run(recovers.a.work(IBV_WR_SEND));
        EXPECT_TRUE(stays_empty(recovers.b.receive_cq.get()));
        recovers.b.receive();
        recovers.a.run(recovers.a.work(IBV_WR_SEND));
        recovers.b.received();
        const Loopback drained({.depth = 4});
        while (drained.a.try_post(drained.a.work(IBV_WR_RDMA_WRITE)) == 0) {
        }
        drained.a.sent();

        const Loopback pair({.depth = 2});
        wait_until([&] {
            return pair.a.try_post(pair.a.work(IBV_WR_RDMA_WRITE)) == ENOMEM &&
                   says(transcript.text(), "Slots are freed by polling");
        });
    });
    first_queue_pair.join();
    never_polls.join();
    EXPECT_EQ(count_in(transcript.text(), "the program has not got past this"), 2U) << transcript.text();
}

TEST_F(Held, NeedsNoThreadOrHandlerOfItsOwn) {
    in_a_process([] {
        const auto threads = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}); };
        const Loopback pair;
        const auto before = threads();
        ibv_qp_init_attr_ex wanted =
            describe_qp({.inline_bytes = 4096}, pair.device.pd.get(), pair.a.send_cq.get(), pair.a.send_cq.get());
        EXPECT_EQ(refusal(ibv_create_qp_ex(pair.device.context.get(), &wanted)), EINVAL);
        EXPECT_EQ(threads(), before);
        EXPECT_EQ(std::signal(SIGABRT, SIG_DFL), SIG_DFL);
    });
}

}  // namespace
}  // namespace anyverbs::test
