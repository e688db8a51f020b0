// The mlx5dv_wr_* calls.

#include <algorithm>
#include <cstring>
#include <span>

#include "abi/mlx5/objects.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/mlx5/indirect_key.hpp"
#include "nic/profiles/mlx5/qp_plan.hpp"
#include "nic/profiles/mlx5/wqe_writer.hpp"

namespace anyverbs::abi {
namespace {

using nic::mlx5::UmrWqe;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using Table = decltype(nic::WorkBatch::vendor);
static_assert(sizeof(mlx5dv_qp_ex) <= sizeof(Table::slots));

nic::QueuePair& owner_of(mlx5dv_qp_ex* qp) noexcept { return Table::from(qp); }
nic::WorkBatch& batch_of(mlx5dv_qp_ex* qp) noexcept { return *owner_of(qp).batch(); }
unsigned flags_of(mlx5dv_qp_ex* qp) noexcept {
    return owner_of(qp).handle.extended.wr_flags | (owner_of(qp).signals_all() ? IBV_SEND_SIGNALED : 0);
}

void set_dc_address(mlx5dv_qp_ex* qp, ibv_ah* ah, uint32_t target, uint64_t key, uint16_t stream) {
    if (owner_of(qp).qp_kind() != nic::QpKind::dc_initiator)
        return batch_of(qp).mistake(EOPNOTSUPP, "only a DC initiator takes a DC address");
    batch_of(qp).addressed(nic::TransportType::dc).destination = {ah, target, stream, key};
}

void raw_wqe(mlx5dv_qp_ex* qp, const void* wqe) {
    std::byte* place = batch_of(qp).add_wqe(MLX5DV_QP_EX_WITH_RAW_WQE);
    if (place == nullptr) return;
    std::memcpy(place, wqe, std::max(nic::mlx5::wqe_length(static_cast<const std::byte*>(wqe)), nic::mlx5::wqe_unit));
    batch_of(qp).current().raw = true;
}

void copy(mlx5dv_qp_ex* qp, uint32_t to_key, uint64_t to, uint32_t from_key, uint64_t from, std::size_t length) {
    if (length == 0 || length > nic::mlx5::longest_copy)
        return batch_of(qp).mistake(EINVAL, "a memcpy must have 1 to max_wr_memcpy_length bytes, which is 16 MiB");
    if (std::byte* place = batch_of(qp).add_wqe(MLX5DV_QP_EX_WITH_MEMCPY)) {
        const auto bytes = static_cast<uint32_t>(length);
        nic::mlx5::write_copy(*reinterpret_cast<nic::mlx5::CopyWqe*>(place), owner_of(qp).number(), flags_of(qp),
                              {from, bytes, from_key}, {to, bytes, to_key});
    }
}

void configure_key(mlx5dv_qp_ex* qp, mlx5dv_mkey* key, std::uint8_t setters, mlx5dv_mkey_conf_attr* attributes) {
    nic::WorkBatch& batch = batch_of(qp);
    if (key == nullptr || attributes == nullptr) return batch.mistake(EINVAL, "mkey or attr is null");
    if ((flags_of(qp) & IBV_SEND_INLINE) == 0)
        return batch.mistake(EOPNOTSUPP, "configuring a key needs IBV_SEND_INLINE");
    if (attributes->comp_mask != 0 || attributes->conf_flags > MLX5DV_MKEY_CONF_FLAG_RESET_SIG_ATTR)
        return batch.mistake(EOPNOTSUPP, "conf_flags or comp_mask have unknown bits");
    std::byte* place = batch.add_wqe(nic::mlx5::key_operations);
    if (place == nullptr) return;
    nic::mlx5::begin_umr(*reinterpret_cast<UmrWqe*>(place), owner_of(qp).number(), flags_of(qp), key->lkey);
    batch.current().setters_left = setters;
    batch.current().key_entries = nic::mlx5::IndirectKey::from(key).max_entries();
}

// The UMR that a setter adds to, which must not have set `field` yet. Null after a mistake.
UmrWqe* umr_for_setter(mlx5dv_qp_ex* qp, uint64_t field) noexcept {
    nic::BuiltRequest& request = batch_of(qp).current();
    auto* wqe = reinterpret_cast<UmrWqe*>(request.sg_list);
    if (request.opcode != nic::BuiltRequest::wqe_opcode || request.setters_left == 0 || wqe->changes(field)) {
        batch_of(qp).mistake(EINVAL, "a setter comes twice, or was not counted in mlx5dv_wr_mkey_configure");
        return nullptr;
    }
    --request.setters_left;
    return wqe;
}

void set_access(mlx5dv_qp_ex* qp, uint32_t access) {
    if ((access & ~(IBV_ACCESS_LOCAL_WRITE | nic::remote_rights)) != 0)
        return batch_of(qp).mistake(EINVAL, "an indirect key has only local write and the three remote rights");
    if (UmrWqe* wqe = umr_for_setter(qp, MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE))
        nic::mlx5::set_umr_access(*wqe, access);
}

UmrWqe* umr_for_layout(mlx5dv_qp_ex* qp, uint32_t entries) noexcept {
    UmrWqe* wqe = umr_for_setter(qp, MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN);
    const uint32_t room = (owner_of(qp).attributes().cap.max_inline_data + 4) / nic::mlx5::wqe_unit;
    if (wqe == nullptr ||
        entries <= std::min({std::max(room, 4U), batch_of(qp).current().key_entries, nic::mlx5::most_umr_entries}))
        return wqe;
    batch_of(qp).mistake(ENOMEM,
                         "a layout may have as many entries as the key's max_entries and (max_inline_data + 4) / 16, "
                         "up to 52. An interleaved one takes one more than it lists");
    return nullptr;
}

void set_list(mlx5dv_qp_ex* qp, uint16_t count, const ibv_sge* entries) {
    if (UmrWqe* wqe = umr_for_layout(qp, count)) nic::mlx5::set_umr_list(*wqe, {entries, count});
}

void set_interleaved(mlx5dv_qp_ex* qp, uint32_t rounds, uint16_t count, const mlx5dv_mr_interleaved* entries) {
    for (const mlx5dv_mr_interleaved& entry : std::span(entries, count)) {
        if (uint64_t{entry.bytes_count} + entry.bytes_skip > UINT16_MAX)
            return batch_of(qp).mistake(EINVAL, "bytes_count and bytes_skip of an entry may add up to at most 65535");
    }
    if (UmrWqe* wqe = umr_for_layout(qp, count + 1U)) nic::mlx5::set_umr_interleaved(*wqe, rounds, {entries, count});
}

void begin_layout(mlx5dv_qp_ex* qp, mlx5dv_mkey* key, uint32_t access) noexcept {
    mlx5dv_mkey_conf_attr plain{};
    configure_key(qp, key, 2, &plain);
    set_access(qp, access);
}

void no_offload(mlx5dv_qp_ex* qp) { batch_of(qp).mistake(EOPNOTSUPP, "there is no signature or crypto offload"); }

}  // namespace

void install_mlx5_builders(nic::QueuePair& queue_pair) noexcept {
    auto& slots = *new (queue_pair.batch()->vendor.slots.data()) mlx5dv_qp_ex{};
    slots.wr_set_dc_addr = [](mlx5dv_qp_ex* qp, ibv_ah* ah, uint32_t target, uint64_t key) {
        set_dc_address(qp, ah, target, key, 0);
    };
    slots.wr_set_dc_addr_stream = set_dc_address;
    slots.wr_raw_wqe = raw_wqe;
    slots.wr_memcpy = copy;
    slots.wr_mkey_configure = configure_key;
    slots.wr_set_mkey_access_flags = set_access;
    slots.wr_set_mkey_layout_list = set_list;
    slots.wr_set_mkey_layout_interleaved = set_interleaved;
    slots.wr_mr_list = [](mlx5dv_qp_ex* qp, mlx5dv_mkey* key, uint32_t access, uint16_t count, ibv_sge* entries) {
        begin_layout(qp, key, access);
        set_list(qp, count, entries);
    };
    slots.wr_mr_interleaved = [](mlx5dv_qp_ex* qp, mlx5dv_mkey* key, uint32_t access, uint32_t rounds, uint16_t count,
                                 mlx5dv_mr_interleaved* entries) {
        begin_layout(qp, key, access);
        set_interleaved(qp, rounds, count, entries);
    };
    slots.wr_set_mkey_sig_block = [](mlx5dv_qp_ex* qp, const mlx5dv_sig_block_attr*) { no_offload(qp); };
    slots.wr_set_mkey_crypto = [](mlx5dv_qp_ex* qp, const mlx5dv_crypto_attr*) { no_offload(qp); };
}

}  // namespace anyverbs::abi

extern "C" mlx5dv_qp_ex* mlx5dv_qp_ex_from_ibv_qp_ex(ibv_qp_ex* qp) {
    using namespace anyverbs;
    if (qp == nullptr) return nullptr;
    return abi::returning_pointer(__func__, [&] {
        nic::WorkBatch* batch = abi::mlx5::on_mlx5(nic::QueuePair::from(qp)).batch();
        return reinterpret_cast<mlx5dv_qp_ex*>(abi::given(batch, "send_ops_flags")->vendor.slots.data());
    });
}
