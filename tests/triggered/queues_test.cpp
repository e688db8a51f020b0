// Preparing and firing sends and waits, what they write into the rings, and the completions that come back.
#include <infiniband/mlx5dv.h>

#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "side.hpp"

namespace anyverbs::test {
namespace {

using triggered::Operation;

struct Rings {
    explicit Rings(const triggered::QueuePair& owner) {
        mlx5dv_obj object{.qp = {owner.raw(), &pair}, .cq = {owner.sends().raw(), &completions}};
        must(verbs_function<decltype(mlx5dv_init_obj)>("mlx5dv_init_obj")(&object, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
    }
    // By its index in 16-byte units.
    template <class Segment>
    [[nodiscard]] const Segment& at(std::size_t unit) const {
        return *reinterpret_cast<const Segment*>(static_cast<const char*>(pair.sq.buf) + 16 * unit);
    }

    mlx5dv_qp pair{};
    mlx5dv_cq completions{};
};

class EachTransport : public testing::TestWithParam<Transport> {};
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

TEST(Lists, AreThreeAndTwoOperationsThatPlainCodeCanCarryOut) {
    const auto sender = [](Side& side) {
        const Rings rings(side.pair);
        fill(side.bytes(0, 100), 9);
        for (std::uint32_t n = 0; n < 2 * rings.completions.cqe_cnt; ++n) {
            const Work write = Work::write(side.region.slice(0, 100), side.other.buffer);
            const std::array chain{Work(write).signaled(false), Work(write).id(n)};
            List list;
            const auto steps = list.send(side.pair, chain).wait(side.pair.sends()).operations();
            ASSERT_EQ(steps.size(), 5);
            const auto is = [](const Operation& step, Operation::Kind kind, const void* address, std::uint64_t value) {
                return step.kind == kind && step.address == address && step.value == value;
            };
            const auto* doorbell = static_cast<char*>(rings.pair.bf.reg) + n % 2 * rings.pair.bf.size;
            const auto last_wqe = rings.at<std::uint64_t>((2 * n + 1) % rings.pair.sq.wqe_cnt * 4);
            EXPECT_TRUE(is(steps[0], Operation::Kind::write_32, &rings.pair.dbrec[MLX5_SND_DBR], htobe32(2 * n + 2)));
            EXPECT_EQ(steps[1].kind, Operation::Kind::fence);
            EXPECT_TRUE(is(steps[2], Operation::Kind::write_64, doorbell, last_wqe));
            const bool is_odd = n >= rings.completions.cqe_cnt;
            const auto* word = static_cast<char*>(rings.completions.buf) + n % rings.completions.cqe_cnt * 64 + 60;
            EXPECT_TRUE(is(steps[3], Operation::Kind::wait, word, is_odd ? 0x01000000 : 0xfeffffff));
            EXPECT_EQ(steps[3].condition, is_odd ? Condition::any_set : Condition::any_clear);
            EXPECT_TRUE(steps[3].flush);
            EXPECT_TRUE(is(steps[4], Operation::Kind::write_32, steps[4].address, 0));

            const triggered::KernelList own = Stream::host().hand_over(list);
            const auto word_of = [&](int i) {
                return std::atomic_ref(*static_cast<std::uint32_t*>(own.operations[i].address));
            };
            word_of(0) = own.operations[0].value;
            std::atomic_ref(*static_cast<std::uint64_t*>(own.operations[2].address)) = own.operations[2].value;
            wait_until([&] { return (word_of(3) >> 24 & 1) == (is_odd ? 1 : 0); });
            word_of(4) = 0;
            EXPECT_EQ(side.pair.sends().next(no_wait).check().id(), n);
        }
        side.meet();
    };
    between({.send_depth = 3}, sender, [](Side& side) {
        side.meet();
        EXPECT_TRUE(holds(side.bytes(0, 100), 9));
    });
}

// Returns the unit after the control segment.
std::size_t expect_control(const Side& side, std::size_t block, int opcode, unsigned units, int flags,
                           std::uint32_t immediate = 0) {
    mlx5_wqe_ctrl_seg expected{};
    mlx5dv_set_ctrl_seg(&expected, block, opcode, 0, side.pair.number(), flags, units, 0, htobe32(immediate));
    EXPECT_EQ(std::memcmp(&Rings(side.pair).at<char>(4 * block), &expected, sizeof expected), 0) << "block " << block;
    return 4 * block + 1;
}

bool points_to(const mlx5_wqe_data_seg& segment, const Slice& slice) {
    return Slice{be64toh(segment.addr), be32toh(segment.byte_count), be32toh(segment.lkey)} == slice;
}

bool points_to(const mlx5_wqe_raddr_seg& segment, const RemoteBuffer& buffer) {
    return be64toh(segment.raddr) == buffer.address && be32toh(segment.rkey) == buffer.key && segment.reserved == 0;
}

constexpr Slice here{0x0102030405060708, 8, 0x0a0b0c0d};
constexpr RemoteBuffer there{0x1112131415161718, 64, 0x1a1b1c1d};
constexpr int signal = MLX5_WQE_CTRL_CQ_UPDATE;

TEST(Wqes, AreTheSameAloneAsInAChain) {
    alone({}, [](Side& side) {
        const Rings rings(side.pair);
        const auto second_of = [&](List& list) {
            const auto wqe = rings.at<std::array<std::uint64_t, 6>>(8);
            const auto doorbell = list.operations().back().value;
            list.clear();
            std::memset(static_cast<char*>(rings.pair.sq.buf) + 128, 0, 64);
            return std::pair(wqe, doorbell);
        };
        const Work before = Work::invalidate(77);
        for (const Work& work :
             {Work::send(here), Work::send(here).immediate(3).solicited(), Work::read(here, there),
              Work::write(here, there).fenced(), Work::write(here, there).immediate(4).signaled(false)}) {
            List list;
            const auto chained = second_of(list.send(side.pair, std::array{before, work}));
            EXPECT_EQ(second_of(list.send(side.pair, before).send(side.pair, work)), chained);
        }
    });
}

TEST(Wqes, OfRcDecodeByTheSystemsHeader) {
    alone({.send_pieces = 3, .inline_size = 64}, [](Side& side) {
        const std::array pieces{here, Slice{}, here.slice(3)};
        const std::string text(61, 'x');
        const std::array chain{Work::send(pieces).signaled(false),
                               Work::send(here).immediate(0x21222324).solicited(),
                               Work().invalidating(0x31323334),
                               Work::write(here, there).fenced(),
                               Work::write(here, there).immediate(5),
                               Work::read(here, there),
                               Work::compare_swap(here, there, 0x4142, 0x5152),
                               Work::fetch_add(here, there, 0x6162),
                               Work::send(Slice::unregistered(text)).inlined(),
                               Work()};
        List list;
        list.send(side.pair, chain);
        const Rings rings(side.pair);
        using Data = mlx5_wqe_data_seg;
        std::size_t unit = expect_control(side, 0, MLX5_OPCODE_SEND, 3, 0);
        EXPECT_TRUE(points_to(rings.at<Data>(unit), here) && points_to(rings.at<Data>(unit + 1), here.slice(3)));
        expect_control(side, 1, MLX5_OPCODE_SEND_IMM, 2, signal | MLX5_WQE_CTRL_SOLICITED, 0x21222324);
        expect_control(side, 2, MLX5_OPCODE_SEND_INVAL, 1, signal, 0x31323334);
        for (const std::size_t next : {expect_control(side, 3, MLX5_OPCODE_RDMA_WRITE, 3, signal | MLX5_WQE_CTRL_FENCE),
                                       expect_control(side, 4, MLX5_OPCODE_RDMA_WRITE_IMM, 3, signal, 5),
                                       expect_control(side, 5, MLX5_OPCODE_RDMA_READ, 3, signal)}) {
            EXPECT_TRUE(points_to(rings.at<mlx5_wqe_raddr_seg>(next), there) &&
                        points_to(rings.at<Data>(next + 1), here));
        }
        unit = expect_control(side, 6, MLX5_OPCODE_ATOMIC_CS, 4, signal);
        EXPECT_TRUE(points_to(rings.at<mlx5_wqe_raddr_seg>(unit), there) && points_to(rings.at<Data>(unit + 2), here));
        EXPECT_EQ(be64toh(rings.at<mlx5_wqe_atomic_seg>(unit + 1).compare), 0x4142);
        EXPECT_EQ(be64toh(rings.at<mlx5_wqe_atomic_seg>(unit + 1).swap_add), 0x5152);
        unit = expect_control(side, 7, MLX5_OPCODE_ATOMIC_FA, 4, signal);
        EXPECT_EQ(be64toh(rings.at<mlx5_wqe_atomic_seg>(unit + 1).swap_add), 0x6162);
        const auto& inlined = rings.at<mlx5_wqe_inl_data_seg>(expect_control(side, 8, MLX5_OPCODE_SEND, 6, signal));
        EXPECT_EQ(be32toh(inlined.byte_count), MLX5_INLINE_SEG | 61);
        EXPECT_EQ(std::string(reinterpret_cast<const char*>(&inlined + 1), 61), text);
        expect_control(side, 10, MLX5_OPCODE_SEND, 1, signal);
    });
}

TEST(Wqes, OfKeysDecodeByTheSystemsHeader) {
    alone({}, [](Side& side) {
        MemoryWindow window(side.domain);
        const Work bind = window.bind(side.region, 8, 24, Access::remote_read | Access::remote_atomic);
        List list;
        list.send(side.pair, bind)
            .send(side.pair, Work::invalidate(77))
            .send(side.pair, Work())
            .send(side.pair, Work());
        const Rings rings(side.pair);
        constexpr int common = MLX5_WQE_UMR_CTRL_FLAG_INLINE | MLX5_WQE_UMR_CTRL_FLAG_TRNSLATION_OFFSET;
        constexpr int after_key = signal | MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE;

        const auto& binding =
            rings.at<mlx5_wqe_umr_ctrl_seg>(expect_control(side, 0, MLX5_OPCODE_UMR, 12, signal, window.raw()->rkey));
        EXPECT_EQ(binding.flags, common | MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE);
        EXPECT_EQ(be16toh(binding.klm_octowords), 4);
        EXPECT_EQ(be64toh(binding.mkey_mask), 0x203c6041);
        const auto& key = rings.at<mlx5_wqe_mkey_context_seg>(4);
        EXPECT_EQ(key.access_flags,
                  MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ | MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC);
        EXPECT_EQ(be32toh(key.qpn_mkey), side.pair.number() << 8 | (window.remote().key & 0xff));
        EXPECT_EQ(std::tuple(key.free, be64toh(key.start_addr), be64toh(key.len)),
                  std::tuple(0, window.remote().address, 24));
        const auto& entry = rings.at<mlx5_wqe_umr_klm_seg>(8);
        EXPECT_EQ((Slice{be64toh(entry.address), be32toh(entry.byte_count), be32toh(entry.mkey)}),
                  side.region.slice(8, 24));

        const auto& freeing =
            rings.at<mlx5_wqe_umr_ctrl_seg>(expect_control(side, 3, MLX5_OPCODE_UMR, 8, after_key, 77));
        EXPECT_EQ(freeing.flags, common | MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN);
        EXPECT_EQ(std::pair(freeing.klm_octowords, be64toh(freeing.mkey_mask)), std::pair(__be16{}, 0x20006000UL));
        EXPECT_EQ(rings.at<mlx5_wqe_mkey_context_seg>(16).free, MLX5_WQE_MKEY_CONTEXT_FREE);
        EXPECT_EQ(be32toh(rings.at<mlx5_wqe_mkey_context_seg>(16).qpn_mkey), 0xffffff00);
        expect_control(side, 5, MLX5_OPCODE_SEND, 1, after_key);
        expect_control(side, 6, MLX5_OPCODE_SEND, 1, signal);
    });
}

TEST_P(EachTransport, WqesNameTheirDestinationAsTheSystemsHeaderSays) {
    const Transport transport = GetParam();
    const bool is_dc = transport == Transport::dc_initiator;
    const auto sender = [&](Side& side) {
        List list;
        list.send(side.pair, side.addressed(Work::send(here)));
        const Rings rings(side.pair);
        const unsigned between = side.route ? 3 : transport == Transport::xrc_initiator ? 1 : 0;
        expect_control(side, 0, MLX5_OPCODE_SEND, 2 + between, signal);
        EXPECT_TRUE(points_to(rings.at<mlx5_wqe_data_seg>(1 + between), here));
        if (between == 1) {
            EXPECT_EQ(be32toh(rings.at<__be32>(1)), side.other.shared_queue);
        }
        if (between != 3) return;
        const mlx5_wqe_av& vector = rings.at<mlx5_wqe_datagram_seg>(1).av;
        EXPECT_EQ(is_dc ? be64toh(vector.key.dc_key) : be32toh(vector.key.qkey.qkey), side.other.address.key);
        EXPECT_EQ(be32toh(vector.dqp_dct), MLX5_EXTENDED_UD_AV | side.other.address.number);
        if (side.other.address.lid != 0) {
            EXPECT_EQ(be16toh(vector.rlid), side.other.address.lid);
        }
    };
    between({.transport = transport, .key = is_dc ? 0x0102030405060708UL : 0x01020304UL}, sender, idle);
}

TEST(Waits, BlockOnEveryLapWithEitherSizeOfEntry) {
    for (const char* size : {"64", "128"}) {
        setenv("MLX5_CQE_SIZE", size, 1);
        constexpr unsigned entries = 2 * 4;
        between(
            {.receive_depth = 1},
            [](Side& side) {
                for (unsigned n = 0; n < entries; ++n) {
                    fill(side.bytes(0, 8), n);
                    side.meet();
                    side.run(Work::send(side.region.slice(0, 8))).check();
                }
            },
            [](Side& side) {
                ASSERT_EQ(side.pair.receives().raw()->cqe, 1);
                for (unsigned n = 0; n < entries; ++n) {
                    side.pair.receive(side.region.slice(0, 8), n);
                    side.stream.submit(List().wait(side.pair.receives()));
                    EXPECT_FALSE(side.stream.try_synchronize(a_while / 4)) << n;
                    side.meet();
                    side.stream.synchronize(patience());
                    EXPECT_TRUE(holds(side.bytes(0, 8), n));
                    EXPECT_EQ(side.pair.receives().next(no_wait).id(), n);
                }
            });
    }
    unsetenv("MLX5_CQE_SIZE");
}

TEST(Waits, ReleaseOnErrorsInEvenAndOddLaps) {
    const auto sender = [](Side& side) {
        const Work bad = Work::write(side.region.slice(0, 8), {side.other.buffer.address, 8, 0x7777}).id(50);
        EXPECT_EQ(side.run(Work(bad).signaled(false)).status(), Status::remote_access_error);
        for (unsigned n = 1; n < 5; ++n) {
            const Completion completion = side.run(Work().id(n));
            EXPECT_EQ(std::pair(completion.status(), completion.id()), std::pair(Status::flushed, n + 0UL));
        }
        side.finish(List().send(side.pair, bad).wait(side.pair.sends()));
        EXPECT_REFUSED(EIO, "work 50", side.pair.sends().retire());
        EXPECT_REFUSED(EINVAL, "Make a new one", side.pair.connect(side.other.address));
    };
    between({.send_depth = 1}, sender, idle);
    alone({}, [](Side& side) {
        side.pair.receive({}, 8);
        side.stream.submit(List().wait(side.pair.receives()));
        side.pair.abort();
        side.stream.synchronize(patience());
        const Completion completion = side.pair.receives().next(no_wait);
        EXPECT_EQ(std::pair(completion.status(), completion.id()), std::pair(Status::flushed, 8UL));
    });
}

// Requests of 1 to 4 blocks, until the 16-bit index has wrapped.
TEST(Polling, GivesTheRightIdsAcrossWrapsChainsAndUnsignalledWork) {
    const auto sender = [](Side& side) {
        std::mt19937 random(7);
        std::deque<std::uint64_t> expected;
        const Rings rings(side.pair);
        List list;
        std::uint64_t id = 0;
        for (std::uint64_t blocks = 0; blocks < 70'000;) {
            for (int chains = 0; chains < 30; ++chains) {
                std::vector<Work> chain(1 + random() % 8);
                for (Work& work : chain) {
                    const std::uint32_t length = 1 + random() % 200;
                    const bool signaled = &work == &chain.back() || random() % 3 == 0;
                    work = Work::write(side.region.slice(0, length), side.other.buffer).inlined().signaled(signaled);
                    work.id(++id);
                    blocks += (32 + 4 + length + 63) / 64;
                    if (signaled) expected.push_back(id);
                }
                list.send(side.pair, chain);
            }
            side.finish(list);
            wait_until([&] {
                std::array<Completion, 100> found{};
                for (const Completion& one : std::span(found).first(side.pair.sends().poll(found))) {
                    if (!one.ok() || one.id() != expected.front()) give_up("wrong at " + std::to_string(one.id()));
                    expected.pop_front();
                }
                return expected.empty();
            });
            ASSERT_EQ(be32toh(rings.pair.dbrec[MLX5_SND_DBR]), blocks % 65536);
        }
    };
    between({.send_depth = 240, .inline_size = 200}, sender, idle);
}

TEST(Polling, WithholdsEntriesWhoseWaitsHaveNotPassed) {
    alone({}, [](Side& side) {
        for (unsigned id = 0; id < 4; ++id) side.pair.receive({}, id);
        List list;
        list.wait(side.pair.sends()).wait(side.pair.receives()).write_value(side.flags, 4, 1);
        list.wait_value(side.flags, 0, Condition::equal, 1).wait(side.pair.sends()).wait(side.pair.receives());
        side.stream.submit(list);
        side.pair.post(std::array{Work().id(0), Work().id(1), Work().id(2), Work().id(3)});
        wait_until([&] { return side.flags.load(4) == 1; });
        std::this_thread::sleep_for(a_while);
        std::array<Completion, 8> found{};
        for (auto& queue : std::array{side.pair.sends(), side.pair.receives()}) {
            EXPECT_EQ(queue.poll(found), 1);
            EXPECT_EQ(queue.poll(found), 0);
        }
        side.flags.store(0, 1);
        side.stream.synchronize(patience());
        for (auto& queue : std::array{side.pair.sends(), side.pair.receives()}) {
            EXPECT_EQ(queue.retire(), 1);
            EXPECT_EQ(queue.next(patience()).id(), 2);
            side.finish(List().wait(queue));
            EXPECT_EQ(queue.next(no_wait).id(), 3);
            EXPECT_REFUSED(ETIMEDOUT, "next", queue.next(no_wait));
        }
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

TEST(Clearing, InAnyOrderLeavesOtherListsWaitingForTheirOwnSends) {
    alone({.send_depth = 16}, [](Side& side) {
        std::mt19937 random(11);
        for (std::uint64_t first = 0; first < 400; first += 4) {
            std::array<List, 4> lists;
            for (unsigned i = 0; i < 8; ++i) {
                const Work write = Work::write(side.region.slice(0, 8), side.other.buffer.slice(8)).id(first + i / 2);
                lists[i / 2].send(side.pair, write).wait(side.pair.sends());
            }
            for (unsigned n = random() % 8; n != 0; --n) lists[random() % 4].clear();
            for (unsigned i = 0; i < 4; ++i) {
                if (lists[i].operations().empty()) continue;
                i % 2 == 0 ? side.finish(lists[i]) : lists[i].run(patience());
                std::array<Completion, 3> found{};
                ASSERT_EQ(side.pair.sends().retire(found), 2);
                EXPECT_EQ(std::pair(found[0].check().id(), found[1].check().id()), std::pair(first + i, first + i));
            }
        }
    });
}

TEST(Clearing, LeavesAWaitThatHasFiredWhereItIs) {
    alone({}, [](Side& side) {
        for (unsigned id = 0; id < 3; ++id) side.pair.receive({}, id);
        List early;
        early.wait(side.pair.receives());
        side.stream.submit(List().wait(side.pair.receives()));
        early.wait(side.pair.receives()).clear();
        side.pair.post(std::array{Work(), Work(), Work()});
        side.stream.synchronize(patience());
        EXPECT_EQ(side.pair.receives().retire(), 2);
        EXPECT_EQ(side.arrival().id(), 2);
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
    alone({}, [](Side& side) {
        using triggered::QueuePair;
        QueuePair fresh(side.domain);
        EXPECT_REFUSED(ENOTCONN, "connect()", fresh.post(Work()));
        EXPECT_REFUSED(ENOTCONN, "connect()", fresh.post(Work::send(here)));
        EXPECT_REFUSED(EISCONN, "Make a new one", side.pair.connect(side.other.address));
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
