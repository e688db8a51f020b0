#include <unistd.h>

#include <algorithm>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/valgrind.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/memory_objects.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint32_t flush_rights = 3U << 8;  // IBV_ACCESS_FLUSH_GLOBAL and _PERSISTENT, in newer headers.

bool on_demand(const Registration& registration) noexcept { return (registration.access & IBV_ACCESS_ON_DEMAND) != 0; }

// A window may be given rights that its region lacks.
bool is_writable(const Registration& registration) noexcept {
    return (registration.access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)) != 0;
}

std::uint64_t pinned_for(const Registration& registration) noexcept {
    return on_demand(registration) || registration.foreign ? 0
                                                           : pages_spanned(registration.address, registration.length);
}

// In the kernel's order. IBV_ACCESS_ZERO_BASED does nothing: the iova alone says where a region starts.
Registration checked(const Device& device, Registration wanted) {
    constexpr std::uint32_t known = IBV_ACCESS_LOCAL_WRITE | remote_rights | IBV_ACCESS_MW_BIND |
                                    IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | flush_rights;
    wanted.access &= ~static_cast<std::uint32_t>(IBV_ACCESS_OPTIONAL_RANGE);
    if ((wanted.address - wanted.iova) % page_size() != 0) {
        refuse(EINVAL, "address {:#x} and iova {:#x} must have the same offset in a page", wanted.address, wanted.iova);
    }
    if ((wanted.access & remote_changes) != 0 && (wanted.access & IBV_ACCESS_LOCAL_WRITE) == 0) {
        refuse(EINVAL, "remote write and remote atomic access need IBV_ACCESS_LOCAL_WRITE as well");
    }
    if ((wanted.access & ~known) != 0)
        refuse(EINVAL, "the access flags have unknown bits {:#x}", wanted.access & ~known);
    if ((wanted.access & flush_rights) != 0) refuse(EOPNOTSUPP, "the flush access flags are not supported");
    device.require((wanted.access & ~device.caps().access_flags) == 0,
                   "access flags but local write, remote read and remote write");
    if (wanted.address + wanted.length < wanted.address || wanted.iova + wanted.length < wanted.iova) {
        refuse(EINVAL, "{} bytes from {:#x} run past the end of the address space", wanted.length, wanted.address);
    }
    if (!on_demand(wanted) && wanted.length / page_size() > UINT32_MAX)
        refuse(EINVAL, "{} bytes are more than Linux can pin, which is 2^32 pages", wanted.length);
    if (wanted.length > device.caps().max_region)
        refuse(ENOMEM, "{} bytes are more than max_mr_size, which is {}", wanted.length, device.caps().max_region);
    return wanted;
}

PinnedRange examine(const Device& device, const Registration& registration) {
    // Linux wants only that it touches a page. EFA's firmware is not known to be so easy.
    if (registration.length == 0 &&
        (registration.address % page_size() == 0 || on_demand(registration) || device.caps().has_own_fabric))
        refuse(EINVAL, "a memory region must have at least one byte");
    if (on_demand(registration)) return {};
    const bool writing = is_writable(registration);
    PinnedRange range = examine_range(registration.address, std::max<std::uint64_t>(registration.length, 1), writing);
    if (writing) valgrind::mark_initialised(to_pointer(registration.address), registration.length);
    return registration.length != 0 ? range : PinnedRange{};
}

// Whether the program has mapped those very bytes at that address.
bool is_mapped_at(const PinnedRange& ours, std::uint64_t address, std::uint64_t length, bool writing) {
    const auto is_same = [&](const std::optional<FileRange>& theirs) {
        return theirs && theirs->device == ours.file->device && theirs->inode == ours.file->inode &&
               theirs->offset == ours.file->offset;
    };
    try {
        return ours.file && is_same(file_mapped_by(getpid(), address)) &&
               is_same(examine_range(address, length, writing).file);
    } catch (const Refusal&) {
        return false;
    }
}

