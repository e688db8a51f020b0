#include "nic/objects/work_batch.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/base/misuse.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {

constexpr std::uint32_t word = 8;

WorkBatch::WorkBatch(QueuePair& owner, const QueuePairPlan& plan)
    : vendor{{}, &owner},
      owner_(owner),
      capacity_(plan.verbs.cap),
      operations_(owner.device().caps().has_every_builder ? builder_flags(owner.device().caps(), owner.transport())
                                                          : plan.verbs.send_ops_flags),
      too_much_(owner.device().caps().errno_over_capacity),
      header_room_(round_up<std::uint32_t>(plan.verbs.max_tso_header, word)),
      stride_(sizeof(BuiltRequest) + header_room_ +
              std::max<std::size_t>({capacity_.max_send_sge * sizeof(ibv_sge),
                                     sizeof(ibv_sge) + round_up(capacity_.max_inline_data + 1, word),
                                     plan.options.longest_wqe})),
      memory_(nullptr, QueueMemory::Purpose::queue_pair, capacity_.max_send_wr * stride_),
      setters_(is_addressed(owner.transport()) || owner.transport() == TransportType::xrc ? data | address : data) {}

void WorkBatch::start() noexcept {
    building_.lock();
    count_ = 0;
    error_ = 0;
    awaited_ = 0;
    current_ = &dummy_;
}

int WorkBatch::post() noexcept {
    if (rarely(awaited_ != 0)) miss_setter();
    const auto* first = count_ != 0 ? reinterpret_cast<BuiltRequest*>(memory_.data()) : nullptr;
    const int error = error_ != 0 ? error_ : owner_.post_all_or_nothing(first);
    building_.unlock();
    return error;
}

BuiltRequest& WorkBatch::add(ibv_wr_opcode opcode) noexcept {
    if ((operations_ & builder_flag(opcode)) == 0) mistake(EOPNOTSUPP, "send_ops_flags did not ask for this operation");
    BuiltRequest& request = begin(opcode);
    if (error_ == 0 && opcode != IBV_WR_BIND_MW && opcode != IBV_WR_LOCAL_INV) awaited_ = setters_;
    return request;
}

// The send queue refuses a header that is too long.
void WorkBatch::add_tso(const void* header, std::uint16_t header_length, std::uint16_t mss) noexcept {
    BuiltRequest& request = add(IBV_WR_TSO);
    if (error_ != 0) return;
    std::byte* copy = header != nullptr ? reinterpret_cast<std::byte*>(&request) + stride_ - header_room_ : nullptr;
    if (copy != nullptr) std::memcpy(copy, header, std::min<std::uint32_t>(header_length, header_room_));
    request.tso = {copy, header_length, mss};
}

std::byte* WorkBatch::add_wqe(std::uint64_t operations) noexcept {
    if ((owner_.options().vendor_operations & operations) == 0)
        mistake(EOPNOTSUPP, "the mlx5 send_ops_flags did not ask for this operation");
    BuiltRequest& request = begin(BuiltRequest::wqe_opcode);
    request.setters_left = 0;
    request.raw = false;
    return error_ == 0 ? reinterpret_cast<std::byte*>(room()) : nullptr;
}

inline BuiltRequest& WorkBatch::begin(ibv_wr_opcode opcode) noexcept {
    if (rarely(awaited_ != 0)) miss_setter();
    if (count_ == capacity_.max_send_wr) exceed(ENOMEM, count_ + 1, "requests", "max_send_wr", count_);
    if (error_ != 0) return dummy_;
    auto* wr = reinterpret_cast<BuiltRequest*>(memory_.data() + count_++ * stride_);
    current_->next = wr;
    current_ = wr;
    const ibv_qp_ex& qp = owner_.handle.extended;
    wr->wr_id = qp.wr_id;
    wr->next = nullptr;
    wr->sg_list = room();
    wr->num_sge = 0;
    wr->opcode = opcode;
    wr->send_flags = qp.wr_flags & ~unsigned{IBV_SEND_INLINE};  // Here the setter decides.
    wr->imm_data = 0;
    wr->destination = {};
    wr->qp_type.xrc.remote_srqn = 0;
    return *wr;
}

