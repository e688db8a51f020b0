// Work queues, indirection tables and the Toeplitz hash.
#include "ethernet/station.hpp"

namespace anyverbs::test {
namespace {

// The key and the results are the examples of Microsoft's "Verifying the RSS Hash Calculation".
constexpr std::array<std::uint8_t, 40> known_key{0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67,
                                                 0x25, 0x3d, 0x43, 0xa3, 0x8f, 0xb0, 0xd0, 0xca, 0x2b, 0xcb,
                                                 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3, 0x80, 0x30,
                                                 0xf2, 0x0c, 0x6a, 0x42, 0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa};

struct Example {
    Packet packet;
    std::uint32_t of_addresses;
    std::uint32_t with_ports;
};

std::vector<Example> examples() {
    return {
        {{.source = "66.9.149.187", .destination = "161.142.100.80", .source_port = 2794, .port = 1766},
         0x323e8fc2,
         0x51ccc178},
        {{.source = "199.92.111.2", .destination = "65.69.140.83", .source_port = 14230, .port = 4739},
         0xd718262a,
         0xc626b0ea},
        {{.source = "3ffe:2501:200:1fff::7", .destination = "3ffe:2501:200:3::1", .source_port = 2794, .port = 1766},
         0x2cc18cd5,
         0x40207d3d}};
}

constexpr std::uint64_t ipv4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4;
constexpr std::uint64_t ipv6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6;
constexpr std::uint64_t udp_ports = IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP;

int move_to(ibv_wq* queue, ibv_wq_state state) {
    ibv_wq_attr wanted{.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = state};
    return ibv_modify_wq(queue, &wanted);
}

// Work queues that each have one receive, whose id is their place in the table.
struct Spread {
    static constexpr std::uint32_t log_size = 6;

    Spread() {
        std::vector<ibv_wq*> entries;
        for (std::uint32_t i = 0; i != 1U << log_size; ++i) {
            ibv_wq_init_attr wanted{.max_wr = 4, .max_sge = 1, .pd = device.pd.get(), .cq = inbox.cq.get()};
            entries.push_back(queues.emplace_back(own(ibv_create_wq(device.context.get(), &wanted))).get());
            must(move_to(entries.back(), IBV_WQS_RDY));
            post(i);
        }
        ibv_rwq_ind_table_init_attr wanted{log_size, entries.data()};
        table = own(ibv_create_rwq_ind_table(device.context.get(), &wanted));
    }

    void post(std::uint64_t index) const {
        ibv_sge piece = inbox.slot(index);
        ibv_recv_wr receive{.wr_id = index, .sg_list = &piece, .num_sge = 1};
        ibv_recv_wr* refused = nullptr;
        must(ibv_post_wq_recv(queues[index].get(), &receive, &refused));
    }

    [[nodiscard]] ibv_qp* create(std::uint64_t fields, std::uint32_t mlx5_flags = 0, std::uint8_t length = 40) const {
        auto key = known_key;
        ibv_qp_init_attr_ex wanted{
            .qp_type = IBV_QPT_RAW_PACKET,
            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
            .pd = device.pd.get(),
            .rwq_ind_tbl = table.get(),
            .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, length, key.data(), fields}};
        mlx5dv_qp_init_attr direct{MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS, mlx5_flags};
        return mlx5_flags == 0 ? ibv_create_qp_ex(device.context.get(), &wanted)
                               : mlx5dv_create_qp(device.context.get(), &wanted, &direct);
    }

    std::uint64_t queue_for(Packet packet, std::uint64_t fields, std::uint32_t mlx5_flags = 0) {
        const auto qp = own(create(fields, mlx5_flags));
        const auto flow = own(ibv_create_flow(qp.get(), Rule().to(packet.to = sender.mac).get()));
        sender.send(packet);
        EXPECT_EQ(inbox.take(), packet.frame());
        post(inbox.last.wr_id);
        return inbox.last.wr_id;
    }

    Station sender;
    Device device;
    Inbox inbox{device};
    std::vector<Owned<ibv_wq>> queues;
    Owned<ibv_rwq_ind_table> table;
};

TEST(Rss, ChoosesTheQueueByTheToeplitzHash) {
    in_a_process([] {
        Spread spread;
        for (auto [packet, of_addresses, with_ports] : examples()) {
            const std::uint64_t addresses = packet.source.find(':') == std::string::npos ? ipv4 : ipv6;
            EXPECT_EQ(spread.queue_for(packet, addresses), of_addresses % 64);
            EXPECT_EQ(spread.queue_for(packet, addresses | udp_ports), with_ports % 64);
            packet.protocol = tcp;
            EXPECT_EQ(spread.queue_for(packet, addresses | udp_ports), of_addresses % 64);
        }
    });
}

TEST(Rss, LooksInsideATunnelOnlyWithTunnelOffloads) {
    in_a_process([] {
        Spread spread;
        constexpr std::uint64_t fields = ipv4 | udp_ports | IBV_RX_HASH_INNER;
        EXPECT_EQ(refusal(spread.create(fields)), EOPNOTSUPP);
        if (!is_mlx5()) return;
        const Example inside = examples()[0];
        const Packet packet = in_vxlan(examples()[1].packet, 1, inside.packet);
        EXPECT_EQ(spread.queue_for(packet, fields, MLX5DV_QP_CREATE_TUNNEL_OFFLOADS), inside.with_ports % 64);
        EXPECT_EQ(spread.queue_for(packet, ipv4, MLX5DV_QP_CREATE_TUNNEL_OFFLOADS), examples()[1].of_addresses % 64);
    });
}

TEST(Rss, RefusesWhatACardRefuses) {
    in_a_process([] {
        const Spread spread;
        EXPECT_EQ(refusal(spread.create(ipv4 | ipv6)), EINVAL);
        EXPECT_EQ(refusal(spread.create(udp_ports | IBV_RX_HASH_SRC_PORT_TCP)), EINVAL);
        EXPECT_EQ(refusal(spread.create(ipv4, 0, 39)), EINVAL);
        EXPECT_EQ(refusal(spread.create(IBV_RX_HASH_IPSEC_SPI)), EOPNOTSUPP);
        const auto qp = own(spread.create(ipv4));
        EXPECT_NE(post_receive(qp.get(), {spread.inbox.slot(0)}), 0);
        EXPECT_NE(Work(IBV_WR_SEND, {spread.inbox.slot(0)}).post(qp.get()), 0);
        EXPECT_EQ(ibv_destroy_rwq_ind_table(spread.table.get()), EBUSY);
        EXPECT_EQ(ibv_destroy_wq(spread.queues[0].get()), EBUSY);
    });
}

TEST(WorkQueue, FlushesInErrorAndStartsAgainFromReset) {
    in_a_process([] {
        Spread spread;
        const std::uint32_t index = examples()[0].of_addresses % 64;
        ibv_wq* const queue = spread.queues[index].get();
        must(move_to(queue, IBV_WQS_ERR));
        EXPECT_EQ(next(spread.inbox.cq.get(), IBV_WC_WR_FLUSH_ERR).wr_id, index);
        EXPECT_EQ(move_to(queue, IBV_WQS_RDY), EINVAL);
        for (const ibv_wq_state state : {IBV_WQS_RESET, IBV_WQS_RDY}) must(move_to(queue, state));
        spread.post(index);
        EXPECT_EQ(spread.queue_for(examples()[0].packet, ipv4), index);
    });
}

}  // namespace
}  // namespace anyverbs::test
