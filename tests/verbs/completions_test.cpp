// Completion queues, completion channels and the acknowledgement of events.
#include <fcntl.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

void arm(const Owned<ibv_cq>& cq, bool solicited_only = false) {
    must(ibv_req_notify_cq(cq.get(), solicited_only ? 1 : 0));
}

bool stays_silent(const Endpoint& end) { return !readable_within(a_while, end.channel->fd); }

// A queue pair addressed to itself, with both its queues on the given CQ.
Owned<ibv_qp> looped(const Device& device, ibv_cq* cq, std::uint32_t depth = 64) {
    auto qp = create_qp(device.context.get(), describe_qp({.depth = depth}, device.pd.get(), cq, cq));
    bring_up(qp.get(), device, {}, device.address(qp->qp_num));
    return qp;
}

void write_to_self(ibv_qp* qp, const Region& memory, std::uint64_t id) {
    store_word(memory.bytes(), id + 1);
    must(Work(IBV_WR_RDMA_WRITE, {memory.piece(0, 8)}).to(memory.remote() + 8).flag(IBV_SEND_INLINE).id(id).post(qp));
    wait_until([&] { return load_word(memory.bytes(8)) == id + 1; });
}

TEST(Completions, PollingReturnsAtMostWhatWasAskedFor) {
    const Loopback pair;
    std::array<ibv_wc, 8> got{};
    EXPECT_EQ(ibv_poll_cq(pair.b.receive_cq.get(), 8, got.data()), 0);
    for (std::uint64_t id = 0; id < 5; ++id) {
        pair.b.receive(8, 0, id);
        pair.a.run(pair.a.work(IBV_WR_SEND));
    }
    EXPECT_TRUE(pair.device.stays_quiet());
    EXPECT_EQ(ibv_poll_cq(pair.b.receive_cq.get(), 0, got.data()), 0);
    ASSERT_EQ(ibv_poll_cq(pair.b.receive_cq.get(), 2, got.data()), 2);
    ASSERT_EQ(ibv_poll_cq(pair.b.receive_cq.get(), 6, &got[2]), 3);
    for (std::uint64_t id = 0; id < 5; ++id) {
        EXPECT_EQ(got.at(id).wr_id, id);
    }
}

TEST(Completions, QueueHoldsAsManyAsItSays) {
    const Device device;
    const Region memory(device.pd.get(), kib);
    const auto cq = device.create_cq(7);
    const auto qp = looped(device, cq.get());
    const auto capacity = static_cast<std::uint64_t>(cq->cqe);
    for (std::uint64_t first = 0; first < 3 * capacity; first += capacity) {
        for (std::uint64_t id = first; id < first + capacity; ++id) {
            write_to_self(qp.get(), memory, id);
        }
        for (std::uint64_t id = first; id < first + capacity; ++id) {
            EXPECT_EQ(next(cq.get(), IBV_WC_SUCCESS).wr_id, id);
        }
    }
    EXPECT_TRUE(device.stays_quiet());
}

TEST(Completions, OverrunIsAnnounced) {
    const Device device;
    const Region memory(device.pd.get(), kib);
    const auto cq = device.create_cq(3);
    const auto qp = looped(device, cq.get());
    for (int posted = 0; posted < cq->cqe + 2; ++posted) {
        must(Work(IBV_WR_RDMA_WRITE, {memory.piece(0, 8)}).to(memory.remote() + 8).post(qp.get()));
    }
    ibv_async_event event = device.next_event();
    if (event.event_type == IBV_EVENT_QP_FATAL) {  // The queue pair fails too, and either may be told first.
        event = device.next_event();
    }
    EXPECT_EQ(event.event_type, IBV_EVENT_CQ_ERR);
    EXPECT_EQ(event.element.cq, cq.get());
}

TEST(Completions, DestroyingAQueuePairLeavesTheOthersEntries) {
    const Device device;
    const Region memory(device.pd.get(), kib);
    const auto cq = device.create_cq(16);
    auto leaving = looped(device, cq.get());
    const auto staying = looped(device, cq.get());
    for (std::uint64_t id = 0; id < 6; ++id) {
        write_to_self(id % 2 == 0 ? leaving.get() : staying.get(), memory, id);
    }
    leaving.reset();
    for (const std::uint64_t id : {1U, 3U, 5U}) {
        ibv_wc got = next(cq.get());
        while (got.qp_num != staying->qp_num) {  // The specification lets these stay or go.
            got = next(cq.get());
        }
        EXPECT_EQ(got.wr_id, id);
    }
}

