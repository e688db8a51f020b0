// Event channels among threads and signals; peers that die, stop, fork or come in thousands.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "cm/ids.hpp"

namespace anyverbs::test {
namespace {

TEST(Fork, MayMeetTheFirstCallOfAnotherThread) {
#ifdef ANYVERBS_SANITIZED
    GTEST_SKIP() << "the sanitizers' own locks do not survive a fork beside a busy thread";
#endif
    const auto first_call = [] { rdma_destroy_event_channel(rdma_create_event_channel()); };
    for (int round = 0; round != 100 && !HasFailure(); ++round) {
        in_a_process([&] {
            const Device device;
            std::jthread other([&] { usleep(round % 10 * 20), first_call(); });
            usleep(60);
            in_a_process(first_call);
        });
    }
}

// glibc lets other threads run while it is in one of the program's fork handlers.
TEST(Fork, MayHaveBegunBeforeTheFirstCallOfAnotherThread) {
    ONLY_ON_ANYVERBS();
#ifdef ANYVERBS_SANITIZED
    GTEST_SKIP() << "the sanitizers' own locks do not survive a fork beside a busy thread";
#endif
    in_a_process([] {
        static std::atomic<int> step{0};
        const auto dawdle = [] {
            int fresh = 0;
            if (step.compare_exchange_strong(fresh, 1))
                happens_within(std::chrono::seconds(1), [] { return step == 2; });
        };
        must(pthread_atfork(dawdle, nullptr, nullptr));
        std::optional<Events> events;
        Id listener;
        std::jthread other([&] {
            wait_until([] { return step == 1; });
            listener = events.emplace().create();
            must(rdma_bind_addr(listener.get(), Ip(local_host(), 0).get()));
            step = 2;
        });
        in_a_process([&] {
            // A child that had missed its fork handlers would take the parent's id for its own.
            if (step == 2) {
                EXPECT_NE(rdma_listen(listener.get(), 1), 0);
            }
            const Events own;
            must(rdma_bind_addr(own.create().get(), Ip(local_host(), 0).get()));
        });
    });
}

Id resolving(const Events& events) {
    Id id = events.create();
    must(rdma_resolve_addr(id.get(), nullptr, Ip(local_host(), 7471).get(), 2000));
    must(readable_within(patience(), events.get()->fd) ? 0 : -1);
    return id;
}

TEST(EventChannel, IsPollableAndMayBeNonBlocking) {
    in_a_process([] {
        const Events events;
        must(fcntl(events.get()->fd, F_SETFL, O_NONBLOCK));
        rdma_cm_event* none = nullptr;
        EXPECT_EQ(failure(rdma_get_cm_event(events.get(), &none)), EAGAIN);
        const Id id = resolving(events);
        EXPECT_EQ(events.expect(RDMA_CM_EVENT_ADDR_RESOLVED)->id, id.get());
        EXPECT_TRUE(events.stays_quiet());
        resolving(events).reset();
        EXPECT_TRUE(events.stays_quiet());
        EXPECT_EQ(failure(rdma_get_cm_event(events.get(), &none)), EAGAIN);
    });
}

TEST(EventChannel, WaitsAreInterruptedAndCancelled) {
    in_a_process([] {
        const Events events;
        struct sigaction action {};
        action.sa_handler = [](int) {};
        must(sigaction(SIGUSR1, &action, nullptr));
        std::atomic<int> error = 0;
        std::thread waiter([&] {
            rdma_cm_event* none = nullptr;
            error = failure(rdma_get_cm_event(events.get(), &none));
            while (true) rdma_get_cm_event(events.get(), &none);
        });
        wait_until([&] { return pthread_kill(waiter.native_handle(), SIGUSR1) != 0 || error != 0; });
        EXPECT_EQ(error, EINTR);
        must(pthread_cancel(waiter.native_handle()));
        waiter.join();
        const Id id = resolving(events);
        events.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    });
}

TEST(EventChannel, DestroyingAnIdWaitsForAcknowledgement) {
    in_a_process([] {
        const Events events;
        Id id = resolving(events);
        Event event = events.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        std::atomic<bool> destroyed = false;
        std::thread destroyer([&] {
            id.reset();
            destroyed = true;
        });
        EXPECT_FALSE(happens_within(a_while, [&] { return destroyed.load(); }));
        event.reset();
        destroyer.join();
    });
}

// As in rping, where the main thread destroys an id between the event thread's poll and its fetch.
TEST(EventChannel, DestroyingAnIdLetsAnotherThreadFetchWhatItHasPolledFor) {
    ONLY_ON_ANYVERBS();
    in_a_process([] {
        const Events events;
        const Id first = resolving(events);
        events.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        Id second = resolving(events);
        std::atomic<bool> destroying = false;
        std::thread destroyer([&] {
            destroying = true;
            second.reset();
        });
        wait_until([&] { return destroying.load(); });
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        events.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        destroyer.join();
    });
}

TEST(EventChannel, MigrationTakesPendingEventsAlong) {
    in_a_process([] {
        const Events first;
        const Events second;
        const Id id = resolving(first);
        must(rdma_migrate_id(id.get(), second.get()));
        EXPECT_TRUE(first.stays_quiet());
        EXPECT_EQ(id->channel, second.get());
        second.expect(RDMA_CM_EVENT_ADDR_RESOLVED);

        must(rdma_migrate_id(id.get(), nullptr));
        must(rdma_resolve_route(id.get(), 2000));
        EXPECT_EQ(id->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
        EXPECT_EQ(failure(rdma_migrate_id(id.get(), nullptr)), EINVAL);
        must(rdma_migrate_id(id.get(), first.get()));
        EXPECT_EQ(id->event, nullptr);
    });
}

template <class... Arguments>
int call_newer(const char* name, Arguments... arguments) {
    void* function = dlvsym(RTLD_DEFAULT, name, "RDMACM_1.4");
    if (function == nullptr) give_up(std::string(name) + " is missing");
    return failure(reinterpret_cast<int (*)(Arguments...)>(function)(arguments...));
}

TEST(EventChannel, CarriesUserEventsAndResolvedNames) {
    ONLY_ON_ANYVERBS();  // The system's library may be older.
    in_a_process([] {
        constexpr int addrinfo_resolved = 16;
        constexpr int user = 18;
        const Events events;
        const Id id = events.create();
        const auto fetch = [&](int wanted) {
            rdma_cm_event* event = nullptr;
            must(rdma_get_cm_event(events.get(), &event));
            EXPECT_EQ(std::memcmp(&event->event, &wanted, sizeof wanted), 0);
            return Event(event);
        };
        const std::uint64_t argument = 0x1122334455667788;
        EXPECT_EQ(call_newer("rdma_write_cm_event", id.get(), addrinfo_resolved, 0, argument), EINVAL);
        must(call_newer("rdma_write_cm_event", id.get(), user, 5, argument));
        const Event written = fetch(user);
        EXPECT_EQ(written->status, 5);
        EXPECT_EQ(std::memcmp(&written->param, &argument, sizeof argument), 0);

        rdma_addrinfo* info = nullptr;
        EXPECT_EQ(call_newer("rdma_query_addrinfo", id.get(), &info), ENOENT);
        must(call_newer("rdma_resolve_addrinfo", id.get(), "::1", "7471", info));
        EXPECT_EQ(call_newer("rdma_resolve_addrinfo", id.get(), "::1", "7471", info), EBUSY);
        fetch(addrinfo_resolved);
        must(call_newer("rdma_query_addrinfo", id.get(), &info));
        EXPECT_EQ(host_of(info->ai_dst_addr), "::1");
        rdma_freeaddrinfo(info);
    });
}

TEST(Peer, ThatIsKilledDisconnects) {
    for (const bool victim_serves : {true, false}) {
        in_a_process([&] {
            Child victim([&](Channel& survivor) {
                const Events events;
                const Id id = victim_serves ? events.serve(survivor) : events.dial(survivor);
                survivor.barrier();
                survivor.hear<char>();
            });
            const Events events;
            const Id id = victim_serves ? events.dial(victim.channel()) : events.serve(victim.channel());
            victim.channel().barrier();
            victim.kill();
            EXPECT_EQ(events.expect(RDMA_CM_EVENT_DISCONNECTED)->id, id.get());
        });
    }
}

TEST(Peer, ThatIsKilledBesideAnotherDisconnectsAllItsConnectionsAndNoOthers) {
    constexpr int count = 40;
    const auto hold_connections = [](Channel& survivor) {
        const Events events;
        std::vector<Id> ids;
        while (ids.size() < count) ids.push_back(events.dial(survivor));
        survivor.barrier();
        exchange_messages(ids.back().get(), survivor);
    };
    in_a_process([&] {
        Child victim(hold_connections);
        Child neighbour(hold_connections);
        const Events events;
        std::vector<Id> lost;
        std::vector<Id> kept;
        while (lost.size() < count) lost.push_back(events.serve(victim.channel()));
        while (kept.size() < count) kept.push_back(events.serve(neighbour.channel()));
        victim.kill();
        std::set<rdma_cm_id*> ended;
        for (int i = 0; i < count; ++i) ended.insert(events.expect(RDMA_CM_EVENT_DISCONNECTED)->id);
        for (const Id& id : lost) EXPECT_TRUE(ended.contains(id.get()));
        neighbour.channel().barrier();
        exchange_messages(kept.back().get(), neighbour.channel());
        neighbour.join();
    });
}

TEST(Peer, ThatIsStoppedStaysConnected) {
    in_a_process([] {
        Child peer([](Channel& other) {
            const Events events;
            const Id id = events.dial(other);
            other.barrier();
            exchange_messages(id.get(), other);
        });
        const Events events;
        const Id id = events.serve(peer.channel());
        peer.stop();
        EXPECT_FALSE(readable_within(std::chrono::milliseconds(2500), events.get()->fd));
        peer.resume();
        peer.channel().barrier();
        exchange_messages(id.get(), peer.channel());
        peer.join();
    });
}

TEST(Peer, ThatIsKilledBeforeAcceptingRejectsAndFreesItsPort) {
    in_a_process([] {
        Child victim([](Channel& client) {
            const Events events;
            const Id listener = events.listener();
            client.tell(port_of(listener.get()));
            const Id id = events.request();
            client.barrier();
            client.hear<char>();
        });
        const Events events;
        const Ip address(local_host(), victim.channel().hear<std::uint16_t>());
        const Id id = events.routed(address);
        must(rdma_connect(id.get(), nominal_parameters()));
        victim.channel().barrier();
        victim.kill();
        EXPECT_EQ(events.expect(RDMA_CM_EVENT_REJECTED)->status, 28);
        EXPECT_NE(events.listener(address), nullptr);
    });
}

TEST(Peer, ThatTakesOverAPortGetsItsRequests) {
    in_a_process([] {
        Child former([](Channel& client) {
            const Events events;
            const Id id = events.serve(client);  // Its listener is gone, and its connection stays.
            client.barrier();
            exchange_messages(id.get(), client);
        });
        const Events client;
        const Id old = client.dial(former.channel());
        former.channel().barrier();
        const Ip address(local_host(), ntohs(rdma_get_dst_port(old.get())));
        const Events server;
        const Id listener = server.listener(address);
        const Id id = client.routed(address);
        must(rdma_connect(id.get(), nominal_parameters()));
        EXPECT_NE(server.request(), nullptr);
        exchange_messages(old.get(), former.channel());
    });
}

TEST(Peer, ThatIsStoppedLosesNoneOfThousandsOfRequests) {
    ONLY_ON_ANYVERBS();
    static constexpr std::size_t count = 5000;
    in_a_process([] {
        const rlimit descriptors{256, 256};
        must(setrlimit(RLIMIT_NOFILE, &descriptors));
        Child server([](Channel& client) {
            const Events events;
            const Id listener = events.listener();
            client.tell(port_of(listener.get()));
            std::vector<Id> ids;
            std::set<std::uint16_t> ports;
            while (ids.size() < count) {
                ports.insert(rdma_get_dst_port(ids.emplace_back(events.request()).get()));
                must(rdma_accept(ids.back().get(), nominal_parameters()));
            }
            EXPECT_EQ(ports.size(), count);
            client.barrier();
            for (std::size_t i = 0; i < count; ++i) events.expect(RDMA_CM_EVENT_ESTABLISHED);
            for (std::size_t i = 0; i < count; ++i) events.expect(RDMA_CM_EVENT_DISCONNECTED);
            client.barrier();
        });
        const Events events;
        const Ip address(local_host(), server.channel().hear<std::uint16_t>());
        server.stop();
        std::vector<Id> ids;
        while (ids.size() < count)
            must(rdma_connect(ids.emplace_back(events.routed(address)).get(), nominal_parameters()));
        server.resume();
        server.channel().barrier();
        for (std::size_t i = 0; i < count; ++i) events.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);

        server.stop();  // The last messages wait in the sender after all its ids have gone.
        for (const Id& id : ids) must(rdma_establish(id.get()));
        ids.clear();
        server.resume();
        server.channel().barrier();
    });
}

TEST(Fork, LeavesTheParentsIdsAloneAndTheChildFreeToConnect) {
    ONLY_ON_ANYVERBS();
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "ThreadSanitizer starts no thread in the child of a threaded process";
#endif
    in_two_processes(
        [](Channel& client) {
            const Events events;
            Id id = events.serve(client);
            Id listener = events.listener();
            const Ip address(local_host(), port_of(listener.get()));
            const Id pending = resolving(events);
            Child child([&](Channel& parent) {
                EXPECT_TRUE(events.stays_quiet());
                EXPECT_EQ(failure(rdma_listen(listener.get(), 0)), EINVAL);
                must(rdma_destroy_id(id.release()));
                parent.barrier();
                exchange_messages(events.dial(parent).get(), parent);
            });
            child.channel().barrier();
            events.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
            listener.reset();
            listener = events.listener(address);  // The child does not hold the port.
            exchange_messages(id.get(), client);
            const Events second;
            exchange_messages(second.serve(child.channel()).get(), child.channel());
            client.barrier();
        },
        [](Channel& server) {
            const Events events;
            const Id id = events.dial(server);
            exchange_messages(id.get(), server);
            EXPECT_TRUE(events.stays_quiet());
            server.barrier();
        });
}

}  // namespace
}  // namespace anyverbs::test