// Zero if peers will have to reach the memory by another route.
std::uint32_t share(SharedFiles& files, const Registration& registration,
                    const std::optional<FileRange>& file) noexcept {
    if (!file || (registration.access & (remote_rights | IBV_ACCESS_MW_BIND)) == 0) return 0;
    try {
        return files.add(*file, registration.address, registration.length);
    } catch (const std::bad_alloc&) {
        return 0;
    }
}

}  // namespace

MemoryRegion::MemoryRegion(ProtectionDomain& domain, const Registration& wanted, std::optional<std::uint8_t> tag)
    : Object(domain.context(), ObjectKind::region),
      domain_(&domain),
      tag_(tag),
      registration_(checked(device(), wanted)),
      shown_address_(wanted.address),
      was_writable_(is_writable(registration_)) {
    examine_memory();
}

MemoryRegion::MemoryRegion(ProtectionDomain& domain, const DmaBufPart& part, std::uint64_t iova, std::uint32_t access)
    : Object(domain.context(), ObjectKind::region),
      domain_(&domain),
      registration_{},
      shown_address_(part.offset),
      is_dma_buf_(true) {
    part.check();
    if ((part.offset - iova) % page_size() != 0)
        refuse(EINVAL, "offset {:#x} and iova {:#x} must have the same offset in a page", part.offset, iova);
    if (const std::uint32_t others = access & ~(IBV_ACCESS_LOCAL_WRITE | remote_rights | IBV_ACCESS_RELAXED_ORDERING);
        others != 0) {
        refuse(EINVAL,
               "a dma-buf cannot have the access flags {:#x}: only local write, the remote rights and relaxed ordering",
               others);
    }
    registration_ = checked(device(), {iova, part.length, iova, access});
    was_writable_ = is_writable(registration_);
    registration_.foreign = ForeignMemory::of_dma_buf(core().gpu, part, was_writable_, iova);
    registration_.address = registration_.foreign->address();
    is_imitation_ = registration_.foreign->is_imitation;
    examine_memory();
    // ConnectX's library copies small payloads to the iova, which works if the program has its own mapping there.
    if (is_mapped_at(range_, iova, part.length, was_writable_))
        registration_ = {iova, part.length, iova, registration_.access};
}

void MemoryRegion::examine_memory() {
    if (registration_.foreign && registration_.foreign->reach() != ForeignMemory::Reach::plain) return;
    try {
        range_ = examine(device(), registration_);
    } catch (const Refusal& refusal) {
        if (refusal.code() != EFAULT || registration_.foreign) throw;
        registration_.foreign = ForeignMemory::of_pointer(
            core().gpu, registration_.address, std::max<std::uint64_t>(registration_.length, 1), was_writable_);
        if (!registration_.foreign) throw;
        registration_.address = registration_.foreign->address();
    }
}

MemoryRegion::MemoryRegion(ProtectionDomain& domain, DeviceMemory& memory, std::uint64_t offset, std::uint64_t length,
                           std::uint32_t access)
    : Object(domain.context(), ObjectKind::region),
      domain_(&domain),
      device_memory_(use_in<DeviceMemory>(context(), &memory.handle)),
      registration_(checked(device(), {address_of(memory.part(offset, length, EINVAL)), length, offset, access})),
      range_(examine_range(registration_.address, length, true)) {
    if ((access & ~(IBV_ACCESS_LOCAL_WRITE | remote_rights)) != IBV_ACCESS_ZERO_BASED) {
        refuse(EINVAL,
               "device memory needs IBV_ACCESS_ZERO_BASED, and may only have local write and the three remote rights "
               "besides");
    }
    registration_.iova = 0;
}

MemoryRegion::MemoryRegion(ProtectionDomain& domain)
    : Object(domain.context(), ObjectKind::region),
      domain_(&domain),
      key_kind_(KeyKind::null_region),
      registration_{0, SIZE_MAX, 0, IBV_ACCESS_LOCAL_WRITE} {
    device().require(device().caps().has_null_region, "null memory region");
}