TEST(Completions, ResizingKeepsEntriesInOrder) {
    const Device device;
    const Region memory(device.pd.get(), kib);
    const auto cq = device.create_cq(7);
    const auto qp = looped(device, cq.get());
    for (std::uint64_t id = 0; id < 10; ++id) {
        write_to_self(qp.get(), memory, id);
        if (id < 4) {  // So that the entries wrap around.
            next(cq.get(), IBV_WC_SUCCESS);
        }
    }
    EXPECT_TRUE(device.stays_quiet());
    EXPECT_EQ(ibv_resize_cq(cq.get(), limits().max_cqe + 1), EINVAL);
    EXPECT_EQ(ibv_resize_cq(cq.get(), 2), EINVAL);
    ASSERT_EQ(ibv_resize_cq(cq.get(), 50), 0);
    EXPECT_GE(cq->cqe, 50);
    for (std::uint64_t id = 10; id < 40; ++id) {
        write_to_self(qp.get(), memory, id);
    }
    for (std::uint64_t id = 4; id < 40; ++id) {
        EXPECT_EQ(next(cq.get(), IBV_WC_SUCCESS).wr_id, id);
    }
}

void start_poll(ibv_cq_ex* cq) {
    ibv_poll_cq_attr attributes{};
    wait_until([&] { return ibv_start_poll(cq, &attributes) == 0; });
}

TEST(ExtendedCq, ReadsEachField) {
    const Device device;
    const Region memory(device.pd.get(), kib);
    ibv_cq_init_attr_ex description{.cqe = 16, .wc_flags = IBV_WC_STANDARD_FLAGS};
    const auto cq = own(ibv_create_cq_ex(device.context.get(), &description));
    const auto qp = looped(device, ibv_cq_ex_to_cq(cq.get()));
    ibv_poll_cq_attr attributes{};
    EXPECT_EQ(ibv_start_poll(cq.get(), &attributes), ENOENT);
    must(post_receive(qp.get(), {memory.piece(100, 100)}, 11));
    must(Work(IBV_WR_SEND_WITH_IMM, {memory.piece(0, 40)}).immediate(0xabcd).unsignalled().post(qp.get()));
    start_poll(cq.get());
    EXPECT_EQ(cq->status, IBV_WC_SUCCESS);
    EXPECT_EQ(cq->wr_id, 11U);
    EXPECT_EQ(ibv_wc_read_opcode(cq.get()), IBV_WC_RECV);
    EXPECT_EQ(ibv_wc_read_byte_len(cq.get()), 40U);
    EXPECT_EQ(be32toh(ibv_wc_read_imm_data(cq.get())), 0xabcdU);
    EXPECT_EQ(ibv_wc_read_qp_num(cq.get()), qp->qp_num);
    EXPECT_NE(ibv_wc_read_wc_flags(cq.get()) & IBV_WC_WITH_IMM, 0U);
    EXPECT_EQ(ibv_next_poll(cq.get()), ENOENT);
    ibv_end_poll(cq.get());
}

TEST(ExtendedCq, BatchCanEndEarlyAndPostMeanwhile) {
    const Device device;
    const Region memory(device.pd.get(), kib);
    ibv_cq_init_attr_ex description{.cqe = 16};
    const auto cq = own(ibv_create_cq_ex(device.context.get(), &description));
    const auto qp = looped(device, ibv_cq_ex_to_cq(cq.get()));
    for (std::uint64_t id = 0; id < 3; ++id) {
        write_to_self(qp.get(), memory, id);
    }
    start_poll(cq.get());
    EXPECT_EQ(cq->wr_id, 0U);
    write_to_self(qp.get(), memory, 3);
    wait_until([&] { return ibv_next_poll(cq.get()) == 0; });
    EXPECT_EQ(cq->wr_id, 1U);
    ibv_end_poll(cq.get());
    EXPECT_EQ(next(ibv_cq_ex_to_cq(cq.get())).wr_id, 2U);
    EXPECT_EQ(next(ibv_cq_ex_to_cq(cq.get())).wr_id, 3U);
}

