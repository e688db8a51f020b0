// Devices, addresses, ports and options.
#include <endian.h>
#include <infiniband/sa.h>

#include "cm/ids.hpp"

namespace anyverbs::test {
namespace {

int set_flag(const Id& id, int name, int value) {
    return failure(rdma_set_option(id.get(), RDMA_OPTION_ID, name, &value, sizeof value));
}

int try_bind(const Ip& address, rdma_port_space space = RDMA_PS_TCP) {
    const Events events;
    return failure(rdma_bind_addr(events.create(space).get(), address.get()));
}

// Which event answers a request.
void expect_answer(const Events& server, const Ip& destination, bool reaches) {
    const Events client;
    const Id id = client.routed(destination);
    must(rdma_connect(id.get(), nominal_parameters()));
    if (reaches) {
        EXPECT_EQ(host_of(rdma_get_local_addr(server.request().get())), host_of(destination.get()));
    } else {
        EXPECT_EQ(client.expect(RDMA_CM_EVENT_REJECTED)->status, 8);
    }
}

TEST(Devices, AreTheContextsThatIdsCarry) {
    in_a_process([] {
        int count = 0;
        ibv_context** list = rdma_get_devices(&count);
        ASSERT_GE(count, 1);
        EXPECT_EQ(list[count], nullptr);
        ibv_context* first = list[0];
        rdma_free_devices(list);
        EXPECT_EQ(ibv_get_device_index(first->device), ibv_get_device_index(Device().context->device));

        const Events events;
        const Id id = events.bound(local_host());
        EXPECT_EQ(id->verbs, first);
        EXPECT_EQ(id->port_num, 1);
        EXPECT_EQ(id->pd, events.bound(local_host())->pd);
        EXPECT_EQ(events.bound({"0.0.0.0"})->verbs, nullptr);
    });
}

TEST(Devices, EachHaveALoopbackAddress) {
    ONLY_ON_ANYVERBS();
    in_two_processes(
        [](Channel& client) {
            const Events events;
            const Id id = events.serve(client, "0.0.0.0");
            EXPECT_STREQ(id->verbs->device->name, "any_1");
            EXPECT_STREQ(events.bound({"127.9.9.9"})->verbs->device->name, "any_0");
            exchange_messages(id.get(), client);
        },
        [](Channel& server) {
            const Events events;
            const Id id = events.bound({"127.0.0.1"});
            events.resolve(id.get(), {"127.0.0.2", server.hear<std::uint16_t>()});
            EXPECT_STREQ(id->verbs->device->name, "any_0");
            create_queue_pair(id.get());
            must(rdma_connect(id.get(), nullptr));
            events.expect(RDMA_CM_EVENT_ESTABLISHED);
            exchange_messages(id.get(), server);
        });
}

// Linux gives it none. But here loopback stands for a card's own address, and on some hosts there is no other.
TEST(Devices, ComeWithALoopbackBinding) {
    ONLY_ON_ANYVERBS();
    in_a_process([] {
        const Events events;
        const std::uint16_t port = port_of(events.bound({"127.0.0.1"}).get());
        const Id id = events.bound({"127.0.0.1", port});
        EXPECT_NE(id->verbs, nullptr);
        EXPECT_EQ(port_of(id.get()), port);
    });
}

TEST(Devices, LoseTheirDefaultDomainWithTheirLastId) {
    in_a_process([] {
        const Events events;
        Id id = events.bound(local_host());
        const Region first(id->pd, 64);
        id.reset();
        id = events.bound(local_host());
        EXPECT_NE(id->pd, first.mr->pd);

        const Region second(id->pd, 64);
        ibv_context** list = rdma_get_devices(nullptr);
        id.reset();
        EXPECT_EQ(events.bound(local_host())->pd, second.mr->pd);
        rdma_free_devices(list);
    });
}

TEST(Routes, NeedATimeout) {
    in_a_process([] {
        const Events events;
        const Id id = events.create();
        must(rdma_resolve_addr(id.get(), nullptr, Ip(local_host(), 7471).get(), 2000));
        events.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        EXPECT_EQ(failure(rdma_resolve_route(id.get(), 0)), EINVAL);
        must(rdma_resolve_route(id.get(), 1));
    });
}

TEST(Addresses, MayBeIpv6) {
    ONLY_ON_ANYVERBS();
    in_two_processes(
        [](Channel& client) {
            const Events events;
            const Id id = events.serve(client, "::1");
            EXPECT_EQ(host_of(rdma_get_peer_addr(id.get())), "::1");
            exchange_messages(id.get(), client);
        },
        [](Channel& server) {
            const Events events;
            exchange_messages(events.dial(server, "::1").get(), server);
        });
}

TEST(Addresses, OfOtherHostsFailAtOnce) {
    ONLY_ON_ANYVERBS();  // Which only compares the address with the host's own. A kernel would look for it.
    in_a_process([] {
        const Ip elsewhere("2001:db8::1", 7471);
        EXPECT_EQ(try_bind(elsewhere), EADDRNOTAVAIL);
        const Events events;
        const Id id = events.create();
        must(rdma_resolve_addr(id.get(), nullptr, elsewhere.get(), 2000));
        EXPECT_EQ(events.expect(RDMA_CM_EVENT_ADDR_ERROR)->status, -EHOSTUNREACH);
        EXPECT_EQ(failure(rdma_resolve_route(id.get(), 2000)), EINVAL);
        events.resolve(id.get(), {"::1", 7471});
    });
}

TEST(Addresses, MustBeWellFormed) {
    in_a_process([] {
        const Events events;
        const Id id = events.create();
        sockaddr_storage strange{.ss_family = AF_UNIX};
        EXPECT_EQ(failure(rdma_bind_addr(id.get(), reinterpret_cast<sockaddr*>(&strange))), EINVAL);
        EXPECT_EQ(failure(rdma_bind_addr(id.get(), nullptr)), EINVAL);
        EXPECT_EQ(try_bind({"fe80::1"}), EINVAL);
        sockaddr_storage blank{};
        EXPECT_EQ(
            failure(rdma_resolve_addr(id.get(), reinterpret_cast<sockaddr*>(&blank), Ip(local_host()).get(), 2000)),
            EINVAL);
        must(rdma_bind_addr(id.get(), Ip(local_host()).get()));
        EXPECT_EQ(failure(rdma_bind_addr(id.get(), Ip(local_host()).get())), EINVAL);
        EXPECT_EQ(failure(rdma_resolve_addr(id.get(), nullptr, Ip("::1").get(), 2000)), EINVAL);
    });
}

TEST(Ports, AreHeldAcrossProcessesAndPerSpace) {
    in_two_processes(
        [](Channel& other) {
            const Events events;
            Id id = events.bound(local_host());
            other.tell(port_of(id.get()));
            other.barrier();
            id.reset();
            other.barrier();
        },
        [](Channel& holder) {
            const Ip address(local_host(), holder.hear<std::uint16_t>());
            EXPECT_EQ(try_bind(address), EADDRINUSE);
            EXPECT_EQ(try_bind(address, RDMA_PS_UDP), 0);
            EXPECT_EQ(try_bind(address, RDMA_PS_IB), 0);
            holder.barrier();
            holder.barrier();
            EXPECT_EQ(try_bind(address), 0);
        });
}

TEST(Ports, OfWildcardsOverlapEveryAddress) {
    ONLY_ON_ANYVERBS();
    in_a_process([] {
        const Events events;
        Id id = events.listener({"127.0.0.1"});
        const std::uint16_t port = port_of(id.get());
        EXPECT_EQ(try_bind({"0.0.0.0", port}), EADDRNOTAVAIL);
        EXPECT_EQ(try_bind({"::", port}), EADDRNOTAVAIL);
        EXPECT_EQ(try_bind({"127.0.0.2", port}), 0);
        EXPECT_EQ(try_bind({"::1", port}), 0);
        expect_answer(events, {"127.0.0.2", port}, false);

        id.reset();
        id = events.listener({"::", port});
        EXPECT_EQ(try_bind({"127.0.0.2", port}), EADDRNOTAVAIL);
        expect_answer(events, {"127.0.0.2", port}, true);
        expect_answer(events, {"::1", port}, true);

        id = events.create();
        ASSERT_EQ(set_flag(id, RDMA_OPTION_ID_AFONLY, 1), 0);
        must(rdma_bind_addr(id.get(), Ip("::", port).get()));
        must(rdma_listen(id.get(), 0));
        EXPECT_EQ(try_bind({"0.0.0.0", port}), 0);
        expect_answer(events, {"127.0.0.1", port}, false);
        expect_answer(events, {"::1", port}, true);

        id.reset();
        id = events.bound({"::1", port});
        EXPECT_EQ(try_bind({"0.0.0.0", port}), EADDRNOTAVAIL);
        id.reset();
        id = events.bound({"0.0.0.0", port});
        EXPECT_EQ(try_bind({"::1", port}), EADDRNOTAVAIL);
    });
}

TEST(Ports, AreSharedOnRequestUntilOneListens) {
    in_a_process([] {
        const Events events;
        const Ip address(local_host(), port_of(events.bound(local_host()).get()));
        const auto share = [&](const Id& id) {
            must(set_flag(id, RDMA_OPTION_ID_REUSEADDR, 1));
            return failure(rdma_bind_addr(id.get(), address.get()));
        };
        const Id first = events.create();
        EXPECT_EQ(share(first), 0);
        EXPECT_EQ(try_bind(address), EADDRINUSE);
        Id second = events.create();
        EXPECT_EQ(share(second), 0);
        EXPECT_EQ(failure(rdma_listen(first.get(), 0)), EADDRINUSE);
        second.reset();
        must(rdma_listen(first.get(), 0));
        EXPECT_EQ(share(events.create()), EADDRINUSE);
    });
}

TEST(Ports, AreChosenForAListenerThatHasNone) {
    in_a_process([] {
        const Events events;
        const Id id = events.create();
        must(rdma_listen(id.get(), 0));
        expect_answer(events, {local_host(), port_of(id.get())}, true);
    });
}

TEST(Options, AreChecked) {
    in_a_process([] {
        const Events events;
        const Id id = events.listener();
        EXPECT_EQ(set_flag(id, RDMA_OPTION_ID_TOS, 1), EINVAL);  // It takes one byte.
        EXPECT_EQ(set_flag(id, RDMA_OPTION_ID_AFONLY, 1), EINVAL);
        EXPECT_EQ(set_flag(id, 99, 1), ENOSYS);
    });
}

TEST(Options, ShapeThePath) {
    in_a_process([] {
        const Events server;
        const Events client;
        const Id listener = server.listener();
        const Ip destination(local_host(), port_of(listener.get()));
        const Id marked = client.create();
        std::uint8_t service = 32;
        must(rdma_set_option(marked.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &service, sizeof service));
        for (std::uint8_t timeout : {200, 12})
            must(rdma_set_option(marked.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof timeout));
        client.resolve(marked.get(), destination);
        const ibv_sa_path_rec& found = *marked->route.path_rec;
        if (Device().ethernet()) {
            EXPECT_EQ(found.traffic_class, service);
            EXPECT_EQ(found.packet_life_time, 11);
            return;
        }

        const Id id = client.create();
        must(rdma_resolve_addr(id.get(), nullptr, destination.get(), 2000));
        client.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        ibv_path_data given{.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
                            .path = {.dgid = found.dgid,
                                     .sgid = found.sgid,
                                     .dlid = found.dlid,
                                     .slid = found.slid,
                                     .pkey = found.pkey,
                                     .qosclass_sl = htobe16(3),
                                     .mtu = IBV_MTU_512}};
        must(rdma_set_option(id.get(), RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &given, sizeof given));
        client.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        must(rdma_connect(id.get(), nominal_parameters()));
        ibv_qp_attr attributes{.qp_state = IBV_QPS_RTR};
        int mask = 0;
        must(rdma_init_qp_attr(server.request().get(), &attributes, &mask));
        EXPECT_EQ(attributes.path_mtu, IBV_MTU_512);
        EXPECT_EQ(attributes.ah_attr.sl, 3);
    });
}

}  // namespace
}  // namespace anyverbs::test
