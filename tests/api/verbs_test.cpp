// Standard verbs through the API, on any device.
#include <fcntl.h>

#include "api/helpers.hpp"

namespace anyverbs::test {
namespace {

void idle(Party& /*host*/) {}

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

}  // namespace
}  // namespace anyverbs::test
