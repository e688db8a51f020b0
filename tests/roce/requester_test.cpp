// The requester alone: its link only notes what it is given, and each test gives the verdicts.
#include "nic/transport/requester.hpp"

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "nic/assembly/nic.hpp"
#include "simulation.hpp"

namespace anyverbs::simulation {
namespace {

using nic::Syndrome;

struct NotingLink final : nic::Link, nic::Route {
    nic::Route* route(const nic::QpContext& /*from*/, const nic::Path& /*path*/,
                      std::uint32_t /*qpn*/) noexcept override {
        return this;
    }
    nic::SendStatus transmit(nic::Transfer& transfer) noexcept override {
        requests.push_back(transfer.request);
        cookies.push_back(transfer.cookie());
        return nic::SendStatus::in_flight;
    }
    bool progress(nic::PollMode /*mode*/) noexcept override { return false; }
    bool recall(std::uint32_t /*qpn*/, std::uint64_t /*since_ns*/) noexcept override { return true; }
    void join(const ibv_gid& /*group*/) override {}
    void leave(const ibv_gid& /*group*/) noexcept override {}

    std::vector<nic::Request> requests;
    std::vector<nic::Cookie> cookies;
};

class Verdicts : public testing::Test {
protected:
    void SetUp() override {
        pair.emplace(TransportType::rc);  // Starts the real link.
        pair.reset();
        swap_links();
        pair.emplace(TransportType::rc, PairOptions{.psn = 100, .rnr_retries = 0});
    }
    void TearDown() override {
        pair.reset();
        swap_links();
    }
    static nic::Worker& worker() { return nic::Nic::obtain().core.workers.first(); }
    void swap_links() {
        const nic::Exclusive all(worker().core);
        worker().wire.swap(spare);
    }
    void answer(std::size_t segment, Syndrome syndrome) {
        {
            const nic::Guard guard(worker());
            nic::Requester::settle(worker(), nic::Cookie(link.cookies.at(segment)), {syndrome}, nullptr);
        }
        pair->poll();
    }
    [[nodiscard]] std::vector<ibv_wc_status> statuses() const {
        std::vector<ibv_wc_status> all;
        for (const ibv_wc& wc : pair->sent) all.push_back(wc.status);
        return all;
    }

    std::unique_ptr<nic::Link> spare = std::make_unique<NotingLink>();
    NotingLink& link = static_cast<NotingLink&>(*spare);
    std::optional<Pair> pair;
};

TEST_F(Verdicts, WorkCompletesOnlyWithItsAckAndPsnsCountPackets) {
    pair->post(IBV_WR_SEND, 1, 0, 0, 2049);
    pair->post(IBV_WR_RDMA_WRITE, 2, 0, 0, 8);
    pair->poll();
    ASSERT_EQ(link.requests.size(), 2U);
    EXPECT_EQ(link.requests[0].psn, 100U);
    EXPECT_EQ(link.requests[1].psn, 103U);
    EXPECT_TRUE(pair->sent.empty());
    answer(0, Syndrome::ack);
    EXPECT_EQ(statuses(), std::vector{IBV_WC_SUCCESS});
}

TEST_F(Verdicts, LongWorkGoesInSegmentsAndCompletesOnce) {
    pair->post(IBV_WR_RDMA_WRITE, 1, 0, 0, nic::max_segment + 1);
    pair->poll();
    answer(0, Syndrome::ack);
    EXPECT_TRUE(pair->sent.empty());
    ASSERT_EQ(link.requests.size(), 2U);
    EXPECT_EQ(link.requests[1].offset, nic::max_segment);
    answer(1, Syndrome::ack);
    EXPECT_EQ(statuses(), std::vector{IBV_WC_SUCCESS});
}

TEST_F(Verdicts, ReadsBeyondTheDepthWait) {
    for (std::uint64_t id = 0; id < 5; ++id) pair->post(IBV_WR_RDMA_READ, id, 0, 0, 8);
    EXPECT_EQ(link.requests.size(), 4U);
    answer(0, Syndrome::ack);
    EXPECT_EQ(link.requests.size(), 5U);
}

class Naks : public Verdicts, public testing::WithParamInterface<std::pair<Syndrome, ibv_wc_status>> {};

TEST_P(Naks, FailTheWorkAndFlushTheRestForGood) {
    pair->post(IBV_WR_SEND, 1, 0, 0, 8);
    pair->post(IBV_WR_SEND, 2, 0, 0, 8);
    answer(0, GetParam().first);
    answer(1, Syndrome::ack);
    EXPECT_EQ(statuses(), (std::vector{GetParam().second, IBV_WC_WR_FLUSH_ERR}));
}

INSTANTIATE_TEST_SUITE_P(Each, Naks,
                         testing::Values(std::pair(Syndrome::rnr_nak, IBV_WC_RNR_RETRY_EXC_ERR),
                                         std::pair(Syndrome::nak_invalid_request, IBV_WC_REM_INV_REQ_ERR),
                                         std::pair(Syndrome::nak_remote_access, IBV_WC_REM_ACCESS_ERR),
                                         std::pair(Syndrome::nak_remote_operation, IBV_WC_REM_OP_ERR),
                                         std::pair(Syndrome::timed_out, IBV_WC_RETRY_EXC_ERR)));

}  // namespace
}  // namespace anyverbs::simulation
