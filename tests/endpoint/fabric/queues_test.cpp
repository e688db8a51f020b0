// Reading and waiting on libfabric's queues and counters.
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <thread>

#include "node.hpp"

namespace anyverbs::test {
namespace {

TEST(Queues, GiveEachFormatAndServeManyEndpoints) {
    for (const auto& [format, size] :
         {std::pair(FI_CQ_FORMAT_CONTEXT, sizeof(fi_cq_entry)), std::pair(FI_CQ_FORMAT_MSG, sizeof(fi_cq_msg_entry))}) {
        Node node;
        fi_cq_attr attributes{.format = format};
        fid_cq* cq = nullptr;
        node.open(fi_cq_open(node.domain, &attributes, &cq, nullptr), cq);
        node.expect(2);
        const fi_addr_t self = node.meet(node);
        for (int i = 0; i < 2; ++i) {
            fid_ep* ep = nullptr;
            node.open(fi_endpoint(node.domain, node.info.get(), &ep, nullptr), ep);
            must(fi_ep_bind(ep, &node.av->fid, 0) | fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) | fi_enable(ep));
            must(fi_send(ep, node.at(1000), 8, node.desc, self, node.fresh()));
        }
        std::array<void*, 8> words{};
        const std::size_t stride = size / sizeof(void*);
        ssize_t count = 0;
        wait_until(
            [&] { return (count += std::max<ssize_t>(0, fi_cq_read(cq, &words[count * stride], 2 - count))) == 2; });
        EXPECT_EQ(std::minmax(words[0], words[stride]), std::minmax<void*>(&node.contexts[2], &node.contexts[3]));
        EXPECT_EQ(words[2 * stride], nullptr);
    }
}

TEST(Waiting, ReadsBlockUntilAnEntryASignalOrTheTimeout) {
    Pair pair({.wait = FI_WAIT_FD});
    Node& a = pair.a;
    Node& b = pair.b;
    Entry entry{};
    const auto read_later = [](fid_cq* cq) {
        return std::async(std::launch::async, [cq] {
            Entry taken{};
            return fi_cq_sread(cq, &taken, 1, nullptr, static_cast<int>(4 * patience().count()));
        });
    };
    const auto result = [](std::future<ssize_t>& read) {
        EXPECT_EQ(read.wait_for(patience()), std::future_status::ready);
        return read.get();
    };
    EXPECT_EQ(fi_cq_sread(b.rx, &entry, 1, nullptr, 5), -FI_EAGAIN);

    // Two threads sleep on the queues of one endpoint, and each is woken for its own.
    a.expect();
    b.expect();
    auto received = read_later(b.rx);
    auto sent = read_later(b.tx);
    EXPECT_EQ(received.wait_for(a_while), std::future_status::timeout);
    must(fi_inject(a.ep, "x", 1, 0));
    EXPECT_EQ(result(received), 1);
    must(b.send(0, 8, b.fresh(), 0));
    EXPECT_EQ(result(sent), 1);

    auto signalled = read_later(b.rx);
    EXPECT_EQ(signalled.wait_for(a_while), std::future_status::timeout);
    EXPECT_EQ(fi_cq_signal(b.rx), 0);
    EXPECT_EQ(result(signalled), differs(-FI_EAGAIN, -FI_ECANCELED));  // fi_cq(3) has ours.
}

TEST(Waiting, ACounterBlocksUntilItsThresholdAnErrorOrTheTimeout) {
    OURS_ONLY("efa's fi_cntr_wait can outlast its timeout for ever");
    Pair pair;
    Node& a = pair.a;
    const int limit = static_cast<int>(patience().count());
    const auto wait_later = [&](std::uint64_t threshold) {
        auto wait =
            std::async(std::launch::async, [&a, threshold, limit] { return fi_cntr_wait(a.sent, threshold, limit); });
        EXPECT_EQ(wait.wait_for(a_while), std::future_status::timeout);
        return wait;
    };
    must(fi_inject(a.ep, "x", 1, 0));
    auto reached = wait_later(1);
    pair.b.expect();
    EXPECT_EQ(reached.get(), 0);
    EXPECT_EQ(fi_cntr_wait(a.sent, 2, 1), -FI_ETIMEDOUT);
    auto failed = wait_later(2);
    wait_until([&] { return fi_cntr_adderr(a.sent, 1) == 0 && failed.wait_for(a_while) == std::future_status::ready; });
    EXPECT_EQ(failed.get(), -FI_EAVAIL);
}

TEST(Waiting, ADescriptorServesAnEventLoop) {
    auto [a, b] = Pair({.wait = FI_WAIT_FD});
    int descriptor = -1;
    fid* queue = &b.rx->fid;
    must(fi_control(queue, FI_GETWAIT, &descriptor));
    b.expect();
    EXPECT_EQ(fi_trywait(b.fabric, &queue, 1), 0);
    EXPECT_FALSE(readable_within(a_while, descriptor));
    must(fi_inject(a.ep, "x", 1, 0));
    EXPECT_TRUE(readable_within(patience(), descriptor));
    EXPECT_EQ(next(b.rx).len, 1U);
}

TEST(Waiting, AnEventQueueHoldsWhatIsWritten) {
    Node node;
    fi_eq_attr attributes{.flags = FI_WRITE, .wait_obj = FI_WAIT_FD};
    fid_eq* eq = nullptr;
    node.open(fi_eq_open(node.fabric, &attributes, &eq, nullptr), eq);
    fi_eq_entry entry{.data = 5};
    std::uint32_t type = FI_SHUTDOWN;
    EXPECT_EQ(fi_eq_read(eq, &type, &entry, sizeof entry, 0), -FI_EAGAIN);
    EXPECT_EQ(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0), ssize_t{sizeof entry});
    entry = {};
    EXPECT_EQ(fi_eq_sread(eq, &type, &entry, sizeof entry, -1, 0), ssize_t{sizeof entry});
    EXPECT_TRUE(type == FI_NOTIFY && entry.data == 5);
}

