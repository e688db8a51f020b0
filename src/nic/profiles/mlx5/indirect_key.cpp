#include "nic/profiles/mlx5/indirect_key.hpp"

#include <algorithm>
#include <span>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/objects/memory_objects.hpp"
#include "nic/profiles/mlx5/wqe_format.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::mlx5 {
namespace {

constexpr std::uint32_t update_tag = 1 << 3;  // These two flags are newer than some headers.
constexpr std::uint32_t remote_invalidate = 1 << 4;

std::uint32_t checked_entries(const mlx5dv_mkey_init_attr& wanted) {
    constexpr std::uint32_t offered = MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | update_tag | remote_invalidate;
    if (wanted.create_flags == 0) refuse(EOPNOTSUPP, "create_flags are 0: set MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT");
    if (const std::uint32_t others = wanted.create_flags & ~offered; others != 0) {
        refuse(EOPNOTSUPP, "create_flags {:#x} are not supported: there is no signature or crypto offload", others);
    }
    if (wanted.max_entries == 0 || wanted.max_entries > UINT16_MAX - 3) {
        refuse(EINVAL, "max_entries is {}, and must be 1 to {}", wanted.max_entries, UINT16_MAX - 3);
    }
    return round_up<std::uint32_t>(wanted.max_entries, 4);
}

std::uint32_t key_after(const UmrWqe& wqe) noexcept {
    const std::uint32_t key = be32toh(wqe.control.imm);
    return wqe.changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY) ? (key & ~0xffU) | (be32toh(wqe.key.qpn_mkey) & 0xff) : key;
}

std::uint32_t access_after(const UmrWqe& wqe, std::uint32_t access) noexcept {
    for (const UmrRight& right : umr_rights) {
        if (!wqe.changes(right.mask)) continue;
        access = (wqe.key.access_flags & right.flag) != 0 ? access | right.access : access & ~right.access;
    }
    return access;
}

bool frees(const UmrWqe& wqe) noexcept {
    return wqe.changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE) && (wqe.key.free & MLX5_WQE_MKEY_CONTEXT_FREE) != 0;
}

bool run_on_window(MemoryWindow& window, const UmrWqe& wqe, std::uint32_t domain, std::uint32_t qpn) noexcept {
    if (frees(wqe)) {
        return window.handle.type == IBV_MW_TYPE_2 ? window.invalidate(be32toh(wqe.control.imm), domain, qpn, false)
                                                   : window.bind({.new_key = key_after(wqe)}, domain, qpn);
    }
    const mlx5_wqe_umr_klm_seg& entry = wqe.entries[0].klm;
    const std::uint64_t start = be64toh(wqe.key.start_addr);
    const std::uint64_t length = be64toh(wqe.key.len);
    if (wqe.entry_count() == 0 || length > be32toh(entry.byte_count) ||
        (start != 0 && start != be64toh(entry.address))) {
        return explained(false, "qp {:#x}: a window's UMR needs one entry that covers it, and starts there or at 0",
                         qpn);
    }
    const bool zero_based = start != be64toh(entry.address);
    return window.bind({key_after(wqe), be32toh(entry.mkey), be64toh(entry.address), length,
                        access_after(wqe, 0) | (zero_based ? IBV_ACCESS_ZERO_BASED : 0)},
                       domain, qpn);
}

}  // namespace

IndirectKey::IndirectKey(ProtectionDomain& domain, const mlx5dv_mkey_init_attr& wanted)
    : Object(domain.context(), ObjectKind::indirect_key),
      domain_(&domain),
      max_entries_(checked_entries(wanted)),
      peers_may_invalidate_((wanted.create_flags & remote_invalidate) != 0),
      layout_(core().keys, domain.number(), std::min(max_entries_, most_umr_entries)) {}

IndirectKey::IndirectKey(ProtectionDomain& domain, const Plan& plan)
    : Object(domain.context(), ObjectKind::indirect_key),
      domain_(&domain),
      max_entries_(plan.max_entries),
      peers_may_invalidate_(false),
      allows_umr_(plan.allows_umr),
      starts_free_(plan.is_free),
      first_tag_(plan.tag),
      access_(plan.access),
      start_(plan.start),
      length_(plan.length),
      layout_(core().keys, domain.number(), std::max<std::uint32_t>(plan.entries.size(), most_umr_entries)) {
    layout_.begin(1);
    for (const IndirectLayout::Entry& entry : plan.entries) layout_.add(entry);
}

