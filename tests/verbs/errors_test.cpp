// Requests that break a rule: what each side sees, and that no memory changes. InfiniBand volume 1, section 9.9.
#include <array>
#include <string>
#include <tuple>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr std::size_t region_size = std::size_t{256} * kib;

enum class Flaw : std::uint8_t { key, stale_key, before_start, past_end, wraps, rights, domain };

struct Operation {
    const char* name;
    ibv_wr_opcode opcode;
    std::size_t length;
    unsigned remote_right;
    bool fetches;
};

constexpr Operation small_send{"Send", IBV_WR_SEND, 16, 0, false};
constexpr Operation large_send{"LargeSend", IBV_WR_SEND, region_size / 2, 0, false};
constexpr Operation small_write{"Write", IBV_WR_RDMA_WRITE, 16, IBV_ACCESS_REMOTE_WRITE, false};
constexpr Operation large_write{"LargeWrite", IBV_WR_RDMA_WRITE, region_size / 2, IBV_ACCESS_REMOTE_WRITE, false};
constexpr Operation small_read{"Read", IBV_WR_RDMA_READ, 16, IBV_ACCESS_REMOTE_READ, true};
constexpr Operation addition{"Atomic", IBV_WR_ATOMIC_FETCH_AND_ADD, 8, IBV_ACCESS_REMOTE_ATOMIC, true};

// A registration, and a range in it that is wrong in exactly one way.
struct Flawed {
    Flawed(const Endpoint& end, Flaw flaw, std::size_t length, unsigned rights_without, bool remote)
        : other_pd(own(ibv_alloc_pd(end.device.context.get()))) {
        // Mapped memory lies on both sides, so that only the registration stands in the way.
        const Bytes inner = end.bytes(kib, end.memory.size() - 2UL * kib);
        mr = own(ibv_reg_mr(flaw == Flaw::domain ? other_pd.get() : end.device.pd.get(), inner.data(), inner.size(),
                            flaw == Flaw::rights ? rights_without : full_access));
        range = piece_of(mr.get(), 0, length);
        range.lkey = remote ? mr->rkey : mr->lkey;
        switch (flaw) {
            case Flaw::key: range.lkey ^= 0x55; break;
            case Flaw::stale_key:
                mr.reset();
                mr = end.device.enrol(inner);
                break;
            case Flaw::before_start: range.addr -= 8; break;
            case Flaw::past_end: range.addr += inner.size() - length + (length == 8 ? 8 : 1); break;
            case Flaw::wraps: range.addr = UINT64_MAX - 7; break;
            default: break;
        }
    }
    Owned<ibv_pd> other_pd;
    Owned<ibv_mr> mr;
    ibv_sge range{};
};

std::string name_of(Flaw flaw) {
    constexpr std::array names{"WrongKey", "StaleKey", "BeforeStart", "PastEnd", "Wraps", "NoRight", "OtherDomain"};
    return names.at(static_cast<std::size_t>(flaw));
}

// Warms the connection with an empty send, then posts the bad request and a good one, both unsignalled.
void expect_failure(Side& side, Work bad, ibv_wc_status status) {
    side.receive(0, 0, 77);
    side.run(side.work(IBV_WR_SEND, 0));
    Work later = side.work(IBV_WR_RDMA_WRITE).id(2).unsignalled();
    bad.id(1).unsignalled().request().next = &later.request();
    side.post(bad);
    const ibv_wc failed = side.sent(status);
    EXPECT_EQ(failed.wr_id, 1U);
    EXPECT_EQ(failed.qp_num, side.qp->qp_num);
    EXPECT_EQ(side.sent(IBV_WC_WR_FLUSH_ERR).wr_id, 2U);
    EXPECT_EQ(side.received(IBV_WC_WR_FLUSH_ERR).wr_id, 77U);
    EXPECT_EQ(side.state(), IBV_QPS_ERR);
    side.barrier();
}

void take_warm_up(Side& side) {
    side.receive(0);
    side.received();
}

