// Lists on EFA's rings.
#include "side.hpp"

namespace anyverbs::test {
namespace {

constexpr QueuePairOptions srd{.transport = Transport::srd,
                               .send_depth = 8,
                               .receive_depth = 8,
                               .send_pieces = 2,
                               .receive_pieces = 2,
                               .inline_size = 32};

Work write(const Side& side, std::uint64_t id) {
    return side.addressed(Work::write(side.region.slice(0, 8), side.other.buffer.slice(8 * id))).id(id);
}

TEST(Efa, CarriesEachKindOfWorkRoundItsRings) {
    constexpr unsigned rounds = 40;
    between(
        srd,
        [](Side& side) {
            for (unsigned round = 1; round <= rounds; ++round) {
                fill(side.bytes(0, 5000), round);
                const std::array halves{side.region.slice(0, 100), side.region.slice(100, 200)};
                EXPECT_EQ(side.run(Work::send(halves).immediate(round).id(round)).check().id(), round);
                side.run(Work::send(side.region.slice(0, 32)).inlined()).check();
                side.run(Work::write(side.region.slice(0, 5000), side.other.buffer.slice(8000)).immediate(7)).check();
                side.run(Work::read(side.region.slice(8000, 5000), side.other.buffer.slice(8000))).check();
                EXPECT_TRUE(holds(side.bytes(8000, 5000), round));
                side.meet();
            }
        },
        [](Side& side) {
            for (unsigned round = 1; round <= rounds; ++round) {
                side.pair.receive(std::array{side.region.slice(0, 50), side.region.slice(50, 250)}, round);
                const Completion first = side.arrival().check();
                EXPECT_TRUE(first.id() == round && first.immediate() == round && first.length() == 300);
                EXPECT_TRUE(holds(side.bytes(0, 300), round));
                side.pair.receive(side.region.slice(1000, 64));
                EXPECT_EQ(side.arrival().check().length(), 32);
                EXPECT_TRUE(holds(side.bytes(1000, 32), round));
                side.pair.receive({});
                const Completion last = side.arrival().check();
                EXPECT_TRUE(last.immediate() == 7 && last.length() == 5000);
                side.meet();
            }
        });
}

TEST(Efa, StartsNothingBeforeItsListFires) {
    alone(srd, [](Side& side) {
        List list;
        list.wait_value(side.flags, 0, Condition::equal, 1).send(side.pair, write(side, 1)).wait(side.pair.sends());
        side.stream.submit(list);
        EXPECT_REFUSED(EBUSY, "another stream", side.pair.post(write(side, 2)));
        EXPECT_FALSE(side.stream.try_synchronize(a_while));
        store_word(side.bytes(0, 8), 99);
        side.flags.store(0, 1);
        side.stream.synchronize(patience());
        EXPECT_EQ(load_word(side.bytes(8, 8)), 99);
    });
}

// The card holds only a batch of entries that have not been rung.
TEST(Efa, WritesAnEntryOnlyJustBeforeItsDoorbell) {
    if (!stream_is("host")) GTEST_SKIP() << "it reads the ring through a kernel's addresses";
    alone(srd, [](Side& side) {
        List list;
        const triggered::KernelList handed = side.stream.hand_over(list.send(side.pair, write(side, 1)));
        const triggered::Operation& first = handed.operations[0];
        ASSERT_EQ(first.kind, triggered::Operation::Kind::write_64);
        if (side.domain.device().info().software) {
            EXPECT_NE(*static_cast<const std::uint64_t*>(first.address), first.value);
        }
        EXPECT_EQ(handed.run(), triggered::Outcome::done);
        side.pair.sends().next(patience()).check();
    });
}

TEST(Efa, ClosesTheGapThatAClearedListLeaves) {
    alone(srd, [](Side& side) {
        store_word(side.bytes(0, 8), 5);
        for (int round = 0; round < 20; ++round) {
            List first;
            List second;
            first.send(side.pair, std::array{write(side, 1), write(side, 2)});
            second.send(side.pair, write(side, 3)).wait(side.pair.sends());
            EXPECT_REFUSED(EINVAL, "work 1 on queue pair", side.stream.submit(second));
            first.clear();
            side.finish(second);
            EXPECT_EQ(side.pair.sends().next(no_wait).check().id(), 3);
        }
        EXPECT_TRUE(untouched(side.bytes(8, 16)));
        EXPECT_EQ(load_word(side.bytes(24, 8)), 5);
    });
}

TEST(Efa, RefusesWhatTheCardLacksAndGoesOnAfterARemoteError) {
    alone(srd, [](Side& side) {
        List list;
        const Slice word = side.region.slice(0, 8);
        EXPECT_REFUSED(EDESTADDRREQ, "destination", list.send(side.pair, Work::send(word)));
        EXPECT_REFUSED(EINVAL, "signalled", list.send(side.pair, write(side, 1).signaled(false)));
        EXPECT_REFUSED(EINVAL, "only a send", list.send(side.pair, write(side, 1).inlined()));
        EXPECT_REFUSED(EINVAL, "EFA has sends",
                       list.send(side.pair, side.addressed(Work::fetch_add(word, side.other.buffer, 1))));
        EXPECT_REFUSED(EINVAL, "1 to 8", list.send(side.pair, std::vector(9, write(side, 1))));
        list.send(side.pair, std::vector(8, write(side, 1)));
        EXPECT_REFUSED(ENOMEM, "send_depth of 8", list.send(side.pair, write(side, 1)));
        list.clear();
        EXPECT_EQ(side.run(Work::write(word, {8, 8, 0x7777})).status(), Status::remote_access_error);
        side.pair.post(write(side, 1));
        side.pair.sends().next(patience()).check();
    });
}

TEST(Efa, CarriesDatagrams) {
    in_a_process([] {
        const ProtectionDomain domain(open_efa());
        const triggered::Memory memory(4 * kib);
        const MemoryRegion region = memory.region(domain);
        triggered::QueuePair pair(domain, {.transport = Transport::ud});
        const AddressHandle self(domain, pair.address());
        pair.receive(region.slice(64, 48));
        List list;
        list.write_value(memory, 0, 9).send(pair, Work::send(region.slice(0, 8)).to(self)).wait(pair.receives());
        list.run(patience());
        EXPECT_EQ(pair.receives().next(no_wait).check().length(), 48);
        EXPECT_EQ(memory.load(104), 9);
    });
}

}  // namespace
}  // namespace anyverbs::test
