#include "soak/connection.hpp"

#include <fcntl.h>
#include <infiniband/efadv.h>

#include "mlx5/party.hpp"

namespace anyverbs::soak {
namespace {

using test::must;
using test::own;

test::Options options_for(const Plan& plan) {
    constexpr std::array types{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND, IBV_QPT_RC, IBV_QPT_UD};
    return {.type = types.at(static_cast<std::size_t>(plan.type)),
            .builders = plan.builders,
            .depth = std::max(plan.depth, plan.receives),
            .pieces = 2,
            .inline_bytes = Plan::inline_bytes,
            // Only on the wire does a peer that is stopped, or short of a core, use up the retries.
            .timeout = static_cast<std::uint8_t>(plan.on_wire ? 17 : 10),
            .rnr_timer = 6};
}

unsigned access_for(const Plan& plan) {
    return plan.nic == Nic::efa ? test::full_access & ~IBV_ACCESS_REMOTE_ATOMIC : test::full_access;
}

// Numbers are reused, so each session has its own keys and sequence, by which it refuses the strays of an earlier one.
std::uint32_t qkey_of(const Plan& plan) { return plan.seed >> 33; }
std::uint32_t psn_of(const Plan& plan) { return plan.seed & 0xffffff; }

}  // namespace

Connection::Connection(const test::Device& device, const Plan& plan, unsigned end)
    : device_(device),
      plan_(plan),
      options_(options_for(plan)),
      stride_((sizeof(ibv_grh) + plan.longest + margin + 7) / 8 * 8),
      buffers_((plan.window + margin + test::page_size() - 1) / test::page_size() * test::page_size()),
      memory_(buffers_ + (plan.depth + plan.receives) * stride_, buffers_, plan.shareable.at(end)),
      region_(device.enrol(memory_.bytes(), access_for(plan))),
      local_key_(region_->lkey),
      channel_(own(ibv_create_comp_channel(device.context.get()))),
      cq_(device.create_cq(static_cast<int>(plan.depth + plan.receives), channel_.get())) {
    create_queue_pairs();
}

void Connection::create_queue_pairs() {
    ibv_context* const context = device_.context.get();
    ibv_pd* const pd = device_.pd.get();
    ibv_qp_init_attr_ex description = test::describe_qp(options_, pd, cq_.get(), cq_.get());
    if (plan_.type == Type::xrc) {
        create_xrc();
    } else if (plan_.shared_receives) {
        srq_ = test::create_srq(pd, plan_.receives, 2);
        description.srq = srq_.get();
    }
    if (plan_.type == Type::dc) {
        target_ = own(test::describe_target(pd, cq_.get(), srq_.get(), plan_.seed).create());
        test::bring_up_dc(target_.get(), MLX5DV_DCTYPE_DCT, device_, options_);
        const test::Wishes wishes{.kind = test::Kind::dc, .options = options_};
        qp_ = own(test::describe_sender(wishes, pd, cq_.get(), cq_.get()).create());
    } else if (plan_.type == Type::srd) {
        description.qp_type = IBV_QPT_DRIVER;
        description.send_ops_flags |=
            IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
        efadv_qp_init_attr direct{.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
        qp_ = own(efadv_create_qp_ex(context, &description, &direct, sizeof direct));
    } else {
        qp_ = test::create_qp(context, description);
    }
}

void Connection::create_xrc() {
    ibv_context* const context = device_.context.get();
    ibv_xrcd_init_attr domain{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    xrc_domain_ = own(ibv_open_xrcd(context, &domain));
    ibv_srq_init_attr_ex queue{
        .attr = {.max_wr = plan_.receives, .max_sge = 2},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .pd = device_.pd.get(),
        .xrcd = xrc_domain_.get(),
        .cq = cq_.get()};
    srq_ = own(ibv_create_srq_ex(context, &queue));
    target_ = test::create_qp(
        context, {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrc_domain_.get()});
}

Card Connection::card() const {
    Card own_card{device_.address(qp_->qp_num), device_.address(receiver()->qp_num), 0, test::remote_of(region_.get())};
    if (xrc_domain_) must(ibv_get_srq_num(srq_.get(), &own_card.shared_queue));
    return own_card;
}

void Connection::bring_up(ibv_qp* qp, ibv_qp_type type, const test::Address& peer) {
    test::Options options = options_;
    options.type = type;
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        test::Transition step = test::transition_to(state, device_, options, peer);
        step.attributes.qkey = qkey_of(plan_);
        step.attributes.rq_psn = step.attributes.sq_psn = psn_of(plan_);
        step.attributes.path_mtu = plan_.mtu;
        must(step.apply(qp));
    }
}

void Connection::connect(const Card& peer) {
    peer_ = peer;
    if (plan_.type == Type::dc) {
        test::bring_up_dc(qp_.get(), MLX5DV_DCTYPE_DCI, device_, options_);
    } else {
        bring_up(qp_.get(), options_.type, peer.receiver);
    }
    if (plan_.type == Type::xrc) bring_up(target_.get(), IBV_QPT_XRC_RECV, peer.sender);
    if (plan_.type == Type::dc || options_.type == IBV_QPT_UD) {
        ibv_ah_attr route = device_.route_to(peer.receiver);
        ah_ = own(ibv_create_ah(device_.pd.get(), &route));
    }
}

test::Pieces Connection::pieces(test::Bytes bytes, std::uint32_t split) const {
    const std::uint64_t start = memory_.address_of(bytes);
    const ibv_sge rest{start + split, static_cast<std::uint32_t>(bytes.size() - split), local_key_};
    return split == 0 ? test::Pieces{rest} : test::Pieces{{start, split, local_key_}, rest};
}

void Connection::post(const Operation& operation, bool fenced) {
    const test::Bytes bytes = buffer(operation.index).first(operation.length);
    test::Pieces list = pieces(bytes, operation.split);
    // The program's own call reads inline data, from where it is now.
    for (ibv_sge& piece : list)
        piece.addr +=
            operation.is_inline ? reinterpret_cast<std::uintptr_t>(bytes.data()) - memory_.address_of(bytes) : 0;
    test::Work work(operation.opcode, std::move(list));
    work.id(operation.index).immediate(operation.index).to_srq(peer_.shared_queue);
    work.flag((operation.is_inline ? IBV_SEND_INLINE : 0) | (fenced ? IBV_SEND_FENCE : 0));
    if (!operation.signalled) work.unsignalled();
    if (!operation.is_send()) work.to(peer_.window + operation.offset);
    if (operation.is_atomic()) work.operands(operation.operand, operation.swap);
    const std::uint32_t number = peer_.receiver.qp_number;
    if (plan_.type == Type::ud) work.to(ah_.get(), number, qkey_of(plan_));
    if (!plan_.builders) return must(work.post(qp_.get()));

    ibv_qp_ex* const builder = ibv_qp_to_qp_ex(qp_.get());
    ibv_wr_start(builder);
    work.build(builder);
    if (plan_.type == Type::srd) ibv_wr_set_ud_addr(builder, ah_.get(), number, qkey_of(plan_));
    if (plan_.type == Type::dc)
        mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(builder), ah_.get(), number, plan_.seed);
    must(ibv_wr_complete(builder));
}

void Connection::post_receive(std::uint32_t slot) {
    const test::Bytes bytes = receive_buffer(slot).first(stride_ - margin);
    // Receives have the identifiers from 2^32 on, since a failed completion has no opcode to tell them by.
    const std::uint64_t id = std::uint64_t{1} << 32 | slot;
    test::Pieces list = pieces(bytes, slot % 4 == 1 ? bytes.size() / 3 : 0);
    must(srq_ ? test::post_receive(srq_.get(), std::move(list), id)
              : test::post_receive(qp_.get(), std::move(list), id));
}

void Connection::move_to(ibv_qp_state state) { must(test::move_to(qp_.get(), state)); }

void Connection::destroy_queue_pairs() {
    target_.reset();
    qp_.reset();
}

}  // namespace anyverbs::soak
