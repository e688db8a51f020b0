#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/memory_objects.hpp"

namespace anyverbs::nic {

MemoryWindow::MemoryWindow(ProtectionDomain& domain, ibv_mw_type type)
    : Object(domain.context(), ObjectKind::window), domain_(&domain) {
    if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
        refuse(EINVAL, "window type {} is not 1 or 2", static_cast<int>(type));
    handle.context = context().verbs();
    handle.pd = &domain.handle;
    handle.type = type;
}

int MemoryWindow::check_plain_bind(const ibv_mw_bind_info& wanted) noexcept {
    const MemoryRegion* region = wanted.mr != nullptr ? &MemoryRegion::from(wanted.mr) : nullptr;
    if (((wanted.mw_access_flags | (region != nullptr ? region->access() : 0)) & IBV_ACCESS_ZERO_BASED) != 0)
        return explained(EINVAL, "ibv_bind_mw: neither a type 1 window nor its region can have IBV_ACCESS_ZERO_BASED");
    return region != nullptr && region->is_null() ? explained(EOPNOTSUPP, "ibv_bind_mw: the region is the null one")
                                                  : 0;
}

void MemoryWindow::attach() {
    handle.rkey = first_key_ = core().keys.reserve(*this);
    set_handle(handle.handle, slot_of(first_key_));
}

void MemoryWindow::detach() noexcept {
    const Exclusive all(core());
    unbind();
    core().keys.release(first_key_);
}

void MemoryWindow::unbind() noexcept {
    core().keys.disable(first_key_);
    region_ = {};
}

bool MemoryWindow::bind(const WindowBinding& binding, std::uint32_t domain, std::uint32_t qpn) noexcept {
    const auto refused = [&](const char* cause) {
        return explained(false, "qp {:#x}: cannot bind rkey {:#x}: {}", qpn, binding.new_key, cause);
    };
    const bool type_2 = handle.type == IBV_MW_TYPE_2;
    if (domain_->number() != domain) return refused("the window is of another protection domain");
    if (type_2 && region_) return refused("a type 2 window must be invalidated before it is bound again");
    if (type_2 && binding.length == 0) return refused("a type 2 window cannot be empty");
    if (!type_2 && (binding.access & IBV_ACCESS_ZERO_BASED) != 0) return refused("only type 2 can be zero-based");
    if (binding.length == 0) {
        unbind();
        return true;
    }

    const std::uint32_t needed =
        IBV_ACCESS_MW_BIND | ((binding.access & remote_changes) != 0 ? IBV_ACCESS_LOCAL_WRITE : 0);
    auto* region = core().keys.owner<MemoryRegion>(binding.region_key);
    if (region == nullptr) return refused("what it is bound to is not a registered memory region");
    IoVector unused;
    if (!core().keys.resolve({binding.region_key, domain, 0, needed, binding.iova, binding.length}, 0, 0, unused,
                             qpn)) {
        return false;
    }
    unbind();
    region_ = Use(region);
    KeyRecord record = core().keys.record(binding.region_key);
    record.address = record.translate(binding.iova);
    record.key = binding.new_key;
    record.access = binding.access & remote_rights;
    record.bound_qpn = type_2 ? qpn : 0;
    record.iova = (binding.access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : binding.iova;
    record.length = binding.length;
    record.kind = KeyKind::window;
    core().keys.enable(record, core().keys.pin_of(binding.region_key), core().keys.foreign_of(binding.region_key));
    return true;
}

bool MemoryWindow::invalidate(std::uint32_t key, std::uint32_t domain, std::uint32_t qpn, bool by_peer) noexcept {
    const KeyRecord& record = core().keys.record(key);
    if (handle.type != IBV_MW_TYPE_2 || domain_->number() != domain || (region_ && record.key != key)) {
        return KeyOwner::invalidate(key, domain, qpn, by_peer);
    }
    if (by_peer && region_ && record.bound_qpn != qpn) {
        return explained(false, "qp {:#x}: its peer cannot invalidate {:#x}, which is bound to qp {:#x}", qpn, key,
                         record.bound_qpn);
    }
    unbind();
    return true;
}

}  // namespace anyverbs::nic
