// How SRD requests fail at the peer, and how they wait for a receive.
#include "efa/station.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

void wait_idle(Station& /*station*/) {}

// After the faults, a send must still arrive, in the first receive, and nothing else may have touched the peer.
void check_remote_faults(Plan plan, const Duty& provoke) {
    for (const Memory memory : {Memory::ordinary, Memory::memfd}) {
        plan.memory = memory;
        between_stations(
            plan,
            [&](Station& station) {
                fill(station.bytes(0, 100), 1);
                station.barrier();
                provoke(station);
                EXPECT_EQ(state_of(station.qp.get()), IBV_QPS_RTS);
                EXPECT_TRUE(holds(station.bytes(0, 100), 1));
                station.run(station.work(IBV_WR_SEND_WITH_IMM, 0).immediate(5));
            },
            [](Station& station) {
                station.receive(100, 0, 1);
                station.barrier();
                const Arrival done = station.received();
                EXPECT_EQ(done.imm_data, 5U);
                EXPECT_EQ(done.wr_id, 1U);
                EXPECT_TRUE(untouched(station.bytes()));
                EXPECT_EQ(state_of(station.qp.get()), IBV_QPS_RTS);
            });
    }
}

constexpr std::array rdma_opcodes{IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ};

TEST(SrdFaults, BadRemoteKeyOrRange) {
    check_remote_faults({}, [](Station& station) {
        const Remote good = station.peer.memory;
        for (const ibv_wr_opcode opcode : rdma_opcodes) {
            for (const Remote bad : {Remote{good.address, good.key ^ 1U}, good + (station.memory.size() - 7)}) {
                EXPECT_TRUE(failed_with(station.attempt(station.work(opcode).to(bad)), Fault::bad_remote_memory));
            }
        }
    });
}

TEST(SrdFaults, MissingRight) {
    alone({}, [](Station& station) {
        for (const bool writable : {false, true}) {
            const Region region(station.device.pd.get(), 8,
                                IBV_ACCESS_LOCAL_WRITE | (writable ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ));
            Work write = station.work(IBV_WR_RDMA_WRITE).to(region.remote());
            Work read = station.work(IBV_WR_RDMA_READ).to(region.remote());
            EXPECT_TRUE(failed_with(station.attempt(writable ? read : write), Fault::bad_remote_memory));
            station.run(writable ? write : read);
        }
    });
}

TEST(SrdFaults, WrongQkeyOrNoSuchQueuePair) {
    check_remote_faults({}, [](Station& station) {
        const Recipient right = station.recipient();
        const Station datagrams(station.device, {.srd = false});
        datagrams.receive(100);
        const std::uint32_t gone = Station(station.device).qp->qp_num;
        for (const Recipient& wrong :
             {Recipient{right.ah, right.qp_number, test_qkey + 1}, Recipient{right.ah, right.qp_number ^ 0x80U},
              Recipient{right.ah, gone}, Recipient{right.ah, datagrams.qp->qp_num}, Recipient{right.ah, 0xfffe}}) {
            for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
                EXPECT_TRUE(failed_with(station.attempt(station.work(opcode), wrong), Fault::no_such_qp))
                    << "opcode " << opcode << " to " << wrong.qp_number;
            }
        }
    });
}

TEST(SrdFaults, RdmaNeedsTheTargetToHoldAnAddressHandleForUs) {
    check_remote_faults({.second_knows_first = false}, [](Station& station) {
        for (const ibv_wr_opcode opcode : rdma_opcodes) {
            EXPECT_TRUE(failed_with(station.attempt(station.work(opcode)), Fault::unknown_to_peer));
        }
    });
    between_stations(
        {.memory = Memory::memfd},
        [](Station& station) {
            station.run(station.work(IBV_WR_RDMA_READ));
            station.barrier();
            station.barrier();
            EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_RDMA_READ)), Fault::unknown_to_peer));
        },
        [](Station& station) {
            station.barrier();
            station.ah.reset();
            station.barrier();
        });
}

TEST(SrdFaults, HostThatDoesNotExistNeverAnswers) {
    if (!has_two_hosts()) GTEST_SKIP() << "on one host such an address is refused";
    check_remote_faults({}, [](Station& station) {
        Address nowhere = station.peer.address;
        nowhere.gid.raw[12] ^= 0x40U;
        const auto ah = address_handle(station.device, nowhere);
        EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_SEND), Recipient{ah.get(), nowhere.qp_number}),
                                Fault::peer_never_answered));
    });
}

TEST(SrdFaults, ShortReceiveFailsOnlyThatSend) {
    between_stations(
        {},
        [](Station& station) {
            fill(station.bytes(0, 100), 1);
            station.barrier();
            EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_SEND, 100)), Fault::receive_too_short));
            station.run(station.work(IBV_WR_SEND, 99));
        },
        [](Station& station) {
            station.receive(99);
            station.receive(99);
            station.barrier();
            ibv_wc done = next(station.receive_cq());
            if (done.status == IBV_WC_LOC_LEN_ERR) done = next(station.receive_cq());
            EXPECT_EQ(done.status, IBV_WC_SUCCESS);
            EXPECT_EQ(done.byte_len, 99U);
            EXPECT_TRUE(untouched(station.bytes(99)));
        });
}

