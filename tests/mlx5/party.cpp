#include "mlx5/party.hpp"

#include <algorithm>
#include <array>

namespace anyverbs::test {
namespace {

Options options_of(const Wishes& wishes) {
    constexpr std::array types{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RC};
    Options options = wishes.options;
    options.type = types.at(static_cast<std::size_t>(wishes.kind));
    options.builders = true;
    options.shared_receives |= wishes.kind == Kind::dc;
    if (wishes.kind == Kind::rc) options.more_builders |= IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
    return options;
}

int dc_mask(mlx5dv_dc_type type, ibv_qp_state state) {
    const bool target = type == MLX5DV_DCTYPE_DCT;
    switch (state) {
        case IBV_QPS_INIT: return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (target ? IBV_QP_ACCESS_FLAGS : 0);
        case IBV_QPS_RTR: return IBV_QP_PATH_MTU | (target ? IBV_QP_AV | IBV_QP_MIN_RNR_TIMER : 0);
        case IBV_QPS_RTS:
            return IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
        default: return 0;
    }
}

Part playing(const Wishes& wishes, const Play& play) {
    return [=](Channel& other) {
        const Device device;
        const Lender lender(device);
        Party party(device, wishes, wishes.lent_memory ? &lender : nullptr);
        party.other = &other;
        party.connect(other.exchange(party.card()));
        other.barrier();
        play(party);
        other.barrier();
    };
}

}  // namespace

void PrintTo(Kind kind, std::ostream* out) {
    *out << std::array{"RC", "UC", "UD", "DC"}.at(static_cast<std::size_t>(kind));
}

Blueprint describe_sender(const Wishes& wishes, ibv_pd* pd, ibv_cq* send_cq, ibv_cq* receive_cq) {
    Blueprint plan{describe_qp(options_of(wishes), pd, send_cq, receive_cq),
                   {.create_flags = wishes.flags, .send_ops_flags = wishes.operations}};
    if (wishes.flags != 0) plan.direct.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
    if (wishes.operations != 0) plan.direct.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
    if (wishes.kind == Kind::dc) {
        plan.common.qp_type = IBV_QPT_DRIVER;
        plan.common.cap.max_recv_wr = plan.common.cap.max_recv_sge = 0;
        plan.direct.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DC;
        plan.direct.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI;
    }
    if (wishes.streams) {
        plan.direct.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS;
        plan.direct.dc_init_attr.dci_streams = *wishes.streams;
    }
    return plan;
}

Blueprint describe_target(ibv_pd* pd, ibv_cq* cq, ibv_srq* srq, std::uint64_t key) {
    return {{.send_cq = cq,
             .recv_cq = cq,
             .srq = srq,
             .qp_type = IBV_QPT_DRIVER,
             .comp_mask = IBV_QP_INIT_ATTR_PD,
             .pd = pd},
            {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
             .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = key}}};
}

Transition dc_transition(mlx5dv_dc_type type, ibv_qp_state state, const Device& device, const Options& options) {
    return {transition_to(state, device, options, device.address(0)).attributes, IBV_QP_STATE | dc_mask(type, state)};
}

void bring_up_dc(ibv_qp* qp, mlx5dv_dc_type type, const Device& device, const Options& options, ibv_qp_state last,
                 Here here) {
    if (type == MLX5DV_DCTYPE_DCT) last = std::min(last, IBV_QPS_RTR);
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        if (state > qp->state && state <= last) must(dc_transition(type, state, device, options).apply(qp), here);
    }
}

Lender::Lender(const Device& device) {
    ibv_parent_domain_init_attr description{
        .pd = device.pd.get(),
        .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
        .alloc =
            [](ibv_pd* pd, void* self, std::size_t size, std::size_t alignment, std::uint64_t type) {
                EXPECT_EQ(pd, static_cast<Lender*>(self)->pd());
                return static_cast<Lender*>(self)->lend(size, alignment, type);
            },
        .free = [](ibv_pd*, void* self, void* start,
                   std::uint64_t type) { static_cast<Lender*>(self)->take_back(start, type); },
        .pd_context = this};
    pd_ = own(ibv_alloc_parent_domain(device.context.get(), &description));
}

Lender::~Lender() { EXPECT_EQ(loans_.size(), 0U) << "memory was never given back"; }

bool Lender::lent(const void* start, std::size_t size, std::uint64_t type) const {
    const auto* const first = static_cast<const std::uint8_t*>(start);
    return std::ranges::any_of(loans_, [&](const Loan& loan) {
        return loan.type == type && first >= loan.start && first + size <= loan.start + loan.size;
    });
}

