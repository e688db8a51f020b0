// The work that ibv_post_send cannot take as it is: what needs the ibv_wr_* builders, and what is wrong.
#include <array>

#include "anyverbs/vendors/mlx5.hpp"
#include "anyverbs/verbs/queue_pair.hpp"
#include "api/node.hpp"
#include "api/objection.hpp"

namespace anyverbs {

using namespace detail;

namespace {

using Kind = Inside::Kind;

constexpr int most_inline_pieces = 32;
constexpr int most_strides = 128;

thread_local Objection last_objection;

std::uint64_t builder_flag(ibv_wr_opcode opcode) noexcept {
    static_assert(IBV_QP_EX_WITH_RDMA_WRITE == 1U << IBV_WR_RDMA_WRITE && IBV_QP_EX_WITH_SEND == 1U << IBV_WR_SEND &&
                  IBV_QP_EX_WITH_SEND_WITH_INV == 1U << IBV_WR_SEND_WITH_INV);
    return std::uint64_t{1} << opcode;
}

Objection objection_to_layout(const QueuePairNode& node, const Work& work, bool is_list) noexcept {
    if (!has(node.options.mlx5_send_ops, is_list ? mlx5::SendOps::list_layout : mlx5::SendOps::interleaved_layout)) {
        return {EOPNOTSUPP, "the queue pair was made without this layout in mlx5_send_ops"};
    }
    if (work.raw().num_sge > most_strides) return {ENOMEM, "a layout has at most 128 entries"};
    return {};
}

Objection objection_to(const QueuePairNode& node, const Work& work) noexcept {
    const Transport transport = node.options.transport;
    const Kind kind = Inside::extra(work).kind;
    const ibv_send_wr& request = work.raw();
    if (kind >= Kind::too_long) [[unlikely]] {
        if (kind == Kind::too_long) return remote_too_short;
        if (kind == Kind::beyond_cpu) return inlined_beyond_cpu;
        if (kind != Kind::contradictory) return objection_to_layout(node, work, kind == Kind::list_layout);
        return contradictory_work;
    }
    if (transport == Transport::ud || transport == Transport::srd || transport == Transport::dc_initiator) {
        if (Inside::extra(work).peer == nullptr && request.opcode != IBV_WR_BIND_MW &&
            request.opcode != IBV_WR_LOCAL_INV) {
            return {EDESTADDRREQ, "UD, SRD and DC work needs a destination. Give it an open AddressHandle with to()"};
        }
    } else if (transport == Transport::dc_target || transport == Transport::xrc_target) {
        return {EOPNOTSUPP, "a DC or XRC target has no send queue"};
    } else if (kind != Kind::ordinary) {
        return needless_destination;
    }
    if (node.builders == nullptr) {
        return transport == Transport::ud && kind != Kind::datagram ? Objection{EOPNOTSUPP, "UD can only send"}
                                                                    : Objection{};
    }
    if ((node.operations & builder_flag(request.opcode)) == 0) {
        return {EOPNOTSUPP, transport == Transport::srd
                                ? "SRD has sends, and the reads and writes that efa::capabilities() reports; no atomics"
                                : "the device lacks this operation"};
    }
    if ((request.send_flags & IBV_SEND_INLINE) != 0 && request.num_sge > most_inline_pieces) {
        return {EINVAL, "inlined work has at most 32 pieces here"};
    }
    return {};
}

// mlx5.cpp packs the key, the rounds and the rights into the fields of an atomic.
[[gnu::noinline]] void build_layout(const QueuePairNode& node, const Work& work) noexcept {
    const ibv_send_wr& request = work.raw();
    auto* key = reinterpret_cast<mlx5dv_mkey*>(request.wr.atomic.remote_addr);
    const auto count = static_cast<std::uint16_t>(request.num_sge);
    if (Inside::extra(work).kind == Kind::list_layout) {
        return mlx5dv_wr_mr_list(node.mlx5_builders, key, request.wr.atomic.rkey, count, request.sg_list);
    }
    std::array<mlx5dv_mr_interleaved, most_strides> entries;
    const auto* strides = reinterpret_cast<const mlx5::Stride*>(request.sg_list);
    for (std::size_t i = 0; i < count; ++i) {
        entries[i] = {strides[i].first.address, strides[i].first.length, strides[i].skip, strides[i].first.key};
    }
    mlx5dv_wr_mr_interleaved(node.mlx5_builders, key, request.wr.atomic.rkey,
                             static_cast<std::uint32_t>(request.wr.atomic.compare_add), count, entries.data());
}

[[gnu::noinline]] void set_inline_data(ibv_qp_ex* pair, const ibv_send_wr& request) noexcept {
    std::array<ibv_data_buf, most_inline_pieces> pieces{};
    for (int i = 0; i < request.num_sge; ++i) {
        pieces[i] = {reinterpret_cast<void*>(request.sg_list[i].addr), request.sg_list[i].length};
    }
    ibv_wr_set_inline_data_list(pair, request.num_sge, pieces.data());
}

void build(const QueuePairNode& node, const Work& work) noexcept {
    ibv_qp_ex* pair = node.builders;
    const ibv_send_wr& request = work.raw();
    const auto& [rdma_address, rdma_key] = request.wr.rdma;
    const auto& atomic = request.wr.atomic;
    pair->wr_id = request.wr_id;
    pair->wr_flags = request.send_flags;
    switch (request.opcode) {
        case IBV_WR_SEND: ibv_wr_send(pair); break;
        case IBV_WR_TSO: ibv_wr_send_tso(pair, request.tso.hdr, request.tso.hdr_sz, request.tso.mss); break;
        case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(pair, request.imm_data); break;
        case IBV_WR_SEND_WITH_INV: ibv_wr_send_inv(pair, request.invalidate_rkey); break;
        case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(pair, rdma_key, rdma_address); break;
        case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(pair, rdma_key, rdma_address, request.imm_data); break;
        case IBV_WR_RDMA_READ: ibv_wr_rdma_read(pair, rdma_key, rdma_address); break;
        case IBV_WR_ATOMIC_FETCH_AND_ADD:
            ibv_wr_atomic_fetch_add(pair, atomic.rkey, atomic.remote_addr, atomic.compare_add);
            break;
        case IBV_WR_ATOMIC_CMP_AND_SWP:
            ibv_wr_atomic_cmp_swp(pair, atomic.rkey, atomic.remote_addr, atomic.compare_add, atomic.swap);
            break;
        // These builders finish their WQE, and any setter would write over it.
        case IBV_WR_LOCAL_INV: return ibv_wr_local_inv(pair, request.invalidate_rkey);
        case IBV_WR_BIND_MW:
            return ibv_wr_bind_mw(pair, request.bind_mw.mw, request.bind_mw.rkey, &request.bind_mw.bind_info);
        default: return build_layout(node, work);
    }

    const auto& extra = Inside::extra(work);
    if (node.options.transport == Transport::dc_initiator) {
        mlx5dv_wr_set_dc_addr(node.mlx5_builders, extra.peer, extra.number, extra.key);
    } else if (extra.peer != nullptr) {
        ibv_wr_set_ud_addr(pair, extra.peer, extra.number, static_cast<std::uint32_t>(extra.key));
    } else if (node.options.transport == Transport::xrc_initiator) {
        ibv_wr_set_xrc_srqn(pair, request.qp_type.xrc.remote_srqn);
    }

    if ((request.send_flags & IBV_SEND_INLINE) != 0) {
        set_inline_data(pair, request);
    } else if (request.num_sge == 1) {
        ibv_wr_set_sge(pair, request.sg_list->lkey, request.sg_list->addr, request.sg_list->length);
    } else {
        ibv_wr_set_sge_list(pair, request.num_sge, request.sg_list);
    }
}

}  // namespace

Posted detail::object(std::size_t accepted, Objection objection) noexcept {
    take_cause();
    last_objection = objection;
    return {accepted, objection.error};
}

Posted QueuePair::post_translated(std::span<const Work> batch) noexcept {
    if (raw() == nullptr) return {0, EBADF};
    const auto& node = static_cast<const QueuePairNode&>(*Inside::node(*this));
    std::size_t sound = 0;
    Objection objection;
    while (sound < batch.size() && (objection = objection_to(node, batch[sound])).error == 0) ++sound;

    if (node.builders == nullptr) {
        for (std::size_t i = 0; i < sound; ++i) {
            ibv_send_wr* refused = nullptr;
            if (const int error = ibv_post_send(raw(), const_cast<ibv_send_wr*>(&batch[i].raw()), &refused)) {
                return {i, error};
            }
        }
    } else if (sound != 0) {
        ibv_wr_start(node.builders);
        for (const Work& work : batch.first(sound)) build(node, work);
        if (const int error = ibv_wr_complete(node.builders)) return {0, error};
    }
    return objection.error == 0 ? Posted{sound} : object(sound, objection);
}

Posted QueuePair::refuse_receives() const noexcept {
    if (raw() == nullptr) return {0, EBADF};
    return object(0, {EOPNOTSUPP, raw()->srq != nullptr ? "post receives to this queue pair's shared receive queue"
                                                        : "this transport has no receive queue"});
}

void Posted::raise(int error) {
    const Objection objection = std::exchange(last_objection, {});
    if (error == EBADF) fail("post", EBADF, "the queue is closed, moved from, or was never opened");
    if (objection.error == error) refused("post", error, objection.cause);
    refused("post", error,
            error == ENOMEM ? "the queue is full until completions are polled, or the request has more pieces or "
                              "inlined bytes than the queue was made for"
                            : "the queue pair is not ready, or was not made for such a request");
}

}  // namespace anyverbs
