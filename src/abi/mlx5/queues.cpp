// Making queues with ConnectX's options, and giving out their rings.

#include "abi/mlx5/objects.hpp"
#include "nic/objects/address_handle.hpp"
#include "nic/objects/memory_objects.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/mlx5/exports.hpp"
#include "nic/profiles/mlx5/qp_plan.hpp"
#include "nic/profiles/mlx5/wqe_writer.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::mlx5;

namespace {

nic::EntryFormat checked_format(const mlx5dv_cq_init_attr& wanted) {
    const auto has = [&](std::uint64_t bit) { return (wanted.comp_mask & bit) != 0; };
    if (wanted.comp_mask >= 2 * MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE)
        nic::refuse(EINVAL, "the comp_mask {:#x} of the mlx5 attributes has unknown bits", wanted.comp_mask);
    if (has(MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE)) nic::refuse(EOPNOTSUPP, "CQE compression is not supported");
    const std::uint32_t flags = has(MLX5DV_CQ_INIT_ATTR_MASK_FLAGS) ? wanted.flags : 0;
    if (flags > MLX5DV_CQ_INIT_ATTR_FLAGS_CQE_PAD) nic::refuse(EINVAL, "the mlx5 flags {:#x} have unknown bits", flags);
    if (has(MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE) && wanted.cqe_size == 0)
        nic::refuse(EINVAL, "cqe_size is 0, and must be 64 or 128");
    return {has(MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE) ? wanted.cqe_size : 0U, flags != 0};
}

// One member of struct mlx5dv_obj.
template <class T, class Pair>
T& object_in(const Pair& pair) {
    given(pair.out, "an object's `out`");
    return on_mlx5(T::from(given(pair.in, "an object's `in`")));
}

}  // namespace

extern "C" {

ibv_cq_ex* mlx5dv_create_cq(ibv_context* context, ibv_cq_init_attr_ex* cq_attr, mlx5dv_cq_init_attr* mlx5_cq_attr) {
    return returning_pointer(__func__, [&] {
        nic::Context& owner = mlx5_context(context);
        return make_completion_queue(owner, *given(cq_attr, "cq_attr"),
                                     mlx5_cq_attr != nullptr ? checked_format(*mlx5_cq_attr) : nic::EntryFormat{});
    });
}

ibv_qp* mlx5dv_create_qp(ibv_context* context, ibv_qp_init_attr_ex* qp_attr, mlx5dv_qp_init_attr* mlx5_qp_attr) {
    return returning_pointer(__func__, [&] {
        nic::Context& owner = mlx5_context(context);
        const mlx5dv_qp_init_attr none{};
        const auto plan = nic::mlx5::plan_queue_pair(owner.device(), *given(qp_attr, "qp_attr"),
                                                     mlx5_qp_attr != nullptr ? *mlx5_qp_attr : none);
        return make_queue_pair(owner, plan, qp_attr->cap);
    });
}

ibv_wq* mlx5dv_create_wq(ibv_context* context, ibv_wq_init_attr* wq_init_attr, mlx5dv_wq_init_attr* mlx5_wq_attr) {
    return returning_pointer(__func__, [&] {
        nic::Context& owner = mlx5_context(context);
        return make_work_queue(owner, *given(wq_init_attr, "wq_init_attr"),
                               mlx5_wq_attr != nullptr ? nic::mlx5::plan_strides(*mlx5_wq_attr) : std::nullopt);
    });
}

int mlx5dv_dci_stream_id_reset(ibv_qp* qp, std::uint16_t stream_id) {
    return returning_errno(__func__, [&] { on_mlx5(nic::QueuePair::from(given(qp, "qp"))).reset_stream(stream_id); });
}

// It ties the address to that queue pair's congestion control, and nothing here is ever congested.
int mlx5dv_map_ah_to_qp(ibv_ah* ah, std::uint32_t /*qp_num*/) {
    return returning_errno(__func__, [&] {
        if (!on_mlx5(nic::AddressHandle::from(given(ah, "ah"))).path().global)
            nic::refuse(EOPNOTSUPP, "only an address with is_global can be mapped");
    });
}

int mlx5dv_init_obj(mlx5dv_obj* obj, std::uint64_t obj_type) {
    return returning_errno(__func__, [&] {
        constexpr std::uint64_t offered = MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ | MLX5DV_OBJ_RWQ |
                                          MLX5DV_OBJ_DM | MLX5DV_OBJ_AH | MLX5DV_OBJ_PD;
        if (given(obj, "obj"); (obj_type & ~offered) != 0 || obj_type == 0)
            nic::refuse(EOPNOTSUPP, "obj_type {:#x} is not supported: QP, CQ, SRQ, RWQ, DM, AH and PD are", obj_type);
        const auto asked = [&](std::uint64_t bit) { return (obj_type & bit) != 0; };
        if (asked(MLX5DV_OBJ_QP)) nic::mlx5::export_to(object_in<nic::QueuePair>(obj->qp), *obj->qp.out);
        if (asked(MLX5DV_OBJ_CQ)) nic::mlx5::export_to(object_in<nic::CompletionQueue>(obj->cq), *obj->cq.out);
        if (asked(MLX5DV_OBJ_SRQ)) nic::mlx5::export_to(object_in<nic::SharedReceiveQueue>(obj->srq), *obj->srq.out);
        if (asked(MLX5DV_OBJ_RWQ)) nic::mlx5::export_to(object_in<nic::WorkQueue>(obj->rwq), *obj->rwq.out);
        if (asked(MLX5DV_OBJ_AH)) {
            auto& address = object_in<nic::AddressHandle>(obj->ah);
            nic::mlx5::export_to(address, *obj->ah.out);
        }
        if (asked(MLX5DV_OBJ_PD)) *obj->pd.out = {object_in<nic::ProtectionDomain>(obj->pd).number(), 0};
        if (asked(MLX5DV_OBJ_DM)) {
            const auto bytes = object_in<nic::DeviceMemory>(obj->dm).bytes();
            obj->dm.out->buf = bytes.data();
            obj->dm.out->length = bytes.size();
            obj->dm.out->comp_mask = 0;
        }
    });
}

}  // extern "C"
