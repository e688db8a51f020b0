// How the threads of a KernelQueue pass on their turn when one gives up. The tests play the NIC.
#include <endian.h>
#include <gtest/gtest.h>
#include <infiniband/mlx5dv.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "anyverbs/triggered_kernel.hpp"
#include "support/processes.hpp"

namespace anyverbs::test {
namespace {

namespace ring = anyverbs::detail::ring;

TEST(KernelQueues, FenceWhatCouldOvertakeAReadOrAtomic) {
    std::array<ring::Unit, 64> units{};
    std::array<std::uint32_t, 2> records{};
    std::uint64_t doorbell = 0;
    ring::Counters counters{};
    const triggered::KernelQueue queue({units.data(), records.data(), &doorbell, 0, 16, 16, 1}, {}, &counters);
    const auto is_fenced = [&](triggered::KernelQueue::Ticket ticket) {
        return (reinterpret_cast<const mlx5_wqe_ctrl_seg&>(units.at(4 * ticket)).fm_ce_se & MLX5_WQE_CTRL_FENCE) != 0;
    };
    EXPECT_FALSE(is_fenced(queue.write({}, {}, 8)));
    EXPECT_FALSE(is_fenced(queue.read({}, {}, 8)));
    EXPECT_FALSE(is_fenced(queue.read({}, {}, 8)));
    EXPECT_TRUE(is_fenced(queue.write({}, {}, 8)));
    EXPECT_FALSE(is_fenced(queue.send({}, 8)));
    EXPECT_FALSE(is_fenced(queue.fetch_add({}, {}, 1)));
    EXPECT_TRUE(is_fenced(queue.compare_swap({}, {}, 1, 2)));
    EXPECT_TRUE(is_fenced(queue.send({}, 8)));
    queue.read({}, {}, 8);
    EXPECT_TRUE(is_fenced(queue.write_value(1, {})));
}

// Both completions are there at once.
TEST(KernelQueues, RingWhatCameBeforeAPostThatGaveUpAndFailWhatFollowsAtOnce) {
    std::array<ring::Unit, 16> units{};
    std::array<std::uint32_t, 2> records{};
    std::array<std::uint32_t, 4> last_words{ring::owner_bit, ring::owner_bit, ring::owner_bit, ring::owner_bit};
    std::uint64_t doorbell = 0;
    ring::Counters counters{};
    triggered::KernelQueue patient({units.data(), records.data(), &doorbell, 0, 4, 2, 1},
                                   {reinterpret_cast<unsigned char*>(last_words.data()), &records[1], 4, 4}, &counters);
    triggered::KernelQueue hasty = patient;
    patient.timeout_ns = UINT64_MAX;
    hasty.timeout_ns = 0;
    for (int i = 0; i < 2; ++i) patient.send({}, 0);
    std::thread third([&] { EXPECT_EQ(patient.send({}, 0), 2); });
    while (ring::load(&counters.reserved) != 3) std::this_thread::yield();
    EXPECT_EQ(hasty.send({}, 0), triggered::KernelQueue::no_ticket);
    for (const int entry : {1, 0}) ring::store(&last_words.at(entry), 0U);
    third.join();
    ASSERT_EQ(be32toh(records[0]), 3);
    EXPECT_EQ(patient.send({}, 0), triggered::KernelQueue::no_ticket);
}

// Read-only pages stop a post twice: when it writes its request, and when it passes on its turn without ringing.
TEST(KernelQueues, RingWhatWasLeftToAPostThatThenGivesUp) {
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "a fault inside an atomic operation deadlocks ThreadSanitizer";
#endif
    in_a_process([] {
        static const std::size_t page = getpagesize();
        static auto* const pages =
            static_cast<char*>(mmap(nullptr, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        ASSERT_NE(pages, MAP_FAILED);
        static auto* const counters = new (pages + page - offsetof(ring::Counters, written)) ring::Counters{};
        static std::array<std::uint32_t, 2> records{};
        static std::array<std::uint32_t, 4> last_words{ring::owner_bit};
        static std::uint64_t doorbell = 0;
        static triggered::KernelQueue queue(
            {reinterpret_cast<ring::Unit*>(pages + 2 * page), records.data(), &doorbell, 0, 4, 4, 1},
            {reinterpret_cast<unsigned char*>(last_words.data()), &records[1], 4, 4}, counters);
        static triggered::KernelQueue::Ticket successor = 0;
        queue.timeout_ns = 0;
        queue.send({}, 0);

        struct sigaction action {};
        action.sa_flags = SA_SIGINFO;
        action.sa_sigaction = [](int, siginfo_t* fault, void*) {
            const bool is_turn = fault->si_addr < pages + 2 * page;
            mprotect(pages + (is_turn ? 1 : 2) * page, page, PROT_READ | PROT_WRITE);
            counters->reserved = is_turn ? 2 : 3;  // The successor seems to have had its ticket since the first stop.
            if (is_turn) successor = queue.send({}, 0);
        };
        must(sigaction(SIGSEGV, &action, nullptr) | mprotect(pages + page, 2 * page, PROT_READ));
        EXPECT_EQ(queue.send({}, 0), 1U);
        EXPECT_EQ(successor, triggered::KernelQueue::no_ticket);
        EXPECT_EQ(be32toh(records[0]), 2U);
    });
}

}  // namespace
}  // namespace anyverbs::test
