#include "anyverbs/verbs/device.hpp"

#include <endian.h>
#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "api/node.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

namespace {

struct ThreadNode : Child<ibv_td> {
    static constexpr const char* name = "ThreadDomain";
    using Child::Child;
};

Mutex borrowing;

class DeviceList {
public:
    DeviceList() : list_(check("ibv_get_device_list", verbs().ibv_get_device_list(&count_))) {}
    DeviceList(const DeviceList&) = delete;
    DeviceList& operator=(const DeviceList&) = delete;
    ~DeviceList() { verbs().ibv_free_device_list(list_); }

    [[nodiscard]] ibv_device** begin() const { return list_; }
    [[nodiscard]] ibv_device** end() const { return list_ + count_; }

private:
    int count_ = 0;
    ibv_device** list_;
};

DeviceInfo info_of(ibv_device* device) {
    const Table& table = verbs();
    return {.name = table.ibv_get_device_name(device),
            .guid = be64toh(table.ibv_get_device_guid(device)),
            .index = table.ibv_get_device_index(device),
            .node_type = device->node_type,
            .transport_type = device->transport_type,
            .software = table.is_software()};
}

void learn(DeviceNode& node) {
    node.info = info_of(node.raw->device);
    check("ibv_query_device", verbs().ibv_query_device(node.raw, &node.limits));
}

Device open_device(ibv_device* device) {
    auto node = std::make_shared<DeviceNode>();
    node->own("ibv_open_device", verbs().ibv_open_device(device), verbs().ibv_close_device);
    learn(*node);
    return owner_of<Device>(node);
}

Device open_default(const DeviceList& list) {
    const std::string_view prefix = demanded_prefix();
    Device first;
    std::exception_ptr failure;
    for (ibv_device* candidate : list) {
        if (!std::string_view(verbs().ibv_get_device_name(candidate)).starts_with(prefix)) continue;
        try {
            Device device = open_device(candidate);
            if (device.port().state == IBV_PORT_ACTIVE) return device;
            if (!first) first = std::move(device);
        } catch (const Error&) {  // A container may list devices that it cannot open.
            if (!failure) failure = std::current_exception();
        }
    }
    if (first) return first;
    if (failure) std::rethrow_exception(failure);
    fail("Device::open", ENODEV, "there is no RDMA device");
}

DeviceEvent copy_of(const ibv_async_event& event) {
    switch (event.event_type) {
        case IBV_EVENT_DEVICE_FATAL: return {event.event_type};
        case IBV_EVENT_PORT_ACTIVE:
        case IBV_EVENT_PORT_ERR:
        case IBV_EVENT_LID_CHANGE:
        case IBV_EVENT_PKEY_CHANGE:
        case IBV_EVENT_SM_CHANGE:
        case IBV_EVENT_CLIENT_REREGISTER:
        case IBV_EVENT_GID_CHANGE: return {event.event_type, nullptr, event.element.port_num};
        default: return {event.event_type, event.element.qp};
    }
}

}  // namespace

std::shared_ptr<DeviceNode> detail::borrowed_device(ibv_context* context) {
    using Known = std::map<ibv_context*, std::weak_ptr<DeviceNode>>;
    const std::lock_guard guard(borrowing);
    static Known* known = nullptr;  // Must outlast other statics.
    if (borrowing.mend() || known == nullptr) known = new Known;
    std::weak_ptr<DeviceNode>& entry = (*known)[context];
    if (auto node = entry.lock()) return node;
    auto node = std::make_shared<DeviceNode>();
    node->raw = context;
    learn(*node);
    entry = node;
    return node;
}

std::shared_ptr<DomainNode> detail::shared_domain(const Device& device) {
    auto& node = node_of<DeviceNode>(device);
    const std::lock_guard guard(node.mutex);
    if (node.mutex.mend()) abandon(node.domain_of_ids);
    std::shared_ptr<DomainNode> domain = node.domain_of_ids.lock();
    if (!domain) node.domain_of_ids = domain = share<DomainNode>(ProtectionDomain(device));
    return domain;
}

std::vector<DeviceInfo> devices() {
    std::vector<DeviceInfo> result;
    for (ibv_device* device : DeviceList()) result.push_back(info_of(device));
    return result;
}

std::string to_string(const DeviceEvent& event) { return verbs().ibv_event_type_str(event.type); }

Device Device::open(std::string_view name) {
    const DeviceList list;
    if (name.empty()) return open_default(list);
    std::string known;
    for (ibv_device* device : list) {
        const std::string_view own = verbs().ibv_get_device_name(device);
        if (own == name) return open_device(device);
        known.append(known.empty() ? "" : ", ").append(own);
    }
    fail("Device::open", ENODEV, "there is no device '{}'. {} has: {}", name,
         verbs().is_software() ? "The software NIC" : "The system", known);
}

const DeviceInfo& Device::info() const { return node_of<DeviceNode>(*this).info; }

void Device::query(ibv_device_attr_ex* result, std::size_t size) const {
    const auto& node = node_of<DeviceNode>(*this);
    const verbs_context* extended = verbs_get_ctx_op(node.raw, query_device_ex);
    const int error = extended != nullptr ? extended->query_device_ex(node.raw, nullptr, result, size) : EOPNOTSUPP;
    if (error != EOPNOTSUPP && error != ENOSYS) return check("ibv_query_device_ex", error);
    std::memset(result, 0, size);
    result->orig_attr = node.limits;
}

