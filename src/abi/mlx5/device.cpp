// What an mlx5 device offers, and the objects other than queues that only it has.

#include <array>
#include <cstring>

#include "abi/mlx5/newer.hpp"
#include "abi/mlx5/objects.hpp"
#include "abi/verbs/newer.hpp"
#include "nic/objects/memory_objects.hpp"
#include "nic/profiles/mlx5/indirect_key.hpp"
#include "nic/profiles/mlx5/qp_plan.hpp"
#include "nic/profiles/mlx5/wqe_format.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::mlx5;
using nic::mlx5::IndirectKey;

namespace {

constexpr std::uint64_t clock_info_lifetime_ns = 1'000'000'000;  // The wall clock may be set meanwhile.

// The caller's struct has no stated length, so only the fields that it asks for exist for certain.
void describe(const nic::Device& device, mlx5dv_context& result) noexcept {
    const std::uint64_t asked = std::exchange(result.comp_mask, 0);
    const auto serve = [&]<class T>(std::uint64_t bit, T& field, const std::type_identity_t<T>& value) {
        if ((asked & bit) == 0) return;
        field = value;
        result.comp_mask |= bit;
    };
    result.version = 0;
    result.flags = MLX5DV_CONTEXT_FLAGS_CQE_V1 | MLX5DV_CONTEXT_FLAGS_CQE_128B_PAD |
                   MLX5DV_CONTEXT_FLAGS_PACKET_BASED_CREDIT_MODE | newer::with_blue_flame;
    if (device.is_ethernet()) result.flags |= MLX5DV_CONTEXT_FLAGS_MPW_ALLOWED;
    serve(MLX5DV_CONTEXT_MASK_CQE_COMPRESION, result.cqe_comp_caps, {});
    serve(MLX5DV_CONTEXT_MASK_SWP, result.sw_parsing_caps, {});
    serve(MLX5DV_CONTEXT_MASK_STRIDING_RQ, result.striding_rq_caps,
          device.is_ethernet() ? nic::mlx5::stride_limits : mlx5dv_striding_rq_caps{});
    serve(MLX5DV_CONTEXT_MASK_TUNNEL_OFFLOADS, result.tunnel_offloads_caps,
          device.is_ethernet()
              ? MLX5DV_RAW_PACKET_CAP_TUNNELED_OFFLOAD_VXLAN | MLX5DV_RAW_PACKET_CAP_TUNNELED_OFFLOAD_GRE
              : 0);
    serve(MLX5DV_CONTEXT_MASK_DYN_BFREGS, result.max_dynamic_bfregs, device.caps().max_qp);
    serve(MLX5DV_CONTEXT_MASK_CLOCK_INFO_UPDATE, result.max_clock_info_update_nsec, clock_info_lifetime_ns);
    serve(MLX5DV_CONTEXT_MASK_FLOW_ACTION_FLAGS, result.flow_action_flags, 0);
    serve(MLX5DV_CONTEXT_MASK_DC_ODP_CAPS, result.dc_odp_caps, device.attributes().xrc_odp_caps);
    serve(MLX5DV_CONTEXT_MASK_SIGNATURE_OFFLOAD, result.sig_caps, {});
    serve(MLX5DV_CONTEXT_MASK_DCI_STREAMS, result.dci_streams_caps, nic::mlx5::stream_limits);
    serve(MLX5DV_CONTEXT_MASK_WR_MEMCPY_LENGTH, result.max_wr_memcpy_length, nic::mlx5::longest_copy);
    serve(MLX5DV_CONTEXT_MASK_CRYPTO_OFFLOAD, result.crypto_caps, {});
    using Depths = std::array<std::uint64_t, 2>;
    serve(newer::mask_dc_read_depth,
          *reinterpret_cast<Depths*>(reinterpret_cast<std::byte*>(&result) + newer::dc_read_depth_offset),
          {device.caps().max_rd_atomic, device.caps().max_rd_atomic});
}

}  // namespace

