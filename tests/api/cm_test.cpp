// The connection manager through the API, on any device.
#include <algorithm>

#include "api/helpers.hpp"

namespace anyverbs::test {
namespace {

using cm::EventType;
using cm::Id;
using cm::PortSpace;

cm::Parameters saying(anyverbs::Bytes text) { return {.private_data = {text.begin(), text.end()}}; }

std::string said(const cm::Event& event) {
    const std::string padded = text_of(event.parameters.private_data);
    return padded.substr(0, padded.find('\0'));
}

Id listening(Id id, Channel& peer) {
    id.bind("", 0);
    id.listen();
    peer.tell(id.local_address().port);
    return id;
}

Id resolved(std::uint16_t port, PortSpace space = PortSpace::tcp) {
    Id id(space);
    id.resolve_address("", port);
    id.resolve_route();
    return id;
}

cm::Event expect(cm::EventChannel& channel, EventType type) {
    cm::Event event = channel.next_event(patience());
    EXPECT_EQ(to_string(event.type), to_string(type));
    return event;
}

TEST(Ids, UseTheListedDevices) {
    in_a_process([] {
        const Id id = resolved(1);
        const std::vector<Device> open = cm::devices();
        EXPECT_EQ(std::ranges::count(open, id.device().raw(), &Device::raw), 1);
        EXPECT_EQ(id.device().info().index, Device::open(id.device().info().name).info().index);
        EXPECT_EQ(id.domain().raw(), resolved(2).domain().raw());
        EXPECT_EQ(id.peer_address().port, 1);
    });
}

TEST(Ids, SynchronousOnesExchangePrivateDataAndMessages) {
    in_two_processes(
        [](Channel& peer) {
            Id listener = listening(Id(PortSpace::tcp), peer);
            Id id = listener.next_request(patience());
            listener.close();
            EXPECT_EQ(said(id.last_event()), "request");
            SharedReceiveQueue shared(id.domain());
            id.create_queue_pair({.shared_receives = &shared});
            shared.close();
            std::vector<std::byte> buffer(100);
            const MemoryRegion region = id.register_for_messages(buffer);
            id.post(Receive(region, 8)).check();
            id.accept(saying("reply"), patience());
            EXPECT_EQ(peer.hear<std::uint16_t>(), id.peer_address().port);
            EXPECT_EQ(id.receive_completions().next(patience()).check().id(), 8U);
            EXPECT_TRUE(holds(buffer, 1));
            const auto event = id.try_next_event(patience());
            EXPECT_TRUE(event && event->type == EventType::disconnected);
            id.disconnect();
        },
        [](Channel& peer) {
            Id id = resolved(peer.hear<std::uint16_t>());
            id.create_queue_pair();
            id.connect(saying("request"), patience());
            EXPECT_EQ(said(id.last_event()), "reply");
            peer.tell(id.local_address().port);
            std::vector<std::byte> buffer = pattern(100, 1);
            const MemoryRegion region = id.register_for_messages(buffer);
            id.post(Work::send(region)).check();
            id.send_completions().next(patience()).check();
            id.post(Receive()).check();
            id.disconnect();
            EXPECT_EQ(id.receive_completions().next(patience()).status(), Status::flushed);
        });
}

TEST(Ids, RegistrationsAllowOnlyWhatTheyAreNamedFor) {
    const std::array registrations{&Id::register_for_messages, &Id::register_for_read, &Id::register_for_write};
    const auto for_each_case = [](const std::function<void(std::size_t, bool, bool)>& play) {
        for (std::size_t kind = 0; kind < 3; ++kind) {
            for (const bool writes : {false, true}) play(kind, writes, kind == (writes ? 2 : 1));
        }
    };
    in_two_processes(
        [&](Channel& peer) {
            Id listener = listening(Id(PortSpace::tcp), peer);
            for_each_case([&](std::size_t kind, bool writes, bool allowed) {
                Id id = listener.next_request(patience());
                id.create_queue_pair();
                std::vector<std::byte> memory = pattern(64, 1);
                const MemoryRegion region = (id.*registrations.at(kind))(memory);
                id.accept({}, patience());
                peer.tell(region.remote());
                peer.barrier();
                EXPECT_TRUE(holds(memory, writes && allowed ? 2 : 1));
            });
        },
        [&](Channel& peer) {
            const auto port = peer.hear<std::uint16_t>();
            for_each_case([&](std::size_t /*kind*/, bool writes, bool allowed) {
                Id id = resolved(port);
                id.create_queue_pair();
                id.connect({}, patience());
                std::vector<std::byte> memory = pattern(64, 2);
                const MemoryRegion region = id.register_for_messages(memory);
                const auto remote = peer.hear<RemoteBuffer>();
                id.post(writes ? Work::write(region, remote) : Work::read(region, remote)).check();
                EXPECT_EQ(id.send_completions().next(patience()).status(),
                          allowed ? Status::success : Status::remote_access_error);
                EXPECT_TRUE(holds(memory, !writes && allowed ? 1 : 2));
                peer.barrier();
            });
        });
}

TEST(Ids, EventDrivenOnesConnectExternalQueuePairs) {
    in_two_processes(
        [](Channel& peer) {
            auto channel = cm::EventChannel::open();
            const Id listener = listening(Id(channel), peer);
            cm::Event request = expect(channel, EventType::connect_request);
            EXPECT_EQ(request.id, listener.raw());
            Id id = std::move(request.request);
            const CompletionQueue completions(id.device());
            QueuePair pair(id.domain(), completions);
            const auto region = MemoryRegion::allocate(id.domain(), 64, Access::remote_read);
            fill(region.as(), 3);
            id.move_to(pair, State::ready_to_send);
            id.accept({.queue_pair = pair.number()});
            peer.tell(region.remote());
            EXPECT_FALSE(channel.try_next_event(a_while));
            peer.barrier();
            EXPECT_TRUE(readable_within(patience(), channel.descriptor()));
            EXPECT_EQ(expect(channel, EventType::established).id, id.raw());
            expect(channel, EventType::disconnected);
            id.disconnect();
        },
        [](Channel& peer) {
            auto channel = cm::EventChannel::open();
            Id id(channel);
            id.resolve_address("", peer.hear<std::uint16_t>());
            expect(channel, EventType::address_resolved);
            id.resolve_route();
            expect(channel, EventType::route_resolved);
            CompletionQueue completions(id.device());
            QueuePair pair(id.domain(), completions);
            id.connect({.queue_pair = pair.number()});
            expect(channel, EventType::connect_response);
            id.move_to(pair, State::ready_to_send);
            const auto remote = peer.hear<RemoteBuffer>();
            peer.barrier();
            id.establish();
            const auto region = MemoryRegion::allocate(id.domain(), 64);
            pair.post(Work::read(region, remote)).check();
            completions.next(patience()).check();
            EXPECT_TRUE(holds(region.as(), 3));
            id.disconnect();
            expect(channel, EventType::disconnected);
        });
}

TEST(Ids, RefusalsSayWhoRefused) {
    in_two_processes(
        [](Channel& peer) {
            Id listener = listening(Id(PortSpace::tcp), peer);
            listener.next_request(patience()).reject("not today");
            listener.next_request(patience());
            listener.close();
            peer.barrier();
            peer.barrier();
        },
        [](Channel& peer) {
            const auto port = peer.hear<std::uint16_t>();
            const auto attempt = [&](const char* words) {
                Id id = resolved(port);
                id.create_queue_pair();
                EXPECT_ERROR(ECONNREFUSED, words, id.connect({}, patience()));
                return said(id.last_event());
            };
            EXPECT_EQ(attempt("the peer rejected"), "not today");
            attempt("the peer rejected");
            peer.barrier();
            attempt("nobody listens");
            peer.barrier();
        });
}

TEST(Ids, StepGoesOnAfterATimeoutAndADeadPeerIsReported) {
    Child server([](Channel& parent) {
        Id listener = listening(Id(PortSpace::tcp), parent);
        Id id = listener.next_request(patience());
        id.create_queue_pair();
        parent.barrier();
        id.accept({}, patience());
        parent.tell('.');
        parent.barrier();
    });
    const auto port = server.channel().hear<std::uint16_t>();
    Child client([&](Channel& parent) {
        Id id = resolved(port);
        id.create_queue_pair();
        EXPECT_ERROR(ETIMEDOUT, "connect to ", id.connect({}, a_while));
        EXPECT_ERROR(EALREADY, "try_finish", id.connect());
        parent.barrier();
        EXPECT_TRUE(id.try_finish(patience()));
        const auto event = id.try_next_event(patience());
        EXPECT_TRUE(event && event->type == EventType::disconnected);
    });
    client.channel().barrier();
    server.channel().barrier();
    server.channel().hear<char>();
    server.kill();
}

TEST(Ids, MisuseIsExplained) {
    in_a_process([] {
        Id fresh(PortSpace::tcp);
        EXPECT_ERROR(EINVAL, "no device yet", fresh.create_queue_pair());
        EXPECT_ERROR(EINVAL, "no device yet", fresh.connect());
        EXPECT_ERROR(EINVAL, "resolve_address", fresh.resolve_route());
        EXPECT_ERROR(EINVAL, "not listening", fresh.next_request());
        EXPECT_ERROR(EINVAL, "port separately", fresh.bind("127.0.0.1:80", 0));
        EXPECT_ERROR(EINVAL, "event-driven", Id(cm::EventChannel::open()).try_finish());
        EXPECT_EQ(fresh.local_address(), SocketAddress());
        fresh.set_type_of_service(32);
        fresh.bind("", 0);
        fresh.listen();
        EXPECT_ERROR(EADDRINUSE, "rdma_bind_addr", Id(PortSpace::tcp).bind("", fresh.local_address().port));
        EXPECT_ERROR(EADDRINUSE, "taken", Id(PortSpace::tcp).bind("127.0.0.1", fresh.local_address().port));
        EXPECT_ERROR(ETIMEDOUT, "next_request", fresh.next_request(a_while));

        Id id = resolved(1);
        EXPECT_ERROR(EINVAL, "no queue pair", id.connect());
        EXPECT_ERROR(EINVAL, "no queue pair", id.queue_pair());
        const ProtectionDomain foreign(Device::open());
        EXPECT_ERROR(EINVAL, "Id::device()", id.create_queue_pair({}, &foreign));
        id.create_queue_pair();
        EXPECT_ERROR(EINVAL, "already", id.create_queue_pair());
        EXPECT_ERROR(EINVAL, "external", id.establish());
        EXPECT_ERROR(EINVAL, "is 57, but this call allows at most 56", id.connect(saying(std::string(57, 'x'))));
        EXPECT_ERROR(EINVAL, "initiator_depth is 254", id.connect({.initiator_depth = 254}));

        const QueuePair taken = std::move(id.queue_pair());
        id.close();
        EXPECT_EQ(taken.state(), State::init);
    });
}

TEST(DatagramIds, FindTheirDestination) {
    in_two_processes(
        [](Channel& peer) {
            Id listener = listening(Id(PortSpace::udp), peer);
            Id id = listener.next_request(patience());
            EXPECT_EQ(said(id.last_event()), "where?");
            EXPECT_EQ(id.create_queue_pair().state(), State::ready_to_send);
            const auto region = MemoryRegion::allocate(id.domain(), 140);
            id.post(Receive(region)).check();
            id.accept(saying("here"));
            EXPECT_EQ(id.receive_completions().next(patience()).check().length(), 140U);
            EXPECT_TRUE(holds(region.as().subspan(40), 4));
            peer.barrier();
        },
        [](Channel& peer) {
            Id id = resolved(peer.hear<std::uint16_t>(), PortSpace::udp);
            id.create_queue_pair();
            id.connect(saying("where?"), patience());
            EXPECT_EQ(said(id.last_event()), "here");
            const AddressHandle destination = id.last_event().destination(id.domain());
            const auto region = MemoryRegion::allocate(id.domain(), 100);
            fill(region.as(), 4);
            id.post(Work::send(region).to(destination)).check();
            id.send_completions().next(patience()).check();
            peer.barrier();
        });
}

constexpr const char* group = "239.1.2.3";

Id member(bool send_only) {
    Id id(PortSpace::udp);
    id.bind(resolved(1).local_address().host, 0);
    id.create_queue_pair();
    id.join_multicast(group, send_only, patience());
    return id;
}

TEST(DatagramIds, JoinAndLeaveGroups) {
    in_a_process([] {
        Id id = member(false);
        EXPECT_EQ(id.last_event().type, EventType::multicast_join);
        EXPECT_EQ(id.last_event().number, 0xffffffU);
        id.leave_multicast(group);
        EXPECT_ERROR(EADDRNOTAVAIL, group, id.leave_multicast(group));
        id.join_multicast(group, false, patience());  // Closing a member must work too.
    });
}

// Soft-RoCE delivers nothing to members on the sender's device.
TEST(SoftwareDatagramIds, OnlyFullMembersGetACopy) {
    in_two_processes(
        [](Channel& peer) {
            use(Backend::software);
            std::array ids{member(false), member(false), member(true), member(false)};
            ids[3].leave_multicast(group);
            const auto region = MemoryRegion::allocate(ids[0].domain(), 40);
            for (Id& id : ids) {
                for (int i = 0; i < 2; ++i) id.post(Receive(region)).check();
            }
            peer.barrier();
            for (int i = 0; i < 2; ++i) EXPECT_EQ(ids.at(i).receive_completions().next(patience()).immediate(), 9U);
            for (const Id& id : ids) EXPECT_FALSE(id.receive_completions().try_next(a_while));
            peer.barrier();
        },
        [](Channel& peer) {
            use(Backend::software);
            Id id = member(true);
            const AddressHandle everyone = id.last_event().destination(id.domain());
            peer.barrier();
            id.post(Work().immediate(9).to(everyone)).check();
            peer.barrier();
        });
}

}  // namespace
}  // namespace anyverbs::test