TEST(Waiting, NoDescriptorIsWritable) {
    OURS_ONLY("libfabric does not promise it");
    Node node({.wait = FI_WAIT_FD});
    fi_eq_attr attributes{.flags = FI_WRITE, .wait_obj = FI_WAIT_FD};
    fid_eq* eq = nullptr;
    node.open(fi_eq_open(node.fabric, &attributes, &eq, nullptr), eq);
    pollfd watched{.events = POLLIN | POLLOUT};
    for (fid* object : {&node.rx->fid, &node.sent->fid, &eq->fid}) {
        must(fi_control(object, FI_GETWAIT, &watched.fd));
        EXPECT_EQ(poll(&watched, 1, 0), 0);
    }
    const fi_eq_entry entry{};
    EXPECT_EQ(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0), ssize_t{sizeof entry});
    EXPECT_TRUE(poll(&watched, 1, 0) == 1 && watched.revents == POLLIN);
}

TEST(Waiting, AForkedChildClosesAllAndLeavesTheParentsDescriptorWorking) {
    OURS_ONLY("libfabric does not promise it");
    Pair pair({.wait = FI_WAIT_FD});
    Node& b = pair.b;
    b.expect();
    std::jthread busy([&](const std::stop_token& stop) {
        for (Entry entry{}; !stop.stop_requested();) fi_cq_read(b.tx, &entry, 1);
    });
    for (int i = 0; i < 10; ++i) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(std::chrono::duration_cast<std::chrono::seconds>(patience()).count());
            Entry entry{};
            bool sound =
                fi_cq_sread(b.rx, &entry, 1, nullptr, -1) == -FI_EBADF && fi_inject(b.ep, "x", 1, 0) == -FI_EBADF;
            for (; !b.opened.empty(); b.opened.pop_back()) sound &= fi_close(b.opened.back()) == 0;
            _exit(sound ? 0 : 1);
        }
        int status = -1;
        waitpid(child, &status, 0);
        ASSERT_EQ(status, 0);
    }
    busy = {};

    int descriptor = -1;
    fid* queue = &b.rx->fid;
    must(fi_control(queue, FI_GETWAIT, &descriptor) | fi_trywait(b.fabric, &queue, 1));
    must(fi_inject(pair.a.ep, "x", 1, 0));
    EXPECT_TRUE(readable_within(patience(), descriptor));
}

}  // namespace
}  // namespace anyverbs::test
