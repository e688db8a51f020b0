// Every operation of a reliable connection, through both posting interfaces, on private and on shared memory.
#include <arpa/inet.h>

#include <array>
#include <list>
#include <set>
#include <tuple>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr std::array<std::uint32_t, 27> sizes{
    1,        2,     7,     8,        31,           32,      33,   63,      64,
    65,       255,   257,   kib,      kib + 1,      4095,    4096, 4097,    32 * kib - 1,
    32 * kib, 32769, 65535, 64 * kib, 64 * kib + 1, mib - 1, mib,  mib + 1, 3 * mib + 5};
constexpr std::size_t margin = 61;  // Odd, so that nothing is aligned.

class Transfer : public testing::TestWithParam<std::tuple<bool, Memory>> {
protected:
    static Options options(std::size_t bytes = std::size_t{64} * kib) {
        return {.builders = std::get<0>(GetParam()), .bytes = bytes, .memory = std::get<1>(GetParam())};
    }
};

// Sizes only grow, so a byte beyond the message is still zero.
void expect_exactly(const Side& side, std::size_t size) {
    EXPECT_TRUE(untouched(side.bytes(0, margin))) << size;
    EXPECT_TRUE(holds(side.bytes(margin, size), size)) << size;
    EXPECT_TRUE(untouched(side.bytes(margin + size, margin))) << size;
}

TEST_P(Transfer, SendsOfEverySize) {
    across(
        options(4UL * mib),
        [](Side& side) {
            for (const std::uint32_t size : sizes) {
                fill(side.bytes(3, size), size);
                const ibv_wc done = side.run(side.work(IBV_WR_SEND, size, 3).id(~std::uint64_t{size}));
                EXPECT_EQ(done.opcode, IBV_WC_SEND);
                EXPECT_EQ(done.wr_id, ~std::uint64_t{size});
                EXPECT_EQ(done.qp_num, side.qp->qp_num);
            }
        },
        [](Side& side) {
            for (const std::uint32_t size : sizes) {
                side.receive(size + size % 2 * margin, margin, size);
                const ibv_wc got = side.received();
                EXPECT_EQ(got.opcode, IBV_WC_RECV);
                EXPECT_EQ(got.wr_id, size);
                EXPECT_EQ(got.byte_len, size);
                EXPECT_EQ(got.qp_num, side.qp->qp_num);
                EXPECT_EQ(got.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV), 0U);
                expect_exactly(side, size);
            }
        });
}

TEST_P(Transfer, WritesOfEverySize) {
    across(
        options(4UL * mib),
        [](Side& side) {
            for (const std::uint32_t size : sizes) {
                fill(side.bytes(3, size), size);
                const Work write = side.work(IBV_WR_RDMA_WRITE, size, 3).to(side.peer.memory + margin);
                EXPECT_EQ(side.run(write).opcode, IBV_WC_RDMA_WRITE);
                side.barrier();
                side.barrier();
            }
        },
        [](Side& side) {
            side.receive();
            for (const std::uint32_t size : sizes) {
                side.barrier();
                expect_exactly(side, size);
                side.barrier();
            }
            EXPECT_TRUE(stays_empty(side.receive_cq.get()));
        });
}

TEST_P(Transfer, ReadsOfEverySize) {
    across(
        options(4UL * mib),
        [](Side& side) {
            for (const std::uint32_t size : sizes) {
                side.barrier();
                const ibv_wc done = side.run(side.work(IBV_WR_RDMA_READ, size, margin).to(side.peer.memory + 3));
                EXPECT_EQ(done.opcode, IBV_WC_RDMA_READ);
                EXPECT_EQ(done.byte_len, size);
                side.barrier();
                expect_exactly(side, size);
            }
        },
        [](Side& side) {
            for (const std::uint32_t size : sizes) {
                fill(side.bytes(3, size), size);
                side.barrier();
                side.barrier();
            }
        });
}

