// Devices, and the domains that group their objects.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "anyverbs/base/error.hpp"
#include "anyverbs/base/types.hpp"

namespace anyverbs {

using Gid = std::array<std::uint8_t, 16>;

struct DeviceInfo {
    std::string name;
    std::uint64_t guid = 0;  // In host order.
    int index = -1;          // The kernel's stable number for it, or -1.
    ibv_node_type node_type = IBV_NODE_UNKNOWN;
    ibv_transport_type transport_type = IBV_TRANSPORT_UNKNOWN;
    bool software = false;  // Whether it is the software NIC.
};

std::vector<DeviceInfo> devices();

struct GidEntry {
    Gid gid{};
    int index = 0;
    ibv_gid_type type = IBV_GID_TYPE_IB;
};

// An asynchronous event. It is a copy, and has been acknowledged.
struct DeviceEvent {
    ibv_event_type type{};
    const void* object = nullptr;  // The raw() of the queue that it is about, to compare with; or null.
    int port = 0;                  // The port that it is about, or 0.
};

std::string to_string(const DeviceEvent& event);

// An open RDMA card, or a device of the software NIC.
class Device : public Owner<ibv_context> {
public:
    // With no name: the device of the demanded profile, or else the first whose port 1 is active, or else the first.
    static Device open(std::string_view name = {});

    [[nodiscard]] const DeviceInfo& info() const;
    [[nodiscard]] ibv_device_attr_ex attributes() const {
        ibv_device_attr_ex result{};
        query(&result, sizeof result);
        return result;
    }
    [[nodiscard]] ibv_port_attr port(int number = 1) const {
        ibv_port_attr result{};
        query(number, &result, sizeof result);
        return result;
    }
    // The entries in use.
    [[nodiscard]] std::vector<GidEntry> gids(int port = 1) const;

    DeviceEvent next_event(Timeout timeout = forever);
    std::optional<DeviceEvent> try_next_event(Timeout timeout = no_wait);
    // Readable while an event waits.
    [[nodiscard]] int descriptor() const;

private:
    // These structs grow with rdma-core, and the caller's headers may not be the library's.
    void query(ibv_device_attr_ex* result, std::size_t size) const;
    void query(int number, ibv_port_attr* result, std::size_t size) const;
};

// A promise that the queues made under it are used by one thread at a time, so that they need no locks.
class ThreadDomain : public Owner<ibv_td> {
public:
    ThreadDomain() = default;
    explicit ThreadDomain(const Device& device);
};

// Supplies the memory of queues and doorbell records, as ibv_alloc_parent_domain(3) describes.
class QueueAllocator {
public:
    virtual ~QueueAllocator() = default;
    // Zeroed memory; null to fail the creation; or IBV_ALLOCATOR_USE_DEFAULT.
    virtual void* allocate(std::size_t size, std::size_t alignment, std::uint64_t resource_type) noexcept = 0;
    virtual void deallocate(void* memory, std::uint64_t resource_type) noexcept = 0;
};

// Groups memory regions with the queue pairs that may use them.
class ProtectionDomain : public Owner<ibv_pd> {
public:
    ProtectionDomain() = default;
    explicit ProtectionDomain(const Device& device);

    // A parent domain: the same protection as `domain`, with a thread domain, an allocator or both.
    static ProtectionDomain parent(const ProtectionDomain& domain, const ThreadDomain* thread,
                                   std::shared_ptr<QueueAllocator> allocator = nullptr);

    // Another owner of its device.
    [[nodiscard]] Device device() const;
};

class XrcDomain : public Owner<ibv_xrcd> {
public:
    XrcDomain() = default;
    // Processes that pass descriptors of one file share the domain.
    explicit XrcDomain(const Device& device, int file = -1);
};

}  // namespace anyverbs
