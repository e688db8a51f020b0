#include "mlx5/devx.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>

namespace anyverbs::test {
namespace {

constexpr std::size_t receive_ring_length = std::size_t{64} * 16;

Mailbox describe_cq(const Device& device, const mlx5dv_devx_uar& uar, const Umem& memory, CqShape shape) {
    std::uint32_t event_queue = 0;
    must(mlx5dv_devx_query_eqn(device.context.get(), 0, &event_queue));
    std::ranges::fill(memory.bytes(0, memory.record_offset()), 0xff);
    return Mailbox(272, 0x400)
        .set(at::context + Field{0xb, 1}, shape.collapsed ? 1 : 0)
        .set(at::context + Field{0xe, 1}, shape.ignores_overrun ? 1 : 0)
        .set(at::context + Field{0x20, 32}, memory.umem->umem_id)
        .set(at::context + Field{0x63, 5}, shape.log_size)
        .set(at::context + Field{0x68, 24}, uar.page_id)
        .set(at::context + Field{0xb8, 8}, event_queue)
        .set(at::context + Field{0x1c0, 64}, memory.record_offset())
        .set({0x2c0, 32}, memory.umem->umem_id);
}

std::size_t send_offset(const QpShape& shape) {
    return shape.shared_queue || shape.initiator ? 0 : receive_ring_length;
}

Mailbox describe_qp(const Device& device, const mlx5dv_devx_uar& uar, const Umem& memory, std::uint32_t cq,
                    const QpShape& shape) {
    return Mailbox(272, 0x500)
        .set(at::st, shape.initiator ? 5 : 0)
        .set(at::pd, number_of(device.pd.get()))
        .set(at::qpc + Field{0x49, 4}, send_offset(shape) != 0 ? 6 : 0)
        .set(at::log_sq_size, shape.log_send_blocks)
        .set(at::uar_page, uar.page_id)
        .set(at::user_index, shape.user_index)
        .set(at::cqn_snd, cq)
        .set(at::qpc + Field{0x4e8, 24}, shape.receive_cq.value_or(cq))
        .set(at::dbr_addr, memory.record_offset())
        .set(at::qpc + Field{0x565, 3}, shape.shared_queue ? 1
                                        : shape.initiator  ? 3
                                                           : 0)
        .set(at::qpc + Field{0x568, 24}, shape.shared_queue.value_or(0))
        .set(at::qpc + Field{0x720, 32}, memory.umem->umem_id)
        .set({0x840, 32}, memory.umem->umem_id);
}

}  // namespace

Mailbox::Mailbox(std::size_t length, unsigned opcode) : bytes(length) {
    if (opcode != 0) set({0, 16}, opcode);
}

Mailbox& Mailbox::set(Field field, std::uint64_t value) {
    for (unsigned bit = field.offset + field.width; bit-- != field.offset; value >>= 1U) {
        const unsigned mask = 0x80U >> bit % 8;
        bytes.at(bit / 8) = (bytes.at(bit / 8) & ~mask) | ((value & 1U) != 0 ? mask : 0);
    }
    return *this;
}

std::uint64_t Mailbox::get(Field field) const {
    std::uint64_t value = 0;
    for (unsigned bit = field.offset; bit != field.offset + field.width; ++bit)
        value = value << 1U | (bytes.at(bit / 8) >> (7 - bit % 8) & 1U);
    return value;
}

Answer ask(const Device& device, const Mailbox& input, std::size_t output_length) {
    Mailbox output(output_length);
    const int error = mlx5dv_devx_general_cmd(device.context.get(), input.bytes.data(), input.bytes.size(),
                                              output.bytes.data(), output_length);
    return {error, output};
}

void DestroyDevx::operator()(mlx5dv_devx_obj* object) const { EXPECT_EQ(mlx5dv_devx_obj_destroy(object), 0); }
void DestroyDevx::operator()(mlx5dv_devx_umem* umem) const { EXPECT_EQ(mlx5dv_devx_umem_dereg(umem), 0); }

Created::Created(const Device& device, const Mailbox& input)
    : Answer{0, Mailbox(16)},
      object(mlx5dv_devx_obj_create(device.context.get(), input.bytes.data(), input.bytes.size(), output.bytes.data(),
                                    16)) {
    if (!object) error = errno;
}

Answer Created::modify(Mailbox input) const {
    Mailbox result(16);
    input.set(at::number, number());
    const int code =
        mlx5dv_devx_obj_modify(object.get(), input.bytes.data(), input.bytes.size(), result.bytes.data(), 16);
    return {code, result};
}

Answer Created::query(unsigned opcode) const {
    Mailbox result(272);
    const Mailbox input = Mailbox(16, opcode).set(at::number, number());
    const int code =
        mlx5dv_devx_obj_query(object.get(), input.bytes.data(), 16, result.bytes.data(), result.bytes.size());
    return {code, result};
}

Umem::Umem(const Device& device, std::size_t ring_length, unsigned access)
    : Mapping(ring_length + 64), umem(mlx5dv_devx_umem_reg(device.context.get(), data(), size(), access)) {
    must(umem ? 0 : -1);
}

std::uint32_t number_of(ibv_pd* pd) {
    mlx5dv_pd view{};
    mlx5dv_obj object{.pd = {pd, &view}};
    must(mlx5dv_init_obj(&object, MLX5DV_OBJ_PD));
    return view.pdn;
}

std::uint32_t number_of(ibv_srq* srq) {
    mlx5dv_srq view{.comp_mask = MLX5DV_SRQ_MASK_SRQN};
    mlx5dv_obj object{.srq = {srq, &view}};
    must(mlx5dv_init_obj(&object, MLX5DV_OBJ_SRQ));
    return view.srqn;
}

Devx<mlx5dv_devx_uar> allocate_uar(const Device& device) {
    Devx<mlx5dv_devx_uar> uar(mlx5dv_devx_alloc_uar(device.context.get(), 1U << 31U));
    must(uar ? 0 : -1);
    return uar;
}

DevxCq::DevxCq(const Device& device, const mlx5dv_devx_uar& uar, CqShape shape)
    : memory(device, std::size_t{64} << shape.log_size),
      command(describe_cq(device, uar, memory, shape)),
      created(device, command),
      ring(mlx5dv_cq{memory.data(), memory.record(), 1U << shape.log_size, 64, uar.base_addr, created.number()}) {
    must(created.error);
}

DevxQp::DevxQp(const Device& on, const mlx5dv_devx_uar& uar, std::uint32_t cq, QpShape shape)
    : device(on),
      memory(on, send_offset(shape) + (block_size << shape.log_send_blocks), 0),
      command(describe_qp(on, uar, memory, cq, shape)),
      created(on, command),
      sends(mlx5dv_qp{.dbrec = memory.record(),
                      .sq = {memory.data() + send_offset(shape), 1U << shape.log_send_blocks, block_size},
                      .bf = {uar.reg_addr, 256}},
            created.number()) {
    must(created.error);
}

Mailbox DevxQp::transition(ibv_qp_state to, const Address& peer) const {
    if (to == IBV_QPS_INIT)
        return Mailbox(272, 0x502).set(at::path + Field{0x128, 8}, 1).set(at::rights, 7).set(at::atomic_mode, 3);
    if (to == IBV_QPS_RTS) {
        return Mailbox(272, 0x504)
            .set(at::log_sra_max, 4)
            .set(at::qpc + Field{0x38d, 3}, 7)
            .set(at::qpc + Field{0x390, 3}, 7)
            .set(at::qpc + Field{0x3c8, 24}, first_psn)
            .set(at::path + Field{0x40, 5}, 18);
    }
    Mailbox input(272, 0x503);
    input.set(at::mtu, device.port.active_mtu)
        .set(at::log_msg_max, 30)
        .set(at::remote_qpn, peer.qp_number)
        .set(at::qpc + Field{0x488, 3}, 4)
        .set(at::qpc + Field{0x4a3, 5}, 12)
        .set(at::qpc + Field{0x4a8, 24}, first_psn)
        .set(at::path + Field{0x30, 16}, peer.lid);
    if (!device.ethernet()) return input;
    ibv_ah_attr route = device.route_to(peer);
    const auto handle = own(ibv_create_ah(device.pd.get(), &route));
    const Bytes vector = address_vector_of(handle.get());
    std::ranges::copy(vector.subspan(32, 16), &input.bytes[(at::path + 0x80) / 8]);
    return input.set(at::path + Field{0x130, 48}, big_endian(vector, 20, 6))
        .set(at::path + Field{0x48, 8}, device.gid_index)
        .set(at::path + Field{0x58, 8}, 64)
        .set(at::path + Field{0x110, 16}, 0xc000);
}

void DevxQp::connect(const Address& peer, Here here) const {
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS})
        must(created.modify(transition(state, peer)).error, here);
}

