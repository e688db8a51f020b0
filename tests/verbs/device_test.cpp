// What a device says about itself, and the lifetimes of the objects on it.
#include <arpa/inet.h>
#include <fcntl.h>

#include <cstring>
#include <vector>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

TEST(Device, IsListedWithItsIdentity) {
    int count = 0;
    ibv_device** const list = ibv_get_device_list(&count);
    ASSERT_NE(list, nullptr);
    ASSERT_GE(count, 1);
    EXPECT_EQ(list[count], nullptr);
    EXPECT_STREQ(ibv_get_device_name(list[0]), list[0]->name);
    EXPECT_EQ(list[0]->node_type, IBV_NODE_CA);
    EXPECT_EQ(list[0]->transport_type, IBV_TRANSPORT_IB);
    EXPECT_NE(ibv_get_device_guid(list[0]), 0U);
    EXPECT_EQ(ibv_get_device_guid(list[0]), limits().node_guid);
    const int index = ibv_get_device_index(list[0]);
    EXPECT_GE(index, 0);
    ibv_free_device_list(list);

    const Device device;  // Its own list has been freed too.
    EXPECT_EQ(ibv_get_device_index(device.context->device), index);
}

TEST(Device, BothQueriesAgree) {
    const Device device;
    ibv_device_attr plain{};
    ASSERT_EQ(ibv_query_device(device.context.get(), &plain), 0);
    EXPECT_STREQ(plain.fw_ver, limits().fw_ver);
    EXPECT_EQ(plain.node_guid, limits().node_guid);
    EXPECT_EQ(plain.device_cap_flags, limits().device_cap_flags);
    EXPECT_EQ(plain.max_qp, limits().max_qp);
    EXPECT_GE(plain.phys_port_cnt, 1);
    EXPECT_NE(plain.page_size_cap & page_size(), 0U);
    EXPECT_GE(device.context->num_comp_vectors, 1);
    EXPECT_EQ(static_cast<unsigned>(advertised().device_cap_flags_ex), plain.device_cap_flags);

    const ibv_query_device_ex_input unknown{.comp_mask = 1};
    ibv_device_attr_ex extended{};
    EXPECT_EQ(ibv_query_device_ex(device.context.get(), &unknown, &extended), EINVAL);
}

TEST(Device, PortIsActive) {
    const Device device;
    EXPECT_EQ(device.port.state, IBV_PORT_ACTIVE);
    EXPECT_EQ(device.port.phys_state, 5);  // LinkUp.
    EXPECT_GE(device.port.active_mtu, IBV_MTU_256);
    EXPECT_LE(device.port.active_mtu, device.port.max_mtu);
    EXPECT_LE(device.port.max_msg_sz, 1U << 31U);
    EXPECT_NE(device.port.active_width, 0);
    EXPECT_EQ(device.port.lid == 0, device.ethernet());
}

TEST(Device, RefusesPortsThatItLacks) {
    const Device device;
    for (const int number : {0, limits().phys_port_cnt + 1}) {
        const auto absent = static_cast<std::uint8_t>(number);
        ibv_port_attr port{};
        ibv_gid gid{};
        __be16 key = 0;
        EXPECT_EQ(ibv_query_port(device.context.get(), absent, &port), EINVAL);
        EXPECT_EQ(ibv_query_gid(device.context.get(), absent, 0, &gid), -1);
        EXPECT_EQ(ibv_query_pkey(device.context.get(), absent, 0, &key), -1);
    }
}

