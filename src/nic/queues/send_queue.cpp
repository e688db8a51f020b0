#include "nic/queues/send_queue.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "nic/base/explain.hpp"
#include "nic/base/held.hpp"
#include "nic/ethernet/offloads.hpp"
#include "nic/memory/io_vector.hpp"
#include "nic/protocol/responder_record.hpp"
#include "nic/queues/address_vector.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint32_t word = 8;

std::size_t payload_room(const ibv_qp_cap& capacity) noexcept {
    return std::max<std::size_t>(
        {capacity.max_send_sge * sizeof(ibv_sge), round_up(capacity.max_inline_data, word), sizeof(ibv_sge)});
}

std::size_t data_room(const QueuePairPlan& plan) noexcept {
    return std::max<std::size_t>(
        plan.options.longest_wqe,
        payload_room(plan.verbs.cap) + round_up<std::uint32_t>(plan.verbs.max_tso_header, word));
}

}  // namespace

SendQueue::SendQueue(const Device& device, const QueuePairPlan& plan, std::uint32_t pdn, PlainKeys keys,
                     const QueueAllocator* allocator)
    : depth_(plan.verbs.cap.max_send_wr),
      mask_(std::bit_ceil(depth_) - 1),
      max_sge_(plan.verbs.cap.max_send_sge),
      max_inline_(plan.verbs.cap.max_inline_data),
      pdn_(pdn),
      response_room_(plan.options.response_scatter != 0 ? HeldPayload::room : 0),
      max_datagram_(device.caps().has_own_fabric ? device.caps().max_datagram : bytes_of(device.mtu())),
      max_tso_header_(plan.verbs.max_tso_header),
      header_place_(static_cast<std::uint16_t>(payload_room(plan.verbs.cap))),
      stride_(sizeof(Work) + data_room(plan) + response_room_),
      operations_(builder_flags(device.caps(), transport_of(plan.kind))),
      caps_(device.caps()),
      keys_(keys),
      transport_(transport_of(plan.kind)),
      inline_writes_(plan.options.inline_writes),
      flags_of_all_(plan.verbs.sq_sig_all != 0 ? IBV_SEND_SIGNALED : 0),
      memory_(allocator, QueueMemory::Purpose::queue_pair, depth_ == 0 ? 0 : capacity() * stride_) {}

void SendQueue::widen(std::uint32_t longest_wqe) {
    constexpr std::uint32_t least_room_for_ring = 64;
    const std::uint32_t mask = std::bit_ceil(depth_ + least_room_for_ring) - 1;
    const std::size_t stride =
        std::max(stride_, sizeof(Work) + round_up<std::size_t>(longest_wqe, cache_line) + response_room_);
    QueueMemory memory(nullptr, QueueMemory::Purpose::queue_pair, (mask + 1) * stride);
    for (std::uint32_t index = released_; index != posted_; ++index) {
        std::byte* sge = memory.data() + (index & mask) * stride;
        std::memcpy(sge, &at(index), stride_ - response_room_);
        std::memcpy(sge + stride - response_room_, response_of(at(index)), response_room_);
    }
    memory_.swap(memory);
    mask_ = mask;
    stride_ = stride;
}

static void copy_two(std::byte* to, const std::byte* first, const std::byte* second, const ibv_sge* sges) noexcept {
    copy_bytes(to, first, sges[0].length);
    copy_bytes(to + sges[0].length, second, sges[1].length);
}

std::uint32_t SendQueue::join_two_sges(const ibv_send_wr& wr, Joined& joined) const noexcept {
    if (wr.num_sge != 2 || max_sge_ < 2 || (wr.send_flags & IBV_SEND_INLINE) != 0 || full()) return 0;
    const ibv_sge* sges = wr.sg_list;
    const std::uint64_t length = std::uint64_t{sges[0].length} + sges[1].length;
    if (sges[0].length == 0 || sges[1].length == 0 || length > joined.size()) return 0;
    const std::byte* first = keys_.find(sges[0], pdn_, 0);
    const std::byte* second = keys_.find(sges[1], pdn_, 0);
    const bool copied = first != nullptr && second != nullptr && survives<copy_two>(joined.data(), first, second, sges);
    return copied ? static_cast<std::uint32_t>(length) : 0;
}

const Path* SendQueue::plain_path(const Destination& destination) const noexcept {
    if (rarely(destination.address == nullptr)) return nullptr;
    const AddressVector& address = AddressVector::from(destination.address);
    return rarely(address.pdn() != pdn_ || address.path().destination >= wire_port) ? nullptr : &address.path();
}

