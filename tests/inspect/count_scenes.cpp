// Programs that move a known amount, for test_counts.py.
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// The words of TEST_SCENE choose among the variants.
bool is_asked(std::string_view word) {
    const char* words = std::getenv("TEST_SCENE");
    return words != nullptr && std::string_view(words).find(word) != std::string_view::npos;
}

// Short, long and queued ones take different routes. A send comes last, so that its receive shows that all are done.
void request_a_mix(const Endpoint& end) {
    for (int round = 0; round < 10; ++round) {
        for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
            for (const std::size_t length : {8, 5000, 3'000'000}) end.run(end.work(opcode, length));
            for (int i = 0; i < 30; ++i) end.post(end.work(opcode, 100).unsignalled());
            end.run(end.work(opcode, 100));
        }
        end.run(end.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(1));
    }
    end.run(end.work(IBV_WR_RDMA_WRITE_WITH_IMM, 2'000'000));
    end.run(end.work(IBV_WR_SEND, 300));
}

void expect_a_mix(const Endpoint& end) {
    for (int i = 0; i < 2; ++i) end.receive(300);
}

void await_the_mix(const Endpoint& end) {
    for (int i = 0; i < 2; ++i) end.received();
}

TEST(Scene, Mix) {
    const Options options{.bytes = 4 * mib, .memory = is_asked("shareable") ? Memory::memfd : Memory::ordinary};
    const Part serve = connected(options, [](Side& side) {
        expect_a_mix(side);
        side.barrier();
        side.barrier();
        await_the_mix(side);
    });
    Child target([&](Channel& other) {
        if (is_asked("apart")) setenv("ANYVERBS_HOST", "1", 1);
        serve(other);
    });
    connected(options, [&](Side& side) {
        side.barrier();
        if (is_asked("stopped")) target.stop();
        request_a_mix(side);
        if (is_asked("stopped")) target.resume();
        side.barrier();
    })(target.channel());
    target.join();
}

TEST(Scene, MixWithoutAnEnd) {
    const Loopback ends({.bytes = 4 * mib});
    expect_a_mix(ends.b);
    request_a_mix(ends.a);
    await_the_mix(ends.b);
    if (is_asked("fork")) in_a_process([] { const Loopback idle; });
    if (is_asked("_exit")) _exit(0);
    if (is_asked("exec")) execlp("true", "true", nullptr);
    kill(is_asked("group") ? 0 : getpid(), SIGKILL);
}

}  // namespace
}  // namespace anyverbs::test
