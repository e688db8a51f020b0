#include "settings/fault_names.hpp"

#include <fnmatch.h>

#include <array>
#include <cstring>
#include <stdexcept>

#include "settings/errno_names.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::settings {
namespace {

// Those that can report a failure, and do not wait for an event.
constexpr std::string_view control_calls =
    "ibv_advise_mr ibv_alloc_buf ibv_alloc_dm ibv_alloc_mw ibv_alloc_null_mr ibv_alloc_parent_domain ibv_alloc_pd "
    "ibv_alloc_td ibv_attach_mcast ibv_close_device ibv_close_xrcd ibv_create_ah ibv_create_comp_channel ibv_create_cq "
    "ibv_create_qp ibv_create_srq ibv_dealloc_mw ibv_dealloc_pd ibv_dealloc_td ibv_dereg_mr ibv_destroy_ah "
    "ibv_destroy_comp_channel ibv_destroy_cq ibv_destroy_qp ibv_destroy_srq ibv_detach_mcast ibv_free_dm "
    "ibv_get_device_list ibv_get_pkey_index ibv_init_ah_from_wc ibv_memcpy_from_dm ibv_memcpy_to_dm ibv_modify_qp "
    "ibv_modify_srq ibv_open_device ibv_open_qp ibv_open_xrcd ibv_query_device ibv_query_gid ibv_query_gid_table "
    "ibv_query_gid_type ibv_query_pkey ibv_query_port ibv_query_port_speed ibv_query_qp ibv_query_rt_values "
    "ibv_query_srq ibv_reg_dm_mr ibv_reg_mr ibv_rereg_mr ibv_resize_cq ibv_resolve_eth_l2_from_gid "
    "ibv_attach_counters_point_flow ibv_create_counters ibv_create_flow ibv_create_rwq_ind_table ibv_create_wq "
    "ibv_destroy_counters ibv_destroy_flow ibv_destroy_rwq_ind_table ibv_destroy_wq ibv_modify_wq ibv_read_counters "
    "rdma_accept rdma_bind_addr rdma_connect rdma_create_ep rdma_create_event_channel rdma_create_id rdma_create_qp "
    "rdma_create_srq rdma_destroy_id rdma_disconnect rdma_establish rdma_get_devices rdma_get_remote_ece "
    "rdma_getaddrinfo rdma_init_qp_attr rdma_join_multicast rdma_leave_multicast rdma_listen rdma_migrate_id "
    "rdma_notify rdma_query_addrinfo rdma_reject rdma_reject_ece rdma_resolve_addr rdma_resolve_addrinfo "
    "rdma_resolve_route rdma_set_local_ece rdma_set_option rdma_write_cm_event "
    "mlx5dv_create_cq mlx5dv_create_mkey mlx5dv_create_qp mlx5dv_dci_stream_id_reset mlx5dv_destroy_mkey "
    "mlx5dv_get_clock_info mlx5dv_init_obj mlx5dv_map_ah_to_qp mlx5dv_open_device mlx5dv_query_device "
    "mlx5dv_create_wq mlx5dv_reserved_qpn_alloc mlx5dv_reserved_qpn_dealloc "
    "mlx5dv_devx_alloc_uar mlx5dv_devx_create_cmd_comp mlx5dv_devx_create_event_channel mlx5dv_devx_general_cmd "
    "mlx5dv_devx_obj_create mlx5dv_devx_obj_destroy mlx5dv_devx_obj_modify mlx5dv_devx_obj_query "
    "mlx5dv_devx_obj_query_async mlx5dv_devx_qp_modify mlx5dv_devx_qp_query mlx5dv_devx_query_eqn "
    "mlx5dv_devx_subscribe_devx_event mlx5dv_devx_subscribe_devx_event_fd mlx5dv_devx_umem_dereg mlx5dv_devx_umem_reg "
    "ibv_create_comp_cntr ibv_destroy_comp_cntr ibv_qp_attach_comp_cntr ibv_query_comp_cntr_caps "
    "efadv_create_comp_cntr efadv_query_cq efadv_query_qp_wqs "
    "efadv_create_cq efadv_create_driver_qp efadv_create_qp efadv_get_max_rq_depth efadv_get_max_sq_depth "
    "efadv_query_ah efadv_query_device efadv_query_mr ";

// In the order of ibv_wc_status.
constexpr std::array status_names{
    "IBV_WC_SUCCESS",          "IBV_WC_LOC_LEN_ERR",       "IBV_WC_LOC_QP_OP_ERR",     "IBV_WC_LOC_EEC_OP_ERR",
    "IBV_WC_LOC_PROT_ERR",     "IBV_WC_WR_FLUSH_ERR",      "IBV_WC_MW_BIND_ERR",       "IBV_WC_BAD_RESP_ERR",
    "IBV_WC_LOC_ACCESS_ERR",   "IBV_WC_REM_INV_REQ_ERR",   "IBV_WC_REM_ACCESS_ERR",    "IBV_WC_REM_OP_ERR",
    "IBV_WC_RETRY_EXC_ERR",    "IBV_WC_RNR_RETRY_EXC_ERR", "IBV_WC_LOC_RDD_VIOL_ERR",  "IBV_WC_REM_INV_RD_REQ_ERR",
    "IBV_WC_REM_ABORT_ERR",    "IBV_WC_INV_EECN_ERR",      "IBV_WC_INV_EEC_STATE_ERR", "IBV_WC_FATAL_ERR",
    "IBV_WC_RESP_TIMEOUT_ERR", "IBV_WC_GENERAL_ERR"};

constexpr int last_errno = 133;

bool is_number(std::string_view text) { return !text.empty() && text.front() >= '0' && text.front() <= '9'; }

}  // namespace