int SendQueue::append(const ibv_send_wr& wr, std::uint32_t qpn) noexcept {
    if (transport_ == TransportType::dc || (transport_ == TransportType::srd && wr.opcode != IBV_WR_SEND &&
                                            wr.opcode != IBV_WR_SEND_WITH_IMM)) [[unlikely]] {
        return explained(EINVAL, "qp {:#x}: send refused: ibv_send_wr cannot address it. Use the ibv_wr_* calls", qpn);
    }
    // EFA's library counts only the entries that go to the card.
    if (rarely(static_cast<std::uint32_t>(wr.num_sge) > max_sge_) && !full() &&
        !(caps_.needs_plain_requests && (wr.send_flags & IBV_SEND_INLINE) != 0 && wr.num_sge > 0)) {
        return explained(
            caps_.errno_over_capacity,
            "qp {:#x}: send refused: num_sge is {}, and max_send_sge is {}. Ask for more when you create it", qpn,
            wr.num_sge, max_sge_);
    }
    return caps_.has_connectx_library ? append_blindly(wr, qpn) : append(wr, destination_of(wr), qpn);
}

inline int SendQueue::append_blindly(const ibv_send_wr& wr, std::uint32_t qpn) noexcept {
    if (rarely(!carries(TransportType::rc, wr.opcode) || wr.opcode == IBV_WR_ATOMIC_WRITE || full()))
        return append(wr, destination_of(wr), qpn);
    const Operation operation = operation_of(wr.opcode);
    if (rarely(!carries(transport_, wr.opcode) ||
               (fetches(operation) && (wr.send_flags & IBV_SEND_INLINE) != 0 && wr.num_sge != 0))) {
        Work& work = take_entry() = {.wr_id = wr.wr_id, .operation = operation, .ring_index = UINT16_MAX};
        work.status = explained(IBV_WC_LOC_QP_OP_ERR, "qp {:#x}: {}", qpn,
                                carries(transport_, wr.opcode) ? "only sends and writes can have IBV_SEND_INLINE"
                                                               : "this type of queue pair does not have that opcode");
        return 0;
    }
    if (!rarely(is_atomic(operation) && wr.num_sge == 1 && wr.sg_list->length != 0))
        return append(wr, destination_of(wr), qpn);
    ibv_sge result{wr.sg_list->addr, word, wr.sg_list->lkey};  // Whatever length it has.
    ibv_send_wr atomic = wr;
    atomic.sg_list = &result;
    return append(atomic, {}, qpn);
}

int SendQueue::append(const ibv_send_wr& wr, const Destination& destination, std::uint32_t qpn) noexcept {
    if (!carries(transport_, wr.opcode) || (operations_ & builder_flag(wr.opcode)) == 0) [[unlikely]] {
        return explained(EINVAL, "qp {:#x}: send refused: this type of queue pair has no opcode {}", qpn,
                         static_cast<int>(wr.opcode));
    }
    if (const int error = caps_.needs_plain_requests ? check_plain(wr, qpn) : 0; error != 0) return error;
    if (full()) [[unlikely]] {
        return refuse_full(qpn);
    }
    Work& work = at(posted_);
    describe_head(work, wr, describe_short(wr, 0));
    work.immediate = wr.imm_data;
    work.stream = destination.stream;
    if (!is_local(work.operation)) {
        if (const int error = describe_payload(wr, work, qpn); error != 0) return error;
        if (is_addressed(transport_)) {
            if (const int error = describe_destination(destination, work, qpn); error != 0) return error;
        }
    }
    if (const int error = describe_memory(wr, work, qpn); error != 0) return error;
    ++posted_;
    return 0;
}

inline int SendQueue::check_plain(const ibv_send_wr& wr, std::uint32_t qpn) const noexcept {
    const char* cause = nullptr;
    if (!has_plain_flags(wr)) {
        cause = "every request needs IBV_SEND_SIGNALED or sq_sig_all, and the only other flag is IBV_SEND_INLINE";
    } else if (const Operation operation = operation_of(wr.opcode); operation == Operation::send) {
        return 0;
    } else if ((wr.send_flags & IBV_SEND_INLINE) == 0) {
        if (wr.num_sge > 1) cause = "a read or a write has one entry";
    } else if (operation != Operation::write || !inline_writes_) {
        cause = "a read is never inline, and a write only with EFADV_QP_FLAGS_INLINE_WRITE";
    }
    return cause == nullptr ? 0 : explained(EINVAL, "qp {:#x}: send refused: on {} {}", qpn, caps_.name, cause);
}

