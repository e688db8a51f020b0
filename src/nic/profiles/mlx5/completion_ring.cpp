#include "nic/profiles/mlx5/completion_ring.hpp"

#include <atomic>
#include <cstring>
#include <utility>

#include "nic/profiles/mlx5/wqe_format.hpp"
#include "nic/protocol/request.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic::mlx5 {
namespace {

constexpr std::size_t last_byte = offsetof(mlx5_cqe64, op_own);
constexpr std::uint32_t room_in_entry = 32;

std::uint8_t syndrome_of(ibv_wc_status status) noexcept {
    switch (status) {
        case IBV_WC_LOC_LEN_ERR: return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
        case IBV_WC_LOC_PROT_ERR: return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
        case IBV_WC_WR_FLUSH_ERR: return MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
        case IBV_WC_LOC_ACCESS_ERR: return MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR;
        case IBV_WC_BAD_RESP_ERR: return MLX5_CQE_SYNDROME_BAD_RESP_ERR;
        case IBV_WC_REM_ABORT_ERR: return MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR;
        case IBV_WC_MW_BIND_ERR: return MLX5_CQE_SYNDROME_MW_BIND_ERR;
        case IBV_WC_REM_INV_REQ_ERR: return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
        case IBV_WC_REM_ACCESS_ERR: return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
        case IBV_WC_REM_OP_ERR: return MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
        case IBV_WC_RETRY_EXC_ERR: return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
        case IBV_WC_RNR_RETRY_EXC_ERR: return MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR;
        default: return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    }
}

std::uint8_t opcode_of(const Completion& completion) noexcept {
    const ibv_wc& wc = completion.wc;
    if (wc.status != IBV_WC_SUCCESS) return completion.is_receive() ? MLX5_CQE_RESP_ERR : MLX5_CQE_REQ_ERR;
    if (!completion.is_receive()) return MLX5_CQE_REQ;
    if (wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM) return MLX5_CQE_RESP_WR_IMM;
    if ((wc.wc_flags & IBV_WC_WITH_INV) != 0) return MLX5_CQE_RESP_SEND_INV;
    return (wc.wc_flags & IBV_WC_WITH_IMM) != 0 ? MLX5_CQE_RESP_SEND_IMM : MLX5_CQE_RESP_SEND;
}

void describe_frame(const Completion& completion, mlx5_cqe64& entry) noexcept {
    constexpr std::size_t hash_offset = 12;
    const FrameFacts facts = FrameFacts::in(completion);
    const auto bits = [&](FrameFacts::Flag flag, unsigned value) { return facts.has(flag) ? value : 0; };
    const __be32 hash = htobe32(facts.hash);
    std::memcpy(reinterpret_cast<std::byte*>(&entry) + hash_offset, &hash, sizeof hash);
    entry.sop_drop_qpn = htobe32(facts.tag);
    entry.vlan_info = htobe16(facts.vlan);
    entry.hds_ip_ext = MLX5_CQE_L2_OK | bits(FrameFacts::network_is_right, MLX5_CQE_L3_OK) |
                       bits(FrameFacts::transport_is_right, MLX5_CQE_L4_OK);
    entry.l4_hdr_type_etc = bits(FrameFacts::vlan_is_stripped, 1) |
                            bits(FrameFacts::ipv6, MLX5_CQE_L3_HDR_TYPE_IPV6 << 2) |
                            bits(FrameFacts::ipv4, MLX5_CQE_L3_HDR_TYPE_IPV4 << 2) | bits(FrameFacts::tcp, 1 << 4) |
                            bits(FrameFacts::udp, 2 << 4);
    entry.rsvd0[0] = bits(FrameFacts::tunnelled, 1);
    if (facts.stride) entry.wqe_id = std::exchange(entry.wqe_counter, htobe16(*facts.stride));
}

mlx5_cqe64 to_entry(const Completion& completion, const QpContext* source) noexcept {
    const ibv_wc& wc = completion.wc;
    mlx5_cqe64 entry{};
    entry.srqn_uidx = htobe32((source != nullptr ? source->options().user_index : std::nullopt)
                                  .value_or(index_of(FrameFacts::queue_of(completion))));
    entry.sop_drop_qpn = htobe32(std::uint32_t{completion.origin.ring_opcode} << 24 | wc.qp_num);
    entry.wqe_counter = htobe16(completion.origin.ring_index);
    if (wc.status != IBV_WC_SUCCESS) {
        reinterpret_cast<std::uint8_t*>(&entry)[offsetof(mlx5_err_cqe, syndrome)] = syndrome_of(wc.status);
        reinterpret_cast<std::uint8_t*>(&entry)[offsetof(mlx5_err_cqe, vendor_err_synd)] =
            static_cast<std::uint8_t>(wc.vendor_err);
        return entry;
    }
    entry.byte_cnt = htobe32(wc.byte_len);
    entry.timestamp = htobe64(completion.timestamp_ns);
    if (completion.origin.ring_opcode == Origin::of_frame) return describe_frame(completion, entry), entry;
    const std::uint32_t with_header = (wc.wc_flags & IBV_WC_GRH) != 0 ? 1U << 28 : 0;
    entry.slid = htobe16(wc.slid);
    entry.flags_rqpn = htobe32(with_header | std::uint32_t{wc.sl} << 24 | wc.src_qp);
    entry.imm_inval_pkey = (wc.wc_flags & IBV_WC_WITH_INV) != 0 ? htobe32(wc.invalidated_rkey) : wc.imm_data;
    return entry;
}

}  // namespace

