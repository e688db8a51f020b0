// Where the fields that we use lie in ConnectX's commands. They have the names that programs know them by.
#pragma once

#include <cstddef>
#include <cstdint>

namespace anyverbs::nic::mlx5::devx {

// In bits, from the top bit of the first byte. Values are big-endian. A width of zero marks the start of a structure.
struct Field {
    const char* name;
    std::uint16_t offset;
    std::uint8_t width;
};

// Of every input and output. `number` is that of the object which is made or meant.
namespace header {
inline constexpr std::size_t length = 16;
inline constexpr Field opcode{"opcode", 0x0, 16};
inline constexpr Field op_mod{"op_mod", 0x30, 16};
inline constexpr Field status{"status", 0x0, 8};
inline constexpr Field syndrome{"syndrome", 0x20, 32};
inline constexpr Field number{"number", 0x48, 24};
inline constexpr Field context{"context", 0x80, 0};
}  // namespace header

namespace hca_cap {
inline constexpr Field hca_cap_2{"hca_cap_2", 0x20, 1};
inline constexpr Field vhca_id{"vhca_id", 0x30, 16};
inline constexpr Field log_max_srq_sz{"log_max_srq_sz", 0x80, 8};
inline constexpr Field log_max_qp_sz{"log_max_qp_sz", 0x88, 8};
inline constexpr Field log_max_qp{"log_max_qp", 0x9b, 5};
inline constexpr Field log_max_srq{"log_max_srq", 0xab, 5};
inline constexpr Field log_max_cq_sz{"log_max_cq_sz", 0xc8, 8};
inline constexpr Field log_max_cq{"log_max_cq", 0xdb, 5};
inline constexpr Field log_max_mkey{"log_max_mkey", 0xea, 6};
inline constexpr Field max_indirection{"max_indirection", 0x100, 8};
inline constexpr Field fixed_buffer_size{"fixed_buffer_size", 0x108, 1};
inline constexpr Field log_max_mrw_sz{"log_max_mrw_sz", 0x109, 7};
inline constexpr Field log_max_klm_list_size{"log_max_klm_list_size", 0x11a, 6};
inline constexpr Field log_max_ra_req_dc{"log_max_ra_req_dc", 0x12a, 6};
inline constexpr Field log_max_ra_res_dc{"log_max_ra_res_dc", 0x13a, 6};
inline constexpr Field log_max_ra_req_qp{"log_max_ra_req_qp", 0x14a, 6};
inline constexpr Field log_max_ra_res_qp{"log_max_ra_res_qp", 0x15a, 6};
inline constexpr Field port_type{"port_type", 0x1b6, 2};
inline constexpr Field num_ports{"num_ports", 0x1b8, 8};
inline constexpr Field log_max_msg{"log_max_msg", 0x1c3, 5};
inline constexpr Field cqe_version{"cqe_version", 0x1fc, 4};
inline constexpr Field compact_address_vector{"compact_address_vector", 0x200, 1};
inline constexpr Field dct{"dct", 0x21a, 1};
inline constexpr Field roce{"roce", 0x21d, 1};
inline constexpr Field atomic{"atomic", 0x21e, 1};
inline constexpr Field cq_oi{"cq_oi", 0x220, 1};
inline constexpr Field cd{"cd", 0x22c, 1};
inline constexpr Field rc{"rc", 0x23f, 1};
inline constexpr Field uar_4k{"uar_4k", 0x240, 1};
inline constexpr Field log_pg_sz{"log_pg_sz", 0x258, 8};
inline constexpr Field bf{"bf", 0x260, 1};
inline constexpr Field log_bf_reg_size{"log_bf_reg_size", 0x26b, 5};
inline constexpr Field max_wqe_sz_sq{"max_wqe_sz_sq", 0x290, 16};
inline constexpr Field max_wqe_sz_rq{"max_wqe_sz_rq", 0x2b0, 16};
inline constexpr Field max_wqe_sz_sq_dc{"max_wqe_sz_sq_dc", 0x2d0, 16};
inline constexpr Field log_max_pd{"log_max_pd", 0x32b, 5};
inline constexpr Field basic_cyclic_rcv_wqe{"basic_cyclic_rcv_wqe", 0x380, 1};
inline constexpr Field log_max_rmp{"log_max_rmp", 0x383, 5};
inline constexpr Field log_max_wq_sz{"log_max_wq_sz", 0x3db, 5};
inline constexpr Field device_frequency_mhz{"device_frequency_mhz", 0x4c0, 32};
inline constexpr Field device_frequency_khz{"device_frequency_khz", 0x4e0, 32};
}  // namespace hca_cap

namespace atomic_cap {
inline constexpr Field atomic_req_8b_endianness_mode{"atomic_req_8B_endianness_mode", 0x40, 2};
inline constexpr Field supported_atomic_req_8b_endianness_mode_1{"supported_atomic_req_8B_endianness_mode_1", 0x46, 1};
inline constexpr Field atomic_operations{"atomic_operations", 0x90, 16};
inline constexpr Field atomic_size_qp{"atomic_size_qp", 0xb0, 16};
inline constexpr Field atomic_size_dc{"atomic_size_dc", 0xd0, 16};
}  // namespace atomic_cap

namespace roce_cap {
inline constexpr Field sw_r_roce_src_udp_port{"sw_r_roce_src_udp_port", 0x4, 1};
inline constexpr Field r_roce_max_src_udp_port{"r_roce_max_src_udp_port", 0xc0, 16};
inline constexpr Field r_roce_min_src_udp_port{"r_roce_min_src_udp_port", 0xd0, 16};
inline constexpr Field roce_address_table_size{"roce_address_table_size", 0xf0, 16};
}  // namespace roce_cap

// The first is in the input.
namespace vport {
inline constexpr Field port_num{"port_num", 0x4c, 4};
inline constexpr Field port_physical_state{"port_physical_state", 0x110, 4};
inline constexpr Field port_state{"port_state", 0x118, 4};
inline constexpr Field vport_state{"vport_state", 0x11c, 4};
inline constexpr Field system_image_guid{"system_image_guid", 0x140, 64};
inline constexpr Field port_guid{"port_guid", 0x180, 64};
inline constexpr Field node_guid{"node_guid", 0x1c0, 64};
inline constexpr Field lid{"lid", 0x2e0, 16};
inline constexpr Field sm_lid{"sm_lid", 0x300, 16};
}  // namespace vport

// The first is in the input.
namespace roce_address {
inline constexpr std::size_t length = 48;
inline constexpr Field roce_address_index{"roce_address_index", 0x40, 16};
inline constexpr Field source_l3_address{"source_l3_address", 0x0, 128};
inline constexpr Field source_mac{"source_mac", 0x90, 48};
inline constexpr Field roce_l3_type{"roce_l3_type", 0xd4, 4};
inline constexpr Field roce_version{"roce_version", 0xd8, 8};
}  // namespace roce_address

namespace create_cq {
inline constexpr std::size_t length = 272;
inline constexpr Field cq_umem_offset{"cq_umem_offset", 0x280, 64};
inline constexpr Field cq_umem_id{"cq_umem_id", 0x2c0, 32};
}  // namespace create_cq

namespace cqc {
inline constexpr Field cqe_sz{"cqe_sz", 0x8, 3};
inline constexpr Field cc{"cc", 0xb, 1};
inline constexpr Field oi{"oi", 0xe, 1};
inline constexpr Field cqe_comp_en{"cqe_comp_en", 0x11, 1};
inline constexpr Field dbr_umem_id{"dbr_umem_id", 0x20, 32};
inline constexpr Field log_cq_size{"log_cq_size", 0x63, 5};
inline constexpr Field uar_page{"uar_page", 0x68, 24};
inline constexpr Field c_eqn{"c_eqn", 0xb8, 8};
inline constexpr Field dbr_addr{"dbr_addr", 0x1c0, 64};
}  // namespace cqc

// Of CREATE_QP, the transitions, and the output of QUERY_QP.
namespace qp_command {
inline constexpr std::size_t length = 272;
inline constexpr Field opt_param_mask{"opt_param_mask", 0x80, 32};
inline constexpr Field qpc{"qpc", 0xc0, 0};
inline constexpr Field wq_umem_offset{"wq_umem_offset", 0x800, 64};
inline constexpr Field wq_umem_id{"wq_umem_id", 0x840, 32};
}  // namespace qp_command

namespace qpc {
inline constexpr Field state{"state", 0x0, 4};
inline constexpr Field st{"st", 0x8, 8};
inline constexpr Field pm_state{"pm_state", 0x13, 2};
inline constexpr Field offload_type{"offload_type", 0x18, 4};
inline constexpr Field pd{"pd", 0x28, 24};
inline constexpr Field mtu{"mtu", 0x40, 3};
inline constexpr Field log_msg_max{"log_msg_max", 0x43, 5};
inline constexpr Field log_rq_size{"log_rq_size", 0x49, 4};
inline constexpr Field log_rq_stride{"log_rq_stride", 0x4d, 3};
inline constexpr Field no_sq{"no_sq", 0x50, 1};
inline constexpr Field log_sq_size{"log_sq_size", 0x51, 4};
inline constexpr Field uar_page{"uar_page", 0x68, 24};
inline constexpr Field send_dbr_mode{"send_dbr_mode", 0x80, 2};
inline constexpr Field user_index{"user_index", 0x88, 24};
inline constexpr Field remote_qpn{"remote_qpn", 0xa8, 24};
inline constexpr Field primary_address_path{"primary_address_path", 0xc0, 0};
inline constexpr Field log_sra_max{"log_sra_max", 0x388, 3};
inline constexpr Field retry_count{"retry_count", 0x38d, 3};
inline constexpr Field rnr_retry{"rnr_retry", 0x390, 3};
inline constexpr Field next_send_psn{"next_send_psn", 0x3c8, 24};
inline constexpr Field log_num_dci_stream_channels{"log_num_dci_stream_channels", 0x3e4, 4};
inline constexpr Field cqn_snd{"cqn_snd", 0x3e8, 24};
inline constexpr Field log_rra_max{"log_rra_max", 0x488, 3};
inline constexpr Field atomic_mode{"atomic_mode", 0x48c, 4};
inline constexpr Field rre{"rre", 0x490, 1};
inline constexpr Field rwe{"rwe", 0x491, 1};
inline constexpr Field rae{"rae", 0x492, 1};
inline constexpr Field cd_slave_receive{"cd_slave_receive", 0x49d, 1};
inline constexpr Field cd_slave_send{"cd_slave_send", 0x49e, 1};
inline constexpr Field min_rnr_nak{"min_rnr_nak", 0x4a3, 5};
inline constexpr Field next_rcv_psn{"next_rcv_psn", 0x4a8, 24};
inline constexpr Field cqn_rcv{"cqn_rcv", 0x4e8, 24};
inline constexpr Field dbr_addr{"dbr_addr", 0x500, 64};
inline constexpr Field rq_type{"rq_type", 0x565, 3};
inline constexpr Field srqn_rmpn_xrqn{"srqn_rmpn_xrqn", 0x568, 24};
inline constexpr Field cs_req{"cs_req", 0x630, 8};
inline constexpr Field cs_res{"cs_res", 0x638, 8};
inline constexpr Field dbr_umem_id{"dbr_umem_id", 0x720, 32};
}  // namespace qpc

// An address path.
namespace ads {
inline constexpr Field pkey_index{"pkey_index", 0x10, 16};
inline constexpr Field grh{"grh", 0x28, 1};
inline constexpr Field rlid{"rlid", 0x30, 16};
inline constexpr Field ack_timeout{"ack_timeout", 0x40, 5};
inline constexpr Field src_addr_index{"src_addr_index", 0x48, 8};
inline constexpr Field hop_limit{"hop_limit", 0x58, 8};
inline constexpr Field tclass{"tclass", 0x64, 8};
inline constexpr Field flow_label{"flow_label", 0x6c, 20};
inline constexpr Field rgid_rip{"rgid_rip", 0x80, 128};
inline constexpr Field dscp{"dscp", 0x10a, 6};
inline constexpr Field udp_sport{"udp_sport", 0x110, 16};
inline constexpr Field sl{"sl", 0x124, 4};
inline constexpr Field vhca_port_num{"vhca_port_num", 0x128, 8};
inline constexpr Field rmac{"rmac", 0x130, 48};
}  // namespace ads

// These are counted from the start of the command.
namespace create_rmp {
inline constexpr std::size_t length = 272;
inline constexpr Field state{"state", 0x108, 4};
inline constexpr Field basic_cyclic_rcv_wqe{"basic_cyclic_rcv_wqe", 0x120, 1};
inline constexpr Field wq_type{"wq_type", 0x280, 4};
inline constexpr Field pd{"pd", 0x2c8, 24};
inline constexpr Field dbr_addr{"dbr_addr", 0x300, 64};
inline constexpr Field log_wq_stride{"log_wq_stride", 0x38c, 4};
inline constexpr Field log_wq_sz{"log_wq_sz", 0x39b, 5};
inline constexpr Field dbr_umem_id{"dbr_umem_id", 0x3c0, 32};
inline constexpr Field wq_umem_id{"wq_umem_id", 0x3e0, 32};
inline constexpr Field wq_umem_offset{"wq_umem_offset", 0x400, 64};
}  // namespace create_rmp

// The length is that of the command in its first form. Newer programs send 48 bytes more.
namespace dctc {
inline constexpr std::size_t length = 128;
inline constexpr Field offload_type{"offload_type", 0x18, 4};
inline constexpr Field user_index{"user_index", 0x28, 24};
inline constexpr Field cqn{"cqn", 0x48, 24};
inline constexpr Field atomic_mode{"atomic_mode", 0x68, 4};
inline constexpr Field rre{"rre", 0x6c, 1};
inline constexpr Field rwe{"rwe", 0x6d, 1};
inline constexpr Field rae{"rae", 0x6e, 1};
inline constexpr Field cs_res{"cs_res", 0x88, 8};
inline constexpr Field min_rnr_nak{"min_rnr_nak", 0x93, 5};
inline constexpr Field srqn_xrqn{"srqn_xrqn", 0xa8, 24};
inline constexpr Field pd{"pd", 0xc8, 24};
inline constexpr Field tclass{"tclass", 0xe0, 8};
inline constexpr Field dc_access_key{"dc_access_key", 0x100, 64};
inline constexpr Field mtu{"mtu", 0x145, 3};
inline constexpr Field port{"port", 0x148, 8};
inline constexpr Field pkey_index{"pkey_index", 0x150, 16};
inline constexpr Field my_addr_index{"my_addr_index", 0x168, 8};
inline constexpr Field hop_limit{"hop_limit", 0x178, 8};
}  // namespace dctc

namespace create_mkey {
inline constexpr std::size_t length = 272;
inline constexpr Field input_mkey_index{"input_mkey_index", 0x48, 24};
inline constexpr Field mkey_umem_valid{"mkey_umem_valid", 0x61, 1};
inline constexpr Field translations_octword_actual_size{"translations_octword_actual_size", 0x300, 32};
inline constexpr Field mkey_umem_id{"mkey_umem_id", 0x320, 32};
inline constexpr Field mkey_umem_offset{"mkey_umem_offset", 0x340, 64};
}  // namespace create_mkey

namespace mkc {
inline constexpr Field is_free{"free", 0x1, 1};
inline constexpr Field access_mode_4_2{"access_mode_4_2", 0x3, 3};
inline constexpr Field umr_en{"umr_en", 0x10, 1};
inline constexpr Field a{"a", 0x11, 1};
inline constexpr Field rw{"rw", 0x12, 1};
inline constexpr Field rr{"rr", 0x13, 1};
inline constexpr Field lw{"lw", 0x14, 1};
inline constexpr Field access_mode_1_0{"access_mode_1_0", 0x16, 2};
inline constexpr Field mkey_7_0{"mkey_7_0", 0x38, 8};
inline constexpr Field length64{"length64", 0x60, 1};
inline constexpr Field bsf_en{"bsf_en", 0x61, 1};
inline constexpr Field pd{"pd", 0x68, 24};
inline constexpr Field start_addr{"start_addr", 0x80, 64};
inline constexpr Field len{"len", 0xc0, 64};
inline constexpr Field translations_octword_size{"translations_octword_size", 0x1a0, 32};
inline constexpr Field log_entity_size{"log_entity_size", 0x1db, 5};
}  // namespace mkc

// An entry of an indirect key.
namespace klm {
inline constexpr std::size_t length = 16;
inline constexpr Field byte_count{"byte_count", 0x0, 32};
inline constexpr Field mkey{"mkey", 0x20, 32};
inline constexpr Field address{"address", 0x40, 64};
}  // namespace klm

// An event.
namespace eqe {
inline constexpr std::size_t length = 64;
inline constexpr Field event_type{"event_type", 0x8, 8};
inline constexpr Field cq_error_cqn{"cq_error_cqn", 0x108, 24};
inline constexpr Field cq_error_syndrome{"cq_error_syndrome", 0x158, 8};
inline constexpr Field number{"number", 0x1c8, 24};
}  // namespace eqe

}  // namespace anyverbs::nic::mlx5::devx