void IndirectKey::attach() {
    handle.lkey = handle.rkey = key_ = core().keys.reserve(*this, {first_tag_});
    if (!starts_free_) enable();
}

void IndirectKey::enable() noexcept {
    core().keys.enable({.key = key_,
                        .pdn = domain_->number(),
                        .access = access_,
                        .iova = start_,
                        .length = length_,
                        .address = address_of(&layout_),
                        .kind = KeyKind::indirect,
                        .paged = true});
}

void IndirectKey::detach() noexcept {
    const Exclusive all(core());
    core().keys.release(key_);
}

const char* IndirectKey::read_layout(const UmrWqe& wqe) noexcept {
    const std::uint32_t count = wqe.entry_count();
    const RepeatHeader& header = wqe.entries[0].repeat;
    if (count > max_entries_) return "it has more entries than the key was made for";
    if (be32toh(header.kind) != repeat_block_kind) {
        layout_.begin(1);
        for (const UmrWqe::Entry& entry : std::span(wqe.entries.data(), count))
            layout_.add({be64toh(entry.klm.address), be32toh(entry.klm.mkey), be32toh(entry.klm.byte_count), 0});
        return nullptr;
    }
    if (be16toh(header.entries) >= count) return "its repeat block counts more entries than follow";
    layout_.begin(be32toh(header.rounds));
    for (std::uint32_t index = 1; index <= be16toh(header.entries); ++index) {
        const mlx5_wqe_umr_repeat_ent_seg& entry = wqe.entries[index].strided;
        layout_.add({be64toh(entry.va), be32toh(entry.memkey), be16toh(entry.byte_count), be16toh(entry.stride)});
    }
    return nullptr;
}

bool IndirectKey::configure(const UmrWqe& wqe, std::uint32_t domain, std::uint32_t qpn) noexcept {
    KeyTable& keys = core().keys;
    const auto refused = [&](const char* cause) {
        return explained(false, "qp {:#x}: cannot configure key {:#x}: {}", qpn, key_, cause);
    };
    const bool in_use = keys.record(key_).key != 0;
    if (domain != domain_->number()) return refused("it is of another protection domain");
    if (!allows_umr_) return refused("it was made without umr_en");
    if (in_use && (wqe.umr.flags & MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE) != 0) return refused("invalidate it first");
    keys.disable(key_);
    key_ = key_after(wqe);
    access_ = access_after(wqe, access_);
    if (wqe.changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_START_ADDR)) start_ = be64toh(wqe.key.start_addr);
    if (wqe.changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN)) length_ = be64toh(wqe.key.len);
    if (const char* cause = wqe.entry_count() != 0 ? read_layout(wqe) : nullptr) return refused(cause);
    if (frees(wqe) || !(in_use || wqe.changes(MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE))) return true;
    if (length_ > layout_.length()) return refused("its length is more than its entries hold");
    enable();
    return true;
}

bool IndirectKey::invalidate(std::uint32_t key, std::uint32_t domain, std::uint32_t qpn, bool by_peer) noexcept {
    const char* cause = domain != domain_->number()         ? "it is of another protection domain"
                        : key != key_                       ? "its tag has changed"
                        : by_peer && !peers_may_invalidate_ ? "it lacks MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE"
                                                            : nullptr;
    if (cause != nullptr) return explained(false, "qp {:#x}: cannot invalidate key {:#x}: {}", qpn, key, cause);
    core().keys.disable(key_);
    return true;
}

bool run_umr(const KeyTable& keys, const std::byte* wqe, std::uint32_t domain, std::uint32_t qpn) noexcept {
    const auto& umr = *reinterpret_cast<const UmrWqe*>(wqe);
    const std::uint32_t key = be32toh(umr.control.imm);

    if (auto* indirect = keys.owner<IndirectKey>(key)) return indirect->configure(umr, domain, qpn);
    if (auto* window = keys.owner<MemoryWindow>(key)) return run_on_window(*window, umr, domain, qpn);
    return explained(false, "qp {:#x}: a UMR names {:#x}, which is not an indirect key or a window", qpn, key);
}

}  // namespace anyverbs::nic::mlx5
