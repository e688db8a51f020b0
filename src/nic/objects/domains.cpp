#include "nic/objects/domains.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdlib>
#include <functional>
#include <string>

#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {

ThreadDomain::ThreadDomain(Context& context, const ibv_td_init_attr& attributes)
    : Object(context, ObjectKind::thread_domain) {
    if (attributes.comp_mask != 0)
        refuse(device().caps().errno_for_unknown_mask, "comp_mask is {:#x}, and must be 0", attributes.comp_mask);
    handle.context = context.verbs();
}

ProtectionDomain::ProtectionDomain(Context& context) : Object(context, ObjectKind::protection_domain) {
    handle.context = context.verbs();
}

ProtectionDomain::ProtectionDomain(Context& context, const ibv_parent_domain_init_attr& attributes)
    : Object(context, ObjectKind::parent_domain),
      protection_(use_in<ProtectionDomain>(context, attributes.pd)),
      thread_domain_(use_in<ThreadDomain>(context, attributes.td)) {
    // IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC, which matters only in a confidential VM.
    const std::uint32_t unprotected = device().caps().has_queue_allocators ? 1U << 2 : 0;
    const std::uint32_t known =
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT | unprotected;
    if (!protection_) refuse(EINVAL, "a parent domain needs a protection domain");
    if (const std::uint32_t unknown = attributes.comp_mask & ~known; unknown != 0)
        refuse(device().caps().errno_for_unknown_mask, "{} does not have the comp_mask bits {:#x}",
               device().caps().name, unknown);
    if ((attributes.comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS) != 0) {
        device().require(device().caps().has_queue_allocators, "allocators for its queues");
        if (attributes.alloc == nullptr || attributes.free == nullptr)
            refuse(EINVAL, "both alloc and free must be given");
        allocator_.allocate = attributes.alloc;
        allocator_.free = attributes.free;
    }
    if ((attributes.comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT) != 0)
        allocator_.context = attributes.pd_context;
    handle.context = context.verbs();
}

void ProtectionDomain::attach() {
    set_handle(handle.handle, number_ = protection_ ? protection_->number() : registry().take_number(*this));
}

void ProtectionDomain::detach() noexcept {
    if (!protection_) registry().release_number(number_);
}

const QueueAllocator* ProtectionDomain::queue_allocator() const noexcept {
    return device().caps().has_vendor_rings ? nullptr : allocator();
}

void ProtectionDomain::count_address(const Path& path, int change) {
    if (protection_) return protection_->count_address(path, change);
    if (path.destination == wire_port) {
        core().control.catch_up();
        return known_senders_.count(path, change);
    }
    const std::uint8_t before = known_senders_.ports();
    known_senders_.count(path, change);
    const std::uint8_t after = known_senders_.ports();
    if (after == before || !core().is_started()) return;
    const Exclusive all(core());
    core().workers.for_each([](Worker& worker) { worker.catch_up(); });
    for (std::uint32_t index = 0; index < low_indexes; ++index) {
        const QpContext* queue_pair = core().queues.find_qp(number_at(core().queues.node(), index));
        if (queue_pair != nullptr && queue_pair->pdn() == number_) queue_pair->record().known_ports = after;
    }
}

XrcDomain::XrcDomain(Context& context, const ibv_xrcd_init_attr& attributes) : Object(context, ObjectKind::xrc_domain) {
    constexpr std::uint32_t needed = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
    if (attributes.comp_mask != needed) {
        refuse(EINVAL, "comp_mask is {:#x}, and must be IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS",
               attributes.comp_mask);
    }
    handle.context = context.verbs();
    if (attributes.fd == -1) {
        identity_ = random_bits() | 1;
        return;
    }
    struct stat file {};
    if (fstat(attributes.fd, &file) != 0) refuse_errno("examine the XRC domain's file");
    identity_ = std::hash<std::string>()(
                    fmt::format("{}/{}/{}/{}", core().settings.site(), device().index(), file.st_dev, file.st_ino)) |
                1;

    // Keeps the file's number from being reused. Closing any other kind of descriptor would drop the program's locks.
    file_ = Descriptor(open(fmt::format("/proc/thread-self/fd/{}", attributes.fd).c_str(), O_PATH | O_CLOEXEC));
    // The domain exists while any handle has one of its names.
    constexpr unsigned most_handles = 4096;
    const Rendezvous rendezvous(core().settings.site());
    const auto name = [this](unsigned place) { return fmt::format("xrcd/{:x}/{}", identity_, place); };
    unsigned place = 0;
    while (!(presence_ = rendezvous.mark(name(place)))) {
        if (++place == most_handles)
            refuse(ENOMEM, "the XRC domain is open {} times, which is the limit. Close some first", most_handles);
    }
    bool exists = place != 0;
    const bool must_know = (attributes.oflags & (O_CREAT | O_EXCL)) != O_CREAT;
    while (must_know && !exists && ++place != most_handles) exists = rendezvous.is_marked(name(place));
    if (!exists && (attributes.oflags & O_CREAT) == 0) refuse(EAGAIN, "the file has no XRC domain yet. Pass O_CREAT");
    if (exists && (attributes.oflags & O_EXCL) != 0) refuse(EINVAL, "O_EXCL is given, and the file has an XRC domain");
}

}  // namespace anyverbs::nic