inline int SendQueue::describe_payload(const ibv_send_wr& wr, Work& work, std::uint32_t qpn) const noexcept {
    const int too_much = caps_.errno_over_capacity;
    const std::span sges(wr.sg_list, static_cast<std::uint32_t>(wr.num_sge));
    const std::uint64_t length = length_of(sges);
    const bool one_word = work.operation == Operation::atomic_write;
    work.is_inline = one_word || (wr.send_flags & IBV_SEND_INLINE) != 0;
    if (work.is_inline) {
        if (fetches(work.operation) && length != 0) [[unlikely]] {
            return explained(EINVAL, "qp {:#x}: send refused: only sends and writes can have IBV_SEND_INLINE", qpn);
        }
        if (one_word && length != word) [[unlikely]] {
            return explained(EINVAL, "qp {:#x}: send refused: an atomic write is 8 bytes, not {}", qpn, length);
        }
        if (!one_word && length > max_inline_) [[unlikely]] {
            return explained(too_much,
                             "qp {:#x}: send refused: {} bytes are inline, and max_inline_data is {}. Ask for more "
                             "when you create it, or leave IBV_SEND_INLINE out",
                             qpn, length, max_inline_);
        }
        std::byte* to = work.data();
        for (const ibv_sge& sge : sges) {
            copy_bytes(to, to_pointer(sge.addr), sge.length);
            to += sge.length;
        }
    } else {
        work.num_sge = static_cast<std::uint8_t>(sges.size());
        copy_sges(work.sges().data(), sges.data(), work.num_sge);
    }

    if (rarely(transport_ == TransportType::raw)) return describe_frames(wr, work, length, qpn);
    set_length(work, length, qpn);
    return 0;
}

int SendQueue::describe_frames(const ibv_send_wr& wr, Work& work, std::uint64_t length,
                               std::uint32_t qpn) const noexcept {
    const std::uint16_t sums = (wr.send_flags & IBV_SEND_IP_CSUM) != 0 ? 1 : 0;
    Offloads offloads{.network_checksum = sums, .transport_checksum = sums};
    if (wr.opcode == IBV_WR_TSO) {
        if (wr.tso.hdr == nullptr || wr.tso.hdr_sz < ethernet::header_length || wr.tso.hdr_sz > max_tso_header_) {
            return explained(EINVAL,
                             "qp {:#x}: send refused: the TSO header has {} bytes. It needs at least {}, and "
                             "max_tso_header, from ibv_create_qp_ex, is {}",
                             qpn, wr.tso.hdr != nullptr ? wr.tso.hdr_sz : 0, ethernet::header_length, max_tso_header_);
        }
        if (wr.tso.mss == 0)
            work.status = explained(IBV_WC_LOC_QP_OP_ERR, "qp {:#x}: the mss of a TSO request is 0", qpn);
        offloads.mss = wr.tso.mss;
        offloads.header_length = wr.tso.hdr_sz;
        work.header_place = header_place_;
        std::memcpy(work.data() + header_place_, wr.tso.hdr, wr.tso.hdr_sz);
    } else if (wr.num_sge == 0) {
        return explained(EINVAL, "qp {:#x}: send refused: a frame needs at least one entry", qpn);
    }
    set_frames(work, offloads, length, qpn);
    return 0;
}

void SendQueue::set_frames(Work& work, Offloads offloads, std::uint64_t length, std::uint32_t qpn) const noexcept {
    work.immediate = std::bit_cast<std::uint32_t>(offloads);
    if (offloads.header_length != 0) work.marks |= Work::headed;
    const std::uint64_t shortest =
        offloads.header_length + (offloads.mss != 0 && length != 0 ? (length - 1) % offloads.mss + 1 : length);
    if (rarely(length > longest_tso)) {
        work.status =
            explained(IBV_WC_LOC_LEN_ERR, "qp {:#x}: a request for {} bytes of frames is over the limit of {}", qpn,
                      length, longest_tso);
    } else if (rarely(shortest < ethernet::header_length)) {
        work.status =
            explained(IBV_WC_LOC_LEN_ERR, "qp {:#x}: a frame of {} bytes is shorter than its Ethernet header of {}",
                      qpn, shortest, ethernet::header_length);
    } else if (rarely(offloads.is_tso()) &&
               !ethernet::can_head_segments({work.data() + work.header_place, offloads.header_length})) {
        work.status = explained(IBV_WC_LOC_QP_OP_ERR,
                                "qp {:#x}: the {} bytes of a TSO header must be just the Ethernet, IP and TCP headers",
                                qpn, unsigned{offloads.header_length});
    } else {
        work.length = static_cast<std::uint32_t>(length);
    }
}