TEST(SrdFaults, ReceiveWithABadKeyFailsAtBothEnds) {
    alone({}, [](Station& station) {
        ibv_sge piece = station.memory.piece(0, 8);
        piece.lkey ^= 1U;
        must(post_receive(station.qp.get(), {piece}));
        EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_SEND)), Fault::bad_response));
        EXPECT_TRUE(failed_with(next(station.receive_cq()), Fault::bad_local_key));
        station.receive();
        station.run(station.work(IBV_WR_SEND));
    });
}

TEST(SrdFaults, UnsolicitedWriteNeedsTheFlagAtTheTargetToo) {
    alone({.unsolicited = true}, [](Station& station) {
        const Station plain(station.device);
        plain.receive();
        station.learn(plain.card());
        EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_RDMA_WRITE_WITH_IMM)), Fault::feature_mismatch));
        station.run(station.work(IBV_WR_SEND));
    });
}

// Which status it is depends on how far the request had come.
TEST(SrdFaults, PeerThatDiesFailsWhatWaitsForItAndNothingElse) {
    in_a_process([] {
        Child victim([](Channel& parent) {
            const Device device;
            const Station station(device);
            parent.tell(station.card());
            parent.barrier();
        });
        const Device device;
        Station station(device);
        station.learn(victim.channel().hear<Card>());
        station.post(station.work(IBV_WR_SEND));
        EXPECT_TRUE(stays_empty(station.send_cq.get()));
        victim.kill();
        const ibv_wc done = next(station.send_cq.get());
        EXPECT_TRUE(failed_with(done, Fault::reset_by_peer) || failed_with(done, Fault::peer_stopped_answering) ||
                    failed_with(done, Fault::no_such_qp))
            << done.vendor_err;
        station.learn(station.card());
        station.run(station.work(IBV_WR_RDMA_READ));
    });
}

TEST(SrdNotReady, SevenWaitsForEverAndHoldsUpNoOtherWork) {
    between_stations(
        {},
        [](Station& station) {
            const Recipient ready{station.ah.get(), station.other->hear<std::uint32_t>()};
            fill(station.bytes(0, 8), 1);
            station.post(station.work(IBV_WR_SEND).id(1));
            // More than the queue holds: their slots must come free while the first request waits.
            for (std::uint64_t id = 2; id < 3 * station.capacity.max_send_wr; ++id) {
                const ibv_wc done = station.attempt(station.work(IBV_WR_SEND).id(id), ready);
                ASSERT_EQ(done.status, IBV_WC_SUCCESS);
                ASSERT_EQ(done.wr_id, id);
            }
            EXPECT_EQ(station.run(station.work(IBV_WR_RDMA_WRITE, 8, 100)).wr_id, 0U);
            EXPECT_TRUE(stays_empty(station.send_cq.get()));
            station.barrier();
            EXPECT_EQ(station.sent().wr_id, 1U);
        },
        [](Station& station) {
            const Station ready(station.device, {.depth = 4 * station.capacity.max_send_wr});
            for (std::uint32_t i = 0; i < ready.plan.depth; ++i) ready.receive();
            station.other->tell(ready.qp->qp_num);
            station.barrier();
            station.receive();
            station.received();
            EXPECT_TRUE(holds(station.bytes(0, 8), 1));
        });
}

TEST(SrdNotReady, FewerRetriesFailThatRequestAndTheNextOneWorks) {
    for (const std::uint8_t retries : {0, 3, 6}) {
        between_stations(
            {.rnr_retries = retries},
            [](Station& station) {
                const ibv_wc done = station.attempt(station.work(IBV_WR_SEND_WITH_IMM).immediate(1).id(1));
                EXPECT_TRUE(failed_with(done, Fault::not_ready));
                EXPECT_EQ(done.wr_id, 1U);
                station.barrier();
                station.barrier();
                station.run(station.work(IBV_WR_SEND_WITH_IMM).immediate(2));
            },
            [](Station& station) {
                station.barrier();
                station.receive();
                station.receive();
                station.barrier();
                EXPECT_EQ(station.received().imm_data, 2U);
                EXPECT_TRUE(stays_empty(station.receive_cq()));
            });
    }
}

TEST(SrdNotReady, WaitingSendIsFlushedInTheErrorState) {
    between_stations(
        {},
        [](Station& station) {
            station.post(station.work(IBV_WR_SEND));
            must(move_to(station.qp.get(), IBV_QPS_ERR));
            EXPECT_TRUE(failed_with(next(station.send_cq.get()), Fault::flushed));
        },
        wait_idle);
}

}  // namespace
}  // namespace anyverbs::test
