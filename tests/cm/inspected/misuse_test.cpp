// Mistakes that would crash librdmacm or leak, what --check says of them, and what is not worth a word.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <string>
#include <thread>

#include "cm/ids.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

// The process leaves through exit(), which is when leaks and held explanations are printed.
std::string output_of(bool checks, const std::function<void()>& part) {
    const Settings settings{{"CHECK", checks ? "1" : "0"}, {"EXPLAIN", "failures"}, {"QUIET", "0"}};
    return stderr_of([&] {
        part();
        std::exit(testing::Test::HasFailure() ? 1 : 0);  // NOLINT(concurrency-mt-unsafe)
    });
}

// Of a process that then fails, for whatever reason.
std::string last_words_of(const std::function<void()>& part) {
    return output_of(false, [&] {
        if (fork() == 0) {
            part();
            std::exit(testing::Test::HasFailure() ? 2 : 1);  // NOLINT(concurrency-mt-unsafe)
        }
        int status = 0;
        wait(&status);
        EXPECT_EQ(WEXITSTATUS(status), 1);
    });
}

void expect_error(const std::string& words, const std::function<void()>& part) {
    EXPECT_TRUE(says(output_of(false, part), words));
    const std::string checked = output_of(true, part);
    EXPECT_TRUE(says(checked, "error [bad-handle]"));
    EXPECT_FALSE(says(checked, "connection manager id"));
}

rdma_cm_event* some_event(const Events& events, const Id& id) {
    must(rdma_resolve_addr(id.get(), nullptr, Ip(local_host(), 7471).get(), 2000));
    return events.expect(RDMA_CM_EVENT_ADDR_RESOLVED).release();
}

TEST(Misuse, OfAnAcknowledgedEventIsRefused) {
    expect_error("has been acknowledged", [] {
        const Events events;
        const Id id = events.create();
        rdma_cm_event* event = some_event(events, id);
        rdma_cm_event copy = *event;
        EXPECT_EQ(failure(rdma_ack_cm_event(&copy)), EINVAL);
        must(rdma_ack_cm_event(event));
        EXPECT_EQ(failure(rdma_ack_cm_event(event)), EINVAL);
    });
}

TEST(Misuse, OfADestroyedIdIsRefused) {
    expect_error("the id has been destroyed", [] {
        const Events events;
        rdma_cm_id* id = events.create().get();
        EXPECT_EQ(failure(rdma_connect(id, nominal_parameters())), EINVAL);
        EXPECT_EQ(failure(rdma_migrate_id(id, events.get())), EINVAL);
        EXPECT_EQ(failure(rdma_destroy_id(id)), EINVAL);
        rdma_destroy_qp(id);
        rdma_destroy_ep(id);
    });
}

TEST(Misuse, OfADestroyedChannelIsRefused) {
    expect_error("the event channel has been destroyed", [] {
        rdma_event_channel* channel = Events().get();
        rdma_cm_id* id = nullptr;
        EXPECT_EQ(failure(rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP)), EBADF);
        rdma_destroy_event_channel(channel);
    });
}

TEST(Misuse, ByAReaderThatWasNotJoinedIsOnlyAdvice) {
    const std::string text = output_of(true, [] {
        rdma_event_channel* channel = Events().get();
        rdma_cm_event* event = nullptr;
        std::thread([&] { EXPECT_EQ(failure(rdma_get_cm_event(channel, &event)), EBADF); }).join();
    });
    EXPECT_TRUE(says(text, "advice [bad-handle]"));
}

TEST(Misuse, OfAnIdThatOutlivesItsChannelIsRefused) {
    expect_error("after all of its ids", [] {
        EXPECT_EQ(failure(rdma_destroy_id(std::invoke([] { return Events().create().release(); }))), EBADF);
    });
    EXPECT_TRUE(says(output_of(true, [] { static_cast<void>(Events().create().release()); }), "before 1 of its ids"));
}

TEST(Misuse, OfQueuesThatWereNeverMadeIsExplained) {
    expect_error("id->qp is null", [] { rdma_destroy_qp(Events().create().get()); });
    expect_error("id->srq is null", [] { rdma_destroy_srq(Events().create().get()); });
}

TEST(Misuse, OfAcceptWithNothingToOfferIsRefused) {
    in_a_process([] {
        const Events events;
        const Id listener = events.listener(local_host(), RDMA_PS_UDP);
        const Id id = events.routed({local_host(), port_of(listener.get())}, RDMA_PS_UDP);
        must(rdma_connect(id.get(), nominal_parameters()));
        EXPECT_EQ(failure(rdma_accept(events.request().get(), nullptr)), EINVAL);
    });
}

TEST(Leaks, AreFoundAtExit) {
    const Settings check{{"CHECK", "1"}};
    for (const int status : {0, 3}) {
        const Transcript transcript;
        const pid_t child = fork();
        if (child == 0) {
            transcript.take_stderr();
            const Events events;
            const Id id = events.create();
            some_event(events, id);
            std::exit(status);  // NOLINT(concurrency-mt-unsafe)
        }
        waitpid(child, nullptr, 0);
        EXPECT_TRUE(says(transcript.text(), "1 connection manager id was still there"));
        EXPECT_TRUE(says(transcript.text(), "1 event channel was still there"));
        EXPECT_TRUE(says(transcript.text(), "1 connection manager event was never acknowledged"));
    }
}

TEST(Leaks, IncludeTheQueuePairOfADestroyedId) {
    for (const bool in_order : {false, true}) {
        const std::string text = output_of(true, [&] {
            const Events events;
            Id id = events.bound(local_host());
            create_queue_pair(id.get());
            if (in_order) must(ibv_destroy_qp(id->qp));
            must(rdma_destroy_id(id.release()));
        });
        EXPECT_EQ(count_in(text, "destroyed before its queue pair"), in_order ? 0 : 1) << text;
    }
}

TEST(Silence, MeetsACorrectProgram) {
    EXPECT_EQ(output_of(true,
                        [] {
                            const BothEnds ends;
                            create_queue_pair(ends.passive.get());
                            ends.establish();
                            EXPECT_EQ(failure(rdma_notify(ends.passive.get(), IBV_EVENT_COMM_EST)), EISCONN);
                            must(rdma_migrate_id(ends.active.get(), nullptr));
                            must(rdma_disconnect(ends.passive.get()));
                            must(rdma_disconnect(ends.active.get()));
                        }),
              "");
}

TEST(Silence, MeetsASearchForAFreePort) {
    for (const bool goes_on : {false, true}) {
        const std::string text = last_words_of([&] {
            const Events events;
            const Id holder = events.bound(local_host());
            const Id id = events.create();
            EXPECT_EQ(failure(rdma_bind_addr(id.get(), rdma_get_local_addr(holder.get()))), EADDRINUSE);
            if (goes_on) must(rdma_bind_addr(id.get(), Ip(local_host()).get()));
        });
        EXPECT_EQ(count_in(text, "choose another port"), goes_on ? 0 : 1) << text;
    }
}

TEST(Silence, MeetsAClientThatTriesAgain) {
    for (const bool goes_on : {false, true}) {
        const std::string text = last_words_of([&] {
            const Events events;
            const Id silent = events.bound(local_host());
            const Id id = events.routed({local_host(), port_of(silent.get())});
            must(rdma_connect(id.get(), nominal_parameters()));
            events.expect(RDMA_CM_EVENT_REJECTED);
            if (goes_on) BothEnds().establish();
        });
        EXPECT_EQ(count_in(text, "after the server's rdma_listen"), goes_on ? 0 : 1) << text;
    }
}

}  // namespace
}  // namespace anyverbs::test
