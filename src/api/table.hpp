// The exported functions of the four verbs libraries. The API links to none of them, and so must also avoid the inline
// functions of their headers that call an export: ibv_query_port, ibv_reg_mr, ibv_create_qp_ex and the like.
#pragma once

#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <array>
#include <cstdint>
#include <string>

#include "settings/core_entries.hpp"

namespace anyverbs::detail {

// clang-format off
#define ANYVERBS_IBVERBS(X)                                                                                          \
    X(ibv_ack_async_event) X(ibv_ack_cq_events) X(ibv_alloc_pd) X(ibv_attach_mcast) X(ibv_close_device)              \
    X(ibv_create_ah) X(ibv_create_ah_from_wc) X(ibv_create_comp_channel) X(ibv_create_cq) X(ibv_create_qp)           \
    X(ibv_create_srq) X(ibv_dealloc_pd) X(ibv_dereg_mr) X(ibv_destroy_ah) X(ibv_destroy_comp_channel)                \
    X(ibv_destroy_cq) X(ibv_destroy_qp) X(ibv_destroy_srq) X(ibv_detach_mcast) X(ibv_event_type_str)                 \
    X(ibv_free_device_list) X(ibv_get_async_event) X(ibv_get_cq_event) X(ibv_get_device_guid)                        \
    X(ibv_get_device_index) X(ibv_get_device_list) X(ibv_get_device_name) X(ibv_modify_qp) X(ibv_modify_srq)         \
    X(ibv_open_device) X(ibv_qp_to_qp_ex) X(ibv_query_device) X(_ibv_query_gid_table) X(ibv_query_port)              \
    X(ibv_query_qp) X(ibv_query_srq) X(ibv_reg_dmabuf_mr) X(ibv_reg_mr_iova2) X(ibv_resize_cq)                 \
    X(_ibv_query_gid_ex) X(ibv_resolve_eth_l2_from_gid)
#define ANYVERBS_RDMACM(X)                                                                                           \
    X(rdma_accept) X(rdma_ack_cm_event) X(rdma_bind_addr) X(rdma_connect) X(rdma_create_event_channel)               \
    X(rdma_create_id) X(rdma_create_qp) X(rdma_destroy_event_channel) X(rdma_destroy_id) X(rdma_destroy_qp)          \
    X(rdma_disconnect) X(rdma_establish) X(rdma_free_devices) X(rdma_get_cm_event) X(rdma_get_devices)               \
    X(rdma_init_qp_attr) X(rdma_join_multicast_ex) X(rdma_leave_multicast) X(rdma_listen) X(rdma_migrate_id)         \
    X(rdma_reject) X(rdma_resolve_addr) X(rdma_resolve_route) X(rdma_set_option)
#define ANYVERBS_MLX5(X)                                                                                             \
    X(mlx5dv_create_mkey) X(mlx5dv_create_qp) X(mlx5dv_destroy_mkey) X(mlx5dv_is_supported)                          \
    X(mlx5dv_qp_ex_from_ibv_qp_ex) X(mlx5dv_query_device) X(mlx5dv_init_obj) X(mlx5dv_create_wq)
#define ANYVERBS_EFA(X) X(efadv_create_qp_ex) X(efadv_query_ah) X(efadv_query_device)
#define ANYVERBS_SOFTWARE(X) X(anyverbs_join_fabric) X(anyverbs_last_cause) X(anyverbs_offer_all_profiles) \
    X(anyverbs_work_cause)
// clang-format on

enum class Library : std::uint8_t { ibverbs, rdmacm, mlx5, efa };

struct Table {
    // With a folder, the libraries there; with none, whatever the dynamic linker finds. They are never unloaded.
    explicit Table(const std::string& folder);

    [[nodiscard]] bool has(Library library) const { return fault(library).empty(); }
    [[nodiscard]] const std::string& fault(Library library) const { return faults[static_cast<int>(library)]; }
    [[nodiscard]] bool is_software() const { return anyverbs_last_cause != nullptr; }

    std::array<void*, 4> handles{};
    std::array<std::string, 4> faults;  // Why a library cannot be used.

#define ANYVERBS_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
    ANYVERBS_IBVERBS(ANYVERBS_MEMBER)
    ANYVERBS_RDMACM(ANYVERBS_MEMBER)
    ANYVERBS_MLX5(ANYVERBS_MEMBER)
    ANYVERBS_EFA(ANYVERBS_MEMBER)
    ANYVERBS_SOFTWARE(ANYVERBS_MEMBER)
#undef ANYVERBS_MEMBER
};

// The table in use, which is chosen at the first call. Throws if there can be none.
const Table& verbs();
// The same, but throws EOPNOTSUPP unless it has that library.
const Table& verbs(Library needed);
// Null until one is chosen.
const Table* chosen_table() noexcept;

// The start of the name of the device that the demanded profile asks for, or "".
const char* demanded_prefix();

}  // namespace anyverbs::detail