void Device::query(int number, ibv_port_attr* result, std::size_t size) const {
    const auto& node = node_of<DeviceNode>(*this);
    if (number < 1 || number > node.limits.phys_port_cnt) {
        fail("ibv_query_port", EINVAL, "{} has no port {}. Its ports are numbered from 1 to {}", node.info.name, number,
             node.limits.phys_port_cnt);
    }
    const verbs_context* extended = verbs_get_ctx_op(node.raw, query_port);
    check("ibv_query_port",
          extended != nullptr
              ? extended->query_port(node.raw, number, result, size)
              : (verbs().ibv_query_port)(node.raw, number, reinterpret_cast<_compat_ibv_port_attr*>(result)));
}

std::vector<GidEntry> Device::gids(int number) const {
    std::size_t room = port(number).gid_tbl_len;
    for (int other = 1; other <= node_of<DeviceNode>(*this).limits.phys_port_cnt; ++other) {
        if (other != number) room += port(other).gid_tbl_len;
    }
    std::vector<ibv_gid_entry> table(room);
    const ssize_t count = verbs()._ibv_query_gid_table(raw(), table.data(), room, 0, sizeof(ibv_gid_entry));
    if (count < 0) refused("ibv_query_gid_table", static_cast<int>(-count));
    table.resize(count);

    std::vector<GidEntry> result;
    for (const ibv_gid_entry& entry : table) {
        if (std::cmp_not_equal(entry.port_num, number)) continue;
        result.push_back({std::to_array(entry.gid.raw), static_cast<int>(entry.gid_index),
                          static_cast<ibv_gid_type>(entry.gid_type)});
    }
    return result;
}

int Device::descriptor() const { return node_of<DeviceNode>(*this).raw->async_fd; }

DeviceEvent Device::next_event(Timeout timeout) { return or_timeout("Device::next_event", try_next_event(timeout)); }

std::optional<DeviceEvent> Device::try_next_event(Timeout timeout) {
    const Deadline deadline(timeout);
    make_nonblocking(descriptor());
    do {
        ibv_async_event event{};
        if (verbs().ibv_get_async_event(raw(), &event) == 0) {
            const DeviceEvent copy = copy_of(event);
            verbs().ibv_ack_async_event(&event);
            return copy;
        }
        check_empty("ibv_get_async_event");
    } while (sleep_on({descriptor()}, deadline));
    return std::nullopt;
}

ThreadDomain::ThreadDomain(const Device& device) {
    auto node = std::make_shared<ThreadNode>(share<DeviceNode>(device));
    ibv_td_init_attr attributes{};
    node->own("ibv_alloc_td", ibv_alloc_td(device.raw(), &attributes), ibv_dealloc_td);
    give(*this, node);
}

ProtectionDomain::ProtectionDomain(const Device& device) {
    auto node = std::make_shared<DomainNode>(share<DeviceNode>(device));
    node->own("ibv_alloc_pd", verbs().ibv_alloc_pd(device.raw()), verbs().ibv_dealloc_pd);
    give(*this, node);
}

ProtectionDomain ProtectionDomain::parent(const ProtectionDomain& domain, const ThreadDomain* thread,
                                          std::shared_ptr<QueueAllocator> allocator) {
    auto node = std::make_shared<DomainNode>(node_of<DomainNode>(domain).device);
    ibv_parent_domain_init_attr attributes{.pd = depend<DomainNode>(*node, domain)};
    if (thread != nullptr) attributes.td = depend<ThreadNode>(*node, *thread);
    if (allocator) {
        attributes.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
        attributes.pd_context = allocator.get();
        attributes.alloc = [](ibv_pd*, void* self, std::size_t size, std::size_t alignment, std::uint64_t type) {
            return static_cast<QueueAllocator*>(self)->allocate(size, alignment, type);
        };
        attributes.free = [](ibv_pd*, void* self, void* memory, std::uint64_t type) {
            static_cast<QueueAllocator*>(self)->deallocate(memory, type);
        };
        node->needs.push_back(std::move(allocator));
    }
    node->own("ibv_alloc_parent_domain", ibv_alloc_parent_domain(node->device->raw, &attributes),
              verbs().ibv_dealloc_pd);
    return owner_of<ProtectionDomain>(node);
}

Device ProtectionDomain::device() const { return owner_of<Device>(node_of<DomainNode>(*this).device); }

XrcDomain::XrcDomain(const Device& device, int file) {
    auto node = std::make_shared<XrcDomainNode>(share<DeviceNode>(device));
    if ((node->device->limits.device_cap_flags & IBV_DEVICE_XRC) == 0) {
        fail("ibv_open_xrcd", EOPNOTSUPP, "{} has no XRC", device.info().name);
    }
    ibv_xrcd_init_attr attributes{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, O_CREAT};
    node->own("ibv_open_xrcd", ibv_open_xrcd(device.raw(), &attributes), ibv_close_xrcd);
    give(*this, node);
}

}  // namespace anyverbs