std::vector<std::string_view> calls_matching(std::string_view pattern) {
    std::string wanted = folded(pattern);
    if (wanted.ends_with("-ex")) wanted.resize(wanted.size() - 3);
    if (wanted.starts_with("ibv-reg-mr-iova")) wanted = "ibv-reg-mr";  // What the macro of that name calls.
    std::vector<std::string_view> matches;
    std::vector<std::string> all;
    for (std::string_view rest = control_calls; !rest.empty(); rest.remove_prefix(all.back().size() + 1)) {
        const std::string_view call = rest.substr(0, rest.find(' '));
        all.emplace_back(call);
        if (fnmatch(wanted.c_str(), folded(call).c_str(), 0) == 0 || folded(call) == "ibv-" + wanted)
            matches.push_back(call);
    }
    if (!matches.empty()) return matches;
    const bool data_path = wanted.find("post-") != std::string::npos || wanted.find("poll-") != std::string::npos;
    throw std::invalid_argument(data_path ? "only control calls can fail. For work requests, use status=."
                                          : "no control call has that name." + suggestion(wanted, all));
}

int errno_named(std::string_view name) {
    const std::string wanted = folded(name) == "enotsup" ? "eopnotsupp" : folded(name);
    std::vector<std::string> all;
    for (int code = 1; code <= last_errno; ++code) {
        if (errno_name(code) == nullptr) continue;
        all.emplace_back(errno_name(code));
        if (wanted == folded(all.back()) || wanted == std::to_string(code)) return code;
    }
    throw std::invalid_argument("use an errno such as ENOMEM, or its number from 1 to 133." + suggestion(name, all));
}

int status_named(std::string_view name) {
    const std::string wanted = folded(name);
    std::vector<std::string> all;
    for (int status = 1; status < static_cast<int>(status_names.size()); ++status) {
        const std::string bare = folded(name_of_status(status) + std::strlen("IBV_WC_"));
        for (const std::string& spelling : {bare, "ibv-wc-" + bare}) {
            if (wanted == spelling || wanted + "-err" == spelling || wanted == std::to_string(status)) return status;
        }
        all.emplace_back(name_of_status(status) + (wanted.starts_with("ibv") ? 0 : std::strlen("IBV_WC_")));
    }
    throw std::invalid_argument("use an error status such as RETRY_EXC_ERR, or its number from 1 to 21." +
                                (is_number(name) ? "" : suggestion(name, all)));
}

const char* name_of_status(int status) noexcept {
    const auto index = static_cast<std::size_t>(status);
    return index < status_names.size() ? status_names[index] : "an unknown status";
}

}  // namespace anyverbs::settings