// Never lends a byte twice, so that all is zero, and a late store shows in no later loan.
void* Lender::lend(std::size_t size, std::size_t alignment, std::uint64_t type) {
    if (requests++ == failing_request) return nullptr;
    if (declines) return IBV_ALLOCATOR_USE_DEFAULT;
    const std::size_t offset = (used_ + alignment - 1) / alignment * alignment;
    used_ = offset + size;
    if (used_ > arena_.size()) return nullptr;
    return loans_.emplace_back(Loan{arena_.data() + offset, size, alignment, type}).start;
}

void Lender::take_back(const void* start, std::uint64_t type) {
    EXPECT_EQ(std::erase_if(loans_, [&](const Loan& loan) { return loan.start == start && loan.type == type; }), 1U)
        << "no such loan of type " << type;
}

Owned<ibv_cq> create_direct_cq(ibv_context* context, std::uint32_t entries, std::uint16_t cqe_size,
                               ibv_comp_channel* channel, ibv_pd* parent) {
    ibv_cq_init_attr_ex common{.cqe = entries,
                               .channel = channel,
                               .comp_mask = parent != nullptr ? unsigned{IBV_CQ_INIT_ATTR_MASK_PD} : 0U,
                               .parent_domain = parent};
    mlx5dv_cq_init_attr direct{.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = cqe_size};
    return own(ibv_cq_ex_to_cq(mlx5dv_create_cq(context, &common, &direct)));
}

Party::Party(const Device& on, const Wishes& with, const Lender* lends)
    : Endpoint(on, options_of(with)), wishes(with), lender(lends) {
    ibv_pd* const parent = lender != nullptr ? lender->pd() : nullptr;
    ibv_pd* const pd = parent != nullptr ? parent : device.pd.get();
    qp.reset();
    for (Owned<ibv_cq>* const cq : {&send_cq, &receive_cq}) {
        *cq = create_direct_cq(pd->context, (*cq)->cqe, wishes.cqe_size, channel.get(), parent);
    }
    if (srq) srq = create_srq(pd, options.depth, options.pieces);

    Blueprint plan = describe_sender(wishes, pd, send_cq.get(), receive_cq.get());
    if (wishes.kind == Kind::dc) {
        target = another_target(test_dc_key, options.qp_access);
    } else {
        plan.common.srq = srq.get();
    }
    qp = own(plan.create());
    capacity = plan.common.cap;
}

Owned<ibv_qp> Party::another_target(std::uint64_t key, unsigned access) const {
    Owned<ibv_qp> made = own(describe_target(srq->pd, receive_cq.get(), srq.get(), key).create());
    bring_up_dc(made.get(), MLX5DV_DCTYPE_DCT, device, {.qp_access = access});
    return made;
}

void Party::connect(const Card& to, Here here) {
    if (wishes.kind != Kind::dc) return Endpoint::connect(to, IBV_QPS_RTS, here);
    peer = to;
    bring_up_dc(qp.get(), MLX5DV_DCTYPE_DCI, device, options, IBV_QPS_RTS, here);
    ibv_ah_attr route = device.route_to(peer.address);
    dc_route = own(ibv_create_ah(device.pd.get(), &route), here);
}

int Party::batch(const std::function<void()>& build, unsigned flags) const {
    ibv_wr_start(builder());
    builder()->wr_id = 0;
    builder()->wr_flags = flags;
    build();
    return ibv_wr_complete(builder());
}

void Party::add(Work work, std::optional<Destination> to) const {
    work.build(builder());
    if (wishes.kind != Kind::dc) return;
    const Destination where = to.value_or(Destination{peer.address.qp_number});
    if (wishes.streams) {
        mlx5dv_wr_set_dc_addr_stream(direct(), dc_route.get(), where.number, where.key, where.stream);
    } else {
        mlx5dv_wr_set_dc_addr(direct(), dc_route.get(), where.number, where.key);
    }
}

void between(const Wishes& wishes, const Play& first, const Play& second) {
    in_two_processes(playing(wishes, first), playing(wishes, second));
}

void toward_idle_peer(const Wishes& wishes, const Play& play) {
    between(wishes, play, [](Party&) {});
}

void in_loopback(const Wishes& wishes, const std::function<void(Party&, Party&)>& play) {
    in_a_process([&] {
        const Device device;
        Party one(device, wishes);
        Party other(device, wishes);
        one.connect(other.card());
        other.connect(one.card());
        play(one, other);
    });
}

}  // namespace anyverbs::test
