#include "nic/profiles/mlx5/wqe_reader.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <optional>
#include <utility>

#include "nic/base/big_endian.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/mlx5/wqe_format.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::mlx5 {
namespace {

std::optional<ibv_wr_opcode> verbs_opcode(std::uint8_t opcode) noexcept {
    switch (opcode) {
        case MLX5_OPCODE_SEND: return IBV_WR_SEND;
        case MLX5_OPCODE_SEND_IMM: return IBV_WR_SEND_WITH_IMM;
        case MLX5_OPCODE_SEND_INVAL: return IBV_WR_SEND_WITH_INV;
        case MLX5_OPCODE_RDMA_WRITE: return IBV_WR_RDMA_WRITE;
        case MLX5_OPCODE_RDMA_WRITE_IMM: return IBV_WR_RDMA_WRITE_WITH_IMM;
        case MLX5_OPCODE_RDMA_READ: return IBV_WR_RDMA_READ;
        case MLX5_OPCODE_ATOMIC_MASKED_CS:
        case MLX5_OPCODE_ATOMIC_CS: return IBV_WR_ATOMIC_CMP_AND_SWP;
        case MLX5_OPCODE_ATOMIC_MASKED_FA:
        case MLX5_OPCODE_ATOMIC_FA: return IBV_WR_ATOMIC_FETCH_AND_ADD;
        default: return std::nullopt;
    }
}

// A data segment, with the bytes themselves if it is inline.
struct Segment {
    ibv_sge entry;
    std::byte* bytes;
    std::uint32_t size;  // In the WQE.
};

Segment segment_at(std::byte* place) noexcept {
    const auto& segment = *reinterpret_cast<const mlx5_wqe_data_seg*>(place);
    const std::uint32_t count = be32toh(segment.byte_count);
    if ((count & MLX5_INLINE_SEG) == 0) return {to_entry(segment), nullptr, wqe_unit};
    const std::uint32_t length = count & ~std::uint32_t{MLX5_INLINE_SEG};
    return {{.length = length}, place + sizeof count, round_up<std::uint32_t>(sizeof count + length, wqe_unit)};
}

// Each step returns the cause of a failure, or null.
class Reader {
public:
    Reader(Work& work, const QpContext& owner) noexcept : work_(work), owner_(owner), end_(wqe_length(work.data())) {}

    const char* read() noexcept {
        const auto* control = take<mlx5_wqe_ctrl_seg>();
        if (control == nullptr) return "its DS is 0";
        const std::uint32_t head = be32toh(control->opmod_idx_opcode);
        work_.signalled = (control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) != 0;
        work_.fenced = control->fm_ce_se >= 2 * MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE;
        work_.stream = be16toh(control->dci_stream_channel_id);
        if (be32toh(control->qpn_ds) >> 8 != owner_.number()) return "its control segment names another queue pair";

        const auto code = static_cast<std::uint8_t>(head);
        if (code == MLX5_OPCODE_NOP) return nullptr;
        if (owner_.transport() == TransportType::raw) return read_frames(code, head >> 24);
        if (code == MLX5_OPCODE_UMR) return read_umr();
        if (code == MLX5_OPCODE_MMO && head >> 24 == copy_opmod) return read_copy();
        if (code == dump_opcode) return read_dump();
        if (code == wait_opcode) return read_wait();
        const bool is_masked = code == MLX5_OPCODE_ATOMIC_MASKED_CS || code == MLX5_OPCODE_ATOMIC_MASKED_FA;
        if (is_masked && head >> 24 != four_byte_opmod && head >> 24 != eight_byte_opmod)
            return "a masked atomic's opmod must be 8, for 4 bytes, or 9, for 8 bytes";
        if (head >> 24 == four_byte_opmod) atomic_length_ = sizeof(std::uint32_t);
        const auto opcode = verbs_opcode(code);
        if (!opcode || (head >> 24 != 0 && !is_masked) || !carries(owner_.transport(), *opcode))
            return "this type of queue pair does not have its opcode and opmod";
        work_.operation = operation_of(*opcode);
        const bool solicited = (control->fm_ce_se & MLX5_WQE_CTRL_SOLICITED) != 0;
        work_.flags = request_flags(*opcode, solicited ? IBV_SEND_SOLICITED : 0) | (is_masked ? Request::masked : 0);
        work_.immediate = code == MLX5_OPCODE_SEND_INVAL ? be32toh(control->imm) : control->imm;
        if (const char* cause = read_destination()) return cause;
        if (const char* cause = read_remote_memory()) return cause;
        if (const char* cause = read_data()) return cause;
        owner_.send_queue().set_length(work_, data_length_, owner_.number(), atomic_length_);
        return nullptr;
    }

private:
    static constexpr const char* too_short = "its DS is too small for the segments that its opcode needs";

