// The rings that efadv_query_qp_wqs and efadv_query_cq give out.
#include "efa/rings.hpp"

#include <fcntl.h>

#include <deque>
#include <set>
#include <thread>

#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

using enum RingOperation;

constexpr unsigned of_send = 2;
constexpr unsigned of_receive = 4;
constexpr unsigned with_immediate = 8;
constexpr unsigned of_read = 0x10;
constexpr unsigned of_write = 0x20;

void on_rings(const Plan& plan, const std::function<void(Station&, DirectPath&)>& duty) {
    alone(plan, [&](Station& station) {
        DirectPath rings(station);
        duty(station, rings);
    });
}

TEST(EfaRings, HaveTheSizesOfTheirQueues) {
    for (const bool wide : {false, true}) {
        on_rings({.wide = wide}, [wide](Station& station, DirectPath& rings) {
            EXPECT_EQ(rings.sends.entry_size, wide ? 128 : 64);
            EXPECT_EQ(rings.sends.num_entries, station.capacity.max_send_wr);
            EXPECT_EQ(rings.receives.entry_size, 16);
            EXPECT_GE(rings.receives.num_entries, station.capacity.max_recv_wr * station.capacity.max_recv_sge);
            EXPECT_EQ(rings.receives.max_batch, rings.receives.num_entries);
            EXPECT_EQ(rings.sent.view.num_entries, station.send_cq->cqe);
            EXPECT_EQ(rings.sends.caps, 0);
            EXPECT_EQ(DirectPath(station).sends.buffer, rings.sends.buffer);
        });
    }
}

TEST(EfaRings, CarrySendsBetweenProcessesWithAllTheirFields) {
    between_stations(
        {.second_knows_first = false},
        [](Station& station) {
            DirectPath rings(station);
            fill(station.bytes(0, 300), 1);
            station.barrier();
            const RingEntry done = rings.run(rings.entry(send, 0xbeef)
                                                 .buffer(station.memory.piece(0, 100))
                                                 .buffer(station.memory.piece(100, 200))
                                                 .immediate(0x01020304));
            EXPECT_EQ(done.id(), 0xbeef);
            EXPECT_EQ(done.status(), 0);
            EXPECT_EQ(done.flags(), of_send);
            EXPECT_EQ(done.get(4, 2), station.qp->qp_num);
            rings.run(rings.entry(send).inline_data(station.bytes(0, 32)).immediate(0x01020304));
        },
        [](Station& station) {
            DirectPath rings(station);
            rings.receive({station.memory.piece(0, 50), station.memory.piece(kib, 250)}, 0xcafe);
            station.receive(32, 2 * kib);
            station.barrier();
            std::set<unsigned> lengths;
            for (int count = 0; count != 2; ++count) {
                const RingEntry arrival = rings.received.take();
                lengths.insert(arrival.get(6, 2));
                EXPECT_EQ(arrival.id(), arrival.get(6, 2) == 300 ? 0xcafe : 0);
                EXPECT_EQ(arrival.flags(), of_receive | with_immediate);
                EXPECT_EQ(arrival.get(8, 2), unknown_sender);
                EXPECT_EQ(arrival.get(10, 2), station.peer.address.qp_number);
                EXPECT_EQ(arrival.get(12, 4), 0x01020304);
                EXPECT_EQ(arrival.get(24, 8), station.peer.address.gid.global.interface_id);
            }
            EXPECT_EQ(lengths, std::set<unsigned>({32, 300}));
            EXPECT_TRUE(holds(station.bytes(kib, 250), 1, 50));
            EXPECT_TRUE(holds(station.bytes(2 * kib, 32), 1));
        });
}

// libfabric closes an endpoint without waiting for what it has injected.
TEST(EfaRings, ADoorbellIsHeardBeforeItsQueuePairIsDestroyed) {
    between_stations(
        {},
        [](Station& station) {
            DirectPath rings(station);
            station.barrier();
            std::this_thread::sleep_for(std::chrono::milliseconds(50));  // The NIC thread comes to rest.
            rings.write(rings.entry(send).inline_data(station.bytes(0, 8)));
            rings.ring();
            station.qp.reset();
        },
        [](Station& station) {
            DirectPath rings(station);
            rings.receive({station.memory.piece(0, 8)}, 7);
            station.barrier();
            EXPECT_EQ(rings.received.take().id(), 7);
        });
}

