// Posting and polling allocate nothing, in the API or in the device's library.
#include <cstdlib>
#include <thread>

#include "api/connections.hpp"

namespace {

thread_local std::size_t allocations = 0;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,cert-*,readability-*)
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, std::size_t),
                                                         void (*)(const volatile void*));
const int hooked = __sanitizer_install_malloc_and_free_hooks([](const volatile void*, std::size_t) { ++allocations; },
                                                             [](const volatile void*) {});
#else
#pragma GCC visibility push(default)
extern "C" {
void* __libc_malloc(std::size_t);
void* __libc_calloc(std::size_t, std::size_t);
void* __libc_realloc(void*, std::size_t);
void* __libc_memalign(std::size_t, std::size_t);

void* malloc(std::size_t size) noexcept { return ++allocations, __libc_malloc(size); }
void* calloc(std::size_t count, std::size_t size) noexcept { return ++allocations, __libc_calloc(count, size); }
void* realloc(void* old, std::size_t size) noexcept { return ++allocations, __libc_realloc(old, size); }
void* aligned_alloc(std::size_t step, std::size_t size) noexcept { return ++allocations, __libc_memalign(step, size); }
}
#pragma GCC visibility pop
#endif
// NOLINTEND(bugprone-reserved-identifier,cert-*,readability-*)

namespace anyverbs::test {
namespace {

constexpr std::size_t batch_size = 16;

// The first rounds may attach to the peer. The rest go round every queue several times.
void expect_no_allocation(const std::function<void()>& round) {
    const std::size_t at_first = allocations;
    ASSERT_FALSE(devices().empty());
    ASSERT_GT(allocations, at_first) << "the counter misses the library's allocations";
    for (int i = 0; i < 4; ++i) round();
    const std::size_t before = allocations;
    for (int i = 0; i < 40; ++i) round();
    EXPECT_EQ(allocations - before, 0U);
}

void drain(CompletionQueue& queue, std::size_t count) {
    std::array<Completion, batch_size> found;
    const auto end = std::chrono::steady_clock::now() + patience();
    while (count != 0) {
        const int taken = queue.poll(std::span(found).first(std::min(count, batch_size)));
        if (taken < 0 || std::chrono::steady_clock::now() > end) give_up("no completion came");
        if (taken == 0) std::this_thread::yield();
        for (const Completion& completion : std::span(found).first(taken)) completion.check();
        count -= taken;
    }
}

// Each round is a batch of writes, reads and sends. Then the same is refused at its last request.
void post_batches(Party& host, QueuePair& pair, const AddressHandle* target) {
    expect_no_allocation([&] {
        const Slice local = host.region.slice(0, 64);
        const std::array kinds{Work::write(local, host.remote), Work::read(local, host.remote), Work::send(local),
                               Work::send(local).immediate(1)};
        std::array<Work, batch_size> batch;
        for (std::size_t i = 0; i < batch.size(); ++i) {
            batch.at(i) = kinds.at(i % kinds.size());
            if (target != nullptr) batch.at(i).to(*target);
        }
        host.peer.barrier();
        pair.post(batch).check();
        drain(host.completions, batch_size);

        batch[1] = Work::write(local, host.remote.slice(0, 1));
        const Posted refused = pair.post(batch);
        EXPECT_EQ(refused.error, EMSGSIZE);
        drain(host.completions, refused.count);
    });
}

template <class Queue>
void receive_batches(Party& host, Queue& queue) {
    expect_no_allocation([&] {
        std::array<Receive, batch_size / 2> batch;
        batch.fill(Receive(host.region.slice(1000, 64)));
        queue.post(batch).check();
        host.peer.barrier();
        drain(host.completions, batch.size());
    });
}

TEST(Batches, AllocateNothing) {
    between(
        {}, [](Party& host) { post_batches(host, host.pair, nullptr); },
        [](Party& host) { receive_batches(host, host.pair); });
}

TEST(SoftwareMlx5, BatchesAllocateNothing) {
    between(
        {},
        [](Party& host) {
            QueuePair pair(host.domain, host.completions, {.transport = Transport::dc_initiator});
            const AddressHandle target(host.domain, host.peer.hear<Address>());
            post_batches(host, pair, &target);
            host.peer.barrier();
        },
        [](Party& host) {
            SharedReceiveQueue shared(host.domain);
            const QueuePair target(host.domain, host.completions,
                                   {.transport = Transport::dc_target, .shared_receives = &shared});
            host.peer.tell(target.address());
            receive_batches(host, shared);
            host.peer.barrier();
        },
        Backend::mlx5);
}

TEST(SoftwareEfa, BatchesAllocateNothing) {
    between(
        {.transport = Transport::srd},
        [](Party& host) {
            const AddressHandle target(host.domain, host.other);
            post_batches(host, host.pair, &target);
            host.peer.barrier();
        },
        [](Party& host) {
            const AddressHandle initiator(host.domain, host.other);
            receive_batches(host, host.pair);
            host.peer.barrier();
        },
        Backend::efa);
}

TEST(RcConnections, AllocateNothingForShortMessagesAndWrites) {
    const auto play = [](Connection& connection, Channel& peer) {
        const MemoryRegion region = open_memory(connection, 64);
        const RemoteBuffer remote = peer.exchange(region.remote(32));
        std::array<std::byte, 100> message{};
        expect_no_allocation([&] {
            connection.write(region.slice(0, 32), remote, patience());
            connection.send(message, patience());
            connection.receive_into(message, patience());
        });
        connection.flush(patience());
        peer.barrier();
    };
    connected(play, play);
}

}  // namespace
}  // namespace anyverbs::test
