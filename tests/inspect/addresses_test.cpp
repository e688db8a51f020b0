// What Linux and a RoCE card make of addresses, and how the causes are told.
#include <arpa/inet.h>

#include <cerrno>
#include <string>

#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

class RoceAddresses : public testing::Test {
    Settings settings_{{"QUIET", "0"}, {"EXPLAIN", "all"}, {"LINK", "ethernet"}};
};

Address at(const char* text) {
    Address address{.qp_number = 1};
    inet_pton(AF_INET6, text, &address.gid);
    return address;
}

TEST_F(RoceAddresses, GidThatNobodyHasIsRefused) {
    const std::string text = stderr_of([] {
        const Device device;
        Endpoint end(device);
        end.connect(end.card(), IBV_QPS_INIT);
        for (const auto& [gid, error] :
             {std::pair{"::ffff:127.0.0.99", ETIMEDOUT}, {"::ffff:192.0.2.9", ENETUNREACH}}) {
            ibv_ah_attr route = device.route_to(at(gid));
            EXPECT_EQ(refusal(ibv_create_ah(device.pd.get(), &route)), error);
            EXPECT_EQ(transition_to(IBV_QPS_RTR, device, end.options, at(gid)).apply(end.qp.get()), error);
        }
        EXPECT_EQ(end.state(), IBV_QPS_INIT);
    });
    EXPECT_TRUE(says(text, "no port answers for grh.dgid 127.0.0.99"));
    EXPECT_TRUE(says(text, "Other hosts need --net"));
}

TEST_F(RoceAddresses, ConnectionGetsTheHopLimitOfItsRoute) {
    in_a_process([] {
        const Loopback pair;
        ibv_qp_attr attributes{};
        ibv_qp_init_attr creation{};
        must(ibv_query_qp(pair.a.qp.get(), &attributes, IBV_QP_AV, &creation));
        EXPECT_EQ(attributes.ah_attr.grh.hop_limit, 64);
    });
}

TEST_F(RoceAddresses, TwoVersionsCannotTalk) {
    EXPECT_TRUE(says(stderr_of([] {
                         Device device;
                         Endpoint a(device, {.timeout = 10, .retries = 1});
                         Endpoint b(device);
                         b.connect(a.card());
                         device.gid_index = 2;
                         a.connect(b.card());
                         a.run(a.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
                     }),
                     "its GID is of RoCE v2 over IPv4, and the sender's of RoCE v1"));
}

}  // namespace
}  // namespace anyverbs::test
