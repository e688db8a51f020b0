// anyverbs::Endpoint, on the first device. fabric_test.cpp reaches more of it, through the provider.
#include "anyverbs/endpoint.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "anyverbs/efa.hpp"
#include "anyverbs/mlx5.hpp"
#include "support/memory.hpp"
#include "support/processes.hpp"

namespace anyverbs::test {
namespace {

using Kind = OperationKind;
constexpr Access shared = Access::remote_read | Access::remote_write;

struct Side {
    explicit Side(const EndpointOptions& options = {}, EndpointType type = EndpointType::reliable)
        : table(domain, type), endpoint(table, options) {}

    Peer meet(Channel& channel) {
        const Peer peer = table.insert(EndpointAddress::parse(channel.exchange(endpoint.address().serialize())));
        remote = channel.exchange(region.remote());
        return peer;
    }
    EndpointEvent next() { return endpoint.next(patience()); }
    // Returns the context of a new operation.
    OperationContext* fresh() { return &contexts.emplace_back(); }
    Bytes bytes(std::size_t offset, std::size_t size) { return region.as<std::uint8_t>().subspan(offset, size); }
    void expect(std::size_t count = 1, std::size_t size = 64) {
        for (std::size_t i = 0; i < count; ++i) ASSERT_TRUE(endpoint.receive(region.slice(i * size, size), fresh()));
    }
    EndpointEvent send(Peer peer, const Slice& from) {
        EXPECT_TRUE(endpoint.send(peer, from, {.context = fresh()}));
        return next();
    }
    [[nodiscard]] bool is_dc() const { return endpoint.limits().transport == Transport::dc_target; }