TEST(EfaRings, CarryReadsAndWrites) {
    on_rings({.bytes = mib}, [](Station& station, DirectPath& rings) {
        constexpr std::uint32_t length = 100 * kib;
        const Remote far = station.peer.memory + 256 * kib;
        fill(station.bytes(0, length), 2);
        rings.receive({station.memory.piece(0, 8)}, 7);
        EXPECT_EQ(rings.run(rings.entry(write).remote(far, length).buffer(station.memory.piece(0, length)).immediate(9))
                      .flags(),
                  of_send | of_write);
        const RingEntry arrival = rings.received.take();
        EXPECT_EQ(arrival.flags(), of_receive | with_immediate | of_write);
        EXPECT_EQ(arrival.get(16, 2) << 16U | arrival.get(6, 2), length);
        EXPECT_EQ(arrival.get(8, 2), number_of(station.ah.get()));
        EXPECT_EQ(
            rings.run(rings.entry(read).remote(far, length).buffer(station.memory.piece(512 * kib, length))).flags(),
            of_send | of_read);
        EXPECT_TRUE(holds(station.bytes(512 * kib, length), 2));
    });
}

TEST(EfaRings, KeepTheirPhasesAndCountsAsTheyWrap) {
    on_rings({.depth = 1024}, [](Station& station, DirectPath& rings) {
        constexpr unsigned burst = 1000;
        const RingEntry message = rings.entry(send).inline_data(station.bytes(0, 8));
        for (unsigned first = 0; first < 70'000; first += burst) {
            for (unsigned id = 0; id != burst; ++id) {
                rings.receive({station.memory.piece(64, 8)}, id);
                rings.write(RingEntry(message).set(0, 2, id));
            }
            rings.ring();
            unsigned ids = 0;
            for (unsigned count = 0; count != burst; ++count) {
                const RingEntry done = rings.sent.take();
                ASSERT_EQ(done.status(), 0);
                ids += done.id() + rings.received.take().id();
            }
            ASSERT_EQ(ids, burst * (burst - 1));
        }
    });
}

TEST(EfaRings, FindEveryKeyByItsLow24BitsButNoStaleOne) {
    on_rings({}, [](Station& station, DirectPath& rings) {
        std::vector<Owned<ibv_mr>> regions;
        std::set<std::uint32_t> keys;
        while (regions.size() != 66'000) {
            regions.push_back(station.device.enrol(station.bytes(0, 8), 0));
            ASSERT_TRUE(keys.insert(regions.back()->lkey & 0xffffffU).second);
        }
        const RingEntry entry =
            rings.entry(write).remote(station.peer.memory + 64, 8).buffer(piece_of(regions.back().get(), 0, 8));
        EXPECT_EQ(rings.run(entry).status(), 0);
        regions.pop_back();
        EXPECT_EQ(rings.run(entry).status(), static_cast<unsigned>(Fault::bad_local_key));
    });
}

TEST(EfaRings, AMalformedEntryFailsAndFlushesTheRest) {
    using Damage = std::function<void(RingEntry&)>;
    const std::vector<std::pair<unsigned, Damage>> cases{
        {3, [](RingEntry& entry) { entry.bytes[3] ^= 1U; }},
        {3, [](RingEntry& entry) { entry.set(2, 1, 0); }},
        {3, [](RingEntry& entry) { entry.set(2, 1, 0x87); }},
        {3, [](RingEntry& entry) { entry.set(6, 2, 2); }},
        {3, [](RingEntry& entry) { entry.set(2, 1, 0xa2); }},
        {3, [](RingEntry& entry) { entry.set(2, 1, 0xa0).set(6, 2, 33); }},
        {4, [](RingEntry& entry) { entry.set(12, 2, 0x1234); }},
        {6, [](RingEntry& entry) { entry.set(32, 4, 9); }},
    };
    for (const auto& [status, damage] : cases) {
        on_rings({}, [status = status, &damage = damage](Station& station, DirectPath& rings) {
            const RingEntry good =
                rings.entry(write, 5).remote(station.peer.memory + 64, 8).buffer(station.memory.piece(0, 8));
            RingEntry bad = good;
            damage(bad);
            const RingEntry failure = rings.run(bad);
            EXPECT_EQ(failure.status(), status);
            EXPECT_EQ(failure.id(), 5);
            EXPECT_EQ(rings.run(good).status(), static_cast<unsigned>(Fault::flushed));
        });
    }
}

