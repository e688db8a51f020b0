// Protection, parent, thread and XRC domains.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>

#include "nic/base/system.hpp"
#include "nic/device.hpp"
#include "nic/objects/object.hpp"

namespace anyverbs::nic {

// A promise that one thread at a time uses some queues. The engine's lock already costs such a thread nothing.
class ThreadDomain : public Exposed<ibv_td, ThreadDomain>, public Object {
public:
    ThreadDomain(Context& context, const ibv_td_init_attr& attributes);
};

class ProtectionDomain : public Exposed<ibv_pd, ProtectionDomain>, public Object {
public:
    explicit ProtectionDomain(Context& context);
    // A parent domain: the same protection as another, with the program's allocator.
    ProtectionDomain(Context& context, const ibv_parent_domain_init_attr& attributes);

    [[nodiscard]] std::uint32_t number() const noexcept { return handle.handle; }
    [[nodiscard]] bool has_allocator() const noexcept { return allocate_ != nullptr; }

    // For EFA, where a queue pair knows the senders that its domain has an address handle for.
    void count_address(PortId port, int change) noexcept;
    [[nodiscard]] std::uint8_t known_ports() const noexcept;
    void count_host(const ibv_gid& host, int change);
    [[nodiscard]] bool knows_host(const ibv_gid& host) const noexcept;

private:
    friend class QueueMemory;
    void attach() override;

    Use<ProtectionDomain> protection_;
    Use<ThreadDomain> thread_domain_;
    decltype(ibv_parent_domain_init_attr::alloc) allocate_ = nullptr;
    decltype(ibv_parent_domain_init_attr::free) free_ = nullptr;
    void* allocator_context_ = nullptr;
    std::array<std::uint32_t, settings::max_nics> addresses_{};
    std::map<GidKey, std::uint32_t> hosts_;
};

// The ring of a queue, from the domain's allocator if it has one. It is not cleared.
class QueueMemory {
public:
    // The allocator's resource_type, numbered as mlx5 numbers them.
    enum class Purpose : std::uint8_t {
        queue_pair = 1,
        doorbell_record = 3,
        shared_receive_queue = 4,
        completion_queue = 5
    };

    // In our own format. An mlx5 device keeps those to itself, and takes only the next kind from the allocator.
    QueueMemory(ProtectionDomain* domain, Purpose purpose, std::size_t size);
    // In ConnectX's format.
    QueueMemory(ProtectionDomain* domain, Purpose purpose, std::size_t size, std::size_t alignment);
    QueueMemory(const QueueMemory&) = delete;
    QueueMemory& operator=(const QueueMemory&) = delete;
    ~QueueMemory();

    // Whether the program chooses where such a ring lies, with an allocator or a variable. If not, it can be made late.
    static bool is_placed(const ProtectionDomain* domain, Purpose purpose) noexcept;

    void swap(QueueMemory& other) noexcept;
    [[nodiscard]] std::byte* data() const noexcept { return static_cast<std::byte*>(data_); }

private:
    void allocate(ProtectionDomain* domain, std::size_t size, std::size_t alignment);

    void* data_ = nullptr;
    ProtectionDomain* lender_ = nullptr;
    std::size_t huge_length_ = 0;  // Zero unless it is on huge pages.
    std::uint64_t purpose_;
};

// Processes that open it with the same file are in the same domain.
class XrcDomain : public Exposed<ibv_xrcd, XrcDomain>, public Object {
public:
    XrcDomain(Context& context, const ibv_xrcd_init_attr& attributes);

    [[nodiscard]] std::uint64_t identity() const noexcept { return identity_; }

private:
    std::uint64_t identity_ = 0;
    Descriptor file_;
    Descriptor presence_;
};

}  // namespace anyverbs::nic