std::unique_ptr<Pin> MemoryRegion::make_pin(const Registration& registration, const PinnedRange& range) const {
    if (device_memory_ || key_kind_ != KeyKind::region || registration.foreign || on_demand(registration) ||
        registration.length == 0)
        return nullptr;
    install_fault_guard();
    core().host.finish_unmappings();
    return std::make_unique<Pin>(registry().pins, PageRange::around(registration.address, registration.length),
                                 is_writable(registration), range.shared);
}

void MemoryRegion::attach() {
    auto pin = make_pin(registration_, range_);
    set_key(core().keys.reserve(*this, {tag_, device().caps().has_short_keys}));
    pin_ = std::move(pin);
    set_handle(handle.handle, slot_of(key_));
    handle.context = context().verbs();
    enable();
}

void MemoryRegion::set_key(std::uint32_t key) noexcept {
    handle.lkey = key_ = key;
    handle.rkey = key_kind_ == KeyKind::null_region ? 0 : key;
}

void MemoryRegion::prepare_to_detach() noexcept {
    const auto close_to_peers = [this] {
        const Guard guard(core().control);
        return core().unpublish(core().keys.record(key_));
    };
    core().await_revocation(close_to_peers());
}

void MemoryRegion::detach() noexcept {
    SpentPages spent;
    const Exclusive all(core());
    disable();
    core().keys.release(key_);
    if (pin_) pin_->leave_pages_to(spent);
    pin_.reset();
    core().host.finish_unmappings();
}

std::uint64_t MemoryRegion::bytes_to_lock() const noexcept {
    return device_memory_ || is_dma_buf_ || key_kind_ != KeyKind::region ? 0 : pinned_for(registration_);
}

void MemoryRegion::enable() noexcept {
    handle.pd = &domain_->handle;
    handle.addr = to_pointer(shown_address_);
    handle.length = registration_.length;
    if (pin_) pin_->region_key = key_;
    const ForeignMemory* foreign = registration_.foreign.get();
    core().keys.enable({.key = key_,
                        .pdn = domain_->number(),
                        .access = registration_.access,
                        .bound_qpn = 0,
                        .iova = registration_.iova,
                        .length = registration_.length,
                        .address = registration_.address,
                        .share = share(core().shared_files, registration_, range_.file),
                        .kind = key_kind_,
                        .paged = on_demand(registration_)},
                       pin_.get(),
                       foreign != nullptr && foreign->reach() != ForeignMemory::Reach::plain ? foreign : nullptr);
    if (ObjectHooks* hooks = registry().hooks()) {
        hooks->on_registered(core().keys.record(key_), is_dma_buf_);
        if (is_imitation_) hooks->on_imitation();
    }
}

void MemoryRegion::disable() noexcept {
    Core& shared = core();
    if (ObjectHooks* hooks = registry().hooks()) hooks->on_deregistering(shared.keys.record(key_));
    const std::uint32_t serial = shared.keys.record(key_).share;
    shared.keys.disable(key_);
    shared.shared_files.remove(serial);
    if (serial != 0 && shared.is_started()) shared.fabric->forget_share(serial);
}

