// What the NIC says of failures, and when it keeps quiet. examples/bugs has a program for each of the common causes.
#include <infiniband/efadv.h>
#include <unistd.h>

#include <csignal>

#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

class Explain : public testing::Test {
    Settings settings_{{"QUIET", ""}};
};

void make_three_mistakes() {
    const Loopback pair({.depth = 2});
    const Endpoint fresh(pair.device);
    Transition transition = transition_to(IBV_QPS_INIT, pair.device, {}, {});
    transition.mask ^= IBV_QP_PORT | IBV_QP_SQ_PSN;
    EXPECT_EQ(transition.apply(fresh.qp.get()), EINVAL);

    for (const int expected : {0, 0, ENOMEM}) {
        EXPECT_EQ(pair.a.try_post(pair.a.work(IBV_WR_RDMA_WRITE).unsignalled()), expected);
    }
    pair.b.run(pair.b.work(IBV_WR_RDMA_WRITE).to(pair.b.peer.memory + (64 * kib - 4)), IBV_WC_REM_ACCESS_ERR);
}

int create_with_inline(const Endpoint& like, std::uint32_t bytes) {
    ibv_qp_init_attr_ex wanted =
        describe_qp({.inline_bytes = bytes}, like.device.pd.get(), like.send_cq.get(), like.receive_cq.get());
    return refusal(ibv_create_qp_ex(like.device.context.get(), &wanted));
}

TEST_F(Explain, NamesEachCause) {
    const std::string text = stderr_of(make_three_mistakes);
    EXPECT_TRUE(says(text,
                     "ibv_modify_qp refused (EINVAL): from RESET to INIT, the mask lacks IBV_QP_PORT, and must not "
                     "have IBV_QP_SQ_PSN"));
    EXPECT_TRUE(says(text, "all 2 slots are held. None of those requests is signalled"));
    EXPECT_TRUE(says(text, "IBV_EVENT_QP_ACCESS_ERR"));
}

TEST_F(Explain, NamesTheFieldThatABeginnerGetsWrong) {
    const std::string text = stderr_of([] {
        const Loopback pair;
        Endpoint fresh(pair.device, {.timeout = 1, .retries = 0});
        fresh.connect(pair.b.card(), IBV_QPS_INIT);
        const auto to_rtr = [&](const std::function<void(ibv_qp_attr&)>& change) {
            Transition transition = transition_to(IBV_QPS_RTR, pair.device, fresh.options, fresh.peer.address);
            change(transition.attributes);
            return transition.apply(fresh.qp.get());
        };
        EXPECT_EQ(to_rtr([](ibv_qp_attr& wanted) { wanted.path_mtu = static_cast<ibv_mtu>(7); }), EINVAL);
        EXPECT_EQ(to_rtr([](ibv_qp_attr& wanted) { wanted.ah_attr.port_num = 0; }), EINVAL);
        must(to_rtr([](ibv_qp_attr& wanted) { wanted.ah_attr.dlid = 256; }));
        must(transition_to(IBV_QPS_RTS, pair.device, fresh.options, fresh.peer.address).apply(fresh.qp.get()));
        fresh.run(fresh.work(IBV_WR_SEND), IBV_WC_RETRY_EXC_ERR);
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to({64, pair.a.peer.memory.key}), IBV_WC_REM_ACCESS_ERR);
    });
    EXPECT_TRUE(says(text, "path_mtu is 7, and must be one of the constants"));
    EXPECT_TRUE(says(text, "Set ah_attr.port_num to 1"));
    EXPECT_TRUE(says(text, "no port has the address in ah_attr: dlid 256."));
    EXPECT_TRUE(says(text, "not an offset into the region"));
}

TEST_F(Explain, AWaitThatNoEventCanEnd) {
#if defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "ThreadSanitizer has a thread of its own, which might arm the queue for all that we know";
#endif
    const auto wait_twice = [](bool arms_again) {
        return stderr_of([&] {
            const Loopback pair;
            must(ibv_req_notify_cq(pair.a.send_cq.get(), 0));
            pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
            next_notified(pair.a.channel.get());
            if (arms_again) must(ibv_req_notify_cq(pair.a.send_cq.get(), 0));
            struct sigaction interrupt {};
            interrupt.sa_handler = [](int) {};
            sigaction(SIGALRM, &interrupt, nullptr);
            ualarm(20'000, 20'000);
            ibv_cq* cq = nullptr;
            void* context = nullptr;
            EXPECT_EQ(ibv_get_cq_event(pair.a.channel.get(), &cq, &context), -1);
            ualarm(0, 0);
        });
    };
    EXPECT_TRUE(says(wait_twice(false), "no completion queue of its channel is armed"));
    EXPECT_EQ(wait_twice(true), "");
}

TEST_F(Explain, IsSilentWhenAskedToBe) {
    const Settings quiet{{"QUIET", "1"}};
    EXPECT_EQ(stderr_of(make_three_mistakes), "");
}

