#include "nic/objects/domains.hpp"

#include <fcntl.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdlib>
#include <functional>

#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/engine.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::size_t huge_page = 2 << 20;

// The variable by which ConnectX's library is told where to put that kind of ring.
const char* variable_for(QueueMemory::Purpose purpose) noexcept {
    using enum QueueMemory::Purpose;
    if (purpose == completion_queue) return "MLX_CQ_ALLOC_TYPE";
    return purpose == queue_pair ? "MLX_QP_ALLOC_TYPE" : "MLX_SRQ_ALLOC_TYPE";
}

bool is_asked(const char* type, QueueMemory::Purpose purpose) noexcept {
    const char* value = std::getenv(variable_for(purpose));
    return purpose != QueueMemory::Purpose::doorbell_record && value != nullptr && strcasecmp(value, type) == 0;
}

}  // namespace

ThreadDomain::ThreadDomain(Context& context, const ibv_td_init_attr& attributes)
    : Object(context, ObjectKind::thread_domain) {
    if (attributes.comp_mask != 0) refuse(EINVAL, "comp_mask is {:#x}, and must be 0", attributes.comp_mask);
    handle.context = context.verbs();
}

ProtectionDomain::ProtectionDomain(Context& context) : Object(context, ObjectKind::protection_domain) {
    handle.context = context.verbs();
}

ProtectionDomain::ProtectionDomain(Context& context, const ibv_parent_domain_init_attr& attributes)
    : Object(context, ObjectKind::parent_domain),
      protection_(use_in<ProtectionDomain>(context, attributes.pd)),
      thread_domain_(use_in<ThreadDomain>(context, attributes.td)) {
    constexpr std::uint32_t known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    if (!protection_) refuse(EINVAL, "a parent domain needs a protection domain");
    if ((attributes.comp_mask & ~known) != 0)
        refuse(EINVAL, "comp_mask has unknown bits {:#x}", attributes.comp_mask & ~known);
    if ((attributes.comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS) != 0) {
        device().require(!device().profile().is_efa(), "allocators for its queues");
        if (attributes.alloc == nullptr || attributes.free == nullptr)
            refuse(EINVAL, "both alloc and free must be given");
        allocate_ = attributes.alloc;
        free_ = attributes.free;
    }
    if ((attributes.comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT) != 0)
        allocator_context_ = attributes.pd_context;
    handle.context = context.verbs();
}

void ProtectionDomain::attach() { handle.handle = protection_ ? protection_->number() : engine().next_serial(); }

void ProtectionDomain::count_address(PortId port, int change) noexcept {
    if (protection_) return protection_->count_address(port, change);
    const std::uint8_t before = known_ports();
    addresses_[position_of(port)] += static_cast<std::uint32_t>(change);
    const std::uint8_t after = known_ports();
    for (std::uint32_t index = 0; after != before && index < low_indexes; ++index) {
        const QueuePair* queue_pair = engine().queue_pairs[index];
        if (queue_pair != nullptr && queue_pair->domain() == number()) queue_pair->record().known_ports = after;
    }
}

void ProtectionDomain::count_host(const ibv_gid& host, int change) {
    if (protection_) return protection_->count_host(host, change);
    if ((hosts_[key_of(host)] += static_cast<std::uint32_t>(change)) == 0) hosts_.erase(key_of(host));
}

bool ProtectionDomain::knows_host(const ibv_gid& host) const noexcept {
    return protection_ ? protection_->knows_host(host) : hosts_.contains(key_of(host));
}

std::uint8_t ProtectionDomain::known_ports() const noexcept {
    if (protection_) return protection_->known_ports();
    std::uint8_t ports = 0;
    for (std::size_t position = 0; position < addresses_.size(); ++position)
        ports |= addresses_[position] != 0 ? 1U << position : 0;
    return ports;
}

QueueMemory::QueueMemory(ProtectionDomain* domain, Purpose purpose, std::size_t size)
    : purpose_(static_cast<std::uint64_t>(purpose)) {
    allocate(domain != nullptr && domain->device().profile().is_mlx5() ? nullptr : domain, size, cache_line);
}

QueueMemory::QueueMemory(ProtectionDomain* domain, Purpose purpose, std::size_t size, std::size_t alignment)
    : purpose_(std::uint64_t{RDMA_DRIVER_MLX5} << 32 | static_cast<std::uint64_t>(purpose)) {
    const bool insists = is_asked("HUGE", purpose);
    if (size != 0 && (insists || is_asked("PREFER_HUGE", purpose)) && (domain == nullptr || !domain->has_allocator())) {
        const std::size_t length = round_up(size, huge_page);
        data_ = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
        if (data_ != MAP_FAILED) {
            huge_length_ = length;
            return;
        }
        if (insists) {
            refuse(ENOMEM,
                   "{} is HUGE, and {} bytes of huge pages are not free. Raise vm.nr_hugepages, or use PREFER_HUGE",
                   variable_for(purpose), length);
        }
    }
    allocate(domain, size, alignment);
}

bool QueueMemory::is_placed(const ProtectionDomain* domain, Purpose purpose) noexcept {
    return (domain != nullptr && domain->has_allocator()) || is_asked("HUGE", purpose);
}

void QueueMemory::allocate(ProtectionDomain* domain, std::size_t size, std::size_t alignment) {
    if (size == 0) return;
    size = round_up(size, alignment);
    if (domain != nullptr && domain->has_allocator()) {
        data_ = domain->allocate_(&domain->handle, domain->allocator_context_, size, alignment, purpose_);
        if (data_ == nullptr) refuse(ENOMEM, "the parent domain's allocator gave null for {} bytes", size);
        if (data_ != IBV_ALLOCATOR_USE_DEFAULT) {
            lender_ = domain;
            return;
        }
    }
    data_ = std::aligned_alloc(std::max(alignment, cache_line), round_up(size, cache_line));
    if (data_ == nullptr) refuse(ENOMEM, "no memory for a queue of {} bytes", size);
}

QueueMemory::~QueueMemory() {
    if (lender_ != nullptr) {
        lender_->free_(&lender_->handle, lender_->allocator_context_, data_, purpose_);
    } else if (huge_length_ != 0) {
        munmap(data_, huge_length_);
    } else {
        std::free(data_);
    }
}

void QueueMemory::swap(QueueMemory& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(lender_, other.lender_);
    std::swap(huge_length_, other.huge_length_);
    std::swap(purpose_, other.purpose_);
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
                    fmt::format("{}/{}/{}/{}", engine().settings.fabric, device().index(), file.st_dev, file.st_ino)) |
                1;

    // Keeps the file's number from being reused. Closing any other kind of descriptor would drop the program's locks.
    file_ = Descriptor(open(fmt::format("/proc/thread-self/fd/{}", attributes.fd).c_str(), O_PATH | O_CLOEXEC));
    // The domain exists while any handle has one of its names.
    constexpr unsigned most_handles = 4096;
    const Rendezvous rendezvous(engine().settings.fabric);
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
