// The connection manager's listener, against a client that never finishes connecting.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include <atomic>
#include <span>
#include <vector>

#include "nic/cm/mad.hpp"
#include "nic/links/roce/packet.hpp"
#include "simulation.hpp"

namespace anyverbs::simulation {
namespace {

using namespace nic::roce;

// A listener, with the far host as its client.
class Listening : public testing::Test {
protected:
    static constexpr std::uint16_t port = 7001;
    static constexpr int half_open_limit = 1024;

    void SetUp() override {
        fcntl(channel->fd, F_SETFL, O_NONBLOCK);
        sockaddr_in address{.sin_family = AF_INET, .sin_port = htobe16(port)};
        ASSERT_EQ(rdma_create_id(channel, ids.data(), nullptr, RDMA_PS_TCP), 0);
        ASSERT_EQ(rdma_bind_addr(ids[0], reinterpret_cast<sockaddr*>(&address)), 0);
        ASSERT_EQ(rdma_listen(ids[0], 2 * half_open_limit), 0);
        network.reset({.loss = 1}, 0);
    }
    void TearDown() override {
        network.reset({.loss = 1}, 0);
        for (; !ids.empty(); ids.pop_back()) rdma_destroy_id(ids.back());
        rdma_destroy_event_channel(channel);
        network.reset({}, 0);
    }

    void request_from(std::uint32_t sender) {
        network.inject_management(nic::cm::encode(
            {.message = {.kind = nic::cm::MessageKind::request, .sender = sender, .path = {.mtu = IBV_MTU_1024}},
             .service_id = nic::cm::service_id_of(RDMA_PS_TCP, port)}));
        for (rdma_cm_event* event = nullptr; rdma_get_cm_event(channel, &event) == 0; rdma_ack_cm_event(event))
            ids.push_back(event->id);
    }

    Network& network = Network::get();
    const Pair starts_the_link{TransportType::ud, {}, 4096};
    rdma_event_channel* channel = rdma_create_event_channel();
    std::vector<rdma_cm_id*> ids{nullptr};
};

// Messages are repeated in real time, and given up by the simulated clock.
TEST_F(Listening, AReceiptPutsOffTheDeadlineOnlyOnce) {
    constexpr std::uint32_t client = 999;
    std::atomic<std::uint32_t> server = 0;
    std::atomic<int> replies = 0;
    const auto gives_up_after = [&](std::uint64_t seconds) {
        network.run(seconds * 1000 * millisecond);
        pollfd events{.fd = channel->fd, .events = POLLIN};
        for (const int before = replies; replies == before;) {
            if (poll(&events, 1, 1) == 1) return true;
        }
        return false;
    };
    request_from(client);
    ASSERT_EQ(ids.size(), 2U);
    network.set_tap([&](std::span<const std::byte> bytes) {
        const Packet packet = *parse(bytes);
        const nic::cm::Message message = nic::cm::decode({packet.payload, packet.length})->message;
        if (message.receiver != client) return false;
        server = message.sender;
        ++replies;
        return false;
    });
    rdma_conn_param parameters{.qp_num = 7};
    EXPECT_EQ(rdma_accept(ids[1], &parameters), 0);
    for (int copy = 0; copy < 2; ++copy) {
        network.inject_management(
            nic::cm::encode({.message = {.kind = nic::cm::MessageKind::receipt, .sender = client, .receiver = server},
                             .about = nic::cm::Mad::About::reply}));
    }
    EXPECT_FALSE(gives_up_after(15 + 59));
    EXPECT_TRUE(gives_up_after(2));
    network.set_tap(nullptr);
    rdma_cm_event* event = nullptr;
    ASSERT_EQ(rdma_get_cm_event(channel, &event), 0);
    EXPECT_EQ(event->event, RDMA_CM_EVENT_UNREACHABLE);
    rdma_ack_cm_event(event);
}

TEST_F(Listening, HalfOpenConnectionsAreBounded) {
    for (std::uint32_t sender = 1000; sender < 1000 + half_open_limit + 10; ++sender) request_from(sender);
    EXPECT_EQ(ids.size(), 1 + half_open_limit);
    EXPECT_EQ(Network::counters().overload, 10U);
}

}  // namespace
}  // namespace anyverbs::simulation
