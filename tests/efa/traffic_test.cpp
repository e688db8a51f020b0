// What SRD and UD carry on EFA, how they fail, and in what order.
#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "efa/station.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

constexpr std::uint32_t header = sizeof(ibv_grh);

void wait_idle(Station& /*station*/) {}

class Datagrams : public testing::TestWithParam<bool> {
protected:
    static Plan plan() { return {.srd = GetParam()}; }
    static std::size_t prefix() { return GetParam() ? 0 : header; }
};
INSTANTIATE_TEST_SUITE_P(, Datagrams, testing::Bool(), [](const auto& run) { return run.param ? "SRD" : "UD"; });

TEST_P(Datagrams, CarryUpToTheMtuAndOnlyUdHasAPrefix) {
    const auto lengths = [](const Station& station) {
        return std::array<std::uint32_t, 5>{0, 1, 32, 4097, station.device.port.max_msg_sz - header};
    };
    between_stations(
        plan(),
        [&](Station& station) {
            for (const std::uint32_t length : lengths(station)) {
                fill(station.bytes(0, length), length);
                Work work = station.work(IBV_WR_SEND_WITH_IMM).immediate(length).id(length);
                work.from({station.memory.piece(0, length / 2), station.memory.piece(length / 2, length - length / 2)});
                station.barrier();
                const ibv_wc done = station.run(work.flag(length <= 32 ? IBV_SEND_INLINE : 0));
                EXPECT_EQ(done.opcode, IBV_WC_SEND);
                EXPECT_EQ(done.wr_id, length);
            }
        },
        [&](Station& station) {
            for (const std::uint32_t length : lengths(station)) {
                must(
                    post_receive(station.qp.get(), {station.memory.piece(0, 50), station.memory.piece(50, 10'000)}, 7));
                station.barrier();
                const Arrival done = station.received();
                EXPECT_EQ(done.opcode, IBV_WC_RECV);
                EXPECT_EQ(done.wr_id, 7U);
                EXPECT_EQ(done.byte_len, prefix() + length);
                EXPECT_EQ(done.wc_flags & IBV_WC_WITH_IMM, IBV_WC_WITH_IMM);
                EXPECT_EQ(done.imm_data, length);
                EXPECT_EQ(done.qp_num, station.qp->qp_num);
                EXPECT_EQ(done.src_qp, station.peer.address.qp_number);
                EXPECT_TRUE(holds(station.bytes(prefix(), length), length));
            }
        });
}

TEST_P(Datagrams, AReceiveNeedsAnEntry) {
    alone(plan(), [](Station& station) { EXPECT_EQ(post_receive(station.qp.get(), {}), EINVAL); });
}

TEST_P(Datagrams, ACompletionThatOutlivesItsQueuePairFailsOnePoll) {
    alone(plan(), [](Station& station) {
        station.receive(100);
        station.post(station.work(IBV_WR_SEND));
        station.received();
        state_of(station.qp.get());  // Takes in the answer.
        station.qp.reset();
        ibv_wc wc;
        EXPECT_EQ(ibv_poll_cq(station.send_cq.get(), 1, &wc), -EINVAL);
        EXPECT_EQ(ibv_poll_cq(station.send_cq.get(), 1, &wc), 0);
    });
}

TEST(EfaCompletions, TheSourceGidNeedsItsFlag) {
    in_a_process([] {
        const Device device;
        ibv_cq_init_attr_ex common{.cqe = 8};
        efadv_cq_init_attr direct{};
        const auto cq = own(efadv_create_cq(device.context.get(), &common, &direct, sizeof direct));
        ibv_gid gid;
        EXPECT_EQ(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq.get()), &gid), -EINVAL);
    });
}

TEST_P(Datagrams, SenderIsNamedByItsAddressHandleOrElseByItsGid) {
    Plan stranger = plan();
    stranger.second_knows_first = false;
    between_stations(
        stranger,
        [](Station& station) {
            for (int i = 0; i < 3; ++i) {
                station.barrier();
                station.run(station.work(IBV_WR_SEND));
            }
        },
        [](Station& station) {
            for (const bool known : {false, true, false}) {
                station.ah = known ? address_handle(station.device, station.peer.address) : nullptr;
                station.receive(100);
                station.barrier();
                Arrival done = station.received();
                EXPECT_EQ(done.slid, known ? number_of(station.ah.get()) : unknown_sender);
                ASSERT_EQ(done.source.has_value(), !known);
                if (done.source) {
                    EXPECT_TRUE(same(done.source->raw, station.peer.address.gid.raw));
                }
            }
        });
}

TEST_P(Datagrams, EveryRequestIsSignalledAndHasNoOtherFlag) {
    alone(plan(), [](Station& station) {
        const auto both_ways = [&](Work work) {
            const int result = station.try_post({work});
            EXPECT_EQ(work.to(station.ah.get(), station.qp->qp_num, test_qkey).post(station.qp.get()), result);
            return result;
        };
        const ibv_sge piece = station.memory.piece(0, 8);
        EXPECT_EQ(both_ways(station.work(IBV_WR_SEND).unsignalled()), EINVAL);
        EXPECT_EQ(both_ways(station.work(IBV_WR_SEND).flag(IBV_SEND_FENCE)), EINVAL);
        EXPECT_EQ(both_ways(station.work(IBV_WR_SEND).flag(IBV_SEND_SOLICITED)), EINVAL);
        EXPECT_EQ(both_ways(station.work(IBV_WR_SEND, 33).flag(IBV_SEND_INLINE)), EINVAL);
        EXPECT_EQ(both_ways(station.work(IBV_WR_SEND).from({piece, piece, piece})), EINVAL);
        EXPECT_EQ(station.try_post({station.work(IBV_WR_SEND), station.work(IBV_WR_SEND).unsignalled()}), EINVAL);
        EXPECT_TRUE(stays_empty(station.send_cq.get())) << "a refused batch posts nothing";
    });
    Plan signalling = plan();
    signalling.signal_all = true;
    alone(signalling, [](Station& station) {
        station.receive(100);
        station.run(station.work(IBV_WR_SEND).unsignalled());
    });
}

TEST_P(Datagrams, FullQueuesRefuseUntilACompletionIsPolled) {
    alone(plan(), [](Station& station) {
        ASSERT_EQ(station.capacity.max_send_wr, station.capacity.max_recv_wr);
        for (std::uint32_t i = 0; i < station.capacity.max_recv_wr; ++i) station.receive(100, 100);
        EXPECT_EQ(post_receive(station.qp.get(), {station.memory.piece(100, 100)}), ENOMEM);
        for (std::uint32_t i = 0; i < station.capacity.max_send_wr; ++i) station.post(station.work(IBV_WR_SEND));
        EXPECT_EQ(station.try_post({station.work(IBV_WR_SEND)}), ENOMEM);
        station.sent();
        station.received();
        station.receive(100, 100);
        station.post(station.work(IBV_WR_SEND));
    });
}

TEST_P(Datagrams, PostingNeedsTheRightState) {
    alone(plan(), [](Station& ready) {
        const Station station(ready.device, plan(), IBV_QPS_RESET);
        const auto receive = [&] { return post_receive(station.qp.get(), {station.memory.piece(0, 8)}, 5); };
        const auto send = [&] { return station.try_post({station.work(IBV_WR_SEND)}, ready.recipient()); };
        EXPECT_EQ(receive(), EINVAL);
        station.bring_up(IBV_QPS_RTR);
        EXPECT_EQ(receive(), 0);
        EXPECT_EQ(send(), EINVAL);
        must(move_to(station.qp.get(), IBV_QPS_ERR));
        const ibv_wc flushed = next(station.receive_cq());
        EXPECT_TRUE(failed_with(flushed, Fault::flushed));
        EXPECT_EQ(flushed.wr_id, 5U);
        EXPECT_EQ(receive(), EINVAL);
        EXPECT_EQ(send(), EINVAL);
    });
}

void check_local_fault(const Plan& plan, Fault fault, const std::function<void(Station&, Work&)>& spoil) {
    alone(plan, [&](Station& station) {
        station.receive(20'000, 20'000);
        station.receive(20'000, 20'000);
        const Owned<ibv_ah> good = address_handle(station.device, station.peer.address);
        const Recipient self{good.get(), station.qp->qp_num};
        Work faulty = station.work(IBV_WR_SEND);
        spoil(station, faulty);
        EXPECT_TRUE(failed_with(station.attempt(faulty), fault));
        // The library has not yet learnt the state, so it lets this through.
        if (station.try_post({station.work(IBV_WR_SEND)}, self) == 0) {
            EXPECT_TRUE(failed_with(next(station.send_cq.get()), Fault::flushed));
        }
        EXPECT_EQ(state_of(station.qp.get()), IBV_QPS_SQE);
        EXPECT_TRUE(stays_empty(station.receive_cq()));
        must(move_to(station.qp.get(), IBV_QPS_RTS));
        EXPECT_EQ(station.attempt(station.work(IBV_WR_SEND), self).status, IBV_WC_SUCCESS);
        station.received();
    });
}

TEST_P(Datagrams, LocalFaultStopsTheSendQueue) {
    check_local_fault(plan(), Fault::bad_local_key, [](Station&, Work& work) { work.request().sg_list->lkey ^= 1U; });
    check_local_fault(plan(), Fault::too_long, [](Station& station, Work& work) {
        work.from({station.memory.piece(0, station.device.port.max_msg_sz + 1)});
    });
}

TEST_P(Datagrams, AddressHandleOfAnotherDomainIsRefusedByTheDevice) {
    alone(plan(), [](Station& station) {
        const auto pd = own(ibv_alloc_pd(station.device.context.get()));
        const auto foreign = address_handle(station.device, station.peer.address, pd.get());
        station.receive(100);
        EXPECT_TRUE(
            failed_with(station.attempt(station.work(IBV_WR_SEND), Recipient{foreign.get(), station.qp->qp_num}),
                        Fault::bad_address_handle));
    });
}

TEST(EfaUd, LosesWhatNobodyTakes) {
    alone({.srd = false}, [](Station& station) {
        station.run(station.work(IBV_WR_SEND));
        EXPECT_TRUE(stays_empty(station.receive_cq()));
        station.receive(100);
        const Recipient wrong_key{station.ah.get(), station.qp->qp_num, test_qkey + 1};
        EXPECT_EQ(station.attempt(station.work(IBV_WR_SEND), wrong_key).status, IBV_WC_SUCCESS);
        EXPECT_TRUE(stays_empty(station.receive_cq()));
    });
}

TEST(Srd, SendOfExactlyTheMtuFits) {
    alone({}, [](Station& station) {
        const std::uint32_t length = station.device.port.max_msg_sz;
        fill(station.bytes(0, length), 1);
        station.receive(length, length);
        station.run(station.work(IBV_WR_SEND, length));
        EXPECT_EQ(station.received().byte_len, length);
        EXPECT_TRUE(holds(station.bytes(length, length), 1));
    });
}

TEST(Srd, RdmaNeedsTheBuildersAndOnePiece) {
    alone({}, [](Station& station) {
        const ibv_sge piece = station.memory.piece(0, 8);
        for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ}) {
            EXPECT_EQ(station.work(opcode).post(station.qp.get()), EINVAL);
            EXPECT_EQ(station.try_post({station.work(opcode).from({piece, piece})}), EINVAL);
            EXPECT_EQ(station.try_post({station.work(opcode).flag(IBV_SEND_INLINE)}), EINVAL);
        }
        EXPECT_EQ(station.work(IBV_WR_ATOMIC_FETCH_AND_ADD).post(station.qp.get()), EINVAL);
    });
}

