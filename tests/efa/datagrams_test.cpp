// What SRD and UD have in common on EFA, and where UD differs.
#include "efa/station.hpp"

namespace anyverbs::test {
namespace {

constexpr std::uint32_t header = sizeof(ibv_grh);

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

}  // namespace
}  // namespace anyverbs::test