void DevxQp::receive(const ibv_sge& piece) {
    const Bytes place = memory.bytes(std::size_t{receives % 64} * 16);
    write_receive(place, piece, memory.record(), ++receives);
}

void write_receive(Bytes place, const ibv_sge& piece, __be32* record, std::uint32_t count) {
    mlx5_wqe_data_seg segment{htobe32(piece.length), htobe32(piece.lkey), htobe64(piece.addr)};
    copy(bytes_at(&segment, sizeof segment), place.first(sizeof segment));
    std::atomic_ref(*record).store(htobe32(count & 0xffffU), std::memory_order_release);
}

DevxRmp::DevxRmp(const Device& device, bool cyclic)
    : memory(device, std::size_t{16} * 32, 0),
      command(Mailbox(272, 0x90c)
                  .set({0x108, 4}, 1)
                  .set({0x280, 4}, cyclic ? 1 : 0)
                  .set({0x2c8, 24}, number_of(device.pd.get()))
                  .set({0x300, 64}, memory.record_offset())
                  .set({0x38c, 4}, 5)
                  .set({0x39b, 5}, 4)
                  .set({0x3c0, 32}, memory.umem->umem_id)
                  .set({0x3e0, 32}, memory.umem->umem_id)),
      created(device, command) {
    must(created.error);
}

