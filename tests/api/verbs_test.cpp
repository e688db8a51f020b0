// Standard verbs through the API, on any device.
#include <fcntl.h>

#include <algorithm>
#include <map>
#include <thread>

#include "api/helpers.hpp"

namespace anyverbs::test {
namespace {

void idle(Party& /*host*/) {}

TEST(Values, DescriptorsHaveFixedBytes) {
    const RemoteBuffer buffer{0x0102030405060708, 0x100, 0xaabbccdd};
    EXPECT_EQ(text_of(buffer.serialize()),
              std::string("B\1\0\0\xdd\xcc\xbb\xaa\x08\x07\x06\x05\x04\x03\x02\x01\0\1\0\0\0\0\0\0", 24));
    EXPECT_EQ(RemoteBuffer::parse(buffer.serialize()), buffer);
    const Address address{Transport::dc_target, {1, 2, 3}, 4, 5, 1ULL << 40U, 7, 2048, 9};
    EXPECT_EQ(Address::parse(address.serialize()), address);

    EXPECT_ERROR(EBADMSG, "exactly 24 bytes, and got 40", RemoteBuffer::parse(address.serialize()));
    EXPECT_ERROR(EBADMSG, "did not come from", RemoteBuffer::parse(std::string(24, 'x')));
    auto newer = buffer.serialize();
    newer[1] = std::byte{2};
    EXPECT_ERROR(EBADMSG, "format 2", RemoteBuffer::parse(newer));
}

TEST(Values, SlicesStayInside) {
    const RemoteBuffer buffer{1000, 100, 7};
    EXPECT_EQ(buffer.slice(40), (RemoteBuffer{1040, 60, 7}));
    EXPECT_EQ(buffer.slice(100).length, 0U);
    EXPECT_ERROR(ERANGE, "61 bytes at offset 40", buffer.slice(40, 61));
    EXPECT_ERROR(ERANGE, "offset 101", buffer.slice(101));
    EXPECT_ERROR(ERANGE, "do not fit", buffer.slice(2, UINT64_MAX - 1));
}

TEST(Devices, AreListedAndDescribed) {
    in_a_process([] {
        const Device device = Device::open();
        const std::vector<DeviceInfo> all = devices();
        const auto listed = std::ranges::find(all, device.info().name, &DeviceInfo::name);
        ASSERT_NE(listed, all.end());
        EXPECT_EQ(listed->guid, be64toh(device.attributes().orig_attr.node_guid));
        EXPECT_EQ(listed->software, backend() != Backend::hardware);
        EXPECT_EQ(device.port().state, IBV_PORT_ACTIVE);
        EXPECT_FALSE(device.gids().empty());
        EXPECT_ERROR(ENODEV, device.info().name, Device::open("absent"));
        EXPECT_ERROR(EINVAL, "has no port 9", device.port(9));

        ibv_device_attr raw{};
        ASSERT_EQ(verbs_function<decltype(ibv_query_device)>("ibv_query_device")(device.raw(), &raw), 0);
        EXPECT_EQ(raw.max_qp, device.attributes().orig_attr.max_qp);
        EXPECT_ERROR(EOPNOTSUPP, "no ibv_absent", verbs_function<void()>("ibv_absent"));
    });
}

TEST(Devices, HardwareIsNeitherFakedNorLeftWhileInUse) {
    in_a_process([] {
        use(Backend::automatic);
        Device device = Device::open();
        if (device.info().software) {
            EXPECT_ERROR(ENODEV, "hardware was demanded", use(Backend::hardware));
        } else {
            EXPECT_ERROR(EBUSY, "are open", use(Backend::software));
            device.close();
            use(Backend::software);
        }
        EXPECT_EQ(Device::open().info().name, "any_0");
    });
}

std::size_t open_descriptors() {
    std::size_t count = 0;
    for (int number = 0; number < 256; ++number) count += fcntl(number, F_GETFD) >= 0 ? 1 : 0;
    return count;
}

TEST(Owners, CloseInAnyOrderAndLeaveNothing) {
    in_a_process([] {
        std::mt19937 random(1);
        std::size_t baseline = 0;
        for (int round = 0; round < 20; ++round) {
            Device device = Device::open(chosen_device());
            ProtectionDomain domain(device);
            CompletionChannel channel(device);
            CompletionQueue completions(device, {.channel = &channel});
            SharedReceiveQueue shared(domain);
            QueuePair pair(domain, completions, {.transport = Transport::ud, .shared_receives = &shared});
            AddressHandle handle(domain, pair.address());
            MemoryRegion region = MemoryRegion::allocate(domain, 100);
            std::vector<std::function<void()>> closers{[&] { device.close(); },  [&] { domain.close(); },
                                                       [&] { channel.close(); }, [&] { completions.close(); },
                                                       [&] { shared.close(); },  [&] { pair.close(); },
                                                       [&] { handle.close(); },  [&] { region.close(); }};
            std::ranges::shuffle(closers, random);
            for (const auto& close : closers) {
                close();
                EXPECT_TRUE(!pair || pair.state() == State::ready_to_send);
            }
            if (round == 0) baseline = open_descriptors();
            EXPECT_EQ(open_descriptors(), baseline);
        }
    });
}

TEST(Owners, RefuseUseWhenEmptyAndMixingDevices) {
    in_a_process([] {
        const ProtectionDomain domain(Device::open(chosen_device()));
        CompletionQueue completions(domain.device());
        QueuePair pair(domain, completions);
        const CompletionQueue foreign(Device::open(chosen_device()));
        EXPECT_ERROR(EINVAL, "another opening", QueuePair(domain, foreign));

        pair.close();
        completions.close();
        EXPECT_EQ(pair.post(Work()).error, EBADF);
        EXPECT_EQ(pair.post(Receive()).error, EBADF);
        EXPECT_LT(completions.poll({}), 0);
        EXPECT_ERROR(EBADF, "QueuePair is closed", pair.address());
        EXPECT_ERROR(EBADF, "CompletionQueue is closed", QueuePair(domain, completions));
        EXPECT_ERROR(EBADF, "MemoryRegion is closed", MemoryRegion().slice());
    });
}

TEST(Refusals, NameTheValueAndTheLimit) {
    in_a_process([] {
        const Device device = Device::open(chosen_device());
        const ProtectionDomain domain(device);
        const CompletionQueue completions(device);
        const std::string most = std::to_string(device.attributes().orig_attr.max_qp_wr);
        EXPECT_ERROR(EINVAL, "send_depth is 1000000000, but " + device.info().name + " allows at most " + most,
                     QueuePair(domain, completions, {.send_depth = 1'000'000'000}));
        EXPECT_ERROR(EINVAL, "mtu is 1500", QueuePair(domain, completions, {.mtu = 1500}));
        EXPECT_ERROR(EINVAL, "at least 1", CompletionQueue(device, {.depth = 0}));
        EXPECT_EQ(MemoryRegion::allocate(domain, 0).remote().length, 0U);
        EXPECT_ERROR(ENOMEM, "cannot be mapped", MemoryRegion::allocate(domain, SIZE_MAX));
        EXPECT_ERROR(EFAULT, "not mapped", MemoryRegion(domain, {reinterpret_cast<void*>(4096), 4096}));
        EXPECT_ERROR(EINVAL, "writable", MemoryRegion::read_only(domain, "text", Access::remote_write));
        EXPECT_ERROR(EADDRNOTAVAIL, "index 200", QueuePair(domain, completions, {.path = {.gid_index = 200}}));
        if (!mlx5::is_supported(device)) {
            EXPECT_ERROR(EOPNOTSUPP, "has no DC transport",
                         QueuePair(domain, completions, {.transport = Transport::dc_initiator}));
            EXPECT_ERROR(EOPNOTSUPP, "has no indirect keys", mlx5::IndirectKey(domain, 4));
        }
        EXPECT_ERROR(EOPNOTSUPP, "has no SRD transport", QueuePair(domain, completions, {.transport = Transport::srd}));
    });
}

TEST(Memory, RegionKeepsItsMemoryAlive) {
    in_a_process([] {
        auto memory = std::make_shared<std::vector<int>>(100);
        const std::weak_ptr<void> watch = memory;
        MemoryRegion region(ProtectionDomain(Device::open(chosen_device())), *memory, Access::remote_write, memory);
        memory.reset();
        EXPECT_EQ(region.as<int>().size(), 100U);
        EXPECT_TRUE(has(region.access(), Access::local_write));
        EXPECT_EQ(region.slice(region.as<int>().subspan(10, 5)), region.slice(40, 20));
        EXPECT_FALSE(watch.expired());
        region.close();
        EXPECT_TRUE(watch.expired());
    });
}

TEST(Memory, PoolBuffersNeverOverlapAndOutliveThePool) {
    in_a_process([] {
        MemoryPool pool{ProtectionDomain(Device::open(chosen_device()))};
        std::mt19937 random(2);
        std::map<std::byte*, std::size_t> live;
        for (int step = 0; step < 3000; ++step) {
            if (live.size() > 40 || (!live.empty() && random() % 3 == 0)) {
                const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
                pool.raw()->deallocate(victim->first, victim->second);
                live.erase(victim);
                continue;
            }
            const std::size_t size = 1 + random() % (2U << (random() % 18));
            const std::size_t alignment = 1U << (random() % 13);
            auto* start = static_cast<std::byte*>(pool.raw()->allocate(size, alignment));
            ASSERT_EQ(pool.slice({start, size}).address % std::max<std::size_t>(alignment, 64), 0U);
            const auto after = live.lower_bound(start);
            ASSERT_TRUE(after == live.end() || start + size <= after->first);
            ASSERT_TRUE(after == live.begin() || std::prev(after)->first + std::prev(after)->second <= start);
            live.emplace(start, size);
        }
        for (const auto& [start, size] : live) pool.raw()->deallocate(start, size);

        EXPECT_ERROR(ERANGE, "did not come from the pool", pool.slice("elsewhere"));
        std::pmr::vector<int> values(10, 7, pool.raw());
        pool.close();
        values.resize(100'000, 8);
        EXPECT_EQ(values.front() + values.back(), 15);
    });
}

TEST(Reliable, SendsGatherScatterAndCarryImmediates) {
    between(
        {.send_pieces = 2, .receive_pieces = 2, .inline_size = 32},
        [](Party& host) {
            fill(host.bytes(0, 300), 1);
            const std::array pieces{host.region.slice(0, 100), host.region.slice(100, 200)};
            const Completion sent = host.run(Work::send(pieces).id(5).immediate(0x01020304)).check();
            EXPECT_EQ(std::tuple(sent.id(), sent.opcode()), std::tuple(5U, Opcode::send));
            host.run(Work::send(Slice::unregistered("inlined")).inlined()).check();
            host.run(Work()).check();
        },
        [](Party& host) {
            const std::array pieces{host.region.slice(0, 250), host.region.slice(250, 50)};
            std::array receives{Receive(pieces, 1), Receive(host.region.slice(1000, 50), 2), Receive({}, 3)};
            EXPECT_EQ(host.pair.post(receives).count, 3U);
            const Completion first = host.next().check();
            EXPECT_EQ(std::tuple(first.id(), first.length(), first.immediate()), std::tuple(1U, 300U, 0x01020304U));
            EXPECT_TRUE(holds(host.bytes(0, 300), 1));
            EXPECT_EQ(text_of(host.bytes(1000, host.next().check().length())), "inlined");
            const Completion empty = host.next().check();
            EXPECT_EQ(std::tuple(empty.id(), empty.length(), empty.immediate()), std::tuple(3U, 0U, std::nullopt));
        });
}

TEST(Reliable, WritesReadsAndAtomicsNeedNothingOfTheTarget) {
    between(
        {},
        [](Party& host) {
            fill(host.bytes(0, 20'000), 2);
            host.run(Work::write(host.region.slice(0, 20'000), host.remote.slice(64))).check();
            host.run(Work::read(host.region.slice(30'000, 20'000), host.remote.slice(64))).check();
            EXPECT_TRUE(holds(host.bytes(30'000, 20'000), 2));

            const auto old_value = [&](const Work& work) {
                host.run(work).check();
                return host.region.as<std::uint64_t>()[0];
            };
            EXPECT_EQ(old_value(Work::fetch_add(host.region, host.remote, 5)), 0U);
            EXPECT_EQ(old_value(Work::compare_swap(host.region, host.remote, 4, 8)), 5U);
            EXPECT_EQ(old_value(Work::compare_swap(host.region, host.remote, 5, 9)), 5U);
            EXPECT_EQ(old_value(Work::fetch_add(host.region, host.remote, 0)), 9U);
        },
        idle);
}

TEST(Reliable, BatchStopsAtTheFirstBadRequest) {
    between(
        {},
        [](Party& host) {
            fill(host.bytes(0, 80), 3);
            std::vector<Work> batch;
            for (std::size_t i = 0; i < 10; ++i) {
                batch.push_back(
                    Work::write(host.region.slice(8 * i, 8), host.remote.slice(8 * i)).id(i).signaled(i == 9));
            }
            EXPECT_EQ(host.pair.post(batch).count, 10U);
            EXPECT_EQ(host.next().check().id(), 9U);

            batch[1].signaled();
            batch[2] = Work::write(host.region.slice(0, 9), host.remote.slice(0, 8));
            const Posted posted = host.pair.post(batch);
            EXPECT_EQ(posted.count, 2U);
            EXPECT_ERROR(EMSGSIZE, "shorter", posted.check());
            EXPECT_EQ(host.next().check().id(), 1U);
            EXPECT_ERROR(EINVAL, "immediate", host.pair.post(Work::read({}, host.remote).immediate(1)).check());
            EXPECT_FALSE(host.completions.try_next(a_while));
            host.peer.barrier();
        },
        [](Party& host) {
            host.peer.barrier();
            EXPECT_TRUE(holds(host.bytes(0, 80), 3));
        });
}

TEST(Reliable, FailureIsExplainedAndTheQueuePairCanBeConnectedAgain) {
    const auto reconnect = [](Party& host) {
        host.peer.barrier();
        host.pair.move_to(State::reset);
        host.pair.connect(host.other);
        host.peer.barrier();
    };
    between(
        {},
        [&](Party& host) {
            EXPECT_ERROR(EISCONN, "ready_to_send", host.pair.connect(host.other));
            RemoteBuffer wrong = host.remote;
            wrong.address += wrong.length;
            const Completion failed = host.run(Work::write(host.region.slice(0, 8), wrong).id(77));
            EXPECT_EQ(failed.status(), Status::remote_access_error);
            EXPECT_ERROR(EIO, "with id 77: remote_access_error: ", failed.check());
            EXPECT_ERROR(EIO, backend() == Backend::hardware ? "the peer's region" : "overrun it by 8 bytes",
                         failed.check());
            wait_until([&] { return host.pair.state() == State::error; });
            reconnect(host);
            host.run(Work::write(host.region.slice(0, 8), host.remote)).check();
        },
        reconnect);
}

TEST(States, AreReachedByWayOfThoseBetween) {
    in_a_process([] {
        const ProtectionDomain domain(Device::open(chosen_device()));
        CompletionQueue completions(domain.device());
        QueuePair pair(domain, completions, {.mtu = 512, .retries = 3});
        const QueuePair datagrams(domain, completions, {.transport = Transport::ud});
        EXPECT_EQ(pair.state(), State::init);
        EXPECT_ERROR(ENOTCONN, "Call connect()", pair.move_to(State::ready_to_send));
        EXPECT_ERROR(EINVAL, "the peer is ud", pair.connect(datagrams.address()));
        pair.connect(pair.address());
        const ibv_qp_attr attributes = pair.attributes();
        EXPECT_EQ(std::tuple(attributes.path_mtu, attributes.retry_cnt, attributes.dest_qp_num),
                  std::tuple(IBV_MTU_512, 3, pair.number()));
        for (const State goal :
             {State::init, State::error, State::ready_to_receive, State::reset, State::ready_to_send}) {
            pair.move_to(goal);
            EXPECT_EQ(pair.state(), goal);
        }
        pair.post(Receive({}, 4)).check();
        pair.move_to(State::error);
        EXPECT_EQ(completions.next(patience()).status(), Status::flushed);
    });
}

TEST(Unreliable, ConnectedWriteCarriesAnImmediate) {
    between(
        {.transport = Transport::uc},
        [](Party& host) {
            fill(host.bytes(0, 100), 4);
            host.peer.barrier();
            host.run(Work::write(host.region.slice(0, 100), host.remote).immediate(6)).check();
        },
        [](Party& host) {
            host.pair.post(Receive()).check();
            host.peer.barrier();
            const Completion received = host.next().check();
            EXPECT_EQ(std::tuple(received.opcode(), received.immediate()), std::tuple(Opcode::receive_write, 6U));
            EXPECT_TRUE(holds(host.bytes(0, 100), 4));
        });
}

TEST(Unreliable, DatagramCanBeAnswered) {
    between(
        {.transport = Transport::ud},
        [](Party& host) {
            const AddressHandle peer(host.domain, host.other);
            EXPECT_ERROR(EDESTADDRREQ, "to()", host.pair.post(Work()).check());
            EXPECT_ERROR(EOPNOTSUPP, "only send", host.pair.post(Work::write({}, host.remote).to(peer)).check());
            fill(host.bytes(0, 100), 5);
            host.pair.post(Receive(host.region.slice(1000, 140))).check();
            host.peer.barrier();
            host.pair.post(Work::send(host.region.slice(0, 100)).to(peer).signaled(false)).check();
            EXPECT_EQ(host.next().check().length(), 140U);
            EXPECT_TRUE(holds(host.bytes(1040, 100), 5));
        },
        [](Party& host) {
            host.pair.post(Receive(host.region.slice(0, 140))).check();
            host.peer.barrier();
            const Completion received = host.next().check();
            EXPECT_EQ(received.source(), host.other.number);
            const auto sender = AddressHandle::reply_to(host.domain, received, host.bytes(0, 140), host.other.key);
            host.run(Work::send(host.region.slice(40, 100)).to(sender)).check();
        });
}

TEST(SharedReceives, ServeSeveralQueuePairsAndWarnWhenLow) {
    between(
        {},
        [](Party& host) {
            for (int i = 0; i < 2; ++i) {
                QueuePair pair(host.domain, host.completions);
                pair.connect(host.peer.exchange(pair.address()));
                host.peer.barrier();
                pair.post(Work()).check();
                host.next().check();
            }
        },
        [](Party& host) {
            SharedReceiveQueue shared(host.domain, {.depth = 8});
            std::array receives{Receive({}, 0), Receive({}, 1), Receive({}, 2)};
            shared.post(receives).check();
            shared.arm(2);
            std::array<QueuePair, 2> pairs;
            for (std::uint64_t i = 0; i < 2; ++i) {
                pairs.at(i) = QueuePair(host.domain, host.completions, {.shared_receives = &shared});
                QueuePair& pair = pairs.at(i);
                EXPECT_ERROR(EOPNOTSUPP, "shared receive queue", pair.post(Receive()).check());
                pair.connect(host.peer.exchange(pair.address()));
                host.peer.barrier();
                const Completion received = host.next().check();
                EXPECT_EQ(std::tuple(received.id(), received.queue_pair()), std::tuple(i, pair.number()));
            }
            const DeviceEvent event = host.device.next_event(patience());
            EXPECT_EQ(event.type, IBV_EVENT_SRQ_LIMIT_REACHED);
            EXPECT_EQ(event.object, shared.raw());
        });
}

TEST(Windows, GrantAccessUntilInvalidated) {
    between(
        {},
        [](Party& host) {
            const auto granted = host.peer.hear<RemoteBuffer>();
            fill(host.bytes(0, 100), 6);
            host.run(Work::write(host.region.slice(0, 100), granted)).check();
            host.peer.barrier();
            host.peer.barrier();
            EXPECT_EQ(host.run(Work::write(host.region.slice(0, 100), granted)).status(), Status::remote_access_error);
            host.peer.barrier();
        },
        [](Party& host) {
            const auto region = MemoryRegion::allocate(host.domain, 4096, Access::local_write | Access::bind_windows);
            MemoryWindow window(host.domain);
            EXPECT_ERROR(EINVAL, "bind_windows", window.bind(host.region, 0, 100, Access::remote_write));
            host.run(window.bind(region, 200, 100, Access::remote_write)).check();
            host.peer.tell(window.remote());
            host.peer.barrier();
            EXPECT_TRUE(holds(region.as().subspan(200, 100), 6));
            host.run(Work::invalidate(window.remote().key)).check();
            host.peer.barrier();
            host.peer.barrier();
        });
}

TEST(Waiting, TimesOutSleepsAndWakesEventLoops) {
    between(
        {},
        [](Party& host) {
            for (int i = 0; i < 4; ++i) {
                host.peer.barrier();
                std::this_thread::sleep_for(a_while);
                host.run(Work()).check();
            }
        },
        [](Party& host) {
            for (int i = 0; i < 4; ++i) host.pair.post(Receive()).check();
            EXPECT_ERROR(ETIMEDOUT, "CompletionQueue::next", host.completions.next(a_while));
            host.peer.barrier();
            host.completions.next().check();

            host.completions.arm();
            EXPECT_FALSE(readable_within({}, host.completions.descriptor()));
            host.peer.barrier();
            EXPECT_TRUE(readable_within(patience(), host.completions.descriptor()));
            EXPECT_TRUE(host.completions.try_next());

            std::thread second([&] { host.next().check(); });
            host.peer.barrier();
            host.peer.barrier();
            host.next().check();
            second.join();
        });
}

TEST(Waiting, SharedChannelNamesTheQueue) {
    in_a_process([] {
        const ProtectionDomain domain(Device::open(chosen_device()));
        CompletionChannel channel(domain.device());
        CompletionQueue quiet(domain.device(), {.channel = &channel});
        CompletionQueue busy(domain.device(), {.depth = 4, .channel = &channel});
        busy.resize(100);
        EXPECT_GE(busy.depth(), 100U);
        QueuePair pair(domain, busy);
        pair.connect(pair.address());
        quiet.arm();
        busy.arm();
        EXPECT_EQ(channel.try_next_event(), nullptr);
        pair.post(Work::write({}, {})).check();
        EXPECT_EQ(channel.next_event(patience()), busy.raw());
        EXPECT_TRUE(busy.try_next());
    });
}

}  // namespace
}  // namespace anyverbs::test
