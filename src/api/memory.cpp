#include "anyverbs/verbs/memory.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include "api/beyond_cpu.hpp"
#include "api/node.hpp"
#include "api/rail_domains.hpp"
#include "api/triggered/cuda.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

static_assert(sizeof(Slice) == sizeof(ibv_sge) && offsetof(Slice, key) == offsetof(ibv_sge, lkey));

namespace {

struct RegionNode : Protected<ibv_mr> {
    static constexpr const char* name = "MemoryRegion";
    using Protected::Protected;

    std::shared_ptr<const void> keep;
    std::optional<BeyondCpu> mark;
    std::optional<RailDomains::Entry> on_rails;  // `raw` then lies in it.
};

struct DeviceMemoryNode : Child<ibv_dm> {
    static constexpr const char* name = "DeviceMemory";
    using Child::Child;

    std::size_t size = 0;
};

struct WindowNode : Protected<ibv_mw> {
    static constexpr const char* name = "MemoryWindow";
    using Protected::Protected;

    RemoteBuffer granted;
    // The regions of the latest two binds: the earlier stays bound until the work between them has run.
    std::shared_ptr<std::array<std::shared_ptr<RegionNode>, 2>> regions;
};

// The software NIC's peers map it through the descriptor, which therefore stays open.
class SharedMapping {
public:
    explicit SharedMapping(std::size_t size)
        : file_("memfd_create", memfd_create("anyverbs", MFD_CLOEXEC)), size_(size) {
        if (ftruncate(file_.get(), static_cast<off_t>(size)) == 0) {
            start_ = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
        }
        if (start_ == MAP_FAILED) fail("MemoryRegion::allocate", ENOMEM, "{} bytes cannot be mapped", size);
    }
    SharedMapping(const SharedMapping&) = delete;
    SharedMapping& operator=(const SharedMapping&) = delete;
    ~SharedMapping() { munmap(start_, size_); }