TEST(Srd, RdmaLongerThanTheLimitFails) {
    alone({}, [](Station& station) {
        const std::size_t length = efa_limits(station.device).max_rdma_size + std::size_t{1};
        const Region huge(station.device.pd.get(), length, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
        const Work read = Work(IBV_WR_RDMA_READ, {huge.piece(0, length)}).to(huge.remote());
        EXPECT_TRUE(failed_with(station.attempt(read), Fault::too_long));
    });
}

TEST(Srd, WritesAndReadsAPeerThatMakesNoCallAndAReadCompletesAsASend) {
    constexpr std::size_t length = std::size_t{3} * mib + 1;
    for (const Memory memory : {Memory::ordinary, Memory::memfd}) {
        between_stations(
            {.bytes = length, .memory = memory},
            [](Station& station) {
                fill(station.bytes(), 1);
                EXPECT_EQ(station.run(station.work(IBV_WR_RDMA_WRITE, length)).opcode, IBV_WC_RDMA_WRITE);
                clear(station.bytes());
                EXPECT_EQ(station.run(station.work(IBV_WR_RDMA_READ, length)).opcode, IBV_WC_SEND);
                EXPECT_TRUE(holds(station.bytes(), 1));
                station.barrier();
            },
            [](Station& station) {
                station.barrier();
                EXPECT_TRUE(holds(station.bytes(), 1));
                EXPECT_TRUE(stays_empty(station.receive_cq()));
            });
    }
}

TEST(Srd, WriteWithImmediateConsumesAReceiveUnlessItIsUnsolicited) {
    static constexpr std::size_t length = 100'000;
    for (const bool unsolicited : {false, true}) {
        between_stations(
            {.bytes = 2 * length, .unsolicited = unsolicited},
            [](Station& station) {
                fill(station.bytes(0, length), 1);
                station.barrier();
                const Work write = station.work(IBV_WR_RDMA_WRITE_WITH_IMM, length).immediate(9);
                EXPECT_EQ(station.run(write).opcode, IBV_WC_RDMA_WRITE);
                station.run(station.work(IBV_WR_SEND));
            },
            [&](Station& station) {
                station.receive(8, length, 1);
                station.receive(8, length, 2);
                station.barrier();
                const Arrival written = station.received();
                EXPECT_EQ(written.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
                EXPECT_EQ(written.imm_data, 9U);
                EXPECT_EQ(written.byte_len, length);
                EXPECT_EQ(written.unsolicited, unsolicited);
                EXPECT_EQ(written.wr_id, unsolicited ? 0U : 1U);
                EXPECT_EQ(written.slid, number_of(station.ah.get()));
                EXPECT_EQ(written.src_qp, station.peer.address.qp_number);
                EXPECT_TRUE(holds(station.bytes(0, length), 1));
                const Arrival message = station.received();
                EXPECT_FALSE(message.unsolicited);
                EXPECT_EQ(message.wr_id, unsolicited ? 1U : 2U);
            });
    }
}

TEST(Srd, OnlyAnUnsolicitedWriteNeedsNoReceive) {
    alone({.rnr_retries = 0, .unsolicited = true}, [](Station& station) {
        station.run(station.work(IBV_WR_RDMA_WRITE_WITH_IMM));
        EXPECT_TRUE(station.received().unsolicited);
    });
    alone({.rnr_retries = 0}, [](Station& station) {
        EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_RDMA_WRITE_WITH_IMM)), Fault::not_ready));
    });
}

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