void SendQueue::set_length(Work& work, std::uint64_t length, std::uint32_t qpn,
                           std::uint32_t atomic_length) const noexcept {
    const bool one_packet =
        transport_ == TransportType::ud || (transport_ == TransportType::srd && work.operation == Operation::send);
    const std::uint32_t limit = one_packet ? max_datagram_ : caps_.max_message;
    if (is_atomic(work.operation) && length < atomic_length) [[unlikely]] {
        work.status = explained(IBV_WC_LOC_LEN_ERR, "qp {:#x}: an atomic needs {} bytes for its result, not {}", qpn,
                                atomic_length, length);
    } else if (length > limit) [[unlikely]] {
        work.status = explained(IBV_WC_LOC_LEN_ERR, "qp {:#x}: a message of {} bytes is over the limit of {}", qpn,
                                length, limit);
    } else {
        work.length = is_atomic(work.operation) ? atomic_length : static_cast<std::uint32_t>(length);
    }
}

inline int SendQueue::describe_destination(const Destination& destination, Work& work,
                                           std::uint32_t qpn) const noexcept {
    if (destination.address == nullptr) {
        return explained(EINVAL, "qp {:#x}: send refused: it has no address handle. Give one in {}", qpn,
                         transport_ == TransportType::dc ? "mlx5dv_wr_set_dc_addr" : "wr.ud.ah or ibv_wr_set_ud_addr");
    }
    const AddressVector& address = AddressVector::from(destination.address);

    if (address.pdn() != pdn_ && caps_.checks_address_domain) [[unlikely]] {
        work.status =
            explained(IBV_WC_LOC_QP_OP_ERR, "qp {:#x}: the address handle is of another protection domain", qpn);
    }
    work.path = address.path();
    work.remote_queue = destination.qpn & caps_.qpn_mask;
    work.access_key = destination.access_key;
    return 0;
}

inline int SendQueue::describe_memory(const ibv_send_wr& wr, Work& work, std::uint32_t qpn) const noexcept {
    if (transport_ == TransportType::xrc) work.remote_queue = wr.qp_type.xrc.remote_srqn & low_24_bits;
    if (is_atomic(work.operation)) {
        work.remote_address = wr.wr.atomic.remote_addr;
        work.key = wr.wr.atomic.rkey;
        work.atomic = {wr.wr.atomic.compare_add, wr.wr.atomic.swap};
    } else if (work.operation == Operation::bind_window) {
        const ibv_mw_bind_info& info = wr.bind_mw.bind_info;
        if (wr.bind_mw.mw == nullptr || (info.mr == nullptr && info.length != 0)) {
            return explained(EINVAL, "qp {:#x}: bind refused: it names no window, or no region", qpn);
        }
        // Hardware takes only the tag from the new key.
        const std::uint32_t key = (wr.bind_mw.mw->rkey & ~0xffU) | (wr.bind_mw.rkey & 0xff);
        work.binding = {key, info.mr != nullptr ? info.mr->lkey : 0, info.addr, info.length, info.mw_access_flags};
    } else if (work.operation != Operation::send) {
        work.remote_address = wr.wr.rdma.remote_addr;
        work.key = wr.wr.rdma.rkey;
    }
    return 0;
}

int SendQueue::refuse_full(std::uint32_t qpn) const noexcept {
    bool any_signalled = caps_.needs_plain_requests;  // There all are, and SRD's work need not be in this queue.
    for (std::uint32_t index = released_; !any_signalled && index != posted_; ++index)
        any_signalled = at(index).signalled;
    if (!any_signalled) {
        return explained(ENOMEM,
                         "qp {:#x}: send refused: all {} slots are held. None of those requests is signalled: set "
                         "IBV_SEND_SIGNALED on some, and poll them",
                         qpn, depth_);
    }
    const Routine routine({Setback::Recovery::post, qpn, posted_});
    return explained(
        ENOMEM, "qp {:#x}: send refused: all {} slots are held. Slots are freed by polling the send completion queue",
        qpn, depth_);
}

}  // namespace anyverbs::nic
