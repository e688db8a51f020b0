// One request at a time, handed straight to the responder.
#include "nic/transport/responder.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "nic/assembly/nic.hpp"
#include "simulation.hpp"

namespace anyverbs::simulation {
namespace {

using nic::Operation;
using nic::Request;
using nic::Syndrome;

class OneRequest : public testing::Test {
protected:
    // The next that the receiver expects.
    Request request(Operation operation, std::uint32_t length) {
        const nic::ResponderRecord& record = core.queues.qp_record(pair.receiver->qp_num);
        Request made{.operation = operation,
                     .transport = TransportType::rc,
                     .mtu = IBV_MTU_1024,
                     .destination = record.gate,
                     .source = record.peer,
                     .length = length,
                     .total = length,
                     .remote_address = nic::address_of(pair.far().data())};
        made.key = pair.request({}, 0).key;
        return made;
    }
    Syndrome serve(const Request& request) {
        const nic::Guard guard(core.workers.first());
        return nic::Responder::serve(core.workers.first(), request, payload.data()).syndrome;
    }
    ibv_qp_state state() const {
        ibv_qp_attr attributes{};
        ibv_qp_init_attr created{};
        ibv_query_qp(pair.receiver, &attributes, IBV_QP_STATE, &created);
        return attributes.qp_state;
    }
    bool has_landed(std::size_t length) {
        return std::ranges::count(pair.far(), std::byte{7}) == static_cast<std::ptrdiff_t>(length);
    }

    Pair pair{TransportType::rc, {}, 8192};
    nic::Core& core = nic::Nic::obtain().core;
    Bytes payload = Bytes(4096, std::byte{7});
};

TEST_F(OneRequest, SendGetsAnRnrNakUntilAReceiveIsPosted) {
    EXPECT_EQ(serve(request(Operation::send, 100)), Syndrome::rnr_nak);
    pair.post_receive(9, 0, 100);
    EXPECT_EQ(serve(request(Operation::send, 100)), Syndrome::ack);
    pair.poll();
    ASSERT_EQ(pair.received.size(), 1U);
    EXPECT_EQ(pair.received[0].wr_id, 9U);
    EXPECT_EQ(pair.received[0].byte_len, 100U);
    EXPECT_TRUE(has_landed(100));
}

TEST_F(OneRequest, SendCompletesWithItsLastSegment) {
    pair.post_receive(1, 0, 4096);
    Request segment = request(Operation::send, 1024);
    segment.total = 2048;
    EXPECT_EQ(serve(segment), Syndrome::ack);
    pair.poll();
    EXPECT_TRUE(pair.received.empty());
    segment.offset = 1024;
    EXPECT_EQ(serve(segment), Syndrome::ack);
    pair.poll();
    ASSERT_EQ(pair.received.size(), 1U);
    EXPECT_EQ(pair.received[0].byte_len, 2048U);
}

TEST_F(OneRequest, LongSendIsInvalidAndFailsItsReceive) {
    pair.post_receive(1, 0, 99);
    EXPECT_EQ(serve(request(Operation::send, 100)), Syndrome::nak_invalid_request);
    pair.poll();
    ASSERT_EQ(pair.received.size(), 1U);
    EXPECT_EQ(pair.received[0].status, IBV_WC_LOC_LEN_ERR);
    EXPECT_EQ(state(), IBV_QPS_ERR);
}

TEST_F(OneRequest, StrangerAndWrongPsnAreDroppedWithoutATrace) {
    Request stranger = request(Operation::write, 8);
    ++stranger.source;
    EXPECT_EQ(serve(stranger), Syndrome::dropped);
    Request early = request(Operation::write, 8);
    early.psn = 5;
    EXPECT_EQ(serve(early), Syndrome::dropped);
    EXPECT_TRUE(has_landed(0));
    EXPECT_EQ(serve(request(Operation::write, 8)), Syndrome::ack);
    EXPECT_TRUE(has_landed(8));
}

TEST_F(OneRequest, WriteThatEndsPastItsRegionWritesNothing) {
    Request write = request(Operation::write, 8);
    write.remote_address += pair.far().size() - 7;
    EXPECT_EQ(serve(write), Syndrome::nak_remote_access);
    EXPECT_TRUE(has_landed(0));
    EXPECT_EQ(state(), IBV_QPS_ERR);
}

TEST_F(OneRequest, ReadReplacesThePayload) {
    pair.far()[1] = std::byte{42};
    EXPECT_EQ(serve(request(Operation::read, 2)), Syndrome::ack);
    EXPECT_EQ(Bytes(payload.begin(), payload.begin() + 3), (Bytes{std::byte{0}, std::byte{42}, std::byte{7}}));
}

}  // namespace
}  // namespace anyverbs::simulation
