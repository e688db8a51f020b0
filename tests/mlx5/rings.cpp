#include "mlx5/rings.hpp"

#include <algorithm>
#include <string>

namespace anyverbs::test {
namespace {

constexpr std::size_t unit = 16;

// Release pairs with the NIC's acquiring load: it is the barrier that hardware needs before a record or a register.
void store_record(__be32* word, std::uint32_t value) { __atomic_store_n(word, htobe32(value), __ATOMIC_RELEASE); }
void store_register(void* base, std::size_t offset, std::uint64_t value) {
    __atomic_store_n(static_cast<std::uint64_t*>(base) + offset / sizeof value, value, __ATOMIC_RELEASE);
}

void store_big_endian(Bytes bytes, std::size_t offset, std::uint64_t value, std::size_t width) {
    value = htobe64(value);
    copy(bytes_at(&value, sizeof value).last(width), bytes.subspan(offset));
}

}  // namespace

std::uint64_t big_endian(Bytes bytes, std::size_t offset, std::size_t width) {
    std::uint64_t value = 0;
    copy(bytes.subspan(offset, width), bytes_at(&value, sizeof value).last(width));
    return be64toh(value);
}

std::uint32_t load_record(const __be32* word) { return be32toh(__atomic_load_n(word, __ATOMIC_RELAXED)); }

mlx5dv_qp view_of(ibv_qp* qp) {
    mlx5dv_qp view{};
    mlx5dv_obj object{.qp = {qp, &view}};
    must(mlx5dv_init_obj(&object, MLX5DV_OBJ_QP));
    return view;
}

Bytes address_vector_of(ibv_ah* ah) {
    mlx5dv_ah view{};
    mlx5dv_obj object{.ah = {ah, &view}};
    must(mlx5dv_init_obj(&object, MLX5DV_OBJ_AH));
    return bytes_at(view.av, 48);
}

Wqe::Wqe(std::uint32_t qp_number, std::uint8_t opcode, std::uint8_t flags, std::uint32_t immediate) {
    put(opcode, 4).put(qp_number << 8U, 4).put(flags, 4).put(immediate, 4).count_units();
}

Wqe::Wqe(const Party& from, std::uint8_t opcode, std::uint8_t flags, std::uint32_t immediate)
    : Wqe(from.qp->qp_num, opcode, flags, immediate) {
    if (opcode == MLX5_OPCODE_NOP) return;
    if (from.ah) toward(from.ah.get(), from.peer.address.qp_number, std::uint64_t{test_qkey} << 32U);
    if (!from.ah && from.dc_route) toward(from.dc_route.get(), from.peer.address.qp_number);
}

Wqe& Wqe::toward(ibv_ah* route, std::uint32_t qp_number, std::uint64_t key) {
    const Bytes vector = address_vector_of(route);
    bytes_.insert(bytes_.end(), vector.begin(), vector.end());
    return set(unit, key, 8).set(unit + 8, qp_number | 1U << 31U, 4).count_units();
}

Wqe& Wqe::masked(std::size_t width, std::initializer_list<std::uint64_t> words) {
    for (const std::uint64_t word : words) put(word, width);
    while (bytes_.size() % unit != 0) put(0, 4);
    return set(0, width == 4 ? 8 : 9, 1).count_units();
}

Wqe& Wqe::remote(Remote remote) { return put(remote.address, 8).put(remote.key, 4).count_units(); }
Wqe& Wqe::operands(std::uint64_t swap_or_add, std::uint64_t compare) {
    return put(swap_or_add, 8).put(compare, 8).count_units();
}
Wqe& Wqe::pointer(const ibv_sge& piece) {
    return put(piece.length, 4).put(piece.lkey, 4).put(piece.addr, 8).count_units();
}

Wqe& Wqe::inline_data(Bytes data) {
    put(data.size() | 1U << 31U, 4);
    bytes_.resize(bytes_.size() + data.size());
    copy(data, bytes().last(data.size()));
    return count_units();
}

Wqe& Wqe::put(std::uint64_t value, std::size_t width) {
    bytes_.resize(bytes_.size() + width);
    return set(bytes_.size() - width, value, width);
}

Wqe& Wqe::set(std::size_t offset, std::uint64_t value, std::size_t width) {
    store_big_endian(bytes_, offset, value, width);
    return *this;
}

Wqe& Wqe::count_units() {
    bytes_.resize((bytes_.size() + unit - 1) / unit * unit);
    return set(7, bytes_.size() / unit, 1);
}

std::uint32_t Wqe::blocks() const { return std::max(((bytes_.at(7) & 0x3fU) + 3) / 4, 1U); }

std::uint64_t Cqe::field(std::size_t offset, std::size_t width) const { return big_endian(bytes, 64 + offset, width); }

CompletionRing::CompletionRing(ibv_cq* cq) {
    mlx5dv_obj object{.cq = {cq, &view}};
    must(mlx5dv_init_obj(&object, MLX5DV_OBJ_CQ));
    consumed = load_record(&view.dbrec[0]);
}

Bytes CompletionRing::entry(std::uint32_t number) const {
    return bytes_at(view.buf, view.cqe_cnt * view.cqe_size)
        .subspan(number % view.cqe_cnt * view.cqe_size, view.cqe_size);
}

bool CompletionRing::ready() const {
    // Acquire pairs with the NIC's store of this word, which follows the rest of the entry and the payload.
    const auto* word = reinterpret_cast<const __be32*>(entry(consumed).last(sizeof(__be32)).data());
    const unsigned last = be32toh(__atomic_load_n(word, __ATOMIC_ACQUIRE)) & 0xffU;
    return last >> 4U != MLX5_CQE_INVALID && (last & 1U) == consumed / view.cqe_cnt % 2;
}

bool CompletionRing::stays_empty() const {
    return !happens_within(a_while, [&] { return ready(); });
}

Cqe CompletionRing::peek(Here here) const {
    wait_until([&] { return ready(); }, here);
    Cqe cqe;
    copy(entry(consumed), Bytes(cqe.bytes).last(view.cqe_size));
    return cqe;
}

Cqe CompletionRing::take(Here here) {
    const Cqe cqe = peek(here);
    store_record(&view.dbrec[0], ++consumed & 0xffffffU);
    return cqe;
}

Cqe CompletionRing::take(unsigned opcode, Here here) {
    const Cqe cqe = take(here);
    if (cqe.opcode() != opcode) {
        give_up("the entry has opcode " + std::to_string(cqe.opcode()) + ", not " + std::to_string(opcode) +
                    ", and syndrome " + std::to_string(cqe.syndrome()),
                here);
    }
    return cqe;
}

void CompletionRing::arm(bool solicited_only) {
    const std::uint32_t request = events % 4 << 28U | (solicited_only ? 1U << 24U : 0) | (consumed & 0xffffffU);
    store_record(&view.dbrec[1], request);
    store_register(view.cq_uar, 0x20, htobe64(std::uint64_t{request} << 32U | view.cqn));
}

SendRing::SendRing(ibv_qp* qp) : view(view_of(qp)), produced(load_record(&view.dbrec[1])), qp_number_(qp->qp_num) {}

Bytes SendRing::block(std::uint32_t index) const {
    return bytes_at(view.sq.buf, view.sq.wqe_cnt * block_size)
        .subspan(index % view.sq.wqe_cnt * block_size, block_size);
}

unsigned SendRing::write(Wqe wqe) {
    last_ = produced;
    produced += wqe.blocks();
    const Bytes bytes = wqe.set(1, last_ & 0xffffU, 2).bytes();
    for (std::size_t done = 0; done < bytes.size(); done += block_size) {
        copy(bytes.subspan(done, std::min(block_size, bytes.size() - done)), block(last_ + done / block_size));
    }
    return last_ & 0xffffU;
}

void SendRing::record() const { store_record(&view.dbrec[1], produced & 0xffffU); }

void SendRing::ring(bool blue_flame) {
    record();
    const std::size_t whole = (produced - last_) * block_size;
    const std::size_t size = blue_flame && whole <= view.bf.size ? whole : 8;
    for (std::size_t at = 0; at < size; at += 8) {
        std::uint64_t word = load_word(block(last_ + at / block_size).subspan(at % block_size));
        // This tells the device whose ring to read, so it must be right even if the WQE is damaged.
        if (at == 0) store_big_endian(bytes_at(&word, sizeof word), 4, qp_number_, 3);
        store_register(view.bf.reg, register_offset_ + at, word);
    }
    register_offset_ ^= view.bf.size;
}

unsigned SendRing::post(const Wqe& wqe) {
    const unsigned index = write(wqe);
    ring();
    return index;
}

ReceiveRing::ReceiveRing(const Party& party) {
    if (party.srq) {
        mlx5dv_srq& view = shared.emplace(mlx5dv_srq{.comp_mask = MLX5DV_SRQ_MASK_SRQN});
        mlx5dv_obj object{.srq = {party.srq.get(), &view}};
        must(mlx5dv_init_obj(&object, MLX5DV_OBJ_SRQ));
        start = static_cast<std::uint8_t*>(view.buf);
        stride = view.stride;
        record = view.dbrec;
    } else {
        const mlx5dv_qp view = view_of(party.qp.get());
        start = static_cast<std::uint8_t*>(view.rq.buf);
        stride = view.rq.stride;
        record = view.dbrec;
        count_ = view.rq.wqe_cnt;
    }
    posted_ = load_record(record);
}

unsigned ReceiveRing::post(const Pieces& pieces) {
    const unsigned counter = shared ? shared->head : posted_ & 0xffffU;
    Bytes entry(start + (shared ? counter : counter % count_) * stride, stride);
    if (shared) {
        shared->head = big_endian(entry, 2, 2);
        entry = entry.subspan(unit);
    }
    for (std::size_t i = 0; i <= pieces.size() && i < entry.size() / unit; ++i) {
        const ibv_sge piece = i < pieces.size() ? pieces[i] : ibv_sge{.lkey = 0x100};
        store_big_endian(entry, i * unit, std::uint64_t{piece.length} << 32U | piece.lkey, 8);
        store_big_endian(entry, i * unit + 8, piece.addr, 8);
    }
    store_record(record, ++posted_ & 0xffffU);
    return counter;
}

void ReceiveRing::recycle(unsigned slot) {
    if (!shared) return;
    store_big_endian({start + shared->tail * stride, stride}, 2, slot, 2);
    shared->tail = slot;
}

}  // namespace anyverbs::test