void MemoryRegion::reregister(int changes, ProtectionDomain* domain, std::uint64_t address, std::uint64_t length,
                              std::uint32_t access) {
    device().require(device().caps().has_reregistration, "ibv_rereg_mr");
    if (changes == 0) refuse(EINVAL, "flags must have one or more of the IBV_REREG_MR_CHANGE_* bits");
    if (is_dma_buf_ || registration_.foreign)
        refuse(EOPNOTSUPP, "a region of a dma-buf or of a GPU's memory cannot be changed. Register it again");
    if (device_memory_) refuse(EINVAL, "only a region of host memory can be changed");
    const bool moves = (changes & IBV_REREG_MR_CHANGE_TRANSLATION) != 0;
    Registration wanted = registration_;
    if (moves) wanted = {address, length, address, wanted.access};
    if ((changes & IBV_REREG_MR_CHANGE_ACCESS) != 0) wanted.access = access;
    wanted = checked(device(), wanted);
    if (!moves && is_writable(wanted) && !was_writable_) {
        refuse(EACCES,
               "the region's pages were pinned only for reading. Add IBV_REREG_MR_CHANGE_TRANSLATION, with the "
               "same address and length");
    }
    // As on a card, the pages stay the same unless they have to be pinned anew.
    const bool keeps_pages = pin_ && !moves && !on_demand(wanted);
    PinnedRange range = keeps_pages ? range_ : examine(device(), wanted);
    auto new_domain = use_in<ProtectionDomain>(context(), domain != nullptr ? &domain->handle : handle.pd);

    const Exclusive all(core());
    if (users() != 0) refuse(EBUSY, "{} memory windows are bound to the region. Unbind them first", users());
    auto pin = keeps_pages ? nullptr : make_pin(wanted, range);
    // ConnectX can change only the domain and these rights in place, and may otherwise make a new key.
    const bool keeps_key =
        !moves && ((wanted.access ^ registration_.access) & ~(IBV_ACCESS_LOCAL_WRITE | remote_rights)) == 0;
    const std::uint32_t key = keeps_key ? key_ : core().keys.reserve(*this);
    try {
        lock_memory(pinned_for(wanted));
    } catch (const Refusal&) {
        if (!keeps_key) core().keys.release(key);
        throw;
    }
    disable();
    if (!keeps_key) core().keys.release(key_);
    set_key(key);
    domain_ = std::move(new_domain);
    registration_ = wanted;
    shown_address_ = wanted.address;
    range_ = std::move(range);
    if (moves) was_writable_ = is_writable(wanted);
    if (!keeps_pages) pin_ = std::move(pin);
    enable();
}

void MemoryRegion::advise(ProtectionDomain& domain, ibv_advise_mr_advice advice, std::uint32_t flags,
                          std::span<const ibv_sge> ranges) {
    domain.device().require(domain.device().caps().has_on_demand_paging, "on-demand paging");
    const bool writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    const bool faulting = writing || advice == IBV_ADVISE_MR_ADVICE_PREFETCH;
    if (!faulting && advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT) {
        refuse(EOPNOTSUPP, "advice {} is not supported", static_cast<int>(advice));
    }
    if ((flags & ~std::uint32_t{IBV_ADVISE_MR_FLAG_FLUSH}) != 0) refuse(EINVAL, "flags {:#x} have unknown bits", flags);
    if (ranges.empty()) refuse(EINVAL, "no range is given");
    for (const ibv_sge& range : ranges) {
        KeyRecord record{};
        {
            const Guard guard(domain.core().control);
            record = domain.core().keys.record(range.lkey);
        }
        const std::uint32_t access = writing ? IBV_ACCESS_LOCAL_WRITE : 0;
        const KeyFault fault = check_key(record, {range.lkey, domain.number(), 0, access, range.addr, range.length});
        if (fault == KeyFault::unknown || (record.access & IBV_ACCESS_ON_DEMAND) == 0)
            refuse(ENOENT, "lkey {:#x} is not of a region with IBV_ACCESS_ON_DEMAND", range.lkey);
        // Without the flag the work is done later, and only the keys are checked.
        if (fault == KeyFault::out_of_bounds && flags == 0) continue;
        if (fault == KeyFault::out_of_bounds)
            refuse(EFAULT, "{} bytes at {:#x} are not all within lkey {:#x}", range.length, range.addr, range.lkey);
        if (fault != KeyFault::none)
            refuse(EPERM, "lkey {:#x} is of another protection domain, or does not allow writes", range.lkey);
        if (faulting && !fault_in(record.translate(range.addr), range.length, writing) && flags != 0) {
            refuse(EFAULT, "the {} bytes at {:#x} are unmapped or protected", range.length, range.addr);
        }
    }
}

}  // namespace anyverbs::nic