TEST_P(Transfer, Immediates) {
    static constexpr std::array<std::uint32_t, 4> lengths{0, 1, 33, 200 * kib};
    across(
        options(mib),
        [](Side& side) {
            for (const std::uint32_t length : lengths) {
                fill(side.bytes(0, length), length);
                EXPECT_EQ(side.run(side.work(IBV_WR_SEND_WITH_IMM, length).immediate(length)).opcode, IBV_WC_SEND);
                const Work write =
                    side.work(IBV_WR_RDMA_WRITE_WITH_IMM, length).to(side.peer.memory + mib / 2).immediate(~length);
                EXPECT_EQ(side.run(write).opcode, IBV_WC_RDMA_WRITE);
            }
        },
        [](Side& side) {
            for (const std::uint32_t length : lengths) {
                side.receive(length);
                ibv_wc got = side.received();
                EXPECT_EQ(got.opcode, IBV_WC_RECV);
                EXPECT_NE(got.wc_flags & IBV_WC_WITH_IMM, 0U);
                EXPECT_EQ(ntohl(got.imm_data), length);
                EXPECT_TRUE(holds(side.bytes(0, length), length));

                side.receive(4, mib - 4, 9);  // A write takes the receive but not its buffer.
                got = side.received();
                EXPECT_EQ(got.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
                EXPECT_EQ(got.wr_id, 9U);
                EXPECT_EQ(got.byte_len, length);
                EXPECT_NE(got.wc_flags & IBV_WC_WITH_IMM, 0U);
                EXPECT_EQ(ntohl(got.imm_data), ~length);
                EXPECT_TRUE(holds(side.bytes(mib / 2, length), length));
                EXPECT_TRUE(untouched(side.bytes(mib - 4)));
            }
        });
}

TEST_P(Transfer, Atomics) {
    static constexpr std::uint64_t start = 0x0102030405060708;
    across(
        options(),
        [](Side& side) {
            const auto returned = [&](ibv_wr_opcode opcode, std::uint64_t first, std::uint64_t second) {
                const ibv_wc done = side.run(side.work(opcode).to(side.peer.memory + 8).operands(first, second));
                EXPECT_EQ(done.opcode, opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
                EXPECT_EQ(done.byte_len, 8U);
                return load_word(side.bytes());
            };
            side.barrier();
            EXPECT_EQ(returned(IBV_WR_ATOMIC_FETCH_AND_ADD, 0xff00000000, 0), start);
            EXPECT_EQ(returned(IBV_WR_ATOMIC_CMP_AND_SWP, start, 1), start + 0xff00000000);
            EXPECT_EQ(returned(IBV_WR_ATOMIC_CMP_AND_SWP, start + 0xff00000000, UINT64_MAX), start + 0xff00000000);
            EXPECT_EQ(returned(IBV_WR_ATOMIC_FETCH_AND_ADD, 43, 0), UINT64_MAX);
            side.barrier();
        },
        [](Side& side) {
            store_word(side.bytes(8), start);
            side.barrier();
            side.barrier();
            EXPECT_EQ(load_word(side.bytes(8)), 42U);
            EXPECT_TRUE(untouched(side.bytes(0, 8)) && untouched(side.bytes(16)));
        });
}

TEST_P(Transfer, InlineDataIsTakenAtOnceFromUnregisteredMemory) {
    across(
        options(),
        [](Side& side) {
            const Mapping plain(kib);
            const auto address = reinterpret_cast<std::uintptr_t>(plain.data());
            for (std::uint32_t size = 2; size <= 64; size += 2) {
                fill(plain.bytes(0, size), size);
                const Pieces pieces = size % 4 == 0 ? Pieces{{address, size, 0xbad}}
                                                    : Pieces{{address, 1, 0}, {address + 1, size - 1, 0xbad}};
                side.post(side.work(IBV_WR_SEND).from(pieces).flag(IBV_SEND_INLINE));
                side.post(side.work(IBV_WR_RDMA_WRITE, size, 64UL * size).from(pieces).flag(IBV_SEND_INLINE));
                clear(plain.bytes());
            }
            side.barrier();  // Only now does the peer post receives.
            for (int request = 0; request < 64; ++request) {
                side.sent();
            }
            side.barrier();
        },
        [](Side& side) {
            side.barrier();
            for (std::uint32_t size = 2; size <= 64; size += 2) {
                side.receive(64);
                EXPECT_EQ(side.received().byte_len, size);
                EXPECT_TRUE(holds(side.bytes(0, size), size));
            }
            side.barrier();
            for (std::uint32_t size = 2; size <= 64; size += 2) {
                EXPECT_TRUE(holds(side.bytes(64UL * size, size), size));
            }
        });
}

// Pieces of these lengths times `scale`, running backwards through a region with gaps between them.
struct Scattered {
    Scattered(const Region& in, std::initializer_list<std::size_t> lengths, std::size_t scale) {
        std::size_t end = in.size() - margin;
        for (const std::size_t length : lengths) {
            end -= length * scale + margin;
            pieces.push_back(in.piece(end, length * scale));
            parts.push_back(in.bytes(end, length * scale));
        }
    }
    void fill_with(std::uint64_t seed) const {
        std::size_t position = 0;
        for (const Bytes part : parts) {
            fill(part, seed, position);
            position += part.size();
        }
    }
    // Clears what it has checked, so that stray bytes stand out.
    void expect(std::uint64_t seed) const {
        std::size_t position = 0;
        for (const Bytes part : parts) {
            EXPECT_TRUE(holds(part, seed, position)) << "seed " << seed << ", from " << position;
            clear(part);
            position += part.size();
        }
    }
    Pieces pieces;
    std::vector<Bytes> parts;
};

TEST_P(Transfer, UnevenScatterAndGather) {
    static constexpr std::array<std::size_t, 4> scales{1, 3, 211, 20011};
    across(
        options(mib),
        [](Side& side) {
            for (const std::size_t scale : scales) {
                const Scattered out(side.memory, {1, 17, 2, 10}, scale);
                const Scattered back(side.memory, {9, 20, 1}, scale);
                out.fill_with(scale);
                side.run(side.work(IBV_WR_SEND).from(out.pieces));
                side.barrier();
                side.run(side.work(IBV_WR_RDMA_WRITE).from(out.pieces));
                out.expect(scale);
                side.run(side.work(IBV_WR_RDMA_READ).from(back.pieces));
                back.expect(scale);
                EXPECT_TRUE(untouched(side.bytes()));
                side.barrier();
            }
        },
        [](Side& side) {
            for (const std::size_t scale : scales) {
                const Scattered in(side.memory, {5, 1, 13, 11}, scale);
                must(post_receive(side.qp.get(), in.pieces));
                EXPECT_EQ(side.received().byte_len, 30 * scale);
                in.expect(scale);
                EXPECT_TRUE(untouched(side.bytes()));
                side.barrier();
                side.barrier();
                EXPECT_TRUE(holds(side.bytes(0, 30 * scale), scale));
                clear(side.bytes(0, 30 * scale));
            }
        });
}

TEST_P(Transfer, FenceHoldsASendUntilAnEarlierReadHasLanded) {
    static constexpr std::size_t size = 300UL * kib;
    across(
        options(mib),
        [](Side& side) {
            side.barrier();
            side.post(side.work(IBV_WR_RDMA_READ, size).unsignalled());
            side.run(side.work(IBV_WR_SEND, 32, size - 32).flag(IBV_SEND_FENCE));
        },
        [](Side& side) {
            fill(side.bytes(0, size), 1);
            side.receive(32, size);
            side.barrier();
            side.received();
            EXPECT_TRUE(holds(side.bytes(size, 32), 1, size - 32));
        });
}

TEST_P(Transfer, AtomicsFromSeveralProcessesLoseNothing) {
    static constexpr std::uint64_t rounds = 200;
    static constexpr std::uint64_t adders = 3;
    const auto add = [](Side& side) {
        std::array<std::uint64_t, rounds> tickets{};
        side.barrier();
        for (std::uint64_t& ticket : tickets) {
            side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(1));
            ticket = load_word(side.bytes());
            for (std::uint64_t guess = ticket;; guess = load_word(side.bytes(8))) {
                side.run(side.work(IBV_WR_ATOMIC_CMP_AND_SWP, 8, 8).operands(guess, guess + 1));
                if (load_word(side.bytes(8)) == guess) {
                    break;
                }
            }
        }
        side.other.tell(tickets);
    };
    std::list<Child> children;
    for (std::uint64_t i = 0; i < adders; ++i) {
        children.emplace_back(i % 2 == 0 ? Host::other : Host::same, connected(options(), add));
    }
    const Device device;
    const Region counters(device.pd.get(), page_size(), full_access, options().memory);
    std::list<Endpoint> ends;
    for (Child& child : children) {
        Endpoint& end = ends.emplace_back(device);
        end.connect(child.channel().exchange(Card{end.card().address, counters.remote()}));
        child.channel().barrier();
    }
    for (Child& child : children) {
        child.channel().barrier();
    }
    std::set<std::uint64_t> tickets;
    for (Child& child : children) {
        const auto drawn = child.channel().hear<std::array<std::uint64_t, rounds>>();
        tickets.insert(drawn.begin(), drawn.end());
        child.channel().barrier();
    }
    EXPECT_EQ(tickets.size(), adders * rounds);
    EXPECT_EQ(load_word(counters.bytes(0)), adders * rounds);
    EXPECT_EQ(load_word(counters.bytes(8)), adders * rounds);
}

TEST_P(Transfer, WithinOneProcess) {
    const Loopback pair(options(mib));
    for (const std::size_t size : {8UL, 33UL, 5000UL, 200UL * kib}) {
        fill(pair.a.bytes(0, size), size);
        pair.b.receive(size);
        pair.a.run(pair.a.work(IBV_WR_SEND, size));
        pair.b.received();
        pair.b.run(pair.b.work(IBV_WR_RDMA_WRITE, size).to(pair.b.peer.memory + mib / 2));
        pair.b.run(pair.b.work(IBV_WR_RDMA_READ, size, mib / 2));
        EXPECT_TRUE(holds(pair.b.bytes(mib / 2, size), size));
    }
    pair.a.run(pair.a.work(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, mib - 8).operands(5));
    EXPECT_EQ(load_word(pair.b.bytes(mib - 8)), 5U);
}

INSTANTIATE_TEST_SUITE_P(Reliable, Transfer,
                         testing::Combine(testing::Bool(), testing::Values(Memory::ordinary, Memory::dev_shm)),
                         [](const auto& way) {
                             return (std::get<0>(way.param) ? "Builders" : "PostSend") +
                                    name_of(std::get<1>(way.param));
                         });

TEST(Empty, MessagesConsumeAReceive) {
    across(
        {}, [](Side& side) { side.run(side.work(IBV_WR_SEND, 0)); },
        [](Side& side) {
            side.receive(0, 0, 3);
            const ibv_wc got = side.received();
            EXPECT_EQ(got.byte_len, 0U);
            EXPECT_EQ(got.wr_id, 3U);
        });
}

// InfiniBand rule C9-88: the key is not checked when there is nothing to move.
TEST(Empty, WritesNeedNoKey) {
    across(
        {}, [](Side& side) { EXPECT_EQ(side.run(side.work(IBV_WR_RDMA_WRITE, 0).to({})).opcode, IBV_WC_RDMA_WRITE); },
        [](Side&) {});
}

TEST(Empty, ReadsNeedNoKey) {
    across(
        {}, [](Side& side) { EXPECT_EQ(side.run(side.work(IBV_WR_RDMA_READ, 0).to({})).byte_len, 0U); }, [](Side&) {});
}

TEST(Empty, PiecesAreSkipped) {
    const Loopback pair;
    const Region& from = pair.a.memory;
    const Region& to = pair.b.memory;
    fill(from.bytes(0, 20), 1);
    must(post_receive(pair.b.qp.get(), {to.piece(50, 0), to.piece(0, 4), to.piece(60, 0), to.piece(4, 16)}));
    pair.a.run(Work(IBV_WR_SEND, {from.piece(0, 9), from.piece(99, 0), from.piece(9, 11)}));
    EXPECT_EQ(pair.b.received().byte_len, 20U);
    EXPECT_TRUE(holds(to.bytes(0, 20), 1) && untouched(to.bytes(20)));
}

TEST(Reliable, QueuePairCanTalkToItself) {
    const Device device;
    Endpoint end(device);
    end.connect(end.card());
    fill(end.bytes(0, kib), 1);
    end.receive(kib, kib);
    end.run(end.work(IBV_WR_SEND, kib));
    end.received();
    EXPECT_TRUE(holds(end.bytes(kib, kib), 1));
}

TEST(Reliable, AtomicWrite) {
    const auto write = [](Side& side, std::size_t offset) {
        const std::uint64_t value = 0x1122334455667788;
        ibv_qp_ex* const qp = ibv_qp_to_qp_ex(side.qp.get());
        ibv_wr_start(qp);
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_atomic_write(qp, side.peer.memory.key, side.peer.memory.address + offset, &value);
        must(ibv_wr_complete(qp));
    };
    across(
        {.builders = true, .more_builders = IBV_QP_EX_WITH_ATOMIC_WRITE},
        [&](Side& side) {
            write(side, 8);
            EXPECT_EQ(side.sent().opcode, IBV_WC_ATOMIC_WRITE);
            write(side, 20);
            side.sent(IBV_WC_REM_INV_REQ_ERR);
            side.barrier();
        },
        [](Side& side) {
            side.barrier();
            EXPECT_EQ(load_word(side.bytes(8)), 0x1122334455667788U);
            EXPECT_TRUE(untouched(side.bytes(16)));
        });
}

// rdma_xclient, for one, asks for no inline room and relies on this.
TEST(Inline, MayUseTheRoomOfTheGatherList) {
    const Loopback pair({.pieces = 1, .inline_bytes = 0});
    EXPECT_GE(pair.a.capacity.max_inline_data, 16U);
    fill(pair.a.bytes(0, 16), 1);
    pair.b.receive(16);
    pair.a.run(pair.a.work(IBV_WR_SEND, 16).flag(IBV_SEND_INLINE));
    pair.b.received();
    EXPECT_TRUE(holds(pair.b.bytes(0, 16), 1));
}

}  // namespace
}  // namespace anyverbs::test
