// Synchronous ids, and the inline helpers of rdma_verbs.h.
#include <netdb.h>

#include <cstring>

#include "cm/ids.hpp"

namespace anyverbs::test {
namespace {

Id endpoint(int flags, std::uint16_t port, ibv_qp_type type = IBV_QPT_RC) {
    const rdma_addrinfo hints{
        .ai_flags = flags, .ai_qp_type = type, .ai_port_space = type == IBV_QPT_RC ? RDMA_PS_TCP : RDMA_PS_IB};
    rdma_addrinfo* found = nullptr;
    const std::string host = (flags & RAI_PASSIVE) != 0 ? local_host() : peer_host();
    must(rdma_getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found));
    const std::unique_ptr<rdma_addrinfo, Release> info(found);
    ibv_qp_init_attr wanted = queue_pair_for(type);
    if (type == IBV_QPT_XRC_RECV) wanted.cap.max_send_wr = 0;
    if (type == IBV_QPT_XRC_SEND) wanted.cap.max_recv_wr = wanted.cap.max_recv_sge = 0;
    rdma_cm_id* id = nullptr;
    must(rdma_create_ep(&id, found, nullptr, &wanted));
    return Id(id);
}

struct Server {
    explicit Server(Channel& client, ibv_qp_type type = IBV_QPT_RC) : listener(endpoint(RAI_PASSIVE, 0, type)) {
        must(rdma_listen(listener.get(), 0));
        client.tell(port_of(listener.get()));
        rdma_cm_id* requester = nullptr;
        must(rdma_get_request(listener.get(), &requester));
        id.reset(requester);
    }
    Id listener;
    Id id;
};

TEST(Endpoint, ConnectsSendsAndDisconnects) {
    in_two_processes(
        [](Channel& client) {
            const Server server(client);
            ASSERT_NE(server.id->qp, nullptr);
            EXPECT_EQ(server.listener->qp, nullptr);
            must(rdma_accept(server.id.get(), nullptr));
            exchange_messages(server.id.get(), client);
            must(rdma_disconnect(server.id.get()));
        },
        [](Channel& server) {
            const Id id = endpoint(0, server.hear<std::uint16_t>());
            EXPECT_EQ(id->send_cq->cq_context, id.get());
            EXPECT_EQ(id->recv_cq->channel, id->recv_cq_channel);
            EXPECT_NE(id->send_cq_channel, id->recv_cq_channel);
            EXPECT_GE(id->recv_cq->cqe, 8);
            must(rdma_connect(id.get(), nullptr));
            EXPECT_EQ(id->event->event, RDMA_CM_EVENT_ESTABLISHED);
            exchange_messages(id.get(), server);
            must(rdma_disconnect(id.get()));
            EXPECT_EQ(id->event->event, RDMA_CM_EVENT_DISCONNECTED);
        });
}

TEST(Endpoint, ReportsRejectionAsConnectionRefused) {
    in_two_processes([](Channel& client) { must(rdma_reject(Server(client).id.get(), "no", 3)); },
                     [](Channel& server) {
                         const Id id = endpoint(0, server.hear<std::uint16_t>());
                         EXPECT_EQ(failure(rdma_connect(id.get(), nullptr)), ECONNREFUSED);
                         EXPECT_STREQ(static_cast<const char*>(id->event->param.conn.private_data), "no");
                         // librdmacm would wait for ever.
                         if (on_anyverbs()) {
                             EXPECT_EQ(failure(rdma_disconnect(id.get())), EINVAL);
                         }
                     });
}

TEST(Endpoint, DisconnectsFromAStoppedPeerWithASendOutstanding) {
    ONLY_ON_ANYVERBS();
    in_a_process([] {
        Child peer([](Channel& client) {
            const Server server(client);
            must(rdma_accept(server.id.get(), nullptr));
            client.barrier();
            client.barrier();
        });
        const Id id = endpoint(0, peer.channel().hear<std::uint16_t>());
        must(rdma_connect(id.get(), nullptr));
        peer.channel().barrier();
        peer.stop();
        must(rdma_post_sendv(id.get(), nullptr, nullptr, 0, 0));
        must(rdma_disconnect(id.get()));
        EXPECT_EQ(id->event->event, RDMA_CM_EVENT_DISCONNECTED);
        next(id->send_cq, IBV_WC_WR_FLUSH_ERR);
        peer.resume();
        peer.channel().barrier();
        peer.join();
    });
}

TEST(Endpoint, ThatReceivesXrcCannotConnect) {
    SKIP_UNLESS(offers(IBV_DEVICE_XRC));
    in_a_process([] { EXPECT_EQ(failure(rdma_connect(endpoint(0, 7471, IBV_QPT_XRC_RECV).get(), nullptr)), EINVAL); });
}

TEST(Endpoint, ReceivesIntoItsSharedQueue) {
    in_two_processes(
        [](Channel& client) {
            const Events events;
            const Id listener = events.listener();
            client.tell(port_of(listener.get()));
            const Id id = events.request();
            ibv_srq_init_attr wanted{.attr = {.max_wr = 8, .max_sge = 1}};
            must(rdma_create_srq(id.get(), nullptr, &wanted));
            create_queue_pair(id.get());
            EXPECT_EQ(id->qp->srq, id->srq);
            must(rdma_accept(id.get(), nullptr));
            exchange_messages(id.get(), client);
        },
        [](Channel& server) {
            const Id id = endpoint(0, server.hear<std::uint16_t>());
            must(rdma_connect(id.get(), nullptr));
            EXPECT_EQ(id->event->param.conn.srq, 1);
            exchange_messages(id.get(), server);
        });
}

TEST(Endpoint, ConnectsUnreliablyInTheIbPortSpace) {
    in_two_processes(
        [](Channel& client) {
            const Server server(client, IBV_QPT_UC);
            must(rdma_accept(server.id.get(), nullptr));
            exchange_messages(server.id.get(), client);
        },
        [](Channel& server) {
            const auto port = server.hear<std::uint16_t>();
            const Id id = endpoint(0, port, IBV_QPT_UC);
            must(rdma_connect(id.get(), nullptr));
            exchange_messages(id.get(), server);
        });
}

TEST(Endpoint, ConnectsXrcInTheIbPortSpace) {
    SKIP_UNLESS(offers(IBV_DEVICE_XRC));
    in_two_processes(
        [](Channel& client) {
            const Server server(client, IBV_QPT_XRC_RECV);
            rdma_cm_id* id = server.id.get();
            EXPECT_EQ(id->event->param.conn.initiator_depth, 0);
            ibv_srq_init_attr wanted{.attr = {.max_wr = 8, .max_sge = 1}};
            must(rdma_create_srq(id, nullptr, &wanted));
            const Region memory(id->pd, 64);
            must(post_receive(id->srq, {memory.piece(0, 64)}));
            must(rdma_accept(id, nullptr));
            std::uint32_t number = 0;
            must(ibv_get_srq_num(id->srq, &number));
            client.tell(number);
            next(id->recv_cq, IBV_WC_SUCCESS);
            EXPECT_TRUE(holds(memory.bytes(0, 64), 5));
            client.barrier();
        },
        [](Channel& server) {
            const Id id = endpoint(0, server.hear<std::uint16_t>(), IBV_QPT_XRC_SEND);
            must(rdma_connect(id.get(), nullptr));
            EXPECT_EQ(id->event->param.conn.srq, 1);
            const Region memory(id->pd, 64);
            fill(memory.bytes(), 5);
            must(Work(IBV_WR_SEND, {memory.piece(0, 64)}).to_srq(server.hear<std::uint32_t>()).post(id->qp));
            next(id->send_cq, IBV_WC_SUCCESS);
            server.barrier();
        });
}

using Registration = ibv_mr* (*)(rdma_cm_id*, void*, std::size_t);

// The target makes no library call while it is read or written.
void access(Registration registration, bool writes, bool allowed) {
    constexpr std::size_t length = 5000;
    constexpr std::uint64_t targets = 1;
    constexpr std::uint64_t initiators = 2;
    in_two_processes(
        [&](Channel& client) {
            const Server server(client);
            const Mapping memory(length);
            fill(memory.bytes(), targets);
            const auto mr = own(registration(server.id.get(), memory.data(), length));
            must(rdma_accept(server.id.get(), nullptr));
            client.tell(remote_of(mr.get()));
            client.barrier();
            EXPECT_TRUE(holds(memory.bytes(0, length), writes && allowed ? initiators : targets));
            EXPECT_TRUE(stays_empty(server.id->recv_cq));
        },
        [&](Channel& server) {
            const Id id = endpoint(0, server.hear<std::uint16_t>());
            const Mapping memory(length);
            fill(memory.bytes(), initiators);
            const auto mr = own(rdma_reg_msgs(id.get(), memory.data(), length));
            must(rdma_connect(id.get(), nullptr));
            const auto remote = server.hear<Remote>();
            const auto post = writes ? rdma_post_write : rdma_post_read;
            for (const ibv_wc_status failed : {IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR}) {
                must(post(id.get(), nullptr, memory.data(), length, mr.get(), 0, remote.address, remote.key));
                ibv_wc completion{};
                ASSERT_EQ(rdma_get_send_comp(id.get(), &completion), 1);
                EXPECT_EQ(completion.status, allowed ? IBV_WC_SUCCESS : failed);
            }
            EXPECT_TRUE(holds(memory.bytes(0, length), !writes && allowed ? targets : initiators));
            server.barrier();
        });
}

TEST(Endpoint, ReadsOnlyWhatIsRegisteredForReading) {
    access(rdma_reg_read, false, true);
    access(rdma_reg_write, false, false);
    access(rdma_reg_msgs, false, false);
}

TEST(Endpoint, WritesOnlyWhatIsRegisteredForWriting) {
    access(rdma_reg_write, true, true);
    access(rdma_reg_read, true, false);
    access(rdma_reg_msgs, true, false);
}

TEST(AddressInfo, FollowsItsHints) {
    in_a_process([] {
        const auto resolve = [](const char* node, const char* service, const rdma_addrinfo* hints) {
            rdma_addrinfo* found = nullptr;
            must(rdma_getaddrinfo(node, service, hints, &found));
            return std::unique_ptr<rdma_addrinfo, Release>(found);
        };
        auto info = resolve("127.0.0.1", "7471", nullptr);
        EXPECT_EQ(info->ai_qp_type, IBV_QPT_RC);
        EXPECT_EQ(info->ai_port_space, RDMA_PS_TCP);
        EXPECT_EQ(info->ai_src_addr, nullptr);
        ASSERT_EQ(info->ai_dst_len, sizeof(sockaddr_in));
        EXPECT_EQ(std::memcmp(info->ai_dst_addr, Ip("127.0.0.1", 7471).get(), info->ai_dst_len), 0);

        rdma_addrinfo hints{.ai_flags = RAI_PASSIVE, .ai_family = AF_INET6, .ai_port_space = RDMA_PS_UDP};
        info = resolve(nullptr, "7471", &hints);
        EXPECT_EQ(info->ai_flags, RAI_PASSIVE);
        EXPECT_EQ(info->ai_qp_type, IBV_QPT_UD);
        EXPECT_EQ(info->ai_dst_addr, nullptr);
        EXPECT_EQ(host_of(info->ai_src_addr), "::");

        const Ip source("127.0.0.2");
        hints = {.ai_flags = RAI_NUMERICHOST, .ai_src_len = sizeof(sockaddr_in), .ai_src_addr = source.get()};
        EXPECT_EQ(host_of(resolve("127.0.0.1", "7471", &hints)->ai_src_addr), "127.0.0.2");
        rdma_addrinfo* none = nullptr;
        EXPECT_EQ(rdma_getaddrinfo("not a number", "7471", &hints, &none), EAI_NONAME);
        EXPECT_EQ(failure(rdma_getaddrinfo(nullptr, nullptr, nullptr, &none)), EINVAL);
    });
}

}  // namespace
}  // namespace anyverbs::test