void WorkBatch::miss_setter() noexcept {
    const std::uint8_t missing = std::exchange(awaited_, 0);
    if (!owner_.device().caps().needs_setters) return;
    misuse((missing & data) != 0
               ? "a request has no data setter, and on ConnectX would be lost in silence. For one without data, call "
                 "ibv_wr_set_sge_list with no entries"
               : "a request has no address, and on ConnectX would be lost in silence. Call ibv_wr_set_ud_addr, "
                 "ibv_wr_set_xrc_srqn or mlx5dv_wr_set_dc_addr after each builder");
}

inline bool WorkBatch::takes(Setter setter) noexcept {
    if (rarely((awaited_ & setter) == 0)) return takes_surplus(setter);
    awaited_ &= ~setter;
    return true;
}

bool WorkBatch::takes_surplus(Setter setter) noexcept {
    if (current_ == &dummy_) {
        misuse("a setter comes before any request has been begun, and on hardware would crash");
    } else if (current_->opcode == BuiltRequest::wqe_opcode) {
        if (setter == data) mistake(EINVAL, "data is set for a request that takes none");
    } else if (current_->opcode == IBV_WR_BIND_MW || current_->opcode == IBV_WR_LOCAL_INV) {
        misuse(
            "ibv_wr_bind_mw and ibv_wr_local_inv take no setter, and on ConnectX one corrupts the send ring. Leave it "
            "out");
    } else if (owner_.device().caps().needs_setters) {
        misuse(
            "a request has its data or its address set twice, which on ConnectX corrupts the send ring. Give several "
            "pieces to ibv_wr_set_sge_list");
    }
    return error_ == 0;
}

BuiltRequest& WorkBatch::addressed(TransportType transport) noexcept {
    if (rarely(transport != (owner_.transport() == TransportType::srd ? TransportType::ud : owner_.transport())))
        misuse("it has the address setter of another type of queue pair, which on hardware would crash");
    takes(address);
    return *current_;
}

void WorkBatch::set_sge(const ibv_sge& sge) noexcept {
    if (rarely(!takes(data))) return;
    *room() = sge;
    current_->num_sge = 1;
}

void WorkBatch::set_sges(std::span<const ibv_sge> sges) noexcept {
    // On EFA a read or a write has room for one, whatever a send has.
    if (sges.size() > capacity_.max_send_sge &&
        !(sges.size() == 1 && owner_.device().caps().needs_plain_requests && current_->opcode != IBV_WR_SEND &&
          current_->opcode != IBV_WR_SEND_WITH_IMM))
        exceed(too_much_, sges.size(), "entries in a request", "max_send_sge", capacity_.max_send_sge);
    if (rarely(!takes(data))) return;
    copy_sges(room(), sges.data(), static_cast<std::uint32_t>(sges.size()));
    current_->num_sge = static_cast<int>(sges.size());
}

void WorkBatch::set_inline(std::span<const ibv_data_buf> iov) noexcept {
    if (rarely(!takes(data))) return;
    const std::size_t limit = current_->opcode == IBV_WR_ATOMIC_WRITE ? word : capacity_.max_inline_data;
    auto* bytes = reinterpret_cast<std::byte*>(room() + 1);
    std::size_t length = 0;
    for (const ibv_data_buf& piece : iov) {
        if (piece.length > limit - length)
            return exceed(too_much_, length + piece.length, "inline bytes in a request", "max_inline_data", limit);
        copy_bytes(bytes + length, static_cast<const std::byte*>(piece.addr), piece.length);
        length += piece.length;
    }
    *room() = {address_of(bytes), static_cast<std::uint32_t>(length), 0};
    current_->num_sge = 1;
    current_->send_flags |= IBV_SEND_INLINE;
}

void WorkBatch::mistake(int error, const char* cause) noexcept {
    current_ = &dummy_;
    awaited_ = 0;
    if (error_ == 0) error_ = explained(error, "qp {:#x}: batch refused: {}", owner_.number(), cause);
}

void WorkBatch::misuse(const char* cause) noexcept {
    if (error_ == 0) error_ = misused(EINVAL, "qp {:#x}: batch refused: {}", owner_.number(), cause);
    mistake(error_, cause);
}

void WorkBatch::exceed(int error, std::size_t count, const char* things, const char* limit, std::size_t most) noexcept {
    mistake(error, Line()
                       .add("it has {} {}, and {} is {}. Ask for more when you create the queue pair", count, things,
                            limit, most)
                       .view()
                       .data());
}

}  // namespace anyverbs::nic