void expect_broken(Side& side) {
    side.barrier();
    side.received(IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(side.state(), IBV_QPS_ERR);
}

class RemoteFault : public testing::TestWithParam<std::tuple<Operation, Flaw>> {};

TEST_P(RemoteFault, BreaksBothEnds) {
    const Operation operation = std::get<0>(GetParam());
    const Flaw flaw = std::get<1>(GetParam());
    for (const Memory memory : {Memory::ordinary, Memory::dev_shm}) {
        SCOPED_TRACE(test::name_of(memory));
        across(
            {.bytes = region_size, .memory = memory},
            [&](Side& side) {
                fill(side.bytes(), 1);
                const auto range = side.other.hear<ibv_sge>();
                side.run(side.work(IBV_WR_RDMA_READ, 8, region_size - 8));
                expect_failure(side, side.work(operation.opcode, range.length).operands(1).to({range.addr, range.lkey}),
                               IBV_WC_REM_ACCESS_ERR);
                EXPECT_TRUE(holds(side.bytes(0, region_size - 8), 1));
            },
            [&](Side& side) {
                const Flawed target(side, flaw, operation.length, full_access & ~operation.remote_right, true);
                side.receive(0);
                side.receive(0);
                side.other.tell(target.range);
                side.received();
                expect_broken(side);
                EXPECT_TRUE(untouched(side.bytes()));
            });
    }
}

const auto case_name = [](const auto& test) { return std::get<0>(test.param).name + name_of(std::get<1>(test.param)); };

INSTANTIATE_TEST_SUITE_P(Errors, RemoteFault,
                         testing::Combine(testing::Values(small_write, large_write, small_read, addition),
                                          testing::Values(Flaw::key, Flaw::stale_key, Flaw::before_start,
                                                          Flaw::past_end, Flaw::wraps, Flaw::rights, Flaw::domain)),
                         case_name);

class LocalFault : public testing::TestWithParam<std::tuple<Operation, Flaw>> {};

TEST_P(LocalFault, BreaksOnlyTheRequester) {
    const Operation operation = std::get<0>(GetParam());
    const Flaw flaw = std::get<1>(GetParam());
    across(
        {.bytes = region_size},
        [&](Side& side) {
            fill(side.bytes(), 1);
            const Flawed source(side, flaw, operation.length, 0, false);
            expect_failure(side, side.work(operation.opcode).from({source.range}), IBV_WC_LOC_PROT_ERR);
            EXPECT_TRUE(holds(side.bytes(), 1));
        },
        [&](Side& side) {
            take_warm_up(side);
            side.receive(region_size);
            side.barrier();
            EXPECT_EQ(side.state(), IBV_QPS_RTS);
            // A fetch fails only when its answer arrives, and by then the write behind it may have left.
            EXPECT_TRUE(untouched(side.bytes(operation.fetches ? 8 : 0)));
        });
}

INSTANTIATE_TEST_SUITE_P(Errors, LocalFault,
                         testing::Combine(testing::Values(small_send, small_write, small_read, addition),
                                          testing::Values(Flaw::key, Flaw::stale_key, Flaw::before_start,
                                                          Flaw::past_end, Flaw::domain)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(ReadOnly, LocalFault,
                         testing::Combine(testing::Values(small_read, addition), testing::Values(Flaw::rights)),
                         case_name);

class ReceiveFault : public testing::TestWithParam<std::tuple<Operation, Flaw>> {};

TEST_P(ReceiveFault, BreaksBothEnds) {
    const std::size_t length = std::get<0>(GetParam()).length;
    const Flaw flaw = std::get<1>(GetParam());
    across(
        {.bytes = region_size},
        [&](Side& side) {
            fill(side.bytes(), 1);
            expect_failure(side, side.work(IBV_WR_SEND, length), IBV_WC_REM_OP_ERR);
        },
        [&](Side& side) {
            const Flawed target(side, flaw, length, 0, false);
            Pieces pieces{target.range};
            ibv_recv_wr spare{};
            ibv_recv_wr flawed{5, &spare, pieces.data(), 1};
            ibv_recv_wr* bad = nullptr;
            take_warm_up(side);
            must(ibv_post_recv(side.qp.get(), &flawed, &bad));
            EXPECT_EQ(side.received(IBV_WC_LOC_PROT_ERR).wr_id, 5U);
            expect_broken(side);
            // Packets that fit may have been placed before the one that does not.
            EXPECT_TRUE(untouched(side.bytes(flaw == Flaw::past_end ? region_size - kib : 0)));
        });
}

INSTANTIATE_TEST_SUITE_P(Errors, ReceiveFault,
                         testing::Combine(testing::Values(small_send, large_send),
                                          testing::Values(Flaw::key, Flaw::stale_key, Flaw::before_start,
                                                          Flaw::past_end, Flaw::rights, Flaw::domain)),
                         case_name);

TEST(Errors, ReceiveTooShort) {
    for (const std::size_t length : {1UL, 33UL, 5000UL, region_size / 2}) {
        across(
            {.bytes = region_size},
            [&](Side& side) {
                fill(side.bytes(), 1);
                side.barrier();
                expect_failure(side, side.work(IBV_WR_SEND, length), IBV_WC_REM_INV_REQ_ERR);
            },
            [&](Side& side) {
                side.receive(0);
                side.receive(length - 1, 0, 5);
                side.receive(region_size - (length - 1), length - 1);
                side.barrier();
                side.received();
                EXPECT_EQ(side.received(IBV_WC_LOC_LEN_ERR).wr_id, 5U);
                expect_broken(side);
                EXPECT_TRUE(untouched(side.bytes(length - 1)));
            });
    }
}

// The target's part when a one-sided request is refused.
void suffer(Side& side) {
    side.receive(0);
    side.receive(0);
    side.barrier();
    side.received();
    expect_broken(side);
    EXPECT_TRUE(untouched(side.bytes()));
}

TEST(Errors, QueuePairLacksTheRight) {
    for (const Memory memory : {Memory::ordinary, Memory::dev_shm}) {
        for (const Operation& operation : {small_write, small_read, addition}) {
            across(
                {.memory = memory, .qp_access = remote_access & ~operation.remote_right},
                [&](Side& side) {
                    fill(side.bytes(), 1);
                    side.barrier();
                    expect_failure(side, side.work(operation.opcode), IBV_WC_REM_INV_REQ_ERR);
                },
                suffer);
        }
    }
}

TEST(Errors, RightsCanBeWithdrawnFromALiveQueuePair) {
    across(
        {.memory = Memory::dev_shm},
        [](Side& side) {
            for (int i = 0; i < 10; ++i) {
                side.run(side.work(IBV_WR_RDMA_WRITE));
            }
            side.barrier();
            fill(side.bytes(), 1);
            side.barrier();
            side.post(side.work(IBV_WR_RDMA_WRITE));
            EXPECT_NE(next(side.send_cq.get()).status, IBV_WC_SUCCESS);
            side.barrier();
        },
        [](Side& side) {
            side.barrier();
            must(Transition{{.qp_access_flags = IBV_ACCESS_REMOTE_READ}, IBV_QP_ACCESS_FLAGS}.apply(side.qp.get()));
            side.barrier();
            side.barrier();
            EXPECT_TRUE(untouched(side.bytes()));
        });
}

TEST(Errors, MisalignedAtomic) {
    for (const Memory memory : {Memory::ordinary, Memory::dev_shm}) {
        across(
            {.memory = memory},
            [](Side& side) {
                side.barrier();
                expect_failure(side, side.work(addition.opcode).to(side.peer.memory + 4).operands(1),
                               IBV_WC_REM_INV_REQ_ERR);
            },
            suffer);
    }
}

TEST(Errors, AccessViolationIsAnnouncedToTheTarget) {
    across(
        {},
        [](Side& side) { side.run(side.work(IBV_WR_RDMA_WRITE).to(side.peer.memory + mib), IBV_WC_REM_ACCESS_ERR); },
        [](Side& side) {
            const ibv_async_event event = side.device.next_event();
            EXPECT_EQ(event.event_type, IBV_EVENT_QP_ACCESS_ERR);
            EXPECT_EQ(event.element.qp, side.qp.get());
            EXPECT_TRUE(side.device.stays_quiet());
        });
}

TEST(Errors, WorkBeforeTheFailureStillSucceeds) {
    across(
        {},
        [](Side& side) {
            fill(side.bytes(), 1);
            side.post(side.work(IBV_WR_SEND, 100).id(1));  // Waits for a receive.
            side.post(side.work(IBV_WR_RDMA_WRITE, 100, 100).id(2));
            side.post(side.work(IBV_WR_RDMA_WRITE).to(side.peer.memory + mib).id(3));
            side.barrier();
            EXPECT_EQ(side.sent().wr_id, 1U);
            EXPECT_EQ(side.sent().wr_id, 2U);
            EXPECT_EQ(side.sent(IBV_WC_REM_ACCESS_ERR).wr_id, 3U);
            side.barrier();
        },
        [](Side& side) {
            side.barrier();
            side.receive(100);
            side.received();
            side.barrier();
            EXPECT_TRUE(holds(side.bytes(0, 200), 1));
        });
}

TEST(Errors, OtherConnectionsCarryOn) {
    const auto role = [](bool breaks) {
        return [=](Side& side) {
            Endpoint second(side.device);
            second.connect(side.other);
            if (breaks) {
                side.run(side.work(IBV_WR_RDMA_WRITE).to(side.peer.memory + mib), IBV_WC_REM_ACCESS_ERR);
            }
            side.barrier();
            second.receive();
            second.run(second.work(IBV_WR_SEND));
            EXPECT_EQ(second.received().byte_len, 8U);
            side.barrier();
        };
    };
    across({}, role(true), role(false));
}

// The lkey of a read or an atomic says where the answer goes.
TEST(Errors, BadLkeyIsFoundOnlyWhenTheAnswerComes) {
    const auto nowhere = [](const Side& side) { return Pieces{{side.memory.piece(0, 8).addr, 8, 0x5a5a5a}}; };
    across(
        {},
        [&](Side& side) {
            side.post(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(3).from(nowhere(side)));
            side.post(side.work(IBV_WR_RDMA_READ));
            side.sent(IBV_WC_LOC_PROT_ERR);
            side.sent(IBV_WC_WR_FLUSH_ERR);
            EXPECT_TRUE(untouched(side.bytes(0, 8)));
            side.barrier();
        },
        [](Side& side) {
            side.barrier();
            EXPECT_EQ(load_word(side.bytes()), 3U);
        });
    across(
        {},
        [&](Side& side) {
            side.run(side.work(IBV_WR_RDMA_READ).from(nowhere(side)).to({side.peer.memory.address, 0x5a5a5a}),
                     IBV_WC_REM_ACCESS_ERR);
        },
        [](Side&) {});
}

TEST(Errors, ImmediateWithABadRkeyFailsTheReceiveThatItTakes) {
    across(
        {},
        [](Side& side) {
            side.barrier();
            side.run(side.work(IBV_WR_RDMA_WRITE_WITH_IMM).to({side.peer.memory.address, 0x5a5a5a}),
                     IBV_WC_REM_ACCESS_ERR);
        },
        [](Side& side) {
            side.receive(8, 0, 1);
            side.receive(8, 0, 2);
            side.barrier();
            EXPECT_EQ(side.received(IBV_WC_LOC_ACCESS_ERR).wr_id, 1U);
            EXPECT_EQ(side.received(IBV_WC_WR_FLUSH_ERR).wr_id, 2U);
        });
}

}  // namespace
}  // namespace anyverbs::test