void DevxRmp::receive(unsigned slot, const ibv_sge& piece, unsigned next_slot) {
    store_word(memory.bytes(std::size_t{slot} * 32), htobe64(std::uint64_t{next_slot} << 32U));
    write_receive(memory.bytes(std::size_t{slot} * 32 + 16), piece, memory.record(), ++receives);
}

Mailbox describe_dct(const Device& device, std::uint32_t cq, std::uint32_t shared_queue) {
    return Mailbox(128, 0x710)
        .set(at::context + Field{0x48, 24}, cq)
        .set(at::context + Field{0x68, 4}, 3)
        .set(at::context + Field{0x6c, 3}, 7)
        .set(at::context + Field{0x93, 5}, 12)
        .set(at::context + Field{0xa8, 24}, shared_queue)
        .set(at::context + Field{0xc8, 24}, number_of(device.pd.get()))
        .set(at::context + Field{0x100, 64}, test_dc_key)
        .set(at::context + Field{0x145, 3}, device.port.active_mtu)
        .set(at::context + Field{0x148, 8}, 1)
        .set(at::context + Field{0x168, 8}, device.gid_index)
        .set(at::context + Field{0x178, 8}, 64);
}

Mailbox describe_key(const Device& device, unsigned mode, std::uint64_t start, std::uint64_t length,
                     const std::vector<KeyEntry>& entries) {
    Mailbox input(272 + 16 * entries.size(), 0x200);
    input.set(at::context + Field{0x11, 5}, 31)
        .set(at::context + Field{0x16, 2}, mode)
        .set(at::context + Field{0x20, 24}, 0xffffff)
        .set(at::context + Field{0x68, 24}, number_of(device.pd.get()))
        .set(at::context + Field{0x80, 64}, start)
        .set(at::context + Field{0xc0, 64}, length)
        .set(at::context + Field{0x1a0, 32}, entries.size())
        .set({0x300, 32}, entries.size());
    unsigned place = 0x880;
    for (const auto& [key, address, bytes] : entries) {
        input.set({place, 32}, bytes).set({place + 32, 32}, key).set({place + 64, 64}, address);
        input.set(at::context + Field{0x1db, 5}, std::bit_width(bytes) - 1);
        place += 128;
    }
    return input;
}

DevxSide::DevxSide(CqShape cq_shape, QpShape qp_shape)
    : cq(device, *uar, cq_shape), qp(device, *uar, cq.created.number(), qp_shape) {}

void DevxSide::connect(Channel& other) {
    peer = other.exchange(card());
    qp.connect(peer.address);
    other.barrier();
}

void DevxSide::connect_twins(Field field, std::uint64_t value) {
    peer = {device.address(twin.number()), memory.remote()};
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        must(qp.created.modify(qp.transition(state, peer.address).set(field, value)).error);
        must(twin.created.modify(twin.transition(state, card().address).set(field, value)).error);
    }
}

Cqe DevxSide::run(const Wqe& wqe, unsigned opcode, Here here) {
    qp.sends.post(wqe);
    return cq.ring.take(opcode, here);
}

void with_devx(const std::function<void(DevxSide&)>& play, CqShape cq_shape) {
    in_a_process([&] {
        DevxSide side(cq_shape);
        side.connect_twins();
        play(side);
    });
}

}  // namespace anyverbs::test