    template <class T>
    const T* take(std::uint32_t size = sizeof(T)) noexcept {
        if (size > end_ - position_) return nullptr;
        return reinterpret_cast<const T*>(work_.data() + std::exchange(position_, position_ + size));
    }

    const char* read_frames(std::uint8_t code, std::uint32_t opmod) noexcept {
        const bool is_cut = code == MLX5_OPCODE_TSO;
        if (is_cut ? opmod > multi_packet_opmod : code != MLX5_OPCODE_SEND || opmod != 0)
            return "a raw packet queue pair does not have its opcode and opmod";
        work_.header_place = position_ + offsetof(EthernetSegment, header);
        const auto* segment = take<EthernetSegment>();
        if (segment == nullptr) return too_short;
        const std::uint32_t header_length = be16toh(segment->header_length);
        if (take<std::byte>(round_up(work_.header_place + header_length, wqe_unit) - position_) == nullptr)
            return "its inline header is longer than its DS";
        if (is_cut && (segment->mss == 0 || (header_length == 0) != (opmod == multi_packet_opmod)))
            return "TSO needs an mss and an inline header, and a multi-packet send an mss and no header";
        if (const char* cause = read_data()) return cause;
        work_.operation = Operation::send;
        const Offloads offloads{.mss = is_cut ? be16toh(segment->mss) : std::uint16_t{0},
                                .header_length = static_cast<std::uint16_t>(header_length),
                                .network_checksum = (segment->checksums & MLX5_ETH_WQE_L3_CSUM) != 0,
                                .transport_checksum = (segment->checksums & MLX5_ETH_WQE_L4_CSUM) != 0};
        owner_.send_queue().set_frames(work_, offloads, data_length_, owner_.number());
        return nullptr;
    }

    const char* read_umr() noexcept {
        const auto& wqe = *reinterpret_cast<const UmrWqe*>(work_.data());
        if (owner_.transport() == TransportType::ud) return "a UD queue pair has no UMR";
        if (end_ < umr_header || end_ < umr_header + wqe.entry_count() * wqe_unit) return too_short;
        if (wqe.entry_count() > wqe.entries.size()) return "a UMR has at most 52 entries";
        if (wqe.entry_count() != 0 && (wqe.umr.flags & MLX5_WQE_UMR_CTRL_FLAG_INLINE) == 0)
            return "only a UMR with inline entries is supported";
        if ((wqe.umr.flags & MLX5_WQE_UMR_CTRL_FLAG_TRNSLATION_OFFSET) != 0 && wqe.umr.translation_offset != 0)
            return "a UMR's translation offset is not supported";
        work_.operation = Operation::configure_key;
        return nullptr;
    }

    const char* read_copy() noexcept {
        const auto& wqe = *reinterpret_cast<const CopyWqe*>(work_.data());
        if ((owner_.options().vendor_operations & MLX5DV_QP_EX_WITH_MEMCPY) == 0)
            return "the queue pair was made without MLX5DV_QP_EX_WITH_MEMCPY";
        if (end_ < sizeof wqe) return too_short;
        const std::uint32_t length = to_entry(wqe.source).length;
        if (length > longest_copy || length != to_entry(wqe.destination).length)
            return "a memcpy's two lengths must be equal, and within max_wr_memcpy_length";
        work_.operation = Operation::copy;
        work_.length = length;
        return nullptr;
    }

    // It reads its buffer and sends nothing. Programs use it to flush what peers have written there.
    const char* read_dump() noexcept {
        work_.data_unit = 1;
        const auto* segment = take<mlx5_wqe_data_seg>();
        if (segment == nullptr) return too_short;
        if ((be32toh(segment->byte_count) & MLX5_INLINE_SEG) != 0) return "a DUMP cannot be inline";
        work_.operation = Operation::copy;
        work_.length = to_entry(*segment).length;
        return nullptr;
    }

