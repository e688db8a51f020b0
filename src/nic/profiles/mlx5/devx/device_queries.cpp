// The commands that ask about the device and its port.
#include <endian.h>

#include <bit>
#include <span>

#include "nic/profiles/mlx5/devx/handlers.hpp"
#include "nic/profiles/mlx5/wqe_format.hpp"

namespace anyverbs::nic::mlx5::devx {
namespace {

enum class Capabilities : std::uint16_t { general = 0, atomic = 3, roce = 4 };

std::uint32_t log_of(std::uint32_t limit) noexcept { return std::bit_width(limit) - 1; }

void describe_general(const Device& device, Output output) noexcept {
    using namespace hca_cap;
    const Caps& caps = device.caps();
    for (const Field& flag : {hca_cap_2, fixed_buffer_size, num_ports, cqe_version, compact_address_vector, dct, atomic,
                              cq_oi, cd, rc, uar_4k, bf, basic_cyclic_rcv_wqe})
        output.set(flag, 1);
    for (const Field& ring : {log_max_srq_sz, log_max_qp_sz, log_max_wq_sz}) output.set(ring, log_longest_ring);
    for (const Field& depth : {log_max_ra_req_dc, log_max_ra_res_dc, log_max_ra_req_qp, log_max_ra_res_qp})
        output.set(depth, log_deepest_reads);
    for (const Field& ethernet : {port_type, roce}) output.set(ethernet, device.is_ethernet() ? 1 : 0);
    for (const Field& count : {log_max_srq, log_max_rmp}) output.set(count, log_of(caps.max_srq));
    for (const Field& length : {max_wqe_sz_sq, max_wqe_sz_sq_dc}) output.set(length, longest_entry);
    output.set(vhca_id, device.index());
    output.set(log_max_qp, log_of(caps.max_qp));
    output.set(log_max_cq, log_of(caps.max_cq));
    output.set(log_max_pd, log_of(caps.max_pd));
    output.set(log_max_mkey, log_of(caps.max_mr));
    output.set(log_max_cq_sz, log_longest_cq);
    output.set(max_indirection, IndirectLayout::deepest_nesting);
    output.set(log_max_mrw_sz, 64);
    output.set(log_max_klm_list_size, log_most_key_entries);
    output.set(log_max_msg, log_longest_message);
    output.set(log_pg_sz, 12);
    output.set(log_bf_reg_size, log_of(2 * register_half));
    output.set(max_wqe_sz_rq, 1U << log_longest_receive);
    output.set(device_frequency_mhz, 1000);
    output.set(device_frequency_khz, 1'000'000);
}

void describe_atomics(Output output) noexcept {
    using namespace atomic_cap;
    output.set(atomic_req_8b_endianness_mode, 1);
    output.set(supported_atomic_req_8b_endianness_mode_1, 1);
    output.set(atomic_operations, 0xf);  // Both operations, plain and masked.
    for (const Field& sizes : {atomic_size_qp, atomic_size_dc}) output.set(sizes, 4 | 8);
}

void describe_roce(const Device& device, Output output) noexcept {
    using namespace roce_cap;
    if (!device.is_ethernet()) return;
    output.set(sw_r_roce_src_udp_port, 1);
    output.set(r_roce_min_src_udp_port, first_roce_source_port);
    output.set(r_roce_max_src_udp_port, UINT16_MAX);
    output.set(roce_address_table_size, device.gid_table_length());
}

}  // namespace

// The lowest bit of op_mod chooses between the present values and the highest, which are the same here.
void query_capabilities(const Device& device, Input input, Output output) {
    constexpr std::uint32_t last_kind = 0x27;
    const Output capabilities = output.from(header::context);
    const std::uint32_t kind = input.within(header::op_mod, 0, 2 * last_kind + 1) / 2;
    switch (static_cast<Capabilities>(kind)) {
        case Capabilities::general: return describe_general(device, capabilities);
        case Capabilities::atomic: return describe_atomics(capabilities);
        case Capabilities::roce: return describe_roce(device, capabilities);
        default: return;  // The device has none of those.
    }
}

void query_port(const Device& device, Input input, Output output) {
    using namespace vport;
    input.within(port_num, 0, 1);
    const ibv_port_attr port = device.port_attributes();
    const Output context = output.from(header::context);
    context.set(port_physical_state, port.phys_state);
    for (const Field& state : {port_state, vport_state}) context.set(state, port.state);
    for (const Field& guid : {system_image_guid, port_guid, node_guid}) context.set(guid, be64toh(device.guid()));
    context.set(lid, port.lid);
    context.set(sm_lid, port.sm_lid);
}

void query_roce_address(const Device& device, Input input, Output output) {
    using namespace roce_address;
    if (!device.is_ethernet()) reject(Status::bad_opcode, "the port is InfiniBand, and has no RoCE addresses");
    const std::uint32_t index = input.within(roce_address_index, 0, device.gid_table_length() - 1);
    if (!device.has_gid(index)) return;
    const ibv_gid gid = device.gid(index);
    const auto mac = device.mac();
    const bool over_udp = device.gid_type(index) == IBV_GID_TYPE_ROCE_V2;
    const Output address = output.from(header::context);
    address.copy(source_l3_address, std::as_bytes(std::span(gid.raw)));
    address.copy(source_mac, std::as_bytes(std::span(mac)));
    address.set(roce_l3_type, over_udp && !is_ipv4(gid) ? 1 : 0);
    address.set(roce_version, over_udp ? 2 : 0);
}

}  // namespace anyverbs::nic::mlx5::devx
