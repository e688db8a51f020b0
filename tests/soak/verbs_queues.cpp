#include "soak/verbs_queues.hpp"

#include <fcntl.h>
#include <infiniband/efadv.h>

#include "mlx5/party.hpp"
#include "soak/model.hpp"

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
            .timeout = plan.timeout(),
            .rnr_timer = Plan::rnr_timer};
}

}  // namespace

VerbsQueues::VerbsQueues(const Adapter& device, const Plan& plan, Rendezvous* rendezvous)
    : device_(device),
      plan_(plan),
      rendezvous_(rendezvous),
      options_(options_for(plan)),
      channel_(own(ibv_create_comp_channel(device.context.get()))),
      cq_(device.create_cq(static_cast<int>(plan.depth + plan.receives), channel_.get())) {
    if (plan.thread_domain) {
        ibv_td_init_attr thread{};
        thread_domain_ = own(ibv_alloc_td(device.context.get(), &thread));
        ibv_parent_domain_init_attr parent{.pd = device.pd.get(), .td = thread_domain_.get()};
        parent_domain_ = own(ibv_alloc_parent_domain(device.context.get(), &parent));
    }
    create_queue_pairs();
}

void VerbsQueues::create_queue_pairs() {
    ibv_context* const context = device_.context.get();
    ibv_pd* const pd = parent_domain_ ? parent_domain_.get() : device_.pd.get();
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

void VerbsQueues::create_xrc() {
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

void VerbsQueues::describe(Card& card) const {
    card.sender = device_.address(qp_->qp_num);
    card.receiver = device_.address((target_ ? target_ : qp_)->qp_num);
    if (xrc_domain_) must(ibv_get_srq_num(srq_.get(), &card.shared_queue));
}

void VerbsQueues::bring_up(ibv_qp* qp, ibv_qp_type type, const test::Address& peer) {
    test::Options options = options_;
    options.type = type;
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        test::Transition step = test::transition_to(state, device_, options, peer);
        step.attributes.qkey = plan_.qkey();
        step.attributes.rq_psn = step.attributes.sq_psn = plan_.psn();
        step.attributes.path_mtu = plan_.mtu;
        must(step.apply(qp));
    }
}

bool VerbsQueues::connect(const Card& peer) {
    peer_ = peer;
    if (rendezvous_ != nullptr) return rendezvous_->connect(qp_.get(), peer);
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
    return true;
}

void VerbsQueues::post(const Operation& operation, test::Pieces pieces, test::Remote remote, bool fenced) {
    test::Work work(operation.opcode, std::move(pieces));
    work.id(operation.index).immediate(operation.index).to_srq(peer_.shared_queue);
    work.flag((operation.is_inline ? IBV_SEND_INLINE : 0) | (fenced ? IBV_SEND_FENCE : 0));
    if (!operation.signalled) work.unsignalled();
    if (!operation.is_send()) work.to(remote);
    if (operation.is_atomic()) work.operands(operation.operand, operation.swap);
    const std::uint32_t number = peer_.receiver.qp_number;
    if (plan_.type == Type::ud) work.to(ah_.get(), number, plan_.qkey());
    if (!plan_.builders) return must(work.post(qp_.get()));

    ibv_qp_ex* const builder = ibv_qp_to_qp_ex(qp_.get());
    ibv_wr_start(builder);
    work.build(builder);
    if (plan_.type == Type::srd) ibv_wr_set_ud_addr(builder, ah_.get(), number, plan_.qkey());
    if (plan_.type == Type::dc)
        mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(builder), ah_.get(), number, plan_.seed);
    must(ibv_wr_complete(builder));
}

void VerbsQueues::post_receive(ibv_sge place, std::uint32_t slot) {
    const std::uint32_t split = slot % 4 == 1 ? place.length / 3 : 0;
    std::array<ibv_sge, 2> pieces{
        {{place.addr, split, place.lkey}, {place.addr + split, place.length - split, place.lkey}}};
    ibv_recv_wr request{first_receive_id + slot, nullptr, &pieces[split == 0 ? 1 : 0], split == 0 ? 1 : 2};
    ibv_recv_wr* refused = nullptr;
    must(srq_ ? ibv_post_srq_recv(srq_.get(), &request, &refused) : ibv_post_recv(qp_.get(), &request, &refused));
}

std::size_t VerbsQueues::poll(std::span<ibv_wc> completions) {
    const int count = ibv_poll_cq(cq_.get(), static_cast<int>(completions.size()), completions.data());
    if (count < 0) violation("ibv_poll_cq returned " + std::to_string(count));
    return count;
}

int VerbsQueues::arm() {
    must(ibv_req_notify_cq(cq_.get(), 0));
    armed_ = true;
    return channel_->fd;
}

void VerbsQueues::take_event() {
    if (!armed_ || !test::readable_within({}, channel_->fd)) return;
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    must(ibv_get_cq_event(channel_.get(), &cq, &context));
    ibv_ack_cq_events(cq, 1);
    armed_ = false;
}

void VerbsQueues::join_hub() {
    const test::Options idle{.type = IBV_QPT_UD, .depth = 1, .pieces = 1, .inline_bytes = 0};
    bridge_ =
        test::create_qp(device_.context.get(), test::describe_qp(idle, device_.pd.get(), cq_.get(), device_.hub.get()));
}

void VerbsQueues::move_to(ibv_qp_state state) { must(test::move_to(qp_.get(), state)); }

void VerbsQueues::destroy_queue_pairs() {
    bridge_.reset();
    target_.reset();
    qp_.reset();
}

}  // namespace anyverbs::soak
