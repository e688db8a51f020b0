// A port that is on the wire follows its interface, and finds its neighbours as Linux does.
#include <arpa/inet.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "inspect/transcript.hpp"
#include "support/endpoint.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

ibv_gid gid_of(const std::string& ipv4) {
    ibv_gid gid{};
    inet_pton(AF_INET6, ("::ffff:" + ipv4).c_str(), &gid);
    return gid;
}

// On the hosts' subnet, and nobody's.
std::string spare_address() { return own_address().substr(0, own_address().rfind('.')) + ".250"; }

int index_of(const Device& device, const ibv_gid& wanted) {
    for (int index = 0; index < device.port.gid_tbl_len; ++index) {
        ibv_gid gid{};
        must(ibv_query_gid(device.context.get(), port_number, index, &gid));
        if (std::memcmp(&gid, &wanted, sizeof gid) == 0) return index;
    }
    return -1;
}

void await(const Device& device, ibv_event_type event) {
    while (device.next_event().event_type != event) {
    }
}

ibv_port_state port_state(const Device& device) {
    ibv_port_attr port{};
    must(ibv_query_port(device.context.get(), port_number, &port));
    return port.state;
}

TEST(Interface, NewAddressBecomesAGidThatCarriesTraffic) {
    const std::string address = spare_address();
    const auto changing = [&](Channel& other) {
        Device device;
        Endpoint end(device);
        const ibv_gid first = device.gid;
        const int first_index = device.gid_index;
        administer("ip address add " + address + "/32 dev $ANYVERBS_NET");
        await(device, IBV_EVENT_GID_CHANGE);
        device.gid = gid_of(address);
        wait_until([&] { return (device.gid_index = index_of(device, device.gid)) >= 0; });
        EXPECT_EQ(index_of(device, first), first_index);
        std::string shown;
        std::ifstream("/sys/class/infiniband/any_0/ports/1/gids/" + std::to_string(device.gid_index)) >> shown;
        EXPECT_TRUE(shown.starts_with("0000:0000:0000:0000:0000:ffff:") && shown.ends_with("fa")) << shown;
        end.connect(other);
        end.run(end.work(IBV_WR_RDMA_READ));
        other.barrier();
        administer("ip address delete " + address + "/32 dev $ANYVERBS_NET");
        await(device, IBV_EVENT_GID_CHANGE);
        wait_until([&] { return index_of(device, device.gid) < 0; });
        ibv_ah_attr route = device.route_to(end.peer.address);
        EXPECT_EQ(refusal(ibv_create_ah(device.pd.get(), &route)), ENODATA);
    };
    Child peer([](Channel& other) {
        const Device device;
        Endpoint end(device);
        end.connect(other);
        other.barrier();
    });
    changing(peer.channel());
}

TEST(Interface, PortIsDownWithItsLink) {
    const Device device;
    administer("ip link set $ANYVERBS_NET down");
    EXPECT_EQ(port_state(device), IBV_PORT_DOWN);
    await(device, IBV_EVENT_PORT_ERR);
    administer("ip link set $ANYVERBS_NET up");
    await(device, IBV_EVENT_PORT_ACTIVE);
    EXPECT_EQ(port_state(device), IBV_PORT_ACTIVE);
}

TEST(Interface, HostThatDoesNotAnswerIsRefusedOnTheWayToRtr) {
    const std::string text = stderr_of([] {
        const Device device;
        Endpoint end(device);
        end.connect(end.card(), IBV_QPS_INIT);
        const auto aim_at = [&](const std::string& host) {
            return transition_to(IBV_QPS_RTR, device, end.options, {gid_of(host), 1}).apply(end.qp.get());
        };
        EXPECT_EQ(aim_at(spare_address()), ETIMEDOUT);
        EXPECT_EQ(end.state(), IBV_QPS_INIT);
        EXPECT_EQ(aim_at(other_address()), 0);
    });
    EXPECT_TRUE(says(text, "answers for grh.dgid " + spare_address()));
}

TEST(Interface, SecondDeviceSaysThatItIsOffTheNetwork) {
    const Settings two{{"NIC", "generic,generic"}};
    const std::string text = stderr_of([] {
        const Device second(1);
        ibv_ah_attr route = second.route_to({gid_of(other_address())});
        EXPECT_EQ(refusal(ibv_create_ah(second.pd.get(), &route)), ENETUNREACH);
    });
    EXPECT_TRUE(says(text, "Give --net once for each device"));
}

TEST(Interface, SilenceIsPutDownToOurOwnAllowList) {
    const Settings only_ourselves{{"ALLOW", own_address()}};
    const std::string text = stderr_of([] {
        const Device device;
        Endpoint end(device, {.timeout = 10, .retries = 0});
        end.connect({{gid_of(other_address()), 1}});
        end.run(end.work(IBV_WR_SEND), IBV_WC_RETRY_EXC_ERR);
    });
    EXPECT_TRUE(says(text, "our own --allow drops its answers. Add " + other_address()));
}

}  // namespace
}  // namespace anyverbs::test