constexpr std::uint32_t burst = 64;
using Order = std::array<std::uint32_t, burst>;

struct Orders {
    Order completed;
    Order arrived;
    bool operator==(const Orders&) const = default;
};

// One batch, in two new processes with these settings.
Orders orders_with(const char* reorder, const char* seed) {
    const Mapping shared(sizeof(Orders), Memory::shared_anonymous);
    auto& orders = *reinterpret_cast<Orders*>(shared.data());
    in_a_process([&] {
        must(setenv("ANYVERBS_REORDER", reorder, 1) | setenv("ANYVERBS_SEED", seed, 1));
        between_stations(
            {.depth = burst},
            [&](Station& station) {
                std::vector<Work> batch;
                for (std::uint32_t i = 0; i < burst; ++i) {
                    batch.push_back(station.work(IBV_WR_SEND_WITH_IMM).immediate(i).id(i));
                }
                station.barrier();
                must(station.try_post(batch));
                for (std::uint32_t& id : orders.completed) id = station.sent().wr_id;
            },
            [&](Station& station) {
                for (std::uint32_t i = 0; i < burst; ++i) station.receive();
                station.barrier();
                for (std::uint32_t& number : orders.arrived) number = station.received().imm_data;
            });
    });
    return orders;
}

TEST(Reordering, IsRealAndRepeatsWithItsSeed) {
    Order posted{};
    std::iota(posted.begin(), posted.end(), 0);
    EXPECT_EQ(orders_with("0", "7").arrived, posted);

    const Orders first = orders_with("1", "7");
    for (const Order& order : {first.arrived, first.completed}) {
        EXPECT_NE(order, posted);
        EXPECT_TRUE(std::ranges::is_permutation(order, posted));
    }
    for (int run = 0; run < 3; ++run) {
        const Orders again = orders_with("1", "7");
        EXPECT_EQ(again.arrived, first.arrived);
        EXPECT_EQ(again.completed, first.completed);
    }
    EXPECT_NE(orders_with("1", "8").arrived, first.arrived);
}

