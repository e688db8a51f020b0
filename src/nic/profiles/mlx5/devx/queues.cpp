// The commands that make queues. Each fills in what the verbs call would be given, and lends the queue its rings.
#include <algorithm>
#include <memory>
#include <utility>

#include "nic/profiles/mlx5/completion_ring.hpp"
#include "nic/profiles/mlx5/devx/handlers.hpp"
#include "nic/profiles/mlx5/devx/numbers.hpp"
#include "nic/profiles/mlx5/qp_plan.hpp"
#include "nic/profiles/mlx5/work_rings.hpp"
#include "nic/profiles/mlx5/wqe_format.hpp"

namespace anyverbs::nic::mlx5::devx {
namespace {

enum class Service : std::uint8_t { rc = 0, last_standard = 3, dc_initiator = 5 };
enum class Receives : std::uint8_t { own = 0, shared = 1, none = 3 };

template <class T, class... Arguments>
Unfinished<T> begin(Arguments&&... arguments) {
    return Unfinished<T>(&Object::create<T>(std::forward<Arguments>(arguments)...));
}

// The longest payload that goes to the completion. `unit` is the field's value for 32 bytes.
std::uint8_t scatter_in(Input context, const Field& field, std::uint32_t unit, const CompletionQueue& queue) {
    const auto value = context.as<std::uint32_t>(field);
    if (value != 0 && value != unit && value != 2 * unit)
        reject(Status::bad_parameter, "{} is {:#x}, and must be 0, {:#x} or {:#x}", field.name, value, unit, 2 * unit);
    const std::uint32_t length = value / unit * 32;
    if (length > queue.payload_room())
        reject(Status::bad_parameter, "{} asks for 64 bytes in a CQE, which needs a completion queue with cqe_sz 1",
               field.name);
    return static_cast<std::uint8_t>(length);
}

bool is_initiator(Input context) {
    const auto service = context.as<Service>(qpc::st);
    if (service == Service::rc || service == Service::dc_initiator) return service == Service::dc_initiator;
    const std::string cause =
        fmt::format("st is {}, and must be 0 for RC or 5 for a DC initiator", context.get(qpc::st));
    if (service <= Service::last_standard) reject_unsupported(Status::bad_parameter, cause);
    reject(Status::bad_parameter, "{}", cause);
}

Receives receives_in(Input context) {
    const auto kind = context.as<Receives>(qpc::rq_type);
    if (kind != Receives::own && kind != Receives::shared && kind != Receives::none) {
        reject(Status::bad_parameter, "rq_type is {}, and must be 0 for a ring, 1 for a shared queue or 3 for none",
               context.get(qpc::rq_type));
    }
    return kind;
}

QueuePairRings::Shape shape_in(Input context, Receives receives) {
    QueuePairRings::Shape shape{};
    if (!context.has(qpc::no_sq)) shape.send_blocks = 1U << context.get(qpc::log_sq_size);
    if (receives != Receives::own) return shape;
    shape.receives = 1U << context.get(qpc::log_rq_size);
    shape.receive_stride = wqe_unit << context.within(qpc::log_rq_stride, 0, log_longest_receive - 4);
    return shape;
}

}  // namespace

Made create_completion_queue(Context& context, Input input) {
    const Input wanted = input.from(header::context);
    const std::uint32_t entry_size = 64U << wanted.within(cqc::cqe_sz, 0, 1);
    const std::uint32_t count = 1U << wanted.within(cqc::log_cq_size, 0, log_longest_cq);
    const bool is_collapsed = wanted.has(cqc::cc);
    wanted.require_zero(cqc::cqe_comp_en, "CQE compression");
    const auto vector = wanted.as<std::uint32_t>(cqc::c_eqn) - first_event_queue;
    if (vector >= context.device().caps().completion_vectors) {
        reject(Status::bad_resource,
               "c_eqn is {}, and no event queue has that number. Take it from mlx5dv_devx_query_eqn",
               wanted.get(cqc::c_eqn));
    }
    Use<Uar> uar = uar_in(context, wanted, cqc::uar_page);
    auto ring = std::make_unique<CompletionRing>(
        place_in(context, input, create_cq::cq_umem_id, create_cq::cq_umem_offset,
                 {"the ring of CQEs", std::uint64_t{is_collapsed ? 1 : count} * entry_size, 64, true}),
        record_in(context, wanted, cqc::dbr_umem_id, cqc::dbr_addr), count, entry_size, is_collapsed);

    auto queue = begin<CompletionQueue>(
        context, ibv_cq_init_attr_ex{.cqe = std::max(count - 1, 1U), .comp_vector = vector}, EntryFormat{entry_size});
    {
        const Exclusive all(queue->core());
        queue->leave_to_program(count);
        if (wanted.has(cqc::oi)) queue->ignore_overrun();
        queue->core().workers.place_with_doorbells(*queue);
        CompletionRing& lent = *ring;
        queue->ring = std::move(ring);
        lent.open(*queue, uar.get());
        queue->export_ring();
    }
    const std::uint32_t number = queue->number();
    return {std::move(queue), number, std::move(uar)};
}

Made create_shared_queue(Context& context, Input input) {
    using namespace create_rmp;
    input.within(state, 1, 1);
    const bool is_cyclic = input.within(wq_type, 0, 1) == 1;
    const bool is_bare = is_cyclic && input.has(basic_cyclic_rcv_wqe);
    const std::uint32_t count = 1U << input.within(log_wq_sz, 0, log_longest_ring);
    const std::uint32_t stride =
        1U << input.within(log_wq_stride, is_bare ? 4 : 5, log_longest_receive - (is_bare ? 1 : 0));
    using enum ReceiveRing::Kind;
    const ReceiveRing::Kind linked = is_cyclic ? shared_cycle : shared_list;
    const Use<ProtectionDomain> domain = domain_in(context, input, pd);
    auto ring = std::make_unique<SharedRing>(
        place_in(context, input, wq_umem_id, wq_umem_offset,
                 {"the ring of receives", std::uint64_t{count} * stride, 16, false}),
        record_in(context, input, dbr_umem_id, dbr_addr), count, stride, is_bare ? bare : linked);

    const std::uint32_t pieces = stride / wqe_unit - (is_bare ? 0 : 1);
    auto queue = begin<SharedReceiveQueue>(
        context,
        ibv_srq_init_attr_ex{.attr = {count - 1, pieces}, .comp_mask = IBV_SRQ_INIT_ATTR_PD, .pd = &domain->handle});
    {
        const Exclusive all(queue->core());
        queue->receives().use_ring(ring->receives());
        queue->ring = std::move(ring);
    }
    const std::uint32_t number = queue->number();
    return {std::move(queue), number};
}

Made create_queue_pair(Context& context, Input input) {
    const Input wanted = input.from(qp_command::qpc);
    const bool initiates = is_initiator(wanted);
    const Receives receives = receives_in(wanted);
    const QueuePairRings::Shape shape = shape_in(wanted, receives);
    if (shape.send_blocks != 0) wanted.require_zero(qpc::offload_type, "tag matching");
    wanted.require_zero(qpc::send_dbr_mode, "doorbells without a record");
    wanted.require_zero(qpc::log_num_dci_stream_channels, "streams to DevX");
    for (const Field& field : {qpc::cd_slave_send, qpc::cd_slave_receive}) wanted.require_zero(field, "managed queues");

    const Use<ProtectionDomain> domain = domain_in(context, wanted, qpc::pd);
    // A queue that it lacks needs no completion queue.
    const bool lacks_send_cq = shape.send_blocks == 0 && !wanted.has(qpc::cqn_snd);
    const bool lacks_receive_cq = (initiates || receives == Receives::none) && !wanted.has(qpc::cqn_rcv);
    const auto send_cq = completion_queue_in(context, wanted, lacks_send_cq ? qpc::cqn_rcv : qpc::cqn_snd);
    const auto receive_cq = completion_queue_in(context, wanted, lacks_receive_cq ? qpc::cqn_snd : qpc::cqn_rcv);
    const auto shared = receives == Receives::shared ? shared_queue_in(context, wanted, qpc::srqn_rmpn_xrqn)
                                                     : Use<SharedReceiveQueue>();
    Use<Uar> uar = uar_in(context, wanted, qpc::uar_page);
    UmemPlace memory = place_in(context, input, qp_command::wq_umem_id, qp_command::wq_umem_offset,
                                {"the pair of rings", shape.length(), 64, false});
    UmemPlace record = record_in(context, wanted, qpc::dbr_umem_id, qpc::dbr_addr);

    ibv_qp_init_attr_ex attributes{.send_cq = send_cq->verbs(),
                                   .recv_cq = receive_cq->verbs(),
                                   .qp_type = initiates ? IBV_QPT_DRIVER : IBV_QPT_RC,
                                   .comp_mask = IBV_QP_INIT_ATTR_PD,
                                   .pd = &domain->handle};
    if (!initiates) {
        attributes.srq = shared ? &shared->handle : nullptr;
        attributes.cap = {.max_recv_wr = shape.receives, .max_recv_sge = shape.receive_stride / wqe_unit};
    }
    QueuePairPlan plan = plan_queue_pair(context.device(), attributes,
                                         {.comp_mask = initiates ? std::uint64_t{MLX5DV_QP_INIT_ATTR_MASK_DC} : 0,
                                          .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCI}});
    plan.options.send_blocks = shape.send_blocks;
    plan.options.user_index = wanted.as<std::uint32_t>(qpc::user_index);
    plan.options.response_scatter = scatter_in(wanted, qpc::cs_req, 0x11, *send_cq);
    plan.options.receive_scatter =
        initiates || receives == Receives::none ? 0 : scatter_in(wanted, qpc::cs_res, 1, *receive_cq);

