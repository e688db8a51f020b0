#include "soak/raw_queues.hpp"

#include <arpa/inet.h>
#include <net/ethernet.h>

#include <algorithm>
#include <cstring>

#include "soak/model.hpp"

namespace anyverbs::soak {
namespace {

using test::must;

constexpr std::uint16_t experimental_type = 0x88b5;
constexpr std::size_t index_offset = 60;

struct Rule {
    ibv_flow_attr head;
    ibv_flow_spec_eth link;
};

}  // namespace

RawQueues::RawQueues(const test::Device& device, const Plan& plan, unsigned end)
    : device_(device),
      plan_(plan),
      own_header_(header_from(end)),
      peers_header_(header_from(1 - end)),
      headers_(device.pd.get(), (plan.depth + plan.receives) * sizeof(Header)),
      cq_(device.create_cq(static_cast<int>(plan.depth + plan.receives))),
      qp_(test::create_qp(device.context.get(), {.send_cq = cq_.get(),
                                                 .recv_cq = cq_.get(),
                                                 .cap = {plan.depth, plan.receives, 3, 2, 0},
                                                 .qp_type = IBV_QPT_RAW_PACKET,
                                                 .comp_mask = IBV_QP_INIT_ATTR_PD,
                                                 .pd = device.pd.get()})) {}

// Both ends are on one port, so it is the source address that steers a frame.
RawQueues::Header RawQueues::header_from(unsigned end) const {
    ether_header link{.ether_shost = {2}, .ether_type = htons(experimental_type)};
    ibv_ah_attr route = device_.route_to(device_.address(0));
    std::uint16_t vlan = 0;
    must(ibv_resolve_eth_l2_from_gid(device_.context.get(), &route, link.ether_dhost, &vlan));
    std::memcpy(&link.ether_shost[1], &plan_.seed, 4);
    link.ether_shost[5] = end;
    Header header{};
    std::copy_n(random_bytes(plan_.seed), index_offset, header.begin());
    std::memcpy(header.data(), &link, sizeof link);
    return header;
}

bool RawQueues::connect(const Card& /*peer*/) {
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        ibv_qp_attr wanted{.qp_state = state, .port_num = test::port_number};
        must(ibv_modify_qp(qp_.get(), &wanted, IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
    }
    Rule rule{.head = {.size = sizeof(Rule), .num_of_specs = 1, .port = test::port_number},
              .link = {.type = IBV_FLOW_SPEC_ETH, .size = sizeof(ibv_flow_spec_eth)}};
    std::copy_n(&peers_header_[ETH_ALEN], ETH_ALEN, rule.link.val.src_mac);
    std::ranges::fill(rule.link.mask.src_mac, 0xff);
    flow_ = test::own(ibv_create_flow(qp_.get(), &rule.head));
    return true;
}

void RawQueues::post(const Operation& operation, test::Pieces pieces, test::Remote /*remote*/, bool /*fenced*/) {
    const std::size_t place = operation.index % plan_.depth * sizeof(Header);
    const std::uint32_t index = htonl(operation.index);
    std::memcpy(&own_header_[index_offset], &index, sizeof index);
    std::ranges::copy(own_header_, headers_.bytes(place).begin());
    pieces.insert(pieces.begin(), headers_.piece(place, sizeof(Header)));
    test::Work work(IBV_WR_SEND, std::move(pieces));
    if (!operation.signalled) work.unsignalled();
    must(work.id(operation.index).post(qp_.get()));
}

// The payload goes where that of UD would.
void RawQueues::post_receive(ibv_sge place, std::uint32_t slot) {
    place.addr += sizeof(ibv_grh);
    place.length -= sizeof(ibv_grh);
    const ibv_sge header = headers_.piece((plan_.depth + slot) * sizeof(Header), sizeof(Header));
    must(test::post_receive(qp_.get(), {header, place}, first_receive_id + slot));
}

std::size_t RawQueues::poll(std::span<ibv_wc> completions) {
    const int count = ibv_poll_cq(cq_.get(), static_cast<int>(completions.size()), completions.data());
    if (count < 0) violation("ibv_poll_cq returned " + std::to_string(count));
    for (ibv_wc& completion : completions.first(count)) {
        if (completion.wr_id < first_receive_id || completion.status != IBV_WC_SUCCESS) continue;
        const std::size_t slot = plan_.depth + completion.wr_id - first_receive_id;
        const test::Bytes header = headers_.bytes(slot * sizeof(Header), sizeof(Header));
        if (const std::string wrong = difference(header, View(peers_header_).first(index_offset)); !wrong.empty())
            violation("in the header of a frame, " + wrong);
        std::memcpy(&completion.imm_data, &header[index_offset], sizeof completion.imm_data);
        std::ranges::fill(header, 0);
        completion.wc_flags |= IBV_WC_WITH_IMM;
        completion.byte_len -= sizeof(Header) - sizeof(ibv_grh);
    }
    return count;
}

void RawQueues::destroy_queue_pairs() {
    flow_.reset();
    qp_.reset();
}

}  // namespace anyverbs::soak