TEST(Reordering, HoldsNothingBackFromASenderThatMakesNoMoreCalls) {
    in_a_process([] {
        must(setenv("ANYVERBS_REORDER", "1", 1));
        between_stations(
            {},
            [](Station& station) {
                for (int i = 0; i < 20; ++i) {
                    station.post(station.work(IBV_WR_SEND));
                    station.barrier();
                }
            },
            [](Station& station) {
                for (int i = 0; i < 20; ++i) {
                    station.receive();
                    station.received();
                    station.barrier();
                }
            });
    });
}

// Requests are posted one by one, and receives are so few that many sends have to wait and be tried again.
TEST(Reordering, EachMessageArrivesExactlyOnceAndIntact) {
    constexpr std::uint32_t count = 40 * burst;
    constexpr std::size_t room = 1000;
    const auto length_of = [](std::uint32_t number) { return number * 61 % room; };
    in_a_process([&] {
        must(setenv("ANYVERBS_REORDER", "1", 1));
        between_stations(
            {.depth = burst},
            [&](Station& station) {
                std::vector<int> completions(count);
                for (std::uint32_t first = 0; first < count; first += burst) {
                    for (std::uint32_t number = first; number < first + burst; ++number) {
                        const std::size_t offset = number % burst * room;
                        fill(station.bytes(offset, length_of(number)), number);
                        station.post(
                            station.work(IBV_WR_SEND_WITH_IMM, length_of(number), offset).immediate(number).id(number));
                    }
                    for (std::uint32_t i = 0; i < burst; ++i) ++completions.at(station.sent().wr_id);
                }
                EXPECT_EQ(completions, std::vector(count, 1));
            },
            [&](Station& station) {
                std::vector<std::uint32_t> arrivals;
                for (std::size_t slot = 0; slot < 24; ++slot) station.receive(room, slot * room, slot);
                while (arrivals.size() < count) {
                    const Arrival done = station.received();
                    arrivals.push_back(done.imm_data);
                    ASSERT_EQ(done.byte_len, length_of(done.imm_data));
                    ASSERT_TRUE(holds(station.bytes(done.wr_id * room, done.byte_len), done.imm_data));
                    station.receive(room, done.wr_id * room, done.wr_id);
                }
                EXPECT_TRUE(stays_empty(station.receive_cq()));
                EXPECT_FALSE(std::ranges::is_sorted(arrivals));
                std::ranges::sort(arrivals);
                EXPECT_EQ(std::ranges::adjacent_find(arrivals), arrivals.end());
            });
    });
}

}  // namespace
}  // namespace anyverbs::test