TEST(ExtendedCq, TimestampsTellWhenWorkCompletedNotWhenItWasPolled) {
    SKIP_UNLESS(advertised().completion_timestamp_mask != 0);
    const Device device;
    const Region memory(device.pd.get(), kib);
    const auto device_time = [&] {
        ibv_values_ex values{.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
        must(ibv_query_rt_values_ex(device.context.get(), &values));
        return static_cast<std::uint64_t>(values.raw_clock.tv_sec * 1'000'000'000 + values.raw_clock.tv_nsec);
    };
    ibv_cq_init_attr_ex description{.cqe = 16, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    const auto channel = own(ibv_create_comp_channel(device.context.get()));
    description.channel = channel.get();
    const auto cq = own(ibv_create_cq_ex(device.context.get(), &description));
    const auto qp = looped(device, ibv_cq_ex_to_cq(cq.get()));
    must(ibv_req_notify_cq(ibv_cq_ex_to_cq(cq.get()), 0));
    const std::uint64_t before = device_time();
    write_to_self(qp.get(), memory, 0);
    next_notified(channel.get());
    const std::uint64_t after = device_time();
    std::this_thread::sleep_for(a_while);
    start_poll(cq.get());
    EXPECT_GE(ibv_wc_read_completion_ts(cq.get()), before);
    EXPECT_LE(ibv_wc_read_completion_ts(cq.get()), after);
    ibv_end_poll(cq.get());
    EXPECT_GT(advertised().hca_core_clock, 0U);
}

TEST(Notification, ComesOncePerArming) {
    across(
        {},
        [](Side& side) {
            side.run(side.work(IBV_WR_RDMA_WRITE));
            EXPECT_TRUE(stays_silent(side));
            arm(side.send_cq);
            arm(side.send_cq);
            side.post(side.work(IBV_WR_RDMA_WRITE));
            EXPECT_EQ(next_notified(side.channel.get()), side.send_cq.get());
            side.sent();
            side.run(side.work(IBV_WR_RDMA_WRITE));
            EXPECT_TRUE(stays_silent(side));
        },
        [](Side&) {});
}

TEST(Notification, NamesTheQueueAndItsContext) {
    const Device device;
    const Region memory(device.pd.get(), kib);
    const auto channel = own(ibv_create_comp_channel(device.context.get()));
    int mine = 0;
    const auto cq = own(ibv_create_cq(device.context.get(), 4, &mine, channel.get(), 0));
    const auto qp = looped(device, cq.get());
    arm(cq);
    write_to_self(qp.get(), memory, 0);
    ibv_cq* named = nullptr;
    void* context = nullptr;
    ASSERT_EQ(ibv_get_cq_event(channel.get(), &named, &context), 0);
    ibv_ack_cq_events(cq.get(), 1);
    EXPECT_EQ(named, cq.get());
    EXPECT_EQ(context, &mine);
}

TEST(Notification, SolicitedOnlyIgnoresOrdinaryMessagesButNotErrors) {
    across(
        {},
        [](Side& side) {
            side.barrier();
            side.run(side.work(IBV_WR_SEND));
            for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM}) {
                side.barrier();
                side.run(side.work(opcode).flag(IBV_SEND_SOLICITED));
            }
            side.barrier();
        },
        [](Side& side) {
            for (int i = 0; i < 4; ++i) {
                side.receive();
            }
            arm(side.receive_cq, true);
            side.barrier();
            side.received();
            EXPECT_TRUE(stays_silent(side));
            for (int i = 0; i < 2; ++i) {
                side.barrier();
                next_notified(side.channel.get());
                side.received();
                arm(side.receive_cq, true);
            }
            side.barrier();
            must(move_to(side.qp.get(), IBV_QPS_ERR));
            next_notified(side.channel.get());
        });
}

TEST(Notification, ArmingForAllIsNotNarrowedByArmingForSolicited) {
    const Loopback pair;
    pair.b.receive();
    arm(pair.b.receive_cq);
    arm(pair.b.receive_cq, true);
    pair.a.run(pair.a.work(IBV_WR_SEND));
    EXPECT_EQ(next_notified(pair.b.channel.get()), pair.b.receive_cq.get());
}

// Poll, arm, poll again, sleep: a lost event leaves both sides asleep.
void sleep_for_completion(const Endpoint& end, const Owned<ibv_cq>& cq) {
    ibv_wc got{};
    while (ibv_poll_cq(cq.get(), 1, &got) == 0) {
        arm(cq);
        if (ibv_poll_cq(cq.get(), 1, &got) != 0) {
            break;
        }
        next_notified(end.channel.get());
    }
    ASSERT_EQ(got.status, IBV_WC_SUCCESS);
}

TEST(Notification, NoneIsLostInALongRally) {
    const auto player = [](Side& side) {
        side.receive(64UL * kib);  // One ahead, so that nobody waits for a retry.
        for (std::size_t round = 0; round < 1500; ++round) {
            side.receive(64UL * kib);
            side.post(side.work(IBV_WR_SEND, round % 100 == 0 ? 64 * kib : 8));
            sleep_for_completion(side, side.receive_cq);
            sleep_for_completion(side, side.send_cq);
        }
    };
    across({.rnr_timer = 1}, player, player);
}

TEST(Notification, EmptyChannelDoesNotBlockWhenAskedNotTo) {
    const Loopback pair;
    ASSERT_EQ(fcntl(pair.a.channel->fd, F_SETFL, O_NONBLOCK), 0);
    arm(pair.a.send_cq);
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    EXPECT_EQ(ibv_get_cq_event(pair.a.channel.get(), &cq, &context), -1);
    EXPECT_EQ(errno, EAGAIN);
    pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE));
    next_notified(pair.a.channel.get());
    EXPECT_TRUE(stays_silent(pair.a));
}

