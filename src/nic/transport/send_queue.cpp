#include "nic/transport/send_queue.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "nic/inspect/explain.hpp"
#include "nic/memory/pieces.hpp"
#include "nic/objects/address_handle.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint8_t on(Transport transport) noexcept { return 1U << static_cast<unsigned>(transport); }
constexpr std::uint8_t reliable = on(Transport::rc) | on(Transport::xrc);
constexpr std::uint8_t connected = reliable | on(Transport::uc);
constexpr std::uint8_t any = connected | on(Transport::ud);

struct OpcodeFacts {
    Operation operation;
    std::uint8_t flags;
    std::uint8_t transports;
    std::uint32_t builder_flag;
};

constexpr auto opcode_facts = [] {
    std::array<OpcodeFacts, IBV_WR_ATOMIC_WRITE + 1> facts{};
    facts[IBV_WR_SEND] = {Operation::send, 0, any, IBV_QP_EX_WITH_SEND};
    facts[IBV_WR_SEND_WITH_IMM] = {Operation::send, Request::with_immediate, any, IBV_QP_EX_WITH_SEND_WITH_IMM};
    facts[IBV_WR_SEND_WITH_INV] = {Operation::send, Request::with_invalidate, reliable, IBV_QP_EX_WITH_SEND_WITH_INV};
    facts[IBV_WR_RDMA_WRITE] = {Operation::write, 0, connected, IBV_QP_EX_WITH_RDMA_WRITE};
    facts[IBV_WR_RDMA_WRITE_WITH_IMM] = {Operation::write, Request::with_immediate, connected,
                                         IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM};
    facts[IBV_WR_RDMA_READ] = {Operation::read, 0, reliable, IBV_QP_EX_WITH_RDMA_READ};
    facts[IBV_WR_ATOMIC_CMP_AND_SWP] = {Operation::compare_swap, 0, reliable, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP};
    facts[IBV_WR_ATOMIC_FETCH_AND_ADD] = {Operation::fetch_add, 0, reliable, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD};
    facts[IBV_WR_ATOMIC_WRITE] = {Operation::atomic_write, 0, reliable, IBV_QP_EX_WITH_ATOMIC_WRITE};
    facts[IBV_WR_BIND_MW] = {Operation::bind_window, 0, connected, IBV_QP_EX_WITH_BIND_MW};
    facts[IBV_WR_LOCAL_INV] = {Operation::invalidate, 0, connected, IBV_QP_EX_WITH_LOCAL_INV};
    return facts;
}();

constexpr std::uint32_t word = 8;

bool carries(Transport transport, ibv_wr_opcode opcode) noexcept {
    const auto index = static_cast<std::size_t>(opcode);
    return index < opcode_facts.size() && (opcode_facts[index].transports & on(transport)) != 0;
}

}  // namespace

std::uint64_t builder_flag(ibv_wr_opcode opcode) noexcept { return opcode_facts[opcode].builder_flag; }

std::uint8_t request_flags(const ibv_send_wr& wr) noexcept {
    return opcode_facts[wr.opcode].flags | ((wr.send_flags & IBV_SEND_SOLICITED) != 0 ? Request::solicited : 0);
}

std::uint64_t builder_flags(Transport transport) noexcept {
    std::uint64_t flags = 0;
    for (const OpcodeFacts& facts : opcode_facts) {
        if ((facts.transports & on(transport)) != 0) flags |= facts.builder_flag;
    }
    return flags;
}

SendQueue::SendQueue(ProtectionDomain* domain, const Profile& profile, Transport transport, const ibv_qp_cap& capacity,
                     bool signal_all)
    : depth_(capacity.max_send_wr),
      mask_(std::bit_ceil(depth_) - 1),
      max_entries_(capacity.max_send_sge),
      max_inline_(capacity.max_inline_data),
      max_message_(transport == Transport::ud ? port_mtu : profile.max_message),
      domain_(domain != nullptr ? domain->number() : 0),
      stride_(sizeof(Work) +
              std::max<std::size_t>({max_entries_ * sizeof(ibv_sge), round_up(max_inline_, word), word})),
      transport_(transport),
      signal_all_(signal_all),
      memory_(domain, QueueMemory::Purpose::queue_pair, depth_ == 0 ? 0 : (mask_ + 1) * stride_) {}

inline Work& SendQueue::begin(const ibv_send_wr& wr, Operation operation, std::uint32_t length) noexcept {
    Work& work = at(posted_);
    work.wr_id = wr.wr_id;
    work.operation = operation;
    work.signalled = signal_all_ || (wr.send_flags & IBV_SEND_SIGNALED) != 0;
    work.status = IBV_WC_SUCCESS;
    work.fenced = false;
    work.length = length;
    return work;
}