TEST(EfaRings, ADoorbellPastTheEndOfTheRingFails) {
    on_rings({}, [](Station&, DirectPath& rings) {
        rings.sends_posted = rings.sends.num_entries + 1;
        rings.ring();
        EXPECT_EQ(rings.sent.take().status(), 3);
    });
}

TEST(EfaRings, ErrorFlushesReceivesAndResetStartsAgain) {
    on_rings({}, [](Station& station, DirectPath& rings) {
        for (int life = 0; life != 2; ++life) {
            rings.receive({station.memory.piece(0, 8)}, 1);
            rings.receive({station.memory.piece(8, 8), station.memory.piece(16, 8)}, 2);
            EXPECT_EQ(rings.run(rings.entry(send)).status(), 0);
            EXPECT_EQ(rings.received.take().id(), 1);
            must(move_to(station.qp.get(), IBV_QPS_ERR));
            const RingEntry flushed = rings.received.take();
            EXPECT_EQ(flushed.id(), 2);
            EXPECT_EQ(flushed.status(), static_cast<unsigned>(Fault::flushed));
            must(move_to(station.qp.get(), IBV_QPS_RESET));
            rings.sends_posted = rings.receives_posted = 0;
            station.bring_up();
        }
    });
}

void notify_of_sends(Station& station, const Device& device, ibv_comp_channel* channel) {
    station.qp.reset();
    station.send_cq = device.create_cq(64, channel);
    station.qp = own(SrdBlueprint({}, device.pd.get(), station.send_cq.get(), station.receive_cq()).create());
    station.bring_up();
    station.learn(station.card());
}

TEST(EfaRings, ARequestToArmIsAnsweredEvenIfAPollOverwritesIt) {
    in_a_process([] {
        const Device device;
        const auto channel = own(ibv_create_comp_channel(device.context.get()));
        Station station(device);
        notify_of_sends(station, device, channel.get());
        DirectPath rings(station);
        const RingEntry entry =
            rings.entry(write).remote(station.peer.memory + 64, 8).buffer(station.memory.piece(0, 8));
        rings.sent.ring(true);
        EXPECT_FALSE(readable_within(a_while, channel->fd));
        rings.run(entry);
        EXPECT_EQ(next_notified(channel.get()), station.send_cq.get());
        ++rings.sent.events;

        rings.write(entry);
        rings.ring();
        wait_until([&] { return rings.sent.ready(); });
        rings.sent.ring(true);
        rings.sent.take();
        rings.sent.ring(false);
        EXPECT_EQ(next_notified(channel.get()), station.send_cq.get());
    });
}

// The kernel's file gives the address of a queue for each event.
ibv_cq* read_event(const ibv_comp_channel& channel) {
    ibv_cq* queue = nullptr;
    return ::read(channel.fd, static_cast<void*>(&queue), sizeof(void*)) == sizeof(void*) ? queue : nullptr;
}

TEST(EfaChannels, GiveEachEventOnceToReadAndToTheLibrary) {
    // Destroying a queue would wait, or complain, if its counts of events and acknowledgements differed.
    const std::string said = stderr_of([] {
        const Device device;
        const auto channel = own(ibv_create_comp_channel(device.context.get()));
        std::deque<Station> stations;
        for (int count = 0; count < 2; ++count) notify_of_sends(stations.emplace_back(device), device, channel.get());
        const auto raise = [](Station& station) {
            must(ibv_req_notify_cq(station.send_cq.get(), 0));
            station.run(station.work(IBV_WR_RDMA_WRITE));
        };
        ibv_cq* first = stations[0].send_cq.get();
        ibv_cq* second = stations[1].send_cq.get();
        fcntl(channel->fd, F_SETFL, O_NONBLOCK);

        constexpr unsigned rounds = 700;  // More than are in the pipe at once.
        for (unsigned round = 0; round < rounds; ++round)
            for (Station& station : stations) raise(station);
        for (unsigned round = 0; round < rounds; ++round) {
            ASSERT_EQ(read_event(*channel), first);
            ASSERT_EQ(next_notified(channel.get()), second);
        }
        EXPECT_EQ(read_event(*channel), nullptr);
        EXPECT_EQ(errno, EAGAIN);

        raise(stations[0]);
        raise(stations[0]);
        raise(stations[1]);
        EXPECT_EQ(read_event(*channel), first);
        ibv_ack_cq_events(first, rounds + 1);
        stations.pop_front();
        EXPECT_EQ(next_notified(channel.get()), second);
        EXPECT_EQ(read_event(*channel), nullptr);
    });
    EXPECT_EQ(said, "");
}