TEST(Notification, SignalInterruptsTheWait) {
    in_a_process([] {
        struct sigaction action {};
        action.sa_handler = [](int) {};
        must(sigaction(SIGUSR1, &action, nullptr));
        const Loopback pair;
        std::atomic<int> error = 0;
        std::thread waiter([&] {
            ibv_cq* cq = nullptr;
            void* context = nullptr;
            error = ibv_get_cq_event(pair.a.channel.get(), &cq, &context) == -1 ? errno : -1;
        });
        wait_until([&] { return pthread_kill(waiter.native_handle(), SIGUSR1) != 0 || error != 0; });
        waiter.join();
        EXPECT_EQ(error, EINTR);
    });
}

TEST(Notification, DestroyingAQueueWaitsForAcknowledgements) {
    Loopback pair;
    arm(pair.a.send_cq);
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    ASSERT_EQ(ibv_get_cq_event(pair.a.channel.get(), &cq, &context), 0);
    pair.a.qp.reset();
    const auto destruction = std::async(std::launch::async, [&] { pair.a.send_cq.reset(); });
    ASSERT_EQ(destruction.wait_for(a_while), std::future_status::timeout);
    ibv_ack_cq_events(cq, 1);
}

TEST(Notification, DestroyingAQueueWithdrawsUnreadEvents) {
    Loopback pair;
    arm(pair.a.send_cq);
    pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE));
    ASSERT_TRUE(readable_within(patience(), pair.a.channel->fd));
    pair.a.qp.reset();
    pair.a.send_cq.reset();
    EXPECT_TRUE(stays_silent(pair.a));
}

// Makes the shared receive queue of `b` raise IBV_EVENT_SRQ_LIMIT_REACHED, and destroys its queue pair.
void raise_event(Loopback& pair) {
    pair.b.receive();
    ibv_srq_attr limit{.srq_limit = 1};
    must(ibv_modify_srq(pair.b.srq.get(), &limit, IBV_SRQ_LIMIT));
    pair.a.run(pair.a.work(IBV_WR_SEND));
    ASSERT_TRUE(readable_within(patience(), pair.device.context->async_fd));
    pair.b.qp.reset();
}

TEST(AsyncEvents, DestroyingTheSubjectWaitsForTheAcknowledgement) {
    Loopback pair({.shared_receives = true});
    ASSERT_NO_FATAL_FAILURE(raise_event(pair));
    ibv_async_event event{};
    ASSERT_EQ(ibv_get_async_event(pair.device.context.get(), &event), 0);
    const auto destruction = std::async(std::launch::async, [&] { pair.b.srq.reset(); });
    ASSERT_EQ(destruction.wait_for(a_while), std::future_status::timeout);
    ibv_ack_async_event(&event);
}

TEST(AsyncEvents, DestroyingTheSubjectWithdrawsUnreadEvents) {
    Loopback pair({.shared_receives = true});
    const Device bystander;
    ASSERT_NO_FATAL_FAILURE(raise_event(pair));
    EXPECT_TRUE(bystander.stays_quiet());
    pair.b.srq.reset();
    EXPECT_TRUE(pair.device.stays_quiet());
}

}  // namespace
}  // namespace anyverbs::test