TEST_F(Explain, TellsTheRequesterWhatItsPeerObjectsTo) {
    const auto told = [](const std::function<Remote(Side&, Owned<ibv_mr>&)>& offer) {
        const Transcript transcript;
        across(
            {},
            [&](Side& side) {
                transcript.take_stderr();
                side.run(side.work(IBV_WR_RDMA_WRITE, 100).to(side.other.hear<Remote>()), IBV_WC_REM_ACCESS_ERR);
                side.barrier();
            },
            [&](Side& side) {
                Owned<ibv_mr> region;
                side.other.tell(offer(side, region));
                side.barrier();
            });
        return transcript.text();
    };
    // The bounds come from the peer's tables, which on a busy machine may arrive after its refusal.
    wait_until([&] {
        const auto past_the_end = [](Side& side, auto&) { return side.memory.remote() + (64 * kib - 60); };
        return count_in(told(past_the_end), "overrun it by 40 bytes") != 0;
    });
    EXPECT_TRUE(says(told([](Side& side, auto&) { return remote_of(side.device.enrol(side.bytes()).get()); }),
                     "has been deregistered"));
    EXPECT_TRUE(says(told([](Side& side, auto& region) {
                         region = side.device.enrol(side.bytes(), IBV_ACCESS_LOCAL_WRITE);
                         return remote_of(region.get());
                     }),
                     "lacks IBV_ACCESS_REMOTE_WRITE"));
}

TEST_F(Explain, FlushesPointToTheFirstErrorOnce) {
    const std::string text = stderr_of([] {
        const Loopback pair;
        pair.a.run(pair.a.work(IBV_WR_SEND).from({{0, 8, 1}}).id(UINT64_MAX), IBV_WC_LOC_PROT_ERR);
        for (int i = 0; i < 5; ++i) pair.a.run(pair.a.work(IBV_WR_SEND), IBV_WC_WR_FLUSH_ERR);
    });
    EXPECT_EQ(count_in(text, "the first error: IBV_WC_LOC_PROT_ERR on the send with wr_id 18446744073709551615"), 1U)
        << text;
}

TEST_F(Explain, FlushThatTheProgramAsksForIsNoFailure) {
    EXPECT_EQ(stderr_of([] {
                  const Loopback pair;
                  pair.a.receive();
                  must(move_to(pair.a.qp.get(), IBV_QPS_ERR));
                  pair.a.received(IBV_WC_WR_FLUSH_ERR);
                  pair.a.run(pair.a.work(IBV_WR_SEND), IBV_WC_WR_FLUSH_ERR);
              }),
              "");
}

TEST_F(Explain, CountsRepeats) {
    const std::string text = stderr_of([] {
        const Loopback pair;
        for (int i = 0; i < 1000; ++i)
            EXPECT_EQ(pair.a.try_post(pair.a.work(IBV_WR_SEND, 2000).flag(IBV_SEND_INLINE)), ENOMEM);
        std::exit(0);
    });
    EXPECT_EQ(count_in(text, "\n"), 2U) << text;
    EXPECT_TRUE(says(text, "999 more like"));
}

TEST_F(Explain, TellsOfTheWaitsAndLossesThatNoCompletionReports) {
    const Transcript transcript;
    in_a_process([&] {
        transcript.take_stderr();
        const Loopback datagrams({.type = IBV_QPT_UD});
        datagrams.a.run(datagrams.a.work(IBV_WR_SEND).to(datagrams.a.ah.get(), 2, test_qkey));
        datagrams.a.run(datagrams.a.work(IBV_WR_SEND));
        const Loopback pair;
        pair.a.post(pair.a.work(IBV_WR_SEND));
        wait_until([&] { return says(transcript.text(), "has had no receive posted"); });
        wait_until([&] { return says(transcript.text(), "is lost, since no receive is posted"); });
    });
    EXPECT_TRUE(says(transcript.text(), "a message to qp 0x2 is lost"));
}

void probe() {
    const Device device;
    const Endpoint like(device);
    efadv_device_attr attributes{};
    EXPECT_EQ(efadv_query_device(device.context.get(), &attributes, sizeof attributes), EOPNOTSUPP);
    EXPECT_EQ(create_with_inline(like, 4096), EINVAL);
    EXPECT_EQ(create_with_inline(like, 512), 0);
    EXPECT_EQ(create_with_inline(like, 2048), EINVAL);
    std::exit(testing::Test::HasFailure() ? 1 : 0);
}

TEST_F(Explain, KeepsQuietAboutProbesUnlessAsked) {
    EXPECT_EQ(stderr_of(probe), "");
    const Settings all{{"EXPLAIN", "all"}};
    EXPECT_EQ(count_in(stderr_of(probe), "refused"), 3U);
}

}  // namespace
}  // namespace anyverbs::test