    auto queue_pair = begin<QueuePair>(context, plan);
    auto rings = std::make_unique<QueuePairRings>(*queue_pair, shape, std::move(memory), std::move(record));
    {
        const Exclusive all(queue_pair->core());
        QueuePairRings& lent = *rings;
        queue_pair->vendor_rings = std::move(rings);
        lent.open(uar.get());
    }
    const std::uint32_t number = queue_pair->number();
    return {std::move(queue_pair), number, std::move(uar)};
}

// It is made in RTR.
Made create_dc_target(Context& context, Input input) {
    const Input wanted = input.from(header::context);
    const Device& device = context.device();
    wanted.require_zero(dctc::offload_type, "tag matching");
    ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT,
                           .path_mtu = static_cast<ibv_mtu>(wanted.within(dctc::mtu, IBV_MTU_256, device.mtu())),
                           .qp_access_flags = right_in(wanted, dctc::rre, IBV_ACCESS_REMOTE_READ) |
                                              right_in(wanted, dctc::rwe, IBV_ACCESS_REMOTE_WRITE) |
                                              atomic_rights(wanted, dctc::rae, dctc::atomic_mode),
                           .pkey_index = static_cast<std::uint16_t>(wanted.within(dctc::pkey_index, 0, 0)),
                           .min_rnr_timer = wanted.as<std::uint8_t>(dctc::min_rnr_nak),
                           .port_num = static_cast<std::uint8_t>(wanted.within(dctc::port, 1, 1))};
    attributes.ah_attr = {
        .grh = {.sgid_index = static_cast<std::uint8_t>(wanted.within(dctc::my_addr_index, 0, device.gid_count() - 1)),
                .hop_limit = wanted.as<std::uint8_t>(dctc::hop_limit),
                .traffic_class = wanted.as<std::uint8_t>(dctc::tclass)},
        .is_global = 1,
        .port_num = 1};
    const Use<ProtectionDomain> domain = domain_in(context, wanted, dctc::pd);
    const auto completions = completion_queue_in(context, wanted, dctc::cqn);
    const auto shared = shared_queue_in(context, wanted, dctc::srqn_xrqn);

    QueuePairPlan plan = plan_queue_pair(
        device,
        {.send_cq = completions->verbs(),
         .recv_cq = completions->verbs(),
         .srq = &shared->handle,
         .qp_type = IBV_QPT_DRIVER,
         .comp_mask = IBV_QP_INIT_ATTR_PD,
         .pd = &domain->handle},
        {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
         .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = wanted.get(dctc::dc_access_key)}});
    plan.options.user_index = wanted.as<std::uint32_t>(dctc::user_index);
    plan.options.receive_scatter = scatter_in(wanted, dctc::cs_res, 1, *completions);

    auto target = begin<QueuePair>(context, plan);
    target->modify_on_card(attributes, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    attributes.qp_state = IBV_QPS_RTR;
    target->modify_on_card(attributes, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER);
    const std::uint32_t number = target->number();
    return {std::move(target), number};
}

}  // namespace anyverbs::nic::mlx5::devx
