#include "nic/profiles/mlx5/wqe_writer.hpp"

#include <algorithm>
#include <cstring>

namespace anyverbs::nic::mlx5 {
namespace {

mlx5_wqe_ctrl_seg control_segment(std::uint32_t opcode, std::uint32_t qpn, std::uint32_t length,
                                  unsigned send_flags) noexcept {
    const auto bit = [send_flags](unsigned flag, unsigned value) { return (send_flags & flag) != 0 ? value : 0; };
    return {.opmod_idx_opcode = htobe32(opcode),
            .qpn_ds = htobe32(qpn << 8 | length / wqe_unit),
            .fm_ce_se = static_cast<std::uint8_t>(bit(IBV_SEND_SIGNALED, MLX5_WQE_CTRL_CQ_UPDATE) |
                                                  bit(IBV_SEND_SOLICITED, MLX5_WQE_CTRL_SOLICITED) |
                                                  bit(IBV_SEND_FENCE, MLX5_WQE_CTRL_FENCE))};
}

unsigned send_flags_of(const Work& work) noexcept {
    return (work.signalled ? IBV_SEND_SIGNALED : 0) | (work.fenced ? IBV_SEND_FENCE : 0) |
           ((work.flags & Request::solicited) != 0 ? IBV_SEND_SOLICITED : 0);
}

// Entries come in whole blocks, so the last may be padded with zeros.
void end_layout(UmrWqe& wqe, std::size_t count, std::uint64_t length) noexcept {
    const auto padded = round_up<std::uint32_t>(count, wqe_block / wqe_unit);
    std::memset(wqe.entries.data() + count, 0, (padded - count) * wqe_unit);
    wqe.key.len = htobe64(length);
    wqe.umr.mkey_mask |= htobe64(MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN);
    wqe.umr.klm_octowords = htobe16(padded);
    wqe.control.qpn_ds = htobe32(be32toh(wqe.control.qpn_ds) + padded);
}

void write_window_work(const Work& work, std::uint32_t qpn, UmrWqe& wqe) noexcept {
    const bool binds = work.operation == Operation::bind_window;
    begin_umr(wqe, qpn, send_flags_of(work), binds ? work.binding.new_key : work.immediate);
    if (!binds || work.binding.length == 0) {
        wqe.key.free = MLX5_WQE_MKEY_CONTEXT_FREE;
        return;
    }
    const WindowBinding& binding = work.binding;
    const ibv_sge entry{binding.iova, static_cast<std::uint32_t>(binding.length), binding.region_key};
    set_umr_access(wqe, binding.access);
    set_umr_list(wqe, {&entry, 1});
    wqe.umr.mkey_mask |= htobe64(MLX5_WQE_UMR_CTRL_MKEY_MASK_START_ADDR);
    wqe.key.start_addr = htobe64((binding.access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : binding.iova);
}

// Gives its length.
std::uint32_t write_ethernet_segment(const Work& work, std::byte* place) noexcept {
    const Offloads offloads = work.status == IBV_WC_SUCCESS ? Offloads::in(work.immediate) : Offloads{};
    const EthernetSegment segment{.checksums = static_cast<std::uint8_t>(
                                      offloads.network_checksum != 0 ? MLX5_ETH_WQE_L3_CSUM | MLX5_ETH_WQE_L4_CSUM : 0),
                                  .mss = htobe16(offloads.mss),
                                  .header_length = htobe16(offloads.header_length)};
    std::memcpy(place, &segment, sizeof segment);
    if (offloads.header_length != 0)
        std::memcpy(place + offsetof(EthernetSegment, header), work.data() + work.header_place, offloads.header_length);
    return round_up<std::uint32_t>(offsetof(EthernetSegment, header) + offloads.header_length, wqe_unit);
}

}  // namespace

std::uint8_t wqe_opcode(const Work& work) noexcept {
    if (work.is(Work::wqe)) return std::to_integer<std::uint8_t>(work.data()[3]);
    const bool immediate = (work.flags & Request::with_immediate) != 0;
    switch (work.operation) {
        case Operation::send:
            if (work.is(Work::headed)) return MLX5_OPCODE_TSO;
            if ((work.flags & Request::with_invalidate) != 0) return MLX5_OPCODE_SEND_INVAL;
            return immediate ? MLX5_OPCODE_SEND_IMM : MLX5_OPCODE_SEND;
        case Operation::write: return immediate ? MLX5_OPCODE_RDMA_WRITE_IMM : MLX5_OPCODE_RDMA_WRITE;
        case Operation::read: return MLX5_OPCODE_RDMA_READ;
        case Operation::compare_swap: return MLX5_OPCODE_ATOMIC_CS;
        case Operation::fetch_add: return MLX5_OPCODE_ATOMIC_FA;
        default: return MLX5_OPCODE_UMR;
    }
}

std::uint32_t write_wqe(Work& work, TransportType transport, const Device& device, std::uint32_t qpn,
                        std::byte* wqe) noexcept {
    if (work.is(Work::wqe)) {
        const std::uint32_t length = std::max(wqe_length(work.data()), wqe_unit);
        std::memcpy(wqe, work.data(), length);
        return length;
    }
    if (is_local(work.operation)) {
        write_window_work(work, qpn, *reinterpret_cast<UmrWqe*>(wqe));
        return wqe_length(wqe);
    }

    std::uint32_t length = wqe_unit;
    const auto put = [&](const auto& segment) {
        std::memcpy(wqe + length, &segment, sizeof segment);
        length += sizeof segment;
    };
    if (transport == TransportType::raw) length += write_ethernet_segment(work, wqe + length);
    if (transport == TransportType::xrc) put(XrcSegment{htobe32(work.remote_queue)});
    if (is_addressed(transport)) {
        mlx5_wqe_av vector = address_vector(device, work.path);
        vector.key.dc_key = htobe64(transport == TransportType::dc ? work.access_key : work.access_key << 32);
        vector.dqp_dct = htobe32(work.remote_queue | MLX5_EXTENDED_UD_AV);
        put(vector);
    }
    if (work.operation != Operation::send) put(mlx5_wqe_raddr_seg{htobe64(work.remote_address), htobe32(work.key)});
    if (work.operation == Operation::fetch_add) put(mlx5_wqe_atomic_seg{htobe64(work.atomic.compare_or_add)});
    if (work.operation == Operation::compare_swap)
        put(mlx5_wqe_atomic_seg{htobe64(work.atomic.swap), htobe64(work.atomic.compare_or_add)});
    if (!work.is_inline) {
        for (const ibv_sge& entry : work.sges()) {
            if (entry.length != 0) put(to_segment(entry));
        }
    } else if (work.length != 0) {
        put(htobe32(work.length | MLX5_INLINE_SEG));
        std::memcpy(wqe + length, work.data(), work.length);
        length = round_up(length + work.length, wqe_unit);
    }

    mlx5_wqe_ctrl_seg control = control_segment(wqe_opcode(work), qpn, length, send_flags_of(work));
    if (transport == TransportType::dc) control.dci_stream_channel_id = htobe16(work.stream);
    if ((work.flags & Request::with_immediate) != 0) control.imm = work.immediate;
    if ((work.flags & Request::with_invalidate) != 0) control.imm = htobe32(work.immediate);
    std::memcpy(wqe, &control, sizeof control);
    return length;
}

mlx5_wqe_av address_vector(const Device& device, const Path& path) noexcept {
    mlx5_wqe_av vector{};
    if (!device.is_ethernet()) {
        vector.stat_rate_sl = path.service_level;
        vector.rlid = htobe16(path.destination_lid);
    } else if (device.gid_type(path.source_gid_index) == IBV_GID_TYPE_ROCE_V2) {
        vector.rlid = htobe16(first_roce_source_port | (path.flow_label ^ path.flow_label >> 14));
    }
    if (!path.global) return vector;
    // RoCE always has a routing header, so there the bit that asks for one is reserved.
    const std::uint32_t with_header = device.is_ethernet() ? 0 : 1U << 30;
    vector.tclass = path.traffic_class;
    vector.hop_limit = path.hop_limit;
    vector.grh_gid_fl = htobe32(with_header | std::uint32_t{path.source_gid_index} << 20 | path.flow_label);
    std::memcpy(&vector.rgid[0], &path.destination_gid, sizeof vector.rgid);
    if (device.is_ethernet()) std::ranges::copy(mac_of(path.destination_gid), &vector.rmac[0]);
    return vector;
}

void write_copy(CopyWqe& wqe, std::uint32_t qpn, unsigned send_flags, const ibv_sge& source,
                const ibv_sge& destination) noexcept {
    wqe = {control_segment(copy_opmod << 24 | MLX5_OPCODE_MMO, qpn, sizeof wqe, send_flags),
           {},
           to_segment(source),
           to_segment(destination)};
}

void begin_umr(UmrWqe& wqe, std::uint32_t qpn, unsigned send_flags, std::uint32_t key) noexcept {
    wqe.control = control_segment(MLX5_OPCODE_UMR, qpn, umr_header, send_flags);
    wqe.control.imm = htobe32(key);
    wqe.umr = {.flags = MLX5_WQE_UMR_CTRL_FLAG_INLINE,
               .mkey_mask = htobe64(MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE | MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY)};
    wqe.key = {.qpn_mkey = htobe32(key | ~0xffU)};
}

void set_umr_access(UmrWqe& wqe, std::uint32_t access) noexcept {
    wqe.key.access_flags = MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_LOCAL_READ;
    for (const UmrRight& right : umr_rights) {
        wqe.umr.mkey_mask |= htobe64(right.mask);
        if ((access & right.access) != 0) wqe.key.access_flags |= right.flag;
    }
}

void set_umr_list(UmrWqe& wqe, std::span<const ibv_sge> entries) noexcept {
    std::size_t count = 0;
    std::uint64_t length = 0;
    for (const ibv_sge& entry : entries) {
        wqe.entries[count++].klm = {htobe32(entry.length), htobe32(entry.lkey), htobe64(entry.addr)};
        length += entry.length;
    }
    end_layout(wqe, count, length);
}

void set_umr_interleaved(UmrWqe& wqe, std::uint32_t rounds, std::span<const mlx5dv_mr_interleaved> entries) noexcept {
    std::size_t count = 1;
    std::uint32_t round_length = 0;
    for (const mlx5dv_mr_interleaved& entry : entries) {
        wqe.entries[count++].strided = {htobe16(entry.bytes_count + entry.bytes_skip), htobe16(entry.bytes_count),
                                        htobe32(entry.lkey), htobe64(entry.addr)};
        round_length += entry.bytes_count;
    }
    wqe.entries[0].repeat = {htobe32(round_length), htobe32(repeat_block_kind), htobe32(rounds), 0,
                             htobe16(entries.size())};
    end_layout(wqe, count, std::uint64_t{round_length} * rounds);
}

}  // namespace anyverbs::nic::mlx5
