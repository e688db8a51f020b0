// An Endpoint under mistakes, faults and dead peers: each operation ends once, and the rest go on.
#include <map>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "anyverbs/vendors/efa.hpp"
#include "anyverbs/vendors/mlx5.hpp"
#include "side.hpp"

namespace anyverbs::test {
namespace {

// A closed region stops the send queue on every transport.
void outlive_a_local_fault(EndpointType type) {
    between(
        [](Side& side, Peer peer, Channel& channel) {
            const Slice stale = MemoryRegion::allocate(side.domain, 64).slice();
            channel.barrier();
            for (int round = 0; round < 2; ++round) {
                const EndpointEvent failed = side.send(peer, stale);
                EXPECT_TRUE(!failed.ok() && failed.peer == peer && failed.context == &side.contexts.back());
                EXPECT_TRUE(side.send(peer, side.region.slice(0, 9)).ok());
            }
        },
        [](Side& side, Peer, Channel& channel) {
            side.expect(2);
            channel.barrier();
            for (int round = 0; round < 2; ++round) EXPECT_EQ(side.next().length, 9U);
        },
        {}, type);
}

// On UD this stops the receiver's whole queue pair.
void outlive_a_long_message(EndpointType type) {
    between(
        [=](Side& side, Peer peer, Channel& channel) {
            channel.barrier();
            const EndpointEvent sent = side.send(peer, side.region.slice(0, 200));
            EXPECT_EQ(sent.status, type == EndpointType::reliable ? Status::remote_invalid_request : Status::success);
            channel.barrier();
            EXPECT_TRUE(side.send(peer, side.region.slice(0, 9)).ok());
        },
        [](Side& side, Peer, Channel& channel) {
            side.expect(3);
            channel.barrier();
            EXPECT_FALSE(side.next().ok());
            wait_until([&] {
                const auto event = side.endpoint.try_next();
                EXPECT_TRUE(!event || event->status == Status::flushed);
                return side.endpoint.receive(side.region.slice(0, 64), side.fresh());
            });
            channel.barrier();
            const EndpointEvent event = side.next();
            EXPECT_TRUE(event.ok() && event.length == 9) << side.endpoint.describe(event);
        },
        {}, type);
}

// The context says "send" when the receive ends, and later "receive" when the send does.
void outlive_a_context_lent_twice(EndpointType type) {
    in_a_process([=] {
        Side side({.send_depth = 1, .receive_depth = 1}, type);
        const Peer self = side.table.insert(side.endpoint.address());
        OperationContext* context = side.fresh();
        for (std::uint64_t round = 1; round <= 3; ++round) {
            ASSERT_TRUE(side.endpoint.receive(side.region.slice(0, 8), context));
            ASSERT_TRUE(side.endpoint.send(self, side.region.slice(8, 8), {.context = context}));
            if (round == 2) context->kind = Kind::receive;
            EXPECT_TRUE(side.next().ok() && side.next().ok());
            ASSERT_EQ(side.endpoint.count(Kind::receive).succeeded, round);
            ASSERT_EQ(side.endpoint.count(Kind::send).succeeded, round);
        }
    });
}

// Each closes with completions unpolled, receives of no bytes posted, and work held back.
void close_under_traffic(EndpointType type) {
    in_a_process([=] {
        Side side({}, type);
        const Peer staying = side.table.insert(side.endpoint.address());
        for (int round = 0; round < 4; ++round) {
            Endpoint leaving(side.table);
            const Peer peer = side.table.insert(leaving.address());
            ASSERT_TRUE(leaving.receive({}, side.fresh(), true) && leaving.receive(Slice{}, side.fresh()));
            ASSERT_TRUE(side.endpoint.receive({}, side.fresh()));
            EXPECT_TRUE(side.send(peer, {}).ok());
            ASSERT_TRUE(leaving.send(staying, {}, {.context = side.fresh()}));
            const EndpointEvent event = side.next();
            EXPECT_TRUE(event.ok() && event.length == 0 && event.peer == peer) << side.endpoint.describe(event);
            ASSERT_TRUE(leaving.send(staying, {}, {.more = true}));
            leaving.close();
            side.table.remove(peer);
            EXPECT_FALSE(side.endpoint.try_next());
        }
    });
}

// Three endpoints with short queues mix sound work with bad keys, long messages and batches.
void end_each_operation_once(EndpointType type) {
    in_a_process([=] {
        Side side({}, type);
        const Slice stale = MemoryRegion::allocate(side.domain, 64).slice();
        // Each endpoint has a worker of its own, so they must not use the same bytes at once.
        std::size_t places = 0;
        const auto next_place = [&] { return 256 * (places++ % (side.region.size() / 256)); };
        const auto sound = [&] { return side.region.slice(next_place(), 64); };
        std::vector<Endpoint> endpoints;
        for (int i = 0; i < 3; ++i) {
            const EndpointOptions options{.send_depth = 6, .receive_depth = 4, .initiators = 2};
            side.table.insert(endpoints.emplace_back(side.table, options).address());
        }
        std::set<OperationContext*> transmits;
        std::set<OperationContext*> receives;
        const auto serve = [&](Endpoint& endpoint, const Slice& into, bool more) {
            if (endpoint.receive(into, side.fresh(), more)) receives.insert(&side.contexts.back());
            const std::optional<EndpointEvent> event = endpoint.try_next();
            if (!event || event->kind == Kind::remote_write) return;
            EXPECT_EQ((event->kind == Kind::receive ? receives : transmits).erase(event->context), 1U)
                << endpoint.describe(*event);
        };

        std::mt19937 random(2);
        const auto one_in = [&](unsigned count) { return random() % count == 0; };
        for (int step = 0; step < 3000; ++step) {
            Endpoint& endpoint = endpoints[random() % 3];
            const Peer peer = random() % 3;
            const Slice local = one_in(40) ? stale : side.region.slice(next_place(), one_in(40) ? 200 : random() % 64);
            RemoteBuffer remote = side.region.remote().slice(next_place());
            if (one_in(10)) remote.key ^= 0x5a00;
            OperationOptions options{.context = side.fresh(), .more = one_in(3)};
            const unsigned choice = type == EndpointType::reliable ? random() % 4 : 0;
            if (choice != 3 && one_in(2)) options.immediate = step;
            if (choice < 2    ? endpoint.send(peer, local, options)
                : choice == 2 ? endpoint.write(peer, local, remote, options)
                              : endpoint.read(peer, local, remote, options)) {
                transmits.insert(options.context);
            }
            for (Endpoint& one : endpoints) serve(one, one_in(100) ? stale : sound(), one_in(3));
        }
        wait_until([&] {
            for (Endpoint& one : endpoints) {
                one.flush();
                serve(one, sound(), false);
            }
            return transmits.empty();
        });
        // None is left stopped.
        for (Peer peer = 0; peer < 3; ++peer) {
            const std::uint64_t before = endpoints[peer].count(Kind::receive).succeeded;
            wait_until([&] {
                static_cast<void>(endpoints[(peer + 1) % 3].inject(peer, "well"));
                for (Endpoint& one : endpoints) {
                    static_cast<void>(one.receive(sound(), nullptr));
                    static_cast<void>(one.try_next());
                }
                return endpoints[peer].count(Kind::receive).succeeded > before + 4;
            });
        }
    });
}

TEST(Datagram, EndsEachOperationOnce) { end_each_operation_once(EndpointType::datagram); }
TEST(Reliable, EndsEachOperationOnce) { end_each_operation_once(EndpointType::reliable); }
TEST(Datagram, OutlivesAContextLentTwice) { outlive_a_context_lent_twice(EndpointType::datagram); }
TEST(Datagram, ClosesUnderTraffic) { close_under_traffic(EndpointType::datagram); }
TEST(Reliable, OutlivesAContextLentTwice) { outlive_a_context_lent_twice(EndpointType::reliable); }
TEST(Reliable, ClosesUnderTraffic) { close_under_traffic(EndpointType::reliable); }
TEST(Datagram, OutlivesALocalFault) { outlive_a_local_fault(EndpointType::datagram); }
TEST(Datagram, OutlivesALongMessage) { outlive_a_long_message(EndpointType::datagram); }
TEST(Reliable, OutlivesALocalFault) { outlive_a_local_fault(EndpointType::reliable); }
TEST(Reliable, OutlivesALongMessage) { outlive_a_long_message(EndpointType::reliable); }

TEST(Datagram, MistakesAreRefusedAndStartNothing) {
    in_a_process([] {
        Side side({}, EndpointType::datagram);
        Endpoint& endpoint = side.endpoint;
        const Peer self = side.table.insert(endpoint.address());
        const std::uint32_t most = endpoint.limits().max_message;
        const Slice one = side.region.slice(0, 1);
        EXPECT_REFUSED(EMSGSIZE, endpoint.send(self, side.region.slice(0, most + 1)), std::to_string(most));
        EXPECT_REFUSED(EMSGSIZE, endpoint.inject(self, std::string(33, 'x')), "33 bytes");
        EXPECT_REFUSED(EINVAL, endpoint.send(7, one), "no peer 7");
        EXPECT_REFUSED(EINVAL, endpoint.send(self, std::vector(3, one)), "3 pieces");
        EXPECT_REFUSED(EOPNOTSUPP, endpoint.write(self, one, side.region.remote()), "datagram");
        EXPECT_REFUSED(EINVAL, Endpoint(side.table, {.send_depth = 1 << 20}), "send_depth");
        EXPECT_REFUSED(EINVAL, Endpoint(side.table, {.rnr_retries = 8}), "rnr_retries");
        EXPECT_REFUSED(EBADF, Endpoint().flush(), "Endpoint");
        const Device device = side.domain.device();
        if (!efa::is_supported(device) && !mlx5::is_supported(device)) {
            EXPECT_REFUSED(EOPNOTSUPP, AddressTable(side.domain), "needs SRD");
        }

        side.table.close();  // The endpoint keeps what it needs.
        side.expect(1, most);
        ASSERT_TRUE(endpoint.send(self, side.region.slice(1 << 19, most)));
        EXPECT_EQ(side.next().length, most);
        EXPECT_EQ(endpoint.count(Kind::send).failed, 0U);
    });
}

// Work for a peer that is killed, for one with a bad key and for a sound one is interleaved.
TEST(Reliable, AFailureStaysWithItsPeer) {
    constexpr std::uint32_t rounds = 20;
    Child doomed([](Channel& parent) {
        const Side side;
        parent.tell(side.endpoint.address());
        parent.barrier();
    });
    const auto dead_address = doomed.channel().hear<EndpointAddress>();
    Child sender([&](Channel& parent) {
        Side side;
        const Peer sound = side.meet(parent);
        const Peer guarded = side.table.insert(parent.hear<EndpointAddress>());
        const Peer dead = side.table.insert(dead_address);
        RemoteBuffer wrong = side.remote;
        wrong.key ^= 0x5a00;
        for (std::uint32_t i = 0; i < rounds; ++i) {
            if (i == rounds / 2) parent.barrier();  // The first half wait for a receive, and then it dies.
            const Slice bytes = side.region.slice(0, 8);
            ASSERT_TRUE(side.endpoint.send(dead, bytes, {.context = i % 2 == 0 ? side.fresh() : nullptr}));
            ASSERT_TRUE(side.endpoint.write(guarded, bytes, wrong, {.context = side.fresh(), .more = true}));
            ASSERT_TRUE(side.endpoint.send(sound, bytes, {.context = side.fresh(), .immediate = i}));
        }
        std::map<Peer, std::uint32_t> ended;
        std::map<OperationContext*, int> seen;
        for (std::uint32_t i = 0; i < 3 * rounds; ++i) {
            const EndpointEvent event = side.next();
            const std::string text = side.endpoint.describe(event);
            EXPECT_EQ(event.ok(), event.peer == sound) << text;
            EXPECT_EQ(event.kind, event.peer == guarded ? Kind::write : Kind::send) << text;
            EXPECT_NE(text.find(to_string(side.table.address(event.peer))), std::string::npos) << text;
            EXPECT_TRUE(event.context == nullptr || ++seen[event.context] == 1);
            ++ended[event.peer];
        }
        EXPECT_FALSE(side.endpoint.try_next(a_while));
        EXPECT_TRUE(ended[sound] == rounds && ended[guarded] == rounds && ended[dead] == rounds);
        EXPECT_EQ(side.endpoint.count(Kind::send).failed, rounds);
        ASSERT_TRUE(side.endpoint.write(guarded, side.region.slice(0, 8), side.remote, {.context = side.fresh()}));
        EXPECT_TRUE(side.next().ok());
        parent.barrier();
    });
    // This process would have to open a device to be a peer, so a third child is, on the sender's channel.
    Child receiver([&](Channel& parent) {
        Side side;
        side.expect(2 * rounds);
        side.meet(sender.channel());
        const Endpoint guarded(side.table);
        sender.channel().tell(guarded.address());
        sender.channel().hear<char>();
        parent.barrier();
        parent.barrier();
        sender.channel().tell('.');
        std::uint32_t arrived = 0;
        for (std::uint32_t i = 0; i < rounds; ++i) arrived |= 1U << side.next().immediate.value_or(31);
        EXPECT_EQ(arrived, (1U << rounds) - 1);
        sender.channel().barrier();
        EXPECT_FALSE(side.endpoint.try_next(a_while));
    });
    receiver.channel().barrier();
    doomed.kill();
    receiver.channel().barrier();
    receiver.join();
    sender.join();
}

TEST(Reliable, APeerKeepsToOneInitiatorAfterAFailure) {
    in_a_process([] {
        Side side({.initiators = 3});
        std::vector<Endpoint> targets;
        for (int i = 0; i < 3; ++i) side.table.insert(targets.emplace_back(side.table).address());
        RemoteBuffer wrong = side.region.remote();
        wrong.key ^= 0x5a00;
        for (int i = 0; i < 2; ++i) ASSERT_TRUE(side.endpoint.write(0, side.region.slice(0, 8), wrong));
        EXPECT_FALSE(side.next().ok());
        // These wait for receives, on two more initiators, while the first is drained and restarted.
        ASSERT_TRUE(side.endpoint.inject(0, "") && side.endpoint.inject(1, ""));
        EXPECT_FALSE(side.next().ok());
        ASSERT_TRUE(side.endpoint.inject(0, ""));
        EXPECT_TRUE(side.endpoint.inject(2, ""));
    });
}

TEST(Datagram, ABatchThatTheDeviceRefusesWakesAnEventLoop) {
    in_a_process([] {
        Side side({}, EndpointType::datagram);
        const Peer self = side.table.insert(side.endpoint.address());
        const int descriptor = side.endpoint.descriptor();
        side.endpoint.raw()->context->ops.post_send = [](ibv_qp*, ibv_send_wr* chain, ibv_send_wr** refused) {
            *refused = chain;
            return EINVAL;
        };
        for (int round = 0; round < 2; ++round) {
            ASSERT_TRUE(side.endpoint.send(self, side.region.slice(0, 8), {.context = side.fresh(), .more = true}));
            side.endpoint.arm();
            EXPECT_FALSE(side.endpoint.try_next() || readable_within(a_while, descriptor));
            side.endpoint.flush();
            ASSERT_TRUE(readable_within(patience(), descriptor));
            const EndpointEvent event = side.next();
            EXPECT_TRUE(!event.ok() && event.context == &side.contexts.back() && event.peer == self);
        }
    });
}

// The receive comes late, so the message is still with its sender.
TEST(Reliable, AnInjectOutlastsTheCloseOrTheExit) {
    for (const bool exits : {false, true}) {
        in_two_processes(
            [=](Channel& channel) {
                Side side;
                ASSERT_TRUE(side.endpoint.inject(side.meet(channel), "last words"));
                channel.barrier();
                if (exits) std::exit(0);
            },
            [](Channel& channel) {
                Side side;
                side.meet(channel);
                channel.barrier();
                std::this_thread::sleep_for(5 * a_while);
                side.expect();
                EXPECT_EQ(side.next().length, 10U);
            });
    }
}

TEST(Reliable, ClosingTellsOfAnInjectThatFailed) {
    in_a_process([] {
        Side side({.rnr_retries = 0});
        ASSERT_TRUE(side.endpoint.inject(side.table.insert(side.endpoint.address()), "unwanted"));
        testing::internal::CaptureStderr();
        side.endpoint.close();
        EXPECT_NE(testing::internal::GetCapturedStderr().find("1 of its operations failed"), std::string::npos);
    });
}

}  // namespace
}  // namespace anyverbs::test