extern "C" {

bool mlx5dv_is_supported(ibv_device* device) {
    return device != nullptr && nic::mlx5::is_mlx5(nic::Device::from(device));
}

// As on hardware, every context can use DevX, with its flag or without.
ibv_context* mlx5dv_open_device(ibv_device* device, mlx5dv_context_attr* attr) {
    const int error = returning_errno(__func__, [&] {
        nic::Device::from(given(device, "device")).require(mlx5dv_is_supported(device), "mlx5 direct verbs");
        if (attr == nullptr) return;
        if (attr->comp_mask != 0 || (attr->flags & ~std::uint32_t{MLX5DV_CONTEXT_FLAGS_DEVX}) != 0)
            nic::refuse(EINVAL, "flags {:#x} or comp_mask {:#x} have unknown bits", attr->flags, attr->comp_mask);
    });
    return error == 0 ? ibv_open_device(device) : nullptr;
}

int mlx5dv_query_device(ibv_context* ctx_in, mlx5dv_context* attrs_out) {
    return returning_errno(__func__, [&] { describe(mlx5_context(ctx_in).device(), *given(attrs_out, "attrs_out")); });
}

// A cycle of the device's clock is a nanosecond.
int mlx5dv_get_clock_info(ibv_context* context, mlx5dv_clock_info* clock_info) {
    return returning_errno(__func__, [&] {
        mlx5_context(context);
        *given(clock_info, "clock_info") = {
            .nsec = nic::now_ns(CLOCK_REALTIME), .last_cycles = nic::now_ns(), .mult = 1, .mask = UINT64_MAX};
    });
}

mlx5dv_mkey* mlx5dv_create_mkey(mlx5dv_mkey_init_attr* mkey_init_attr) {
    return returning_pointer(__func__, [&] {
        mlx5dv_mkey_init_attr& wanted = *given(mkey_init_attr, "mkey_init_attr");
        auto& key = make<IndirectKey>(on_mlx5(domain_of(wanted.pd)), wanted);
        wanted.max_entries = static_cast<std::uint16_t>(key.max_entries());
        return &key.handle;
    });
}

int mlx5dv_destroy_mkey(mlx5dv_mkey* mkey) { return destroy<IndirectKey>(__func__, mkey); }

int mlx5dv_reserved_qpn_alloc(ibv_context* ctx, std::uint32_t* qpn) {
    return returning_errno(__func__, [&] {
        std::uint32_t& result = *given(qpn, "qpn");
        result = mlx5_context(ctx).reserve_number();
    });
}

int mlx5dv_reserved_qpn_dealloc(ibv_context* ctx, std::uint32_t qpn) {
    return returning_errno(__func__, [&] { mlx5_context(ctx).release_number(qpn); });
}

}  // extern "C"

ANYVERBS_NEWER_ENTRY(ibv_mr*, mlx5dv_reg_dmabuf_mr,
                     (ibv_pd * pd, std::uint64_t offset, std::size_t length, std::uint64_t iova, int fd, int access,
                      int mlx5_access)) {
    return returning_pointer("mlx5dv_reg_dmabuf_mr", [&] {
        nic::ProtectionDomain& domain = on_mlx5(domain_of(pd));
        if (mlx5_access == 1) nic::refuse(EINVAL, "the card has no data-direct path. Leave mlx5_access at 0");
        if (mlx5_access != 0) nic::refuse(EINVAL, "mlx5_access {:#x} has unknown bits", mlx5_access);
        return &make<nic::MemoryRegion>(domain, nic::DmaBufPart{fd, offset, length}, iova,
                                        static_cast<std::uint32_t>(access))
                    .handle;
    });
}

// As on any card but a ConnectX-8 with a second path to its GPU.
ANYVERBS_NEWER_ENTRY(int, mlx5dv_get_data_direct_sysfs_path, (ibv_context * context, char*, std::size_t)) {
    return returning_errno("mlx5dv_get_data_direct_sysfs_path", [&] {
        mlx5_context(context);
        throw nic::OverLimit(ENODEV, "the card has no data-direct path");
    });
}
