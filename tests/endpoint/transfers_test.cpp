// An Endpoint's messages, reads and writes. The tests of the provider reach more of them.
#include <algorithm>
#include <set>
#include <vector>

#include "side.hpp"

namespace anyverbs::test {
namespace {

void exchange_messages(EndpointType type, bool names_senders) {
    between(
        [](Side& side, Peer peer, Channel& channel) {
            fill(side.bytes(0, 300), 1);
            channel.barrier();
            const std::array pieces{side.region.slice(0, 100), side.region.slice(100, 200)};
            OperationContext* context = side.fresh();
            ASSERT_TRUE(side.endpoint.send(peer, pieces, {.context = context, .immediate = 0x01020304}));
            const EndpointEvent sent = side.next();
            EXPECT_TRUE(sent.ok() && sent.context == context && sent.kind == Kind::send && sent.peer == peer);
            channel.barrier();
            ASSERT_TRUE(side.endpoint.inject(peer, side.bytes(0, 32)));
            channel.barrier();
            EXPECT_TRUE(side.send(peer, {}).ok());
            wait_until([&] { return !side.endpoint.try_next() && side.endpoint.count(Kind::send).succeeded == 3; });
        },
        [=](Side& side, Peer peer, Channel& channel) {
            const std::array pieces{side.region.slice(0, 7), side.region.slice(7, 400)};
            const bool scatters = side.endpoint.limits().max_receive_pieces > 1;
            ASSERT_TRUE(side.endpoint.receive(scatters ? Pieces(pieces) : Pieces(side.region), side.fresh()));
            for (const std::uint32_t length : {300, 32, 0}) {
                if (length != 300) {
                    fill(side.bytes(0, 32), 2);
                    side.expect();
                }
                channel.barrier();
                const EndpointEvent event = side.next();
                EXPECT_TRUE(event.ok() && event.context == &side.contexts.back() && event.kind == Kind::receive);
                EXPECT_EQ(event.length, length);
                EXPECT_EQ(event.peer, names_senders ? peer : unknown_peer);
                EXPECT_EQ(event.immediate.value_or(0), length == 300 ? 0x01020304U : 0U);
                EXPECT_TRUE(holds(side.bytes(0, length), 1));
            }
        },
        {.names_senders = names_senders}, type);
}

void hold_batches(EndpointType type) {
    between(
        [](Side& side, Peer peer, Channel& channel) {
            channel.barrier();
            for (std::uint64_t i = 0; i < 3; ++i) {  // The bytes change while they are held back.
                ASSERT_TRUE(
                    side.endpoint.send(peer, Slice::unregistered({&i, sizeof i}),
                                       {.immediate = static_cast<std::uint32_t>(i), .inlined = true, .more = true}));
            }
            channel.barrier();
            channel.barrier();
            fill(side.bytes(0, 8), 3);
            ASSERT_TRUE(side.endpoint.send(peer, side.region.slice(0, 8), {.immediate = 3, .more = true}));
            EXPECT_FALSE(side.endpoint.inject(peer, ""));  // The queue is full, and that lets the others go.
        },
        [](Side& side, Peer, Channel& channel) {
            for (std::size_t i = 0; i < 4; ++i) {
                ASSERT_TRUE(side.endpoint.receive(side.region.slice(8 * i, 8), side.fresh(), i != 3));
            }
            EXPECT_FALSE(side.endpoint.receive(side.region, side.fresh()));
            channel.barrier();
            channel.barrier();
            EXPECT_FALSE(side.endpoint.try_next(a_while));
            channel.barrier();
            for (int i = 0; i < 4; ++i) {
                const EndpointEvent event = side.next();
                const auto place = std::ranges::find(side.contexts, event.context, [](auto& one) { return &one; });
                const std::span received = side.bytes(8 * (place - side.contexts.begin()), 8);
                const std::uint32_t number = event.immediate.value_or(4);
                EXPECT_TRUE(number == 3 ? bool(holds(received, 3)) : load_word(received) == number);
            }
        },
        {.send_depth = 4, .receive_depth = 4}, type);
}

TEST(Datagram, CarriesMessages) { exchange_messages(EndpointType::datagram, true); }
TEST(Datagram, CarriesMessagesOfNobody) { exchange_messages(EndpointType::datagram, false); }
TEST(Datagram, HoldsBatches) { hold_batches(EndpointType::datagram); }
TEST(Reliable, CarriesMessages) { exchange_messages(EndpointType::reliable, true); }
TEST(Reliable, CarriesMessagesOfNobody) { exchange_messages(EndpointType::reliable, false); }
TEST(Reliable, HoldsBatches) { hold_batches(EndpointType::reliable); }

TEST(Datagram, OpensWithNoRefusedCall) {
    in_a_process([] {
        testing::internal::CaptureStderr();
        const Side side({}, EndpointType::datagram);
        EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    });
}

TEST(Datagram, DescriptorWakesAnEventLoop) {
    between(
        [](Side& side, Peer peer, Channel& channel) {
            channel.barrier();
            EXPECT_TRUE(side.endpoint.inject(peer, "wake"));
        },
        [](Side& side, Peer, Channel& channel) {
            side.expect();
            side.endpoint.arm();
            EXPECT_FALSE(readable_within(a_while, side.endpoint.descriptor()));
            channel.barrier();
            EXPECT_TRUE(readable_within(patience(), side.endpoint.descriptor()));
            EXPECT_TRUE(side.endpoint.try_next());
        },
        {}, EndpointType::datagram);
}

// There are too few receives, so that many are refused and tried again.
TEST(Reliable, EachMessageArrivesOnce) {
    static constexpr std::uint32_t count = 2000;
    between(
        [](Side& side, Peer peer, Channel&) {
            for (std::uint32_t i = 0; i < count; ++i) {
                while (!side.endpoint.inject(peer, "", i)) ASSERT_FALSE(side.endpoint.try_next(a_while / 20));
            }
            wait_until([&] { return !side.endpoint.try_next() && side.endpoint.count(Kind::send).succeeded == count; });
        },
        [](Side& side, Peer, Channel&) {
            side.expect(40);
            std::vector<std::uint32_t> arrived;
            while (arrived.size() < count) {
                const EndpointEvent event = side.next();
                arrived.push_back(event.immediate.value_or(count));
                ASSERT_TRUE(side.endpoint.receive({}, event.context));
            }
            EXPECT_FALSE(side.endpoint.try_next(a_while));
            if (!side.is_dc() && side.domain.device().info().software) {
                EXPECT_FALSE(std::ranges::is_sorted(arrived)) << "run this with --reorder";
            }
            std::ranges::sort(arrived);
            for (std::uint32_t i = 0; i < count; ++i) ASSERT_EQ(arrived[i], i);
        });
}

TEST(Reliable, ReadsAndWritesTakeNoReceive) {
    constexpr std::uint32_t size = 300'000;
    constexpr std::uint32_t notes = 1500;  // More than an endpoint keeps receives for.
    between(
        [](Side& side, Peer peer, Channel& channel) {
            fill(side.bytes(0, size), 4);
            ASSERT_TRUE(side.endpoint.write(peer, side.region.slice(0, size), side.remote,
                                            {.context = side.fresh(), .immediate = 9}));
            EXPECT_EQ(side.next().kind, Kind::write);
            ASSERT_TRUE(
                side.endpoint.read(peer, side.region.slice(size, size), side.remote, {.context = side.fresh()}));
            const EndpointEvent read = side.next();
            EXPECT_TRUE(read.ok() && read.kind == Kind::read && holds(side.bytes(size, size), 4));
            for (std::uint32_t i = 0; i < notes; ++i) {
                if (i % 500 == 0) channel.barrier();
                ASSERT_TRUE(side.endpoint.write(peer, {}, side.remote, {.context = side.fresh(), .immediate = i}));
                ASSERT_TRUE(side.next().ok());
            }
            EXPECT_REFUSED(EMSGSIZE, side.endpoint.read(peer, side.region, side.remote.slice(1)), "remote one only");
        },
        [](Side& side, Peer peer, Channel& channel) {
            const EndpointEvent event = side.next();
            EXPECT_TRUE(event.ok() && event.kind == Kind::remote_write && event.context == nullptr);
            EXPECT_TRUE(event.length == size && event.immediate == 9U && holds(side.bytes(0, size), 4));
            EXPECT_EQ(event.peer, side.is_dc() ? unknown_peer : peer);
            side.expect();
            for (std::uint32_t i = 0; i < notes; ++i) {
                if (i % 500 == 0) channel.barrier();
                ASSERT_EQ(side.next().immediate, i);
            }
            EXPECT_EQ(side.endpoint.count(Kind::receive).succeeded, 0U);
        });
}

TEST(Reliable, AWriterWaitsForATargetThatDoesNotPoll) {
    static constexpr std::uint32_t count = 1100;
    between(
        [](Side& side, Peer peer, Channel& channel) {
            const auto landed = [&] {
                EXPECT_FALSE(side.endpoint.try_next());
                return side.endpoint.count(Kind::write).succeeded;
            };
            for (std::uint32_t i = 0; i < count; ++i) {
                wait_until([&] {
                    landed();
                    return side.endpoint.write(peer, side.region.slice(0, 8), side.remote, {.immediate = i});
                });
            }
            wait_until([&] { return landed() >= 1024; });
            EXPECT_FALSE(happens_within(a_while, [&] { return landed() > 1024; }));
            channel.barrier();
            wait_until([&] { return landed() == count; });
            EXPECT_TRUE(side.send(peer, side.region.slice(0, 9)).ok());
        },
        [](Side& side, Peer, Channel& channel) {
            side.expect();
            channel.barrier();
            std::set<std::uint32_t> seen;
            for (std::uint32_t i = 0; i < count; ++i) seen.insert(side.next().immediate.value_or(0));
            EXPECT_EQ(seen.size(), count);
            EXPECT_EQ(side.next().length, 9U);
        },
        {.send_depth = 80, .receive_depth = 1});
}

TEST(Reliable, WritesCanTakeReceivesInstead) {
    between(
        [](Side& side, Peer peer, Channel& channel) {
            fill(side.bytes(0, 100), 5);
            ASSERT_TRUE(side.endpoint.write(peer, side.region.slice(0, 100), side.remote,
                                            {.context = side.fresh(), .immediate = 9}));
            EXPECT_FALSE(side.endpoint.try_next(a_while));
            channel.barrier();
            EXPECT_TRUE(side.next().ok());
        },
        [](Side& side, Peer peer, Channel& channel) {
            EXPECT_EQ(side.endpoint.address().write_number, 0U);
            channel.barrier();
            side.expect();
            const EndpointEvent event = side.next();
            EXPECT_TRUE(event.ok() && event.kind == Kind::remote_write && event.context == &side.contexts.back());
            EXPECT_TRUE(event.length == 100 && event.immediate == 9U && holds(side.bytes(0, 100), 5));
            EXPECT_EQ(event.peer, side.is_dc() ? unknown_peer : peer);
        },
        {.writes_take_receives = true});
}

TEST(Reliable, APeerWithNoReceiveHoldsUpNoOther) {
    between(
        [](Side& side, Peer slow, Channel& channel) {
            const Peer ready = side.table.insert(channel.hear<EndpointAddress>());
            ASSERT_TRUE(side.endpoint.send(slow, side.region.slice(0, 8), {.context = side.fresh()}));
            for (int i = 0; i < 10; ++i) EXPECT_EQ(side.send(ready, side.region.slice(0, 8)).peer, ready);
            EXPECT_FALSE(side.endpoint.try_next(a_while));
            channel.barrier();
            const EndpointEvent late = side.next();
            EXPECT_TRUE(late.ok() && late.peer == slow && late.context == &side.contexts.front());
        },
        [](Side& side, Peer, Channel& channel) {
            Side ready;
            ready.expect(10);
            channel.tell(ready.endpoint.address());
            channel.barrier();
            side.expect();
            EXPECT_EQ(side.next().length, 8U);
        });
}

TEST(Reliable, FewInitiatorsServeManyPeers) {
    constexpr std::size_t count = 6;
    between(
        [](Side& side, Peer, Channel& channel) {
            std::vector<Peer> peers;
            for (std::size_t i = 0; i < count; ++i) peers.push_back(side.table.insert(channel.hear<EndpointAddress>()));
            std::size_t started = 0;
            while (started < count && side.endpoint.inject(peers[started], "")) ++started;
            EXPECT_EQ(started, side.is_dc() ? 2 : count);
            channel.barrier();
            wait_until([&] {
                if (started < count && side.endpoint.inject(peers[started], "")) ++started;
                return !side.endpoint.try_next() && side.endpoint.count(Kind::send).succeeded == count;
            });
            channel.barrier();
        },
        [](Side& side, Peer peer, Channel& channel) {
            std::vector<Endpoint> targets;
            for (std::size_t i = 0; i < count; ++i) channel.tell(targets.emplace_back(side.table).address());
            channel.barrier();
            for (Endpoint& target : targets) ASSERT_TRUE(target.receive({}, side.fresh()));
            for (Endpoint& target : targets) EXPECT_EQ(target.next(patience()).peer, peer);
            channel.barrier();
        },
        {.initiators = 2});
}

}  // namespace
}  // namespace anyverbs::test