    const char* read_wait() noexcept {
        const auto* segment = take<WaitSegment>();
        if (segment == nullptr) return too_short;
        if (owner_.rings() == nullptr) return "only a queue pair whose rings the program has can WAIT";
        work_.operation = Operation::wait;
        work_.immediate = be32toh(segment->index);
        work_.remote_queue = be32toh(segment->completion_queue) & low_24_bits;
        return nullptr;
    }

    // Four words for a swap, and two for an addition.
    const char* read_masked_operands() noexcept {
        const bool adds = work_.operation == Operation::fetch_add;
        const std::uint32_t size = round_up((adds ? 2 : 4) * atomic_length_, wqe_unit);
        const std::byte* bytes = take<std::byte>(size);
        if (bytes == nullptr) return too_short;
        if (end_ > Work::longest_masked_wqe || end_ != position_ + wqe_unit) return "an atomic has one data segment";
        FieldReader fields({bytes, size});
        std::array<std::uint64_t, 4> words{};
        for (std::uint64_t& word : words) fields.number(word, atomic_length_);
        work_.atomic = {adds ? words[0] : words[1], words[0]};
        work_.masks() = {adds ? words[1] : words[3], words[2]};
        return nullptr;
    }

    const char* read_destination() noexcept {
        if (owner_.transport() == TransportType::xrc) {
            const auto* segment = take<XrcSegment>();
            if (segment == nullptr) return too_short;
            work_.remote_queue = be32toh(segment->shared_queue) & low_24_bits;
        }
        if (!is_addressed(owner_.transport())) return nullptr;
        const auto* vector = take<mlx5_wqe_av>(wqe_unit);
        if (vector == nullptr) return too_short;
        const bool extended = (be32toh(vector->dqp_dct) & MLX5_EXTENDED_UD_AV) != 0;
        if (extended && take<std::byte>(sizeof *vector - wqe_unit) == nullptr) return too_short;
        work_.remote_queue = be32toh(vector->dqp_dct) & low_24_bits;
        work_.access_key =
            owner_.transport() == TransportType::dc ? be64toh(vector->key.dc_key) : be32toh(vector->key.qkey.qkey);

        const Device& device = owner_.device();
        const std::uint32_t route = extended ? be32toh(vector->grh_gid_fl) : 0;
        ibv_ah_attr address{.dlid = be16toh(vector->rlid), .port_num = 1};
        address.sl = vector->stat_rate_sl & 15;
        address.is_global = extended && (device.is_ethernet() || (route >> 30 & 1) != 0) ? 1 : 0;
        if (address.is_global != 0) {
            address.grh = {.flow_label = route & 0xfffff,
                           .sgid_index = static_cast<std::uint8_t>(route >> 20),
                           .hop_limit = vector->hop_limit,
                           .traffic_class = vector->tclass};
            std::memcpy(&address.grh.dgid, &vector->rgid[0], sizeof address.grh.dgid);
        }
        try {
            work_.path = device.resolve(address);
            return nullptr;
        } catch (const std::exception& refusal) {
            explain("qp {:#x}: {}", owner_.number(), refusal.what());
            return "its address vector is not valid";
        }
    }

    const char* read_remote_memory() noexcept {
        if (work_.operation == Operation::send) return nullptr;
        const auto* remote = take<mlx5_wqe_raddr_seg>();
        if (remote == nullptr) return too_short;
        work_.remote_address = be64toh(remote->raddr);
        work_.key = be32toh(remote->rkey);
        if (!is_atomic(work_.operation)) return nullptr;
        if ((work_.flags & Request::masked) != 0) return read_masked_operands();
        const auto* operands = take<mlx5_wqe_atomic_seg>();
        if (operands == nullptr) return too_short;
        const bool adds = work_.operation == Operation::fetch_add;
        work_.atomic = {be64toh(adds ? operands->swap_add : operands->compare), be64toh(operands->swap_add)};
        return nullptr;
    }