CompletionRing::CompletionRing(const QueueAllocator* allocator, std::uint32_t count, std::uint32_t entry_size)
    : count_(count),
      entry_size_(entry_size),
      entries_(allocator, QueueMemory::Purpose::completion_queue, std::size_t{count} * entry_size, page_size()),
      record_(allocator) {}

CompletionRing::CompletionRing(UmemPlace entries, UmemPlace record, std::uint32_t count, std::uint32_t entry_size,
                               bool is_collapsed)
    : count_(count),
      entry_size_(entry_size),
      is_collapsed_(is_collapsed),
      entries_(std::move(entries)),
      record_(std::move(record)) {}

void CompletionRing::close() noexcept {
    unlink();
    register_.reset();
}

void CompletionRing::open(CqContext& owner, Uar* uar) {
    owner_ = &owner;
    if (uar != nullptr) {
        uar->add(*this, DoorbellRegister::Purpose::arming);
        return record_.set(arming_word, no_request);
    }
    register_.emplace(owner.core().doorbells, static_cast<Rung&>(*this), DoorbellRegister::Purpose::arming);
    std::memset(entries_.data(), 0, std::size_t{count_} * entry_size_);
    for (std::uint32_t index = 0; index < count_; ++index)
        entries_.data()[std::size_t{index + 1} * entry_size_ - 1] = std::byte{MLX5_CQE_INVALID << 4};
    record_.set(consumer_word, 0);
    record_.set(arming_word, 0);
}

void CompletionRing::write(std::uint32_t index, const Completion& completion, const HeldPayload& payload,
                           bool solicited) noexcept {
    mlx5_cqe64 fields = to_entry(completion, owner_->core().queues.find_qp(FrameFacts::queue_of(completion)));
    unsigned last = opcode_of(completion) << 4 | (solicited ? 2 : 0) | ((index & count_) != 0 ? 1 : 0);
    const std::uint32_t length = completion.origin.held;
    if (length > room_in_entry) {
        last |= MLX5_INLINE_SCATTER_64;
    } else if (length != 0) {
        std::memcpy(&fields, payload.bytes(), length);
        // The card turns an atomic's result into the host's order only on its way to a buffer.
        const ibv_wc_opcode opcode = completion.wc.opcode;
        if (length == sizeof(std::uint64_t) && (opcode == IBV_WC_FETCH_ADD || opcode == IBV_WC_COMP_SWAP)) {
            std::uint64_t result = 0;
            std::memcpy(&result, payload.bytes(), sizeof result);
            result = htobe64(result);
            std::memcpy(&fields, &result, sizeof result);
        }
        last |= MLX5_INLINE_SCATTER_32;
    }
    // The last word goes in whole, since a GPU waits on all four of its bytes.
    fields.op_own = static_cast<std::uint8_t>(last);
    constexpr std::size_t last_word = last_byte - 3;
    std::uint32_t word = 0;
    std::memcpy(&word, reinterpret_cast<const std::byte*>(&fields) + last_word, sizeof word);
    const std::size_t offset = is_collapsed_ ? 0 : std::size_t{index & (count_ - 1)} * entry_size_;
    entries_.change(offset, entry_size_, [&](std::byte* entry) {
        if (length > room_in_entry) std::memcpy(entry, payload.bytes(), length);
        std::byte* place = entry + entry_size_ - sizeof fields;
        std::memcpy(place, &fields, last_word);
        // Pairs with the program's barrier after it has seen the owner bit.
        std::atomic_ref(*reinterpret_cast<std::uint32_t*>(place + last_word)).store(word, std::memory_order_release);
    });
}

// A shared register may have lost our store, and the first request is all zeros. So each one is taken out of the
// record.
bool CompletionRing::on_doorbell(Store store) noexcept {
    if (register_ && store.named != owner_->number())
        return explained(true, "cq {:#x}: its doorbell was rung for cq {:#x}, and is ignored", owner_->number(),
                         store.named);
    if (record_.get(arming_word) != no_request) {
        const std::uint32_t request = register_ ? record_.get(arming_word) : record_.exchange(arming_word, no_request);
        owner_->arm_through_ring(request, low_24_bits, (request & MLX5_CQ_DB_REQ_NOT_SOL) != 0);
    }
    return store.named == owner_->number();
}

void CompletionRing::set_consumed(std::uint32_t index) noexcept {
    if (!record_.is_borrowed()) record_.set(consumer_word, index & low_24_bits);
}

void CompletionRing::describe(mlx5dv_cq& description) const noexcept {
    description.cq_uar = register_->memory.data();
    description.buf = entries_.data();
    description.dbrec = record_.words();
    description.cqe_cnt = count_;
    description.cqe_size = entry_size_;
}

}  // namespace anyverbs::nic::mlx5