TEST(Device, GidQueriesAgree) {
    const Device device;
    ibv_context* const context = device.context.get();
    std::vector<ibv_gid_entry> table(static_cast<std::size_t>(device.port.gid_tbl_len));
    const ssize_t count = ibv_query_gid_table(context, table.data(), table.size(), 0);
    ASSERT_GE(count, 1);
    table.resize(static_cast<std::size_t>(count));
    EXPECT_EQ(be64toh(table[0].gid.global.subnet_prefix), 0xfe80000000000000U);
    for (const ibv_gid_entry& entry : table) {
        ibv_gid plain{};
        ibv_gid_entry single{};
        ASSERT_EQ(ibv_query_gid(context, port_number, static_cast<int>(entry.gid_index), &plain), 0);
        ASSERT_EQ(ibv_query_gid_ex(context, port_number, entry.gid_index, &single, 0), 0);
        EXPECT_EQ(std::memcmp(&plain, &entry.gid, sizeof plain), 0);
        EXPECT_EQ(std::memcmp(&single, &entry, sizeof single), 0);
        EXPECT_EQ(entry.gid_type == IBV_GID_TYPE_IB, !device.ethernet());
        EXPECT_EQ(entry.ndev_ifindex == 0, !device.ethernet());
    }
    if (count > 1) {
        EXPECT_EQ(ibv_query_gid_table(context, table.data(), table.size() - 1, 0), -EINVAL);
    }
}

TEST(Device, GidTableHasEmptyEntriesAndAnEnd) {
    const Device device;
    ibv_context* const context = device.context.get();
    const auto length = static_cast<std::uint32_t>(device.port.gid_tbl_len);
    ibv_gid_entry entry{};
    ibv_gid gid{.raw = {1}};
    EXPECT_EQ(ibv_query_gid_ex(context, port_number, length, &entry, 0), EINVAL);
    const int unknown_flag = ibv_query_gid_ex(context, port_number, 0, &entry, 1);
    EXPECT_TRUE(unknown_flag == EINVAL || unknown_flag == EOPNOTSUPP);  // libibverbs gives either, by kernel version.
    EXPECT_EQ(ibv_query_gid(context, port_number, device.port.gid_tbl_len, &gid), -1);
    if (ibv_query_gid_ex(context, port_number, length - 1, &entry, 0) == ENODATA) {
        EXPECT_EQ(ibv_query_gid(context, port_number, device.port.gid_tbl_len - 1, &gid), 0);
        EXPECT_EQ(gid.global.interface_id, 0U);
    }
}

TEST(Device, HasTheDefaultPartitionKey) {
    const Device device;
    __be16 key = 0;
    ASSERT_EQ(ibv_query_pkey(device.context.get(), port_number, 0, &key), 0);
    EXPECT_EQ(ntohs(key), 0xffff);
    EXPECT_EQ(ibv_get_pkey_index(device.context.get(), port_number, key), 0);
    EXPECT_EQ(ibv_get_pkey_index(device.context.get(), port_number, htons(0x8765)), -1);
    EXPECT_EQ(ibv_query_pkey(device.context.get(), port_number, device.port.pkey_tbl_len, &key), -1);
}

TEST(Device, EmptyEventQueueDoesNotBlockWhenAskedNotTo) {
    const Device device;
    EXPECT_TRUE(device.stays_quiet());
    ASSERT_EQ(fcntl(device.context->async_fd, F_SETFL, O_NONBLOCK), 0);
    ibv_async_event event{};
    EXPECT_EQ(ibv_get_async_event(device.context.get(), &event), -1);
    EXPECT_EQ(errno, EAGAIN);
}

TEST(Limits, CompletionQueues) {
    const Device device;
    ibv_context* const context = device.context.get();
    EXPECT_EQ(refusal(ibv_create_cq(context, 0, nullptr, nullptr, 0)), EINVAL);
    EXPECT_EQ(refusal(ibv_create_cq(context, -1, nullptr, nullptr, 0)), EINVAL);
    EXPECT_EQ(refusal(ibv_create_cq(context, limits().max_cqe + 1, nullptr, nullptr, 0)), EINVAL);
    EXPECT_EQ(refusal(ibv_create_cq(context, 1, nullptr, nullptr, context->num_comp_vectors)), EINVAL);
    int mine = 0;
    const auto cq = own(ibv_create_cq(context, 100, &mine, nullptr, context->num_comp_vectors - 1));
    EXPECT_GE(cq->cqe, 100);
    EXPECT_EQ(cq->cq_context, &mine);
    EXPECT_EQ(cq->context, context);
}

