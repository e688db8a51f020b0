// Event-driven connections: the handshake, what it carries, and how it ends.
#include <array>

#include "cm/ids.hpp"

namespace anyverbs::test {
namespace {

TEST(Connection, CarriesMessagesAndAgreesOnBothEnds) {
    const auto check = [](const Id& id, Channel& peer) {
        EXPECT_EQ(ntohs(rdma_get_dst_port(id.get())), peer.exchange(port_of(id.get())));
        EXPECT_EQ(host_of(rdma_get_peer_addr(id.get())), peer_host());
        EXPECT_EQ(id->route.num_paths, 1);
        const ibv_qp_attr own = attributes_of(id->qp);
        EXPECT_EQ(own.qp_state, IBV_QPS_RTS);
        EXPECT_EQ(own.dest_qp_num, peer.exchange(id->qp->qp_num));
        exchange_messages(id.get(), peer);
    };
    in_two_processes(
        [&](Channel& peer) {
            const Events events;
            check(events.serve(peer), peer);
        },
        [&](Channel& peer) {
            const Events events;
            check(events.dial(peer), peer);
        });
}

TEST(Connection, PassesParametersAndPrivateData) {
    const Mapping data(256);
    fill(data.bytes(), 7);
    in_two_processes(
        [&](Channel& client) {
            const Events events;
            const Id listener = events.listener();
            listener->context = &client;
            client.tell(port_of(listener.get()));
            Event request = events.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
            const Id id(request->id);
            EXPECT_EQ(request->listen_id, listener.get());
            EXPECT_NE(id.get(), listener.get());
            EXPECT_EQ(id->context, &client);
            EXPECT_TRUE(same(private_data_of(request), data.bytes(0, 56)));
            const rdma_conn_param asked = request->param.conn;
            request.reset();
            EXPECT_EQ(asked.responder_resources, 3);
            EXPECT_EQ(asked.initiator_depth, 5);
            EXPECT_EQ(asked.retry_count, 7);
            EXPECT_EQ(asked.rnr_retry_count, 4);
            EXPECT_EQ(asked.qp_num, client.hear<std::uint32_t>());

            create_queue_pair(id.get());
            rdma_conn_param answer = carrying(data.bytes(0, 196));
            answer.responder_resources = 2;
            answer.initiator_depth = RDMA_MAX_INIT_DEPTH;
            answer.rnr_retry_count = 6;
            must(rdma_accept(id.get(), &answer));
            const ibv_qp_attr own = attributes_of(id->qp);
            EXPECT_EQ(own.qp_state, IBV_QPS_RTS);
            EXPECT_GE(own.max_rd_atomic, 5);  // Devices may round up.
            EXPECT_EQ(own.rnr_retry, 4);
            events.expect(RDMA_CM_EVENT_ESTABLISHED);
            client.barrier();
        },
        [&](Channel& server) {
            const Events events;
            const Id id = events.routed({peer_host(), server.hear<std::uint16_t>()});
            create_queue_pair(id.get());
            EXPECT_EQ(attributes_of(id->qp).qp_state, IBV_QPS_INIT);
            std::uint8_t timeout = 12;
            must(rdma_set_option(id.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof timeout));
            rdma_conn_param wanted = carrying(data.bytes(0, 56));
            wanted.responder_resources = 5;
            wanted.initiator_depth = 3;
            wanted.retry_count = 10;
            wanted.rnr_retry_count = 4;
            must(rdma_connect(id.get(), &wanted));
            server.tell(id->qp->qp_num);
            const Event established = events.expect(RDMA_CM_EVENT_ESTABLISHED);
            EXPECT_TRUE(same(private_data_of(established), data.bytes(0, 196)));
            EXPECT_EQ(established->param.conn.initiator_depth, 2);
            EXPECT_EQ(established->param.conn.responder_resources, 5);
            const ibv_qp_attr own = attributes_of(id->qp);
            EXPECT_EQ(own.max_rd_atomic, 2);
            EXPECT_EQ(own.retry_cnt, 7);
            EXPECT_EQ(own.rnr_retry, 6);
            EXPECT_EQ(own.timeout, 12);
            server.barrier();
        });
}

// Takes a queue pair that the id does not own to RTS, and passes a message over it.
class OwnQueuePair {
public:
    explicit OwnQueuePair(rdma_cm_id* id)
        : id_(id), memory_(id->pd, 128), cq_(own(ibv_create_cq(id->verbs, 8, nullptr, nullptr, 0))) {
        ibv_qp_init_attr wanted = queue_pair_for(IBV_QPT_RC);
        wanted.send_cq = wanted.recv_cq = cq_.get();
        qp_ = own(ibv_create_qp(id->pd, &wanted));
    }
    [[nodiscard]] rdma_conn_param parameters() const { return {.retry_count = 7, .qp_num = qp_->qp_num}; }
    void connect() {
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
            ibv_qp_attr attributes{.qp_state = state};
            int mask = 0;
            must(rdma_init_qp_attr(id_, &attributes, &mask));
            must(ibv_modify_qp(qp_.get(), &attributes, mask));
        }
        must(post_receive(qp_.get(), {memory_.piece(64, 64)}));
    }
    void send() {
        fill(memory_.bytes(0, 64), 3);
        must(Work(IBV_WR_SEND, {memory_.piece(0, 64)}).post(qp_.get()));
        next(cq_.get(), IBV_WC_SUCCESS);
    }
    void receive() {
        next(cq_.get(), IBV_WC_SUCCESS);
        EXPECT_TRUE(holds(memory_.bytes(64, 64), 3));
    }

private:
    rdma_cm_id* id_;
    Region memory_;
    Owned<ibv_cq> cq_;
    Owned<ibv_qp> qp_;
};

void connect_own_queue_pairs(bool by_notification) {
    in_two_processes(
        [&](Channel& client) {
            const Events events;
            const Id listener = events.listener();
            client.tell(port_of(listener.get()));
            const Id id = events.request();
            OwnQueuePair queue_pair(id.get());
            queue_pair.connect();
            rdma_conn_param parameters = queue_pair.parameters();
            must(rdma_accept(id.get(), &parameters));
            queue_pair.receive();  // Data may come before the handshake has ended.
            EXPECT_TRUE(events.stays_quiet());
            if (by_notification) must(rdma_notify(id.get(), IBV_EVENT_COMM_EST));
            if (!by_notification) client.barrier();
            events.expect(RDMA_CM_EVENT_ESTABLISHED);
            if (by_notification) client.barrier();
            EXPECT_EQ(failure(rdma_notify(id.get(), IBV_EVENT_COMM_EST)), EISCONN);
            queue_pair.send();
            EXPECT_TRUE(events.stays_quiet());
            client.barrier();
        },
        [&](Channel& server) {
            const Events events;
            const Id id = events.routed({peer_host(), server.hear<std::uint16_t>()});
            OwnQueuePair queue_pair(id.get());
            rdma_conn_param parameters = queue_pair.parameters();
            must(rdma_connect(id.get(), &parameters));
            events.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
            queue_pair.connect();
            queue_pair.send();
            server.barrier();
            must(rdma_establish(id.get()));
            queue_pair.receive();
            EXPECT_TRUE(events.stays_quiet());
            server.barrier();
        });
}

TEST(Connection, WithOwnQueuePairsIsEstablishedOnlyOnRequest) { connect_own_queue_pairs(false); }
TEST(Connection, IsEstablishedOnceByNotification) { connect_own_queue_pairs(true); }

TEST(Connection, CarriesEnhancedEstablishmentOptions) {
    in_a_process([] {
        const Events server;
        const Events client;
        const Id listener = server.listener();
        const Id active = client.routed({local_host(), port_of(listener.get())});
        ibv_ece options{.vendor_id = 0x123456, .options = 0xa};
        must(rdma_set_local_ece(active.get(), &options));
        must(rdma_connect(active.get(), nominal_parameters()));
        const Id passive = server.request();
        ibv_ece heard{};
        must(rdma_get_remote_ece(passive.get(), &heard));
        EXPECT_EQ(heard.vendor_id, 0x123456);
        EXPECT_EQ(heard.options, 0xa);

        options.options = 0x2;
        must(rdma_set_local_ece(passive.get(), &options));
        must(rdma_accept(passive.get(), nominal_parameters()));
        client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
        must(rdma_get_remote_ece(active.get(), &heard));
        EXPECT_EQ(heard.options, 0x2);
        must(rdma_reject_ece(active.get(), nullptr, 0));
        EXPECT_EQ(server.expect(RDMA_CM_EVENT_REJECTED)->status, 35);
    });
}

TEST(Connection, RejectionCarriesDataAndFailsTheQueuePair) {
    const Mapping data(256);
    fill(data.bytes(), 9);
    in_two_processes(
        [&](Channel& client) {
            const Events events;
            const Id listener = events.listener();
            client.tell(port_of(listener.get()));
            const Id id = events.request();
            EXPECT_EQ(failure(rdma_reject(id.get(), data.data(), 149)), EINVAL);
            must(rdma_reject(id.get(), data.data(), 148));
            EXPECT_EQ(failure(rdma_accept(id.get(), nominal_parameters())), EINVAL);
        },
        [&](Channel& server) {
            const Events events;
            const Id id = events.routed({peer_host(), server.hear<std::uint16_t>()});
            create_queue_pair(id.get());
            must(rdma_connect(id.get(), nullptr));
            const Event rejected = events.expect(RDMA_CM_EVENT_REJECTED);
            EXPECT_EQ(rejected->status, 28);
            EXPECT_TRUE(same(private_data_of(rejected), data.bytes(0, 148)));
            EXPECT_EQ(attributes_of(id->qp).qp_state, IBV_QPS_ERR);
        });
}

TEST(Connection, IsRejectedWhereNobodyListens) {
    in_a_process([] {
        const Events events;
        const Id silent = events.bound(local_host());
        const Id id = events.routed({local_host(), port_of(silent.get())});
        must(rdma_connect(id.get(), nominal_parameters()));
        EXPECT_EQ(events.expect(RDMA_CM_EVENT_REJECTED)->status, 8);
    });
}

TEST(Connection, FindsAListenerThatComesAMomentLate) {
    ONLY_ON_ANYVERBS();
    in_a_process([] {
        const Events events;
        const Id listener = events.bound(local_host());
        const Ip destination(local_host(), port_of(listener.get()));
        const Id withdrawn = events.routed(destination);
        const Id id = events.routed(destination);
        must(rdma_connect(withdrawn.get(), nominal_parameters()));
        must(rdma_reject(withdrawn.get(), nullptr, 0));
        must(rdma_connect(id.get(), nominal_parameters()));
        must(rdma_listen(listener.get(), 0));
        const Id passive = events.request();
        EXPECT_EQ(rdma_get_dst_port(passive.get()), rdma_get_src_port(id.get()));
        EXPECT_TRUE(events.stays_quiet());
    });
}

TEST(Connection, IsRejectedWhenItsListenerGoesWithTheRequestUnseen) {
    in_a_process([] {
        const Events server;
        const Events client;
        Id listener = server.listener();
        const Id id = client.routed({local_host(), port_of(listener.get())});
        must(rdma_connect(id.get(), nominal_parameters()));
        ASSERT_TRUE(readable_within(patience(), server.get()->fd));
        listener.reset();
        EXPECT_EQ(client.expect(RDMA_CM_EVENT_REJECTED)->status, 28);
        EXPECT_TRUE(server.stays_quiet());
    });
}

TEST(Connection, CannotBeAcceptedOnceItsSenderHasGivenUp) {
    in_a_process([] {
        const Events server;
        const Events client;
        const Id listener = server.listener();
        std::array<Id, 2> active;
        std::array<Id, 2> passive;
        for (std::size_t i = 0; i < 2; ++i) {
            active[i] = client.routed({local_host(), port_of(listener.get())});
            must(rdma_connect(active[i].get(), nominal_parameters()));
            passive[i] = server.request();
        }
        active[0].reset();
        wait_until([&] {
            ibv_qp_attr attributes{.qp_state = IBV_QPS_RTR};
            int mask = 0;
            return rdma_init_qp_attr(passive[0].get(), &attributes, &mask) != 0;
        });
        ibv_qp_init_attr wanted = queue_pair_for(IBV_QPT_RC);
        EXPECT_EQ(failure(rdma_create_qp(passive[0].get(), nullptr, &wanted)), EINVAL);
        EXPECT_EQ(failure(rdma_accept(passive[0].get(), nominal_parameters())), EINVAL);
        must(rdma_accept(passive[1].get(), nominal_parameters()));
        client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
    });
}

TEST(Connection, DisconnectingFlushesOnlyTheLocalQueuePair) {
    in_two_processes(
        [](Channel& client) {
            const Events events;
            const Id id = events.serve(client);
            events.expect(RDMA_CM_EVENT_DISCONNECTED);
            EXPECT_EQ(attributes_of(id->qp).qp_state, IBV_QPS_RTS);
            must(rdma_disconnect(id.get()));
            EXPECT_EQ(attributes_of(id->qp).qp_state, IBV_QPS_ERR);
            events.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
        },
        [](Channel& server) {
            const Events events;
            const Id id = events.dial(server);
            const Region memory(id->pd, 64);
            must(post_receive(id->qp, {memory.piece(0, 64)}));
            must(rdma_disconnect(id.get()));
            next(id->recv_cq, IBV_WC_WR_FLUSH_ERR);
            EXPECT_EQ(events.expect(RDMA_CM_EVENT_DISCONNECTED)->status, 0);
            events.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
        });
}

TEST(Connection, BothSidesMayDisconnectAtOnce) {
    const auto hang_up = [](const Events& events, const Id& id, Channel& peer) {
        peer.barrier();
        must(rdma_disconnect(id.get()));
        events.expect(RDMA_CM_EVENT_DISCONNECTED);
        must(rdma_disconnect(id.get()));
        events.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    };
    in_two_processes(
        [&](Channel& peer) {
            const Events events;
            hang_up(events, events.serve(peer), peer);
        },
        [&](Channel& peer) {
            const Events events;
            hang_up(events, events.dial(peer), peer);
        });
}

TEST(Connection, RefusesMisuse) {
    in_a_process([] {
        const Events events;
        const Id listener = events.listener();
        rdma_cm_id* unused = nullptr;
        EXPECT_EQ(failure(rdma_get_request(listener.get(), &unused)), EINVAL);

        const Id id = events.routed({local_host(), port_of(listener.get())});
        EXPECT_EQ(failure(rdma_connect(id.get(), nullptr)), EINVAL);
        EXPECT_EQ(failure(rdma_disconnect(id.get())), EINVAL);
        EXPECT_EQ(failure(rdma_resolve_route(id.get(), 2000)), EINVAL);
        const Device other;
        ibv_qp_init_attr wanted = queue_pair_for(IBV_QPT_RC);
        EXPECT_EQ(failure(rdma_create_qp(id.get(), other.pd.get(), &wanted)), EINVAL);
        create_queue_pair(id.get());
        EXPECT_EQ(failure(rdma_create_qp(id.get(), nullptr, &wanted)), EINVAL);
        EXPECT_EQ(failure(rdma_establish(id.get())), EINVAL);

        rdma_conn_param deep{.initiator_depth = static_cast<std::uint8_t>(limits().max_qp_init_rd_atom + 1)};
        EXPECT_EQ(failure(rdma_connect(id.get(), &deep)), EINVAL);
        deep = {.responder_resources = static_cast<std::uint8_t>(limits().max_qp_rd_atom + 1)};
        EXPECT_EQ(failure(rdma_connect(id.get(), &deep)), EINVAL);
        const Mapping data(256);
        rdma_conn_param wordy = carrying(data.bytes(0, 57));
        EXPECT_EQ(failure(rdma_connect(id.get(), &wordy)), EINVAL);
        EXPECT_TRUE(events.stays_quiet());

        must(rdma_connect(id.get(), nullptr));
        EXPECT_EQ(failure(rdma_connect(id.get(), nullptr)), EINVAL);
        const Id passive = events.request();
        wordy = carrying(data.bytes(0, 197));
        EXPECT_EQ(failure(rdma_accept(passive.get(), &wordy)), EINVAL);
        EXPECT_EQ(events.expect(RDMA_CM_EVENT_REJECTED)->status, 28);
        EXPECT_EQ(failure(rdma_create_qp(listener.get(), nullptr, &wanted)), EINVAL);
    });
}

TEST(Connection, IsRejectedByEstablishingTheWrongSide) {
    in_a_process([] {
        const BothEnds ends;
        EXPECT_EQ(failure(rdma_establish(ends.passive.get())), EINVAL);
        EXPECT_EQ(ends.client.expect(RDMA_CM_EVENT_REJECTED)->status, 28);
    });
}

TEST(Connection, TakesNoticeOfAMigrationOnceEstablished) {
    in_a_process([] {
        const BothEnds ends;
        EXPECT_EQ(failure(rdma_notify(ends.passive.get(), IBV_EVENT_PATH_MIG)), EINVAL);
        ends.establish();
        EXPECT_EQ(failure(rdma_notify(ends.passive.get(), IBV_EVENT_PATH_MIG)), 0);
    });
}

TEST(Connection, FromAQueuePairThatHasOneIsStale) {
    in_a_process([] {
        const BothEnds ends;
        ends.establish();
        ibv_qp_attr attributes{.qp_state = IBV_QPS_RTR};
        int mask = 0;
        must(rdma_init_qp_attr(ends.passive.get(), &attributes, &mask));
        const Events events;
        const Id again = events.routed({local_host(), port_of(ends.listener.get())});
        rdma_conn_param same_number{.qp_num = attributes.dest_qp_num};
        must(rdma_connect(again.get(), &same_number));
        EXPECT_EQ(events.expect(RDMA_CM_EVENT_REJECTED)->status, 10);
        ends.client.expect(RDMA_CM_EVENT_DISCONNECTED);
    });
}

TEST(Connection, HasItsDepthsCheckedOnlyInTheTcpPortSpace) {
    in_a_process([] {
        const Events events;
        const Id listener = events.listener(local_host(), RDMA_PS_IB);
        const Id id = events.routed({local_host(), port_of(listener.get())}, RDMA_PS_IB);
        rdma_conn_param deep = *nominal_parameters();
        deep.initiator_depth = 200;
        EXPECT_EQ(failure(rdma_connect(id.get(), &deep)), 0);
    });
}

}  // namespace
}  // namespace anyverbs::test