    ProtectionDomain domain{Device::open()};
    MemoryRegion region = MemoryRegion::allocate(domain, 1 << 20, shared);
    AddressTable table;
    std::deque<OperationContext> contexts;
    Endpoint endpoint;
    RemoteBuffer remote;
};

using Role = std::function<void(Side&, Peer, Channel&)>;

Part playing(const Role& role, const EndpointOptions& options = {}, EndpointType type = EndpointType::reliable) {
    return [=](Channel& channel) {
        Side side(options, type);
        role(side, side.meet(channel), channel);
        channel.barrier();
    };
}

void between(const Role& first, const Role& second, const EndpointOptions& options = {},
             EndpointType type = EndpointType::reliable) {
    in_two_processes(playing(first, options, type), playing(second, options, type));
}

// The text of the error, if it has that code.
std::string refusal(int code, const std::function<void()>& call) {
    try {
        call();
    } catch (const Error& error) {
        EXPECT_EQ(error.code().value(), code) << error.what();
        return error.what();
    }
    ADD_FAILURE() << "it was not refused with " << code;
    return "";
}

#define EXPECT_REFUSED(code, call, words) \
    EXPECT_NE(refusal(code, [&] { static_cast<void>(call); }).find(words), std::string::npos)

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

// With many endpoints behind one port, and one that the table lacks.
void tell_senders_apart(EndpointType type) {
    static constexpr std::uint32_t count = 8;
    between(
        [](Side& side, Peer peer, Channel& channel) {
            std::vector<Endpoint> senders;
            for (std::uint32_t i = 0; i < count; ++i) channel.tell(senders.emplace_back(side.table).address());
            channel.barrier();
            for (std::uint32_t i = 0; i < count; ++i) ASSERT_TRUE(senders[i].inject(peer, "hello", i));
            channel.barrier();
        },
        [](Side& side, Peer, Channel& channel) {
            std::vector<Peer> peers;
            for (std::uint32_t i = 0; i < count; ++i)
                peers.push_back(side.table.insert(channel.hear<EndpointAddress>()));
            side.table.remove(std::exchange(peers[3], unknown_peer));
            side.expect(count);
            channel.barrier();
            for (std::uint32_t i = 0; i < count; ++i) {
                const EndpointEvent event = side.next();
                EXPECT_EQ(event.peer, peers.at(event.immediate.value_or(count)));
            }
            channel.barrier();
        },
        {}, type);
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
        const Slice sound = side.region.slice(0, 64);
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
            const Slice local = one_in(40) ? stale : side.region.slice(4096, one_in(40) ? 200 : random() % 64);
            RemoteBuffer remote = side.region.remote().slice(8192);
            if (one_in(10)) remote.key ^= 0x5a00;
            OperationOptions options{.context = side.fresh(), .more = one_in(3)};
            const unsigned choice = type == EndpointType::reliable ? random() % 4 : 0;
            if (choice != 3 && one_in(2)) options.immediate = step;
            if (choice < 2    ? endpoint.send(peer, local, options)
                : choice == 2 ? endpoint.write(peer, local, remote, options)
                              : endpoint.read(peer, local, remote, options)) {
                transmits.insert(options.context);
            }
            for (Endpoint& one : endpoints) serve(one, one_in(100) ? stale : sound, one_in(3));
        }
        wait_until([&] {
            for (Endpoint& one : endpoints) {
                one.flush();
                serve(one, sound, false);
            }
            return transmits.empty();
        });
        // None is left stopped.
        for (Peer peer = 0; peer < 3; ++peer) {
            const std::uint64_t before = endpoints[peer].count(Kind::receive).succeeded;
            wait_until([&] {
                static_cast<void>(endpoints[(peer + 1) % 3].inject(peer, "well"));
                for (Endpoint& one : endpoints) {
                    static_cast<void>(one.receive(sound, nullptr));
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
TEST(Datagram, CarriesMessages) { exchange_messages(EndpointType::datagram, true); }
TEST(Datagram, CarriesMessagesOfNobody) { exchange_messages(EndpointType::datagram, false); }
TEST(Datagram, TellsSendersApart) { tell_senders_apart(EndpointType::datagram); }
TEST(Datagram, HoldsBatches) { hold_batches(EndpointType::datagram); }
TEST(Datagram, OutlivesALocalFault) { outlive_a_local_fault(EndpointType::datagram); }
TEST(Datagram, OutlivesALongMessage) { outlive_a_long_message(EndpointType::datagram); }
TEST(Reliable, CarriesMessages) { exchange_messages(EndpointType::reliable, true); }
TEST(Reliable, CarriesMessagesOfNobody) { exchange_messages(EndpointType::reliable, false); }
TEST(Reliable, TellsSendersApart) { tell_senders_apart(EndpointType::reliable); }
TEST(Reliable, HoldsBatches) { hold_batches(EndpointType::reliable); }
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

TEST(Datagram, TableKeepsPlaces) {
    in_a_process([] {
        Side side({}, EndpointType::datagram);
        std::array<EndpointAddress, 4> addresses{};
        for (Peer i = 0; i < addresses.size(); ++i) {
            addresses[i] = side.endpoint.address();
            addresses[i].number += i;
            EXPECT_EQ(side.table.insert(addresses[i]), i);
            EXPECT_EQ(EndpointAddress::parse(addresses[i].serialize()), side.table.address(i));
        }
        EXPECT_EQ(side.table.insert(addresses[2]), 2U);
        side.table.remove(2);
        side.table.remove(1);
        EXPECT_EQ(side.table.size(), 2U);
        EXPECT_REFUSED(EINVAL, side.table.address(1), "no peer 1");
        EXPECT_EQ(side.table.insert(addresses[2]), 1U);

        EXPECT_TRUE(to_string(addresses[0]).starts_with("ud://["));
        addresses[0].transport = Transport::srd;
        EXPECT_REFUSED(EINVAL, side.table.insert(addresses[0]), "cannot reach srd://");
        EXPECT_REFUSED(EBADMSG, EndpointAddress::parse("short"), "not 5");
        EXPECT_REFUSED(EBADMSG, EndpointAddress::parse(std::string(32, 'x')), "not the address");
        EXPECT_REFUSED(EBADMSG, EndpointAddress::parse(std::string(32, '\0')), "no endpoint has");
    });
}

TEST(Datagram, TableAgreesWithAModel) {
    in_a_process([] {
        Side side({}, EndpointType::datagram);
        EndpointAddress address = side.endpoint.address();
        std::map<std::uint32_t, Peer> model;
        std::mt19937 random(1);
        for (int step = 0; step < 5000; ++step) {
            address.number = random() % 400;
            const Peer peer = side.table.insert(address);
            const auto [known, is_new] = model.emplace(address.number, peer);
            ASSERT_EQ(known->second, peer);
            if (!is_new && random() % 2 == 0) {
                side.table.remove(peer);
                model.erase(known);
            }
            ASSERT_EQ(side.table.size(), model.size());
        }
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
    constexpr std::uint32_t notes = 1500;  // More than a DC target keeps receives for.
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

// SRD takes a write only while the target has a handle for the writer's host, which shows how long that lasts.
TEST(Reliable, ARemovedPeersHandleOutlastsItsWork) {
    between(
        [](Side& side, Peer peer, Channel& channel) {
            const EndpointAddress address = side.table.address(peer);
            ASSERT_TRUE(side.endpoint.send(peer, side.region.slice(0, 8), {.context = side.fresh()}));
            side.table.remove(peer);
            channel.barrier();
            const EndpointEvent event = side.next();
            EXPECT_TRUE(event.ok() && event.peer == peer) << side.endpoint.describe(event);
            side.table.remove(side.table.insert(address));
            channel.barrier();
        },
        [](Side& side, Peer peer, Channel& channel) {
            const auto writes = [&] {
                return side.endpoint.write(peer, side.region.slice(0, 8), side.remote, {.context = side.fresh()}) &&
                       side.next().ok();
            };
            channel.barrier();
            EXPECT_TRUE(writes());
            side.expect();
            EXPECT_EQ(side.next().length, 8U);
            channel.barrier();
            EXPECT_EQ(writes(), side.is_dc());
        });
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