void SendQueue::append_finished(const ibv_send_wr& wr, std::uint32_t length) noexcept {
    begin(wr, Operation::write, length);
    ++posted_;
}

void SendQueue::append_sent(const ibv_send_wr& wr, const Request& request) noexcept {
    Work& work = begin(wr, Operation::send, request.length);
    work.flags = request.flags;
    work.immediate = request.immediate;
    work.is_inline = (wr.send_flags & IBV_SEND_INLINE) != 0;
    work.entry_count = 1;
    if (work.is_inline) {
        copy_bytes(work.data(), to_pointer(wr.sg_list->addr), request.length);
    } else {
        copy_entries(work.entries().data(), wr.sg_list, 1);
    }
    ++posted_;
}

int SendQueue::append(const ibv_send_wr& wr, std::uint32_t qpn) noexcept {
    if (!carries(transport_, wr.opcode)) [[unlikely]] {
        return explained(EINVAL, "qp {:#x}: send refused: this type of queue pair has no opcode {}", qpn,
                         static_cast<int>(wr.opcode));
    }
    if (full()) [[unlikely]] {
        return refuse_full(qpn);
    }
    Work& work = begin(wr, opcode_facts[wr.opcode].operation, 0);
    work.flags = request_flags(wr);
    work.fenced = (wr.send_flags & IBV_SEND_FENCE) != 0;
    work.immediate = wr.imm_data;
    if (!is_local(work.operation)) {
        if (const int error = describe_payload(wr, work, qpn); error != 0) return error;
    }
    if (const int error = describe_target(wr, work, qpn); error != 0) return error;
    ++posted_;
    return 0;
}

inline int SendQueue::describe_payload(const ibv_send_wr& wr, Work& work, std::uint32_t qpn) const noexcept {
    const std::span entries(wr.sg_list, static_cast<std::uint32_t>(wr.num_sge));
    if (entries.size() > max_entries_) [[unlikely]] {
        return explained(ENOMEM, "qp {:#x}: send refused: num_sge is {}, and max_send_sge is {}", qpn, wr.num_sge,
                         max_entries_);
    }
    std::uint64_t length = 0;
    for (const ibv_sge& entry : entries) length += entry.length;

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
            return explained(ENOMEM, "qp {:#x}: send refused: {} bytes are inline, and max_inline_data is {}", qpn,
                             length, max_inline_);
        }
        std::byte* to = work.data();
        for (const ibv_sge& entry : entries) {
            copy_bytes(to, to_pointer(entry.addr), entry.length);
            to += entry.length;
        }
    } else {
        work.entry_count = static_cast<std::uint8_t>(entries.size());
        copy_entries(work.entries().data(), entries.data(), work.entry_count);
    }

    if (is_atomic(work.operation) && length < word) [[unlikely]] {
        work.status =
            explained(IBV_WC_LOC_LEN_ERR, "qp {:#x}: an atomic needs 8 bytes for its result, not {}", qpn, length);
    } else if (length > max_message_) [[unlikely]] {
        work.status = explained(IBV_WC_LOC_LEN_ERR, "qp {:#x}: a message of {} bytes is over the limit of {}", qpn,
                                length, max_message_);
    } else {
        work.length = is_atomic(work.operation) ? word : static_cast<std::uint32_t>(length);
    }
    return 0;
}

inline int SendQueue::describe_target(const ibv_send_wr& wr, Work& work, std::uint32_t qpn) const noexcept {
    if (transport_ == Transport::ud) {
        if (wr.wr.ud.ah == nullptr) return explained(EINVAL, "qp {:#x}: send refused: wr.ud.ah is null", qpn);
        const AddressHandle& address = AddressHandle::from(wr.wr.ud.ah);
        if (address.domain() != domain_) [[unlikely]] {
            work.status =
                explained(IBV_WC_LOC_QP_OP_ERR, "qp {:#x}: the address handle is of another protection domain", qpn);
        }
        work.path = address.path();
        work.remote_queue = wr.wr.ud.remote_qpn & low_24_bits;
        work.key = wr.wr.ud.remote_qkey;
        return 0;
    }
    if (transport_ == Transport::xrc) work.remote_queue = wr.qp_type.xrc.remote_srqn & low_24_bits;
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
    bool any_signalled = false;
    for (std::uint32_t index = released_; index != posted_; ++index) any_signalled |= at(index).signalled;
    return explained(ENOMEM, "qp {:#x}: send refused: all {} slots are held. {}", qpn, depth_,
                     any_signalled
                         ? "Slots are freed by polling the send completion queue"
                         : "None of those requests is signalled: set IBV_SEND_SIGNALED on some, and poll them");
}

}  // namespace anyverbs::nic