    [[nodiscard]] MutableBytes bytes() const { return {start_, size_}; }

private:
    Descriptor file_;
    std::size_t size_;
    void* start_ = MAP_FAILED;
};

Access with_implied(Access access) {
    const bool written = (access & (Access::remote_write | Access::remote_atomic)) != Access::none;
    return written ? access | Access::local_write : access;
}

std::string registration_hint(int error, std::size_t size) {
    rlimit locked{};
    if (error == ENOMEM && getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY) {
        return fmt::format("{} more bytes may pass the limit of {} on locked memory. Raise `ulimit -l`", size,
                           locked.rlim_cur);
    }
    return error == EFAULT ? "the memory is not mapped, is read-only, or is a GPU's that the device cannot reach" : "";
}

// A GPU's memory is registered by an address at which the CPU finds nothing that it may read.
bool is_beyond_cpu(std::byte* start, bool is_software) {
    constexpr int populate_read = 22;  // MADV_POPULATE_READ, which kernels before 5.14 refuse.
    const auto address = reinterpret_cast<std::uintptr_t>(start);
    if (madvise(start - address % getpagesize(), 1, populate_read) == 0) return false;
    if (cuda::prepare_for_nic(address)) return true;
    std::byte byte{};
    const iovec into{&byte, 1};
    const iovec from{start, 1};
    return !is_software && process_vm_readv(getpid(), &into, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

// `make` registers the memory in the domain of one device.
template <class Make>
MemoryRegion on_every_rail(const ProtectionDomain& domain, const Make& make) {
    const std::shared_ptr<RailDomains>& rails = node_of<DomainNode>(domain).rails;
    if (!rails) return make(domain);
    auto node = std::make_shared<RegionNode>(share<DomainNode>(rails->domain(0)));
    node->needs.push_back(share<DomainNode>(domain));
    RailDomains::Entry& entry = node->on_rails.emplace(rails, make);
    const MemoryRegion& first = entry.first();
    const RemoteBuffer whole = first.remote();
    node->raw = entry.raw();
    node->keep = first.keep();
    if (node_of<RegionNode>(first).mark) node->mark.emplace(node->raw->lkey, whole.address, whole.length);
    auto region = owner_of<MemoryRegion>(node);
    Inside::describe(region, first.as().data(), whole.address, whole.length, first.access());
    return region;
}

MemoryRegion register_on_device(const ProtectionDomain& domain, Bytes memory, Access access,
                                std::shared_ptr<const void> keep) {
    auto node = std::make_shared<RegionNode>(share<DomainNode>(domain));
    if (has(access, Access::on_demand) && (domain.device().attributes().odp_caps.general_caps & IBV_ODP_SUPPORT) == 0) {
        fail("ibv_reg_mr", EOPNOTSUPP, "{} has no on-demand paging", node->device->info.name);
    }
    node->keep = keep;
    node->needs.push_back(std::move(keep));

    auto* start = const_cast<std::byte*>(memory.data());
    const auto address = reinterpret_cast<std::uintptr_t>(start);
    // Devices refuse an empty range, so a byte that no peer may reach stands for it.
    static const std::byte spare{};
    const Bytes range = memory.empty() ? Bytes(&spare, 1) : memory;
    ibv_mr* made = verbs().ibv_reg_mr_iova2(domain.raw(), const_cast<std::byte*>(range.data()), range.size(),
                                            reinterpret_cast<std::uintptr_t>(range.data()),
                                            memory.empty() ? 0 : static_cast<unsigned>(access));
    if (const int error = errno; made == nullptr) refused("ibv_reg_mr", error, registration_hint(error, memory.size()));
    node->own("ibv_reg_mr", made, verbs().ibv_dereg_mr);
    if (!memory.empty() && !has(access, Access::on_demand) && is_beyond_cpu(start, node->device->info.software))
        node->mark.emplace(made->lkey, address, memory.size(), true);
    auto region = owner_of<MemoryRegion>(node);
    Inside::describe(region, node->mark ? nullptr : start, address, memory.size(), access);
    return region;
}

MemoryRegion register_in_place(const ProtectionDomain& domain, Bytes memory, Access access,
                               const std::shared_ptr<const void>& keep) {
    return on_every_rail(domain,
                         [&](const ProtectionDomain& own) { return register_on_device(own, memory, access, keep); });
}

}  // namespace

void detail::throw_strided() {
    fail("MemoryRegion::of_tensor", EINVAL, "its elements are not contiguous in memory. Register a contiguous copy");
}

DeviceMemory::DeviceMemory(const Device& device, std::size_t size) {
    auto node = std::make_shared<DeviceMemoryNode>(share<DeviceNode>(device));
    const std::uint64_t limit = device.attributes().max_dm_size;
    if (limit == 0) fail("ibv_alloc_dm", EOPNOTSUPP, "{} has no device memory", device.info().name);
    check_limit("ibv_alloc_dm", "size", size, limit, device.info().name);
    ibv_alloc_dm_attr attributes{.length = size};
    node->own("ibv_alloc_dm", ibv_alloc_dm(device.raw(), &attributes), ibv_free_dm);
    node->size = size;
    give(*this, node);
}

std::size_t DeviceMemory::size() const { return node_of<DeviceMemoryNode>(*this).size; }

void DeviceMemory::write(std::size_t offset, Bytes bytes) {
    const std::size_t length = part(offset, bytes.size(), size(), rest);
    check("ibv_memcpy_to_dm", ibv_memcpy_to_dm(raw(), offset, bytes.data(), length));
}

void DeviceMemory::read(std::size_t offset, MutableBytes bytes) const {
    const std::size_t length = part(offset, bytes.size(), size(), rest);
    check("ibv_memcpy_from_dm", ibv_memcpy_from_dm(bytes.data(), raw(), offset, length));
}

MemoryRegion::MemoryRegion(const ProtectionDomain& domain, MutableBytes memory, Access access,
                           std::shared_ptr<const void> keep)  // NOLINT(performance-unnecessary-value-param)
    : MemoryRegion(register_in_place(domain, memory, with_implied(access), keep)) {}

MemoryRegion MemoryRegion::read_only(const ProtectionDomain& domain, Bytes memory, Access access,
                                     std::shared_ptr<const void> keep) {  // NOLINT(performance-unnecessary-value-param)
    if (has(with_implied(access), Access::local_write)) {
        fail("MemoryRegion::read_only", EINVAL, "local_write, remote_write and remote_atomic need writable memory");
    }
    return register_in_place(domain, memory, access, keep);
}

MemoryRegion MemoryRegion::allocate(const ProtectionDomain& domain, std::size_t size, Access access) {
    if (size == 0) return {domain, MutableBytes(), access};
    const auto mapping = std::make_shared<SharedMapping>(size);
    return {domain, mapping->bytes(), access, mapping};
}

MemoryRegion MemoryRegion::on_device(const ProtectionDomain& domain, const DeviceMemory& memory, Access access) {
    auto node = std::make_shared<RegionNode>(share<DomainNode>(domain));
    ibv_dm* source = depend<DeviceMemoryNode>(*node, memory);
    access = with_implied(access);
    const unsigned flags = static_cast<unsigned>(access) | IBV_ACCESS_ZERO_BASED;
    node->own("ibv_reg_dm_mr", ibv_reg_dm_mr(domain.raw(), source, 0, memory.size(), flags), verbs().ibv_dereg_mr);
    node->mark.emplace(node->raw->lkey, 0, memory.size());
    auto region = owner_of<MemoryRegion>(node);
    Inside::describe(region, nullptr, 0, memory.size(), access);
    return region;
}

MemoryRegion MemoryRegion::from_dmabuf(const ProtectionDomain& domain, int file, std::uint64_t offset, std::size_t size,
                                       std::uint64_t address, Access access) {
    if (node_of<DomainNode>(domain).rails) {
        return on_every_rail(
            domain, [&](const ProtectionDomain& own) { return from_dmabuf(own, file, offset, size, address, access); });
    }
    auto node = std::make_shared<RegionNode>(share<DomainNode>(domain));
    access = with_implied(access);
    node->own("ibv_reg_dmabuf_mr",
              verbs().ibv_reg_dmabuf_mr(domain.raw(), offset, size, address, file, static_cast<int>(access)),
              verbs().ibv_dereg_mr);
    node->mark.emplace(node->raw->lkey, address, size, true);
    cuda::prepare_for_nic(address);
    auto region = owner_of<MemoryRegion>(node);
    Inside::describe(region, nullptr, address, size, access);
    return region;
}

std::shared_ptr<const void> MemoryRegion::keep() const { return node_of<RegionNode>(*this).keep; }

void MemoryRegion::throw_closed() { fail_closed(RegionNode::name); }

MemoryWindow::MemoryWindow(const ProtectionDomain& domain) {
    auto node = std::make_shared<WindowNode>(share<DomainNode>(domain));
    constexpr unsigned type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    if ((node->device->limits.device_cap_flags & type_2) == 0) {
        fail("ibv_alloc_mw", EOPNOTSUPP, "{} has no memory windows of type 2", node->device->info.name);
    }
    node->regions = std::make_shared<decltype(node->regions)::element_type>();
    node->needs.push_back(node->regions);
    node->own("ibv_alloc_mw", ibv_alloc_mw(domain.raw(), IBV_MW_TYPE_2), ibv_dealloc_mw);
    node->granted.key = node->raw->rkey;
    give(*this, node);
}

Work MemoryWindow::bind(const MemoryRegion& region, std::uint64_t offset, std::uint64_t length, Access access) {
    auto& node = node_of<WindowNode>(*this);
    const RemoteBuffer range = region.remote(offset, length);
    if (!has(region.access(), Access::bind_windows)) {
        fail("MemoryWindow::bind", EINVAL, "the region was registered without Access::bind_windows");
    }
    *node.regions = {share<RegionNode>(region), node.regions->front()};
    node.granted = {range.address, range.length, ibv_inc_rkey(node.granted.key)};

    Work work;
    ibv_send_wr& request = Inside::request(work);
    request.opcode = IBV_WR_BIND_MW;
    const Access rights = access & (Access::remote_read | Access::remote_write | Access::remote_atomic);
    request.bind_mw = {
        raw(), node.granted.key, {region.raw(), range.address, range.length, static_cast<unsigned>(rights)}};
    return work;
}

RemoteBuffer MemoryWindow::remote() const { return node_of<WindowNode>(*this).granted; }

}  // namespace anyverbs
