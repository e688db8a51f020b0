// DC, indirect keys and SRD, on the software NIC's mlx5 and EFA profiles.
#include <set>

#include "anyverbs/triggered.hpp"
#include "api/helpers.hpp"

namespace anyverbs::test {
namespace {

TEST(SoftwareProfiles, ChooseTheDefaultDevice) {
    in_a_process([] {
        use("MLX5");
        const Device card = Device::open();
        EXPECT_EQ(card.info().name, "mlx5_0");
        EXPECT_TRUE(mlx5::is_supported(card));
        EXPECT_FALSE(efa::is_supported(card));
        EXPECT_NO_THROW(mlx5::capabilities(card));
        EXPECT_ERROR(EOPNOTSUPP, "mlx5_0 has no EFA capabilities", efa::capabilities(card));

        use(Backend::efa);
        const ProtectionDomain domain(Device::open());
        EXPECT_EQ(domain.device().info().name, "efa_0");
        EXPECT_TRUE(efa::capabilities(domain.device()).read);
        EXPECT_ERROR(EOPNOTSUPP, "", QueuePair(domain, CompletionQueue(domain.device())));
        EXPECT_ERROR(EOPNOTSUPP, "no shared receive queues", SharedReceiveQueue(domain));
    });
}

TEST(SoftwareMlx5, InitiatorAlternatesBetweenTargetsAndRecoversFromAWrongKey) {
    between(
        {},
        [](Party& host) {
            QueuePair pair(host.domain, host.completions, {.transport = Transport::dc_initiator, .inline_size = 16});
            const std::array targets{AddressHandle(host.domain, host.peer.hear<Address>()),
                                     AddressHandle(host.domain, host.peer.hear<Address>())};
            fill(host.bytes(0, 100), 1);
            std::array batch{Work::write(host.region.slice(0, 100), host.remote).to(targets[0]),
                             Work::send(Slice::unregistered("one")).inlined().to(targets[1]),
                             Work::read(host.region.slice(200, 100), host.remote).to(targets[1]),
                             Work::fetch_add(host.region.slice(400), host.remote.slice(400), 1).to(targets[0])};
            pair.post(batch).check();
            for (const Opcode opcode : {Opcode::write, Opcode::send, Opcode::read, Opcode::fetch_add}) {
                EXPECT_EQ(host.next().check().opcode(), opcode);
            }
            EXPECT_TRUE(holds(host.bytes(200, 100), 1));
            EXPECT_ERROR(EDESTADDRREQ, "to()", pair.post(Work()).check());

            pair.post(Work().to(targets[0], targets[0].number(), targets[0].key() ^ 1ULL << 40U)).check();
            EXPECT_FALSE(host.next().ok());
            pair.move_to(State::ready_to_send);
            pair.post(Work().immediate(2).to(targets[0])).check();
            host.next().check();
            host.peer.barrier();
        },
        [](Party& host) {
            EXPECT_ERROR(EINVAL, "shared_receives",
                         QueuePair(host.domain, host.completions, {.transport = Transport::dc_target}));
            SharedReceiveQueue shared(host.domain);
            for (int i = 0; i < 2; ++i) shared.post(Receive(host.region.slice(1000, 10))).check();
            std::array<QueuePair, 2> targets;
            for (std::uint64_t i = 0; i < 2; ++i) {
                targets.at(i) =
                    QueuePair(host.domain, host.completions,
                              {.transport = Transport::dc_target, .shared_receives = &shared, .key = i << 50U});
                EXPECT_EQ(targets.at(i).state(), State::ready_to_receive);
                host.peer.tell(targets.at(i).address());
            }
            EXPECT_EQ(text_of(host.bytes(1000, host.next().check().length())), "one");
            EXPECT_EQ(host.next().check().immediate(), 2U);
            host.peer.barrier();
        },
        Backend::mlx5);
}

TEST(SoftwareMlx5, InitiatorsBindAndInvalidateWithNoAddress) {
    in_a_process([] {
        use(Backend::mlx5);
        const ProtectionDomain domain(Device::open());
        CompletionQueue completions(domain.device());
        const auto region = MemoryRegion::allocate(domain, 64, Access::local_write | Access::bind_windows);
        const QueuePair target((XrcDomain(domain.device())));
        QueuePair xrc(domain, completions,
                      {.transport = Transport::xrc_initiator, .mlx5_send_ops = mlx5::SendOps::raw_wqe});
        xrc.connect(target.address());
        QueuePair dc(domain, completions, {.transport = Transport::dc_initiator});
        for (QueuePair* pair : {&xrc, &dc}) {
            MemoryWindow window(domain);
            pair->post(window.bind(region, 0, 64, Access::remote_read)).check();
            EXPECT_EQ(completions.next(patience()).check().opcode(), Opcode::bind);
            pair->post(Work::invalidate(window.remote().key)).check();
            EXPECT_EQ(completions.next(patience()).check().opcode(), Opcode::invalidate);
        }
    });
}

// Device memory stands for a GPU's: the CPU cannot copy to its addresses, as it does for a message inside a completion.
void expect_small_message_on_device(const ProtectionDomain& domain, const std::function<Posted(Receive)>& post,
                                    const std::function<void()>& send, CompletionQueue& completions) {
    const DeviceMemory memory(domain.device(), 64);
    const auto region = MemoryRegion::on_device(domain, memory);
    post(Receive(region)).check();
    send();
    ASSERT_EQ(completions.next(patience()).status(), Status::success);
    std::string text(8, ' ');
    memory.read(0, text);
    EXPECT_EQ(text.substr(0, 5), "small");
}

TEST(SoftwareMlx5, SmallMessagesReachMemoryThatTheCpuCannot) {
    for (const Transport transport : {Transport::rc, Transport::uc, Transport::dc_target}) {
        in_a_process([&] {
            setenv("MLX5_CQE_SIZE", "128", 1);  // Only then has a DC target room for a message.
            use(Backend::mlx5);
            const ProtectionDomain domain(Device::open());
            CompletionQueue sends(domain.device());
            CompletionQueue receives(domain.device());
            SharedReceiveQueue shared(domain);
            const bool is_dc = transport == Transport::dc_target;
            QueuePair sender(domain, sends,
                             {.transport = is_dc ? Transport::dc_initiator : transport, .inline_size = 8});
            QueuePair receiver(domain, receives, {.transport = transport, .shared_receives = &shared});
            const AddressHandle route(domain, receiver.address());
            Work work = Work::send(Slice::unregistered("small")).inlined();
            if (is_dc) {
                work.to(route);
            } else {
                sender.connect(receiver.address());
                receiver.connect(sender.address());
            }
            expect_small_message_on_device(
                domain, [&](Receive receive) { return shared.post(receive); }, [&] { sender.post(work).check(); },
                receives);
        });
    }
}

TEST(SoftwareMlx5, SmallMessagesReachSuchMemoryThroughAnId) {
    const auto play = [](cm::Id& id, Channel& peer) {
        const auto send = [&] {
            peer.barrier();
            id.post(Work::send(Slice::unregistered("small")).inlined()).check();
            id.send_completions().next(patience()).check();
        };
        expect_small_message_on_device(
            id.domain(), [&](Receive receive) { return id.post(receive); }, send, id.receive_completions());
        peer.barrier();
    };
    const auto on_mlx5_alone = [] {
        setenv("ANYVERBS_NIC", "mlx5", 1);
        use(Backend::mlx5);
    };
    in_two_processes(
        [&](Channel& peer) {
            on_mlx5_alone();
            cm::Id listener(cm::PortSpace::tcp);
            listener.bind("", 0);
            listener.listen();
            peer.tell(listener.local_address().port);
            cm::Id id = listener.next_request(patience());
            id.create_queue_pair({.inline_size = 8});
            id.accept({}, patience());
            play(id, peer);
        },
        [&](Channel& peer) {
            on_mlx5_alone();
            cm::Id id(cm::PortSpace::tcp);
            id.resolve_address("", peer.hear<std::uint16_t>(), patience());
            id.resolve_route(patience());
            ASSERT_EQ(id.device().info().name, "mlx5_0");
            id.create_queue_pair({.inline_size = 8});
            id.connect({}, patience());
            play(id, peer);
        });
}

TEST(SoftwareMlx5, WhatTheCpuCannotReadIsNotInlined) {
    in_a_process([] {
        use(Backend::mlx5);
        const ProtectionDomain domain(Device::open());
        CompletionQueue completions(domain.device());
        QueuePair pair(domain, completions, {.inline_size = 64});
        pair.connect(pair.address());
        triggered::QueuePair raw(domain, {.inline_size = 64});
        raw.connect(raw.address());
        AddressTable peers(domain);
        Endpoint endpoint(peers);
        const Peer self = peers.insert(endpoint.address());
        const auto host = MemoryRegion::allocate(domain, 64, Access::remote_write);
        const auto on_device = MemoryRegion::on_device(domain, DeviceMemory(domain.device(), 64));
        mlx5::IndirectKey key(domain, 4);
        const std::array pieces{host.slice()};
        static_cast<void>(key.list(pieces, Access::none));

        for (const Slice& slice : {on_device.slice(8, 8), key.slice(8, 8)}) {
            const Work work = Work::write(slice, host.remote()).inlined();
            EXPECT_ERROR(EFAULT, "Do not inline", pair.post(work).check());
            EXPECT_ERROR(EFAULT, "Do not inline", raw.post(work));
            EXPECT_ERROR(EFAULT, "Do not inline", endpoint.send(self, slice, {.inlined = true}));
        }
        for (const Work& work : {Work(Work::write(on_device, host.remote()).inlined().inlined(false)),
                                 Work(Work::write(host.slice(8, 8), host.remote()).inlined())}) {
            pair.post(work).check();
            completions.next(patience()).check();
        }
    });
}

TEST(SoftwareMlx5, IndirectKeyPresentsScatteredMemory) {
    between(
        {.inline_size = 64,
         .mlx5_flags = mlx5::CreateFlags::disable_scatter_to_cqe,
         .mlx5_send_ops = mlx5::SendOps::list_layout | mlx5::SendOps::interleaved_layout},
        [](Party& host) {
            for (const char* expected : {"xyzabc", "abmdengho"}) {
                const auto remote = host.peer.hear<RemoteBuffer>();
                host.run(Work::read(host.region.slice(0, remote.length), remote)).check();
                EXPECT_EQ(text_of(host.bytes(0, remote.length)), expected);
                host.peer.barrier();
            }
        },
        [](Party& host) {
            std::string letters = "abcdefghijklmnopqrstuvwxyz";
            const MemoryRegion region(host.domain, letters, Access::remote_read);
            mlx5::IndirectKey key(host.domain, 4);
            const std::array pieces{region.slice(23, 3), region.slice(0, 3)};
            EXPECT_EQ(host.run(key.list(pieces, Access::remote_read)).check().opcode(), Opcode::layout);
            host.peer.tell(key.remote());
            host.peer.barrier();

            host.run(Work::invalidate(key.remote().key)).check();
            std::array strides{mlx5::Stride{region.slice(0, 2), 1}, mlx5::Stride{region.slice(12, 1), 0}};
            host.run(key.interleave(strides, 3, Access::remote_read)).check();
            host.peer.tell(key.remote());
            host.peer.barrier();

            strides[0].skip = 65'535;
            EXPECT_ERROR(EINVAL, "at most 65535", key.interleave(strides, 3, Access::none));
            EXPECT_ERROR(EINVAL, "max_entries", key.list(std::vector(100, pieces[0]), Access::none));
            QueuePair plain(host.domain, host.completions);
            EXPECT_ERROR(EOPNOTSUPP, "mlx5_send_ops", plain.post(key.list(pieces, Access::none)).check());
        },
        Backend::mlx5);
}

TEST(SoftwareEfa, SrdSendsReadsAndWritesAndOutlivesAnError) {
    between(
        {.transport = Transport::srd},
        [](Party& host) {
            const AddressHandle peer(host.domain, host.other);
            host.peer.barrier();
            for (std::uint32_t i = 0; i < 20; ++i) host.pair.post(Work().immediate(i).to(peer)).check();
            for (int i = 0; i < 20; ++i) host.next().check();

            fill(host.bytes(0, 20'000), 1);
            RemoteBuffer wrong = host.remote;
            wrong.address += wrong.length;
            EXPECT_EQ(host.run(Work::read(host.region.slice(0, 8), wrong).to(peer)).status(),
                      Status::remote_access_error);
            host.run(Work::write(host.region.slice(0, 20'000), host.remote).to(peer)).check();
            host.run(Work::read(host.region.slice(30'000, 20'000), host.remote).to(peer)).check();
            EXPECT_TRUE(holds(host.bytes(30'000, 20'000), 1));
            EXPECT_ERROR(EOPNOTSUPP, "no atomics",
                         host.pair.post(Work::fetch_add(host.region, host.remote, 1).to(peer)).check());
            host.peer.barrier();
        },
        [](Party& host) {
            const AddressHandle peer(host.domain, host.other);
            for (int i = 0; i < 20; ++i) host.pair.post(Receive(host.region.slice(60'000, 8))).check();
            host.peer.barrier();
            std::set<std::optional<std::uint32_t>> seen;
            for (int i = 0; i < 20; ++i) {
                const Completion received = host.next().check();
                EXPECT_EQ(received.raw().slid, efa::handle_number(peer));
                seen.insert(received.immediate());
            }
            EXPECT_EQ(seen.size(), 20U);
            host.peer.barrier();
        },
        Backend::efa);
}

}  // namespace
}  // namespace anyverbs::test