    const char* read_data() noexcept {
        work_.data_unit = static_cast<std::uint8_t>(position_ / wqe_unit);
        for (std::uint32_t count = 1; position_ != end_; ++count) {
            const Segment segment = segment_at(work_.data() + position_);
            if (take<std::byte>(segment.size) == nullptr) return "its inline data is longer than its DS";
            if (segment.bytes != nullptr && fetches(work_.operation)) return "a read or an atomic cannot be inline";
            if (count == max_sge_count) return "it has more than 31 data segments";
            data_length_ += segment.entry.length;
        }
        return nullptr;
    }

    Work& work_;
    const QpContext& owner_;
    std::uint32_t end_;
    std::uint32_t position_ = 0;
    std::uint64_t data_length_ = 0;
    std::uint32_t atomic_length_ = sizeof(std::uint64_t);
};

}  // namespace

void read_wqe(Work& work, const QpContext& owner) noexcept {
    work.operation = Operation::nop;
    work.status = IBV_WC_SUCCESS;
    work.flags = 0;
    work.length = work.stream = 0;
    work.signalled = work.fenced = work.is_inline = false;
    if (const char* cause = Reader(work, owner).read()) reject_wqe(work, owner, cause);
}

void reject_wqe(Work& work, const QpContext& owner, const char* cause) noexcept {
    work.operation = Operation::nop;
    work.length = work.stream = 0;
    work.fenced = false;
    work.status = explained(IBV_WC_LOC_QP_OP_ERR, "qp {:#x}: a WQE with opcode {:#x} is malformed: {}", owner.number(),
                            std::to_integer<unsigned>(work.data()[3]), cause);
}

bool resolve_segments(Work& work, const QpContext& owner, std::uint32_t access, std::uint32_t offset,
                      std::uint32_t length, IoVector& iov) noexcept {
    for (std::byte* place = work.data() + work.data_unit * wqe_unit; length != 0;) {
        const Segment segment = segment_at(place);
        place += segment.size;
        const std::uint32_t skipped = std::min(offset, segment.entry.length);
        const std::uint32_t part = std::min(segment.entry.length - skipped, length);
        if (segment.bytes != nullptr) {
            iov.add(segment.bytes + skipped, part);
        } else if (!owner.core().keys.resolve({&segment.entry, 1}, owner.pdn(), access, skipped, part, iov,
                                              owner.number())) {
            return false;
        }
        offset -= skipped;
        length -= part;
    }
    return true;
}

std::uint32_t list_buffers(const Work& work, ibv_sge* list) noexcept {
    auto* wqe = const_cast<std::byte*>(work.data());
    std::uint32_t count = 0;
    for (std::byte* place = wqe + work.data_unit * wqe_unit; place != wqe + wqe_length(wqe);) {
        const Segment segment = segment_at(place);
        place += segment.size;
        if (segment.bytes == nullptr) list[count++] = segment.entry;
    }
    return count;
}

bool run_copy(Work& work, const QpContext& owner, std::uint32_t offset, std::uint32_t length) noexcept {
    if (IoVector unread; work.data()[3] == std::byte{dump_opcode})
        return resolve_segments(work, owner, 0, offset, length, unread);
    const auto& wqe = *reinterpret_cast<const CopyWqe*>(work.data());
    const ibv_sge source = to_entry(wqe.source);
    const ibv_sge destination = to_entry(wqe.destination);
    const KeyTable& keys = owner.core().keys;
    // Either side may be an indirect key, which only plain bytes can be copied to or from.
    std::array<std::byte, 8192> bytes;
    for (const std::uint32_t end = offset + length; offset != end;) {
        const std::uint32_t part = std::min<std::uint32_t>(end - offset, bytes.size());
        IoVector from;
        IoVector to;
        if (!keys.resolve({&source, 1}, owner.pdn(), 0, offset, part, from, owner.number()) ||
            !keys.resolve({&destination, 1}, owner.pdn(), IBV_ACCESS_LOCAL_WRITE, offset, part, to, owner.number()))
            return false;
        if (!from.gather(bytes.data(), part) || !to.scatter(bytes.data(), part))
            return !owner.core().gpu.is_late() && explained(false, memory_gone_cause, owner.number());
        offset += part;
    }
    return true;
}

}  // namespace anyverbs::nic::mlx5