TEST(EfaChannels, HalfAReadTakesAWholeEvent) {
    const std::string said = stderr_of([] {
        const Device device;
        const auto channel = own(ibv_create_comp_channel(device.context.get()));
        Station station(device);
        notify_of_sends(station, device, channel.get());
        for (int event = 0; event < 2; ++event) {
            must(ibv_req_notify_cq(station.send_cq.get(), 0));
            station.run(station.work(IBV_WR_RDMA_WRITE));
        }
        std::uint32_t half = 0;
        EXPECT_EQ(::read(channel->fd, &half, sizeof half), sizeof half);
        EXPECT_EQ(next_notified(channel.get()), station.send_cq.get());
        ibv_ack_cq_events(station.send_cq.get(), 1);
    });
    EXPECT_GE(count_in(said, "Read 8 bytes at a time"), 1U);
}

TEST(EfaRings, TheSameRequestToArmCountsEachTime) {
    in_a_process([] {
        const Device device;
        const auto channel = own(ibv_create_comp_channel(device.context.get()));
        Station station(device);
        notify_of_sends(station, device, channel.get());
        DirectPath rings(station);
        rings.write(rings.entry(write).remote(station.peer.memory + 64, 8).buffer(station.memory.piece(0, 8)));
        rings.ring();
        for (int round = 0; round < 3; ++round) {
            rings.sent.ring(true);
            EXPECT_EQ(next_notified(channel.get()), station.send_cq.get());
        }
    });
}

TEST(EfaRings, MoreReceivesThanTheRingHoldsAreExplained) {
    const std::string said = stderr_of([] {
        const Device device;
        Station station(device);
        station.learn(station.card());
        DirectPath rings(station);
        for (std::uint32_t i = 0; i <= rings.receives.num_entries; ++i) rings.receive({station.memory.piece(64, 8)});
        rings.run(rings.entry(RingOperation::send).buffer(station.memory.piece(0, 8)));
    });
    EXPECT_GE(count_in(said, "have been written over"), 1U);
}

TEST(EfaWideEntries, HoldEightyBytesOfASendOrAWrite) {
    on_rings({.wide = true}, [](Station& station, DirectPath& rings) {
        fill(station.bytes(0, 80), 3);
        rings.receive({station.memory.piece(kib, 80)});
        EXPECT_EQ(rings.run(rings.entry(send).inline_data(station.bytes(0, 80))).status(), 0);
        rings.received.take();
        EXPECT_EQ(
            rings.run(rings.entry(write).remote(station.peer.memory + 2 * kib, 80).inline_data(station.bytes(0, 80)))
                .status(),
            0);
        EXPECT_TRUE(holds(station.bytes(kib, 80), 3));
        EXPECT_TRUE(holds(station.bytes(2 * kib, 80), 3));
    });
}

TEST(EfaWideEntries, LetTheLibraryWriteInlineAndHalveTheDepth) {
    alone({.wide = true}, [](Station& station) {
        fill(station.bytes(0, 80), 4);
        station.run(station.work(IBV_WR_RDMA_WRITE, 80).to(station.peer.memory + kib).flag(IBV_SEND_INLINE));
        EXPECT_TRUE(holds(station.bytes(kib, 80), 4));
        SrdBlueprint deep({.wide = true}, station.device.pd.get(), station.send_cq.get(), station.receive_cq());
        deep.common.cap.max_send_wr = 2049;
        EXPECT_EQ(refusal(deep.create()), EINVAL);
        const std::array<std::uint32_t, 6> question{0, 0, 1, 1, 1, 0};
        EXPECT_EQ(newer::call("efadv_get_max_sq_depth", "EFA_1.5", station.device.context.get(), question.data(),
                              std::uint32_t{sizeof question}),
                  2048);
    });
}

}  // namespace
}  // namespace anyverbs::test