TEST(Limits, QueuePairs) {
    const Device device;
    const auto cq = device.create_cq(1);
    const auto attempt = [&](ibv_qp_cap capacity) {
        ibv_qp_init_attr description{.send_cq = cq.get(), .recv_cq = cq.get(), .cap = capacity, .qp_type = IBV_QPT_RC};
        return refusal(ibv_create_qp(device.pd.get(), &description));
    };
    const auto requests = static_cast<std::uint32_t>(limits().max_qp_wr);
    const auto pieces = static_cast<std::uint32_t>(limits().max_sge);
    EXPECT_EQ(attempt({1024, 1024, 1, 1, 0}), 0);
    EXPECT_EQ(attempt({1, 1, pieces, pieces, 0}), 0);
    EXPECT_EQ(attempt({requests + 1, 1, 1, 1, 0}), EINVAL);
    EXPECT_EQ(attempt({1, requests + 1, 1, 1, 0}), EINVAL);
    EXPECT_EQ(attempt({1, 1, 4 * pieces, 1, 0}), EINVAL);
    EXPECT_EQ(attempt({1, 1, 1, 4 * pieces, 0}), EINVAL);
    EXPECT_EQ(attempt({1, 1, 1, 1, mib}), EINVAL);
}

TEST(Limits, QueuePairsNeedCompletionQueuesAndAKnownType) {
    const Device device;
    const auto cq = device.create_cq(1);
    const auto attempt = [&](ibv_qp_init_attr_ex description) {
        return refusal(ibv_create_qp_ex(device.context.get(), &description));
    };
    EXPECT_NE(attempt(describe_qp({}, device.pd.get(), nullptr, cq.get())), 0);
    EXPECT_NE(attempt(describe_qp({}, device.pd.get(), cq.get(), nullptr)), 0);
    EXPECT_NE(attempt(describe_qp({.type = static_cast<ibv_qp_type>(77)}, device.pd.get(), cq.get(), cq.get())), 0);
}

TEST(Busy, ProtectionDomain) {
    const Device device;
    const auto cq = device.create_cq(1);
    const auto pd = own(ibv_alloc_pd(device.context.get()));
    const auto while_holding = [&](const auto& /*object*/) { return ibv_dealloc_pd(pd.get()); };
    ibv_ah_attr route = device.route_to(device.address(0));
    ASSERT_EQ(while_holding(Region(pd.get(), kib)), EBUSY);
    ASSERT_EQ(while_holding(create_qp(device.context.get(), describe_qp({}, pd.get(), cq.get(), cq.get()))), EBUSY);
    ASSERT_EQ(while_holding(create_srq(pd.get(), 1)), EBUSY);
    ASSERT_EQ(while_holding(own(ibv_create_ah(pd.get(), &route))), EBUSY);
}

TEST(Busy, RefusedDestructionLeavesEverythingWorking) {
    const Loopback pair({.shared_receives = true});
    ASSERT_EQ(ibv_destroy_cq(pair.a.send_cq.get()), EBUSY);
    ASSERT_EQ(ibv_destroy_cq(pair.b.receive_cq.get()), EBUSY);
    ASSERT_EQ(ibv_destroy_comp_channel(pair.b.channel.get()), EBUSY);
    ASSERT_EQ(ibv_destroy_srq(pair.b.srq.get()), EBUSY);
    ASSERT_EQ(ibv_dealloc_pd(pair.device.pd.get()), EBUSY);
    pair.b.receive();
    pair.a.run(pair.a.work(IBV_WR_SEND));
    EXPECT_EQ(pair.b.received().byte_len, 8U);
}

}  // namespace
}  // namespace anyverbs::test
