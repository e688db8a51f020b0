#include "ethernet/station.hpp"

#include <arpa/inet.h>

#include <algorithm>

namespace anyverbs::test {
namespace {

Owned<ibv_qp> create_raw(const Station& station, const StationOptions& options) {
    ibv_qp_init_attr_ex wanted{.send_cq = station.sent.get(),
                               .recv_cq = station.inbox.cq.get(),
                               .cap = {64, Inbox::slots, 2, 1, 64},
                               .qp_type = IBV_QPT_RAW_PACKET,
                               .comp_mask = IBV_QP_INIT_ATTR_PD,
                               .pd = station.device.pd.get(),
                               .create_flags = options.create_flags,
                               .max_tso_header = options.tso_header};
    if (options.create_flags != 0) wanted.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
    if (options.tso_header != 0) wanted.comp_mask |= IBV_QP_INIT_ATTR_MAX_TSO_HEADER;
    if (options.mlx5_flags == 0) return own(ibv_create_qp_ex(station.device.context.get(), &wanted));
    mlx5dv_qp_init_attr direct{MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS, options.mlx5_flags};
    return own(mlx5dv_create_qp(station.device.context.get(), &wanted, &direct));
}

}  // namespace

bool is_mlx5() { return limits().vendor_id == 0x2c9; }

Mac mac_of(const Device& device) {
    ibv_ah_attr route = device.route_to(device.address(0));
    Mac mac{};
    std::uint16_t vlan = 0;
    must(ibv_resolve_eth_l2_from_gid(device.context.get(), &route, mac.data(), &vlan));
    return mac;
}

Rule::Rule(std::uint16_t priority, std::uint32_t flags, ibv_flow_attr_type type) {
    all_.head = {.type = type, .size = sizeof all_.head, .priority = priority, .port = port_number, .flags = flags};
}

Rule& Rule::to(const Mac& mac) {
    ibv_flow_spec_eth spec{};
    std::ranges::copy(mac, spec.val.dst_mac);
    std::ranges::fill(spec.mask.dst_mac, 0xff);
    return with(IBV_FLOW_SPEC_ETH, spec);
}

Rule& Rule::port(std::uint16_t number, unsigned type) {
    return with(type, ibv_flow_spec_tcp_udp{.val = {.dst_port = htons(number)}, .mask = {.dst_port = 0xffff}});
}

Inbox::Inbox(const Device& device)
    : region(device.pd.get(), std::size_t{slots} * slot_size), cq(device.create_cq(2 * slots)) {}

Frame Inbox::take(Here here) {
    last = next(cq.get(), IBV_WC_SUCCESS, here);
    Frame frame(last.byte_len);
    copy(region.bytes(last.wr_id % slots * slot_size, frame.size()), frame);
    return frame;
}

Station::Station(const StationOptions& options, const Device* shared)
    : device(shared != nullptr ? *shared : own_device_.emplace()),
      mac(mac_of(device)),
      inbox(device),
      outbox(device.pd.get(), std::size_t{512} * kib),
      sent(device.create_cq(128)),
      qp(create_raw(*this, options)) {
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        ibv_qp_attr wanted{.qp_state = state, .port_num = port_number};
        must(ibv_modify_qp(qp.get(), &wanted, IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
    }
    for (std::uint32_t i = 0; i != options.receives; ++i) post(i);
}

Station& Station::steer(Rule rule, Here here) {
    flows.push_back(own(ibv_create_flow(qp.get(), rule.get()), here));
    return *this;
}

Work Station::work_for(Frame frame) const {
    copy(frame, outbox.bytes(0, frame.size()));
    return {IBV_WR_SEND, {outbox.piece(0, frame.size())}};
}

void Station::send(const Frame& frame, unsigned flags, Here here) const {
    must(work_for(frame).flag(flags).post(qp.get()), here);
    next(sent.get(), IBV_WC_SUCCESS, here);
}

void between_stations(const std::function<void(Station&, Station&)>& part, const StationOptions& options) {
    in_a_process([&] {
        Station sender(options);
        Station receiver(options);
        part(sender, receiver);
    });
}

bool passes(const Station& sender, Station& receiver, const Packet& packet) {
    sender.send(packet);
    ibv_wc& last = receiver.inbox.last;
    if (!happens_within(2 * a_while, [&] { return ibv_poll_cq(receiver.inbox.cq.get(), 1, &last) == 1; })) return false;
    Frame expected = packet.frame();
    EXPECT_EQ(last.status, IBV_WC_SUCCESS);
    EXPECT_TRUE(same(receiver.inbox.region.bytes(last.wr_id * Inbox::slot_size, last.byte_len), expected));
    receiver.post(last.wr_id);
    return true;
}

}  // namespace anyverbs::test
