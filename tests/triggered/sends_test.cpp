// Preparing and firing sends, on each transport.
#include <cstring>
#include <thread>

#include "rings.hpp"

namespace anyverbs::test {
namespace {

INSTANTIATE_TEST_SUITE_P(, EachTransport,
                         testing::Values(Transport::rc, Transport::uc, Transport::ud, Transport::xrc_initiator,
                                         Transport::dc_initiator),
                         [](const auto& given) { return std::to_string(static_cast<int>(given.param)); });

TEST_P(EachTransport, NothingGoesUntilFiredAndThenTheLatestBytesAreInPlace) {
    const auto sizes = {1U, 32U, 33U};
    between(
        {.transport = GetParam(), .inline_size = 64},
        [&](Side& side) {
            for (const unsigned size : sizes) {
                fill(side.bytes(0, size), 1);
                List list;
                list.wait_value(side.flags, 0, Condition::equal, size);
                list.send(side.pair, side.addressed(Work::send(side.region.slice(0, size)))).wait(side.pair.sends());
                side.meet();
                side.meet();
                side.stream.submit(list);
                side.meet();
                side.meet();
                fill(side.bytes(0, size), size + 1);
                side.flags.store(0, size);
                side.stream.synchronize(patience());
                EXPECT_EQ(side.pair.sends().retire(), 1);
            }
        },
        [&](Side& side) {
            for (const unsigned size : sizes) {
                side.pair.receive(side.region.slice(0, 100), size);
                side.stream.submit(List().wait(side.pair.receives()));
                for (int stage = 0; stage < 2; ++stage) {
                    side.meet();
                    EXPECT_FALSE(side.stream.try_synchronize(a_while / 2));
                    side.meet();
                }
                side.stream.synchronize(patience());
                EXPECT_TRUE(holds(side.bytes(side.header(), size), size + 1));
                const Completion completion = side.pair.receives().next(no_wait).check();
                EXPECT_EQ(completion.id(), size);
                EXPECT_EQ(completion.length(), side.header() + size);
            }
        });
}

TEST_P(EachTransport, HasItsOperations) {
    const Transport transport = GetParam();
    const bool writes = transport != Transport::ud;
    const bool reads = writes && transport != Transport::uc;
    between(
        {.transport = transport, .send_pieces = 2, .receive_pieces = 2, .inline_size = 100},
        [&](Side& side) {
            const RemoteBuffer far = side.other.buffer.slice(1000);
            const Slice old = side.region.slice(512, 8);
            fill(side.bytes(0, 100), 5);
            side.meet();
            const std::array halves{side.region.slice(0, 30), side.region.slice(30, 70)};
            EXPECT_EQ(side.run(Work::send(halves).id(1).immediate(11).solicited()).check().opcode(), Opcode::send);
            EXPECT_EQ(side.run(Work::send(halves).id(2).inlined().fenced()).check().id(), 2);
            side.run(Work()).check();
            if (!writes) {
                EXPECT_REFUSED(EINVAL, "has no write", side.run(Work::write(old, far)));
                EXPECT_REFUSED(EDESTADDRREQ, "destination", List().send(side.pair, Work()));
                return;
            }
            EXPECT_EQ(side.run(Work::write(halves, far)).check().opcode(), Opcode::write);
            side.run(Work::write(halves, far.slice(100)).immediate(12).inlined()).check();

            MemoryWindow window(side.domain);
            EXPECT_EQ(side.run(window.bind(side.region, 0, 64, Access::remote_write)).check().opcode(), Opcode::bind);
            EXPECT_EQ(side.run(Work::invalidate(window.remote().key)).check().opcode(), Opcode::invalidate);
            if (!reads) {
                EXPECT_REFUSED(EINVAL, "has no read", side.run(Work::read(old, far)));
                return;
            }
            EXPECT_EQ(side.run(Work::read(side.region.slice(200, 32), far)).check().length(), 32);
            EXPECT_TRUE(holds(side.bytes(200, 32), 5));
            EXPECT_EQ(side.run(Work::fetch_add(old, far.slice(400), 7)).check().opcode(), Opcode::fetch_add);
            EXPECT_EQ(side.run(Work::compare_swap(old, far.slice(400), 7, 9)).check().length(), 8);
            EXPECT_EQ(load_word(side.bytes(512, 8)), 7);
            side.run(Work::fetch_add(old, far.slice(400), 0)).check();
            EXPECT_EQ(load_word(side.bytes(512, 8)), 9);
        },
        [&](Side& side) {
            for (unsigned id = 0; id < 4; ++id) {
                side.pair.receive(std::array{side.region.slice(200 * id, 50), side.region.slice(200 * id + 50, 90)},
                                  id);
            }
            side.meet();
            const Completion first = side.arrival().check();
            EXPECT_EQ(first.immediate(), 11);
            EXPECT_EQ(first.opcode(), Opcode::receive);
            if (!writes) {
                EXPECT_EQ(first.source(), side.other.address.number);
            }
            EXPECT_EQ(side.arrival().check().immediate(), std::nullopt);
            EXPECT_TRUE(holds(side.bytes(side.header(), 100), 5));
            EXPECT_TRUE(holds(side.bytes(200 + side.header(), 100), 5));
            EXPECT_EQ(side.arrival().check().length(), side.header());
            if (!writes) return;
            const Completion last = side.arrival().check();
            EXPECT_EQ(std::tuple(last.id(), last.opcode(), last.immediate()), std::tuple(3, Opcode::receive_write, 12));
            EXPECT_TRUE(holds(side.bytes(1000, 100), 5));
            EXPECT_TRUE(holds(side.bytes(1100, 100), 5));
        });
}

TEST_P(EachTransport, ReceivesKeepTheirIdsForManyLaps) {
    constexpr unsigned depth = 3;
    between(
        {.transport = GetParam(), .receive_depth = depth},
        [](Side& side) {
            for (unsigned id = 0; id < 7 * depth; ++id) {
                if (id % depth == 0) side.meet();
                side.run(Work().immediate(id)).check();
            }
        },
        [](Side& side) {
            for (unsigned id = 0; id < 7 * depth; id += depth) {
                for (unsigned i = 0; i < depth; ++i) side.pair.receive(side.region.slice(0, 40), id + i);
                EXPECT_REFUSED(ENOMEM, "receive_depth of 3", side.pair.receive({}));
                side.meet();
                for (unsigned i = 0; i < depth; ++i) {
                    const Completion completion = side.arrival().check();
                    EXPECT_EQ(std::pair(completion.id(), *completion.immediate()), std::pair(id + i + 0UL, id + i));
                }
            }
        });
}

TEST(Windows, AreBoundAndRevokedByASend) {
    between(
        {},
        [](Side& side) {
            MemoryWindow window(side.domain);
            side.pair.receive({});
            side.run(window.bind(side.region, 64, 16, Access::remote_write)).check();
            side.peer->tell(window.remote());
            EXPECT_EQ(side.arrival().check().invalidated_key(), window.remote().key);
            EXPECT_TRUE(holds(side.bytes(64, 16), 3));
            side.meet();
        },
        [](Side& side) {
            const auto granted = side.peer->hear<RemoteBuffer>();
            fill(side.bytes(0, 16), 3);
            side.run(Work::write(side.region.slice(0, 16), granted)).check();
            side.run(Work().invalidating(granted.key)).check();
            EXPECT_EQ(side.run(Work::write(side.region.slice(0, 16), granted)).status(), Status::remote_access_error);
            side.meet();
        });
}

TEST(Sends, InlinedBytesAreThoseOfThePrepare) {
    alone({.inline_size = 8}, [](Side& side) {
        fill(side.bytes(0, 8), 1);
        List list;
        list.send(side.pair, Work::write(side.region.slice(0, 8), side.other.buffer.slice(64)).inlined());
        fill(side.bytes(0, 8), 2);
        side.finish(list.wait(side.pair.sends()));
        EXPECT_TRUE(holds(side.bytes(64, 8), 1));
    });
}

TEST(Preparing, ThatFailsLeavesTheQueueUsable) {
    alone({.send_depth = 4, .inline_size = 16}, [](Side& side) {
        const Slice local = side.region.slice(0, 8);
        const auto write = [&](unsigned at) { return Work::write(local, side.other.buffer.slice(64 * at)).id(at); };
        const auto after_one = [&](const Work& bad) { return std::array{write(9), bad}; };
        const std::array two{local, local};
        fill(side.bytes(0, 8), 1);
        List list;
        list.send(side.pair, write(1));
        EXPECT_REFUSED(ENOMEM, "request 3 of the chain", list.send(side.pair, std::vector(4, write(9))));
        EXPECT_REFUSED(EINVAL, "inline_size is", list.send(side.pair, after_one(Work::send(side.region).inlined())));
        EXPECT_REFUSED(EINVAL, "cannot be inlined",
                       list.send(side.pair, after_one(Work::read(local, there).inlined())));
        EXPECT_REFUSED(EINVAL, "send_pieces is 1", list.send(side.pair, after_one(Work::send(two))));
        EXPECT_REFUSED(EINVAL, "immediate", list.send(side.pair, after_one(Work::read(local, there).immediate(1))));
        EXPECT_REFUSED(EMSGSIZE, "shorter", list.send(side.pair, after_one(Work::write(side.region, there))));
        EXPECT_REFUSED(EMSGSIZE, "2 GiB", list.send(side.pair, Work::send(Slice{8, 1U << 31, 0})));
        EXPECT_REFUSED(EISCONN, "to()",
                       list.send(side.pair, Work().to(AddressHandle(side.domain, side.other.address))));
        EXPECT_REFUSED(EINVAL, "at least one", list.send(side.pair, std::span<const Work>()));
        EXPECT_EQ(list.operations().size(), 3);

        side.finish(list.send(side.pair, std::array{write(2), write(3), write(4)}));
        EXPECT_REFUSED(ENOMEM, "send_depth of 4", list.send(side.pair, write(9)));
        for (unsigned id = 1; id <= 4; ++id) {
            EXPECT_EQ(side.pair.sends().next(patience()).check().id(), id);
            EXPECT_TRUE(holds(side.bytes(64 * id, 8), 1));
        }
        EXPECT_TRUE(untouched(side.bytes(64 * 9, 8)));
        for (int i = 0; i <= side.pair.sends().raw()->cqe; ++i) list.wait(side.pair.sends());
        EXPECT_REFUSED(ENOMEM, "are claimed", list.wait(side.pair.sends()));
    });
}

TEST(Firing, OutOfOrderIsRefusedAndClearedWorkNeverHappens) {
    alone({.send_depth = 4}, [](Side& side) {
        fill(side.bytes(0, 8), 1);
        const auto write = [&](unsigned at) {
            return Work::write(side.region.slice(0, 8), side.other.buffer.slice(64 * at)).id(at);
        };
        for (int i = 0; i < 10; ++i) List().send(side.pair, std::vector(4, write(9))).wait(side.pair.sends());
        std::array<List, 3> lists;
        for (unsigned i = 0; i < 3; ++i) lists[i].send(side.pair, write(i + 1));
        EXPECT_REFUSED(EINVAL, "work 1 on", side.stream.submit(lists[1]));
        EXPECT_REFUSED(EINVAL, "order prepared", lists[2].run());
        EXPECT_REFUSED(EINVAL, "order prepared", side.stream.hand_over(lists[2]));
        EXPECT_REFUSED(EINVAL, "order prepared", side.pair.post(write(9)));

        lists[1].clear();
        side.stream.submit(List().wait_value(side.flags, 0, Condition::equal, 1));
        side.stream.submit(lists[0]);
        EXPECT_REFUSED(EBUSY, "another stream", make_stream().submit(lists[2]));
        side.flags.store(0, 1);
        side.stream.synchronize(patience());
        lists[2].wait(side.pair.sends()).wait(side.pair.sends()).run(patience());
        EXPECT_EQ(side.pair.sends().next(no_wait).check().id(), 1);
        EXPECT_EQ(side.pair.sends().next(no_wait).check().id(), 3);
        EXPECT_TRUE(untouched(side.bytes(64 * 2, 8)) && untouched(side.bytes(64 * 9, 8)));
    });
}

TEST(Firing, RoundTripsCarryWhatTheKernelsMade) {
    constexpr unsigned batch = 20;
    const auto play = [](bool leads) {
        return [leads](Side& side) {
            unsigned wrong = 0;
            unsigned heard = leads ? 1 : 0;
            const auto listen = [&] {
                side.stream.submit(List().wait(side.pair.receives()));
                side.stream.launch(
                    [&] { wrong += holds(side.bytes(64, 24), std::exchange(heard, heard + 2)) ? 0 : 1; });
            };
            for (unsigned n = 0; n < 10 * batch; ++n) {
                side.pair.receive(side.region.slice(64, 24));
                if (!leads) listen();
                side.stream.launch([&, n] { fill(side.bytes(0, 24), 2 * n + (leads ? 0 : 1)); });
                side.stream.submit(
                    List().send(side.pair, Work::send(side.region.slice(0, 24))).wait(side.pair.sends()));
                if (leads) listen();
                if (n % batch != batch - 1) continue;
                side.stream.synchronize(patience());
                EXPECT_EQ(side.pair.sends().retire() + side.pair.receives().retire(), 2 * batch);
            }
            EXPECT_EQ(std::pair(wrong, heard / 2), std::pair(0U, 10 * batch));
        };
    };
    between({.send_depth = batch, .receive_depth = batch}, play(true), play(false));
}

TEST(QueuePairs, SayWhatTheyCannotDo) {
    alone({.transport = Transport::uc}, [](Side& side) {
        EXPECT_REFUSED(EINVAL, "no send with invalidation", List().send(side.pair, Work().invalidating(1)));
    });
    alone({}, [](Side& side) {
        using triggered::QueuePair;
        QueuePair fresh(side.domain);
        EXPECT_REFUSED(ENOTCONN, "connect()", fresh.post(Work()));
        EXPECT_REFUSED(ENOTCONN, "connect()", fresh.post(Work::send(here)));
        EXPECT_REFUSED(EISCONN, "Call reset()", side.pair.connect(side.other.address));
        EXPECT_REFUSED(EINVAL, "receive_pieces is 1", fresh.receive(std::array{here, here}));
        EXPECT_REFUSED(EINVAL, "send_depth", QueuePair(side.domain, {.send_depth = 1U << 30}));
        EXPECT_REFUSED(EINVAL, "scatter",
                       QueuePair(side.domain, {.mlx5_flags = mlx5::CreateFlags::allow_scatter_to_cqe}));
        EXPECT_REFUSED(EINVAL, "XrcDomain", QueuePair(side.domain, {.transport = Transport::xrc_target}));
        EXPECT_REFUSED(EOPNOTSUPP, "no send queue",
                       QueuePair(side.domain, {.transport = Transport::dc_target}).post(Work()));
        EXPECT_REFUSED(EOPNOTSUPP, "no receive",
                       QueuePair(side.domain, {.transport = Transport::dc_initiator}).receive({}));
        setenv("MLX5_SRQ_SIGNATURE", "1", 1);
        EXPECT_REFUSED(EOPNOTSUPP, "MLX5_SRQ_SIGNATURE", QueuePair(side.domain, {.transport = Transport::dc_target}));
        fresh.close();
        EXPECT_REFUSED(EBADF, "closed", List().send(fresh, Work()));
        if (!side.domain.device().info().software) return;
        EXPECT_REFUSED(EOPNOTSUPP, "needs an mlx5 device", QueuePair(ProtectionDomain(Device::open("any_0"))));
    });
}

}  // namespace
}  // namespace anyverbs::test
