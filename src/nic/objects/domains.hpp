// Protection, parent, thread and XRC domains.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>

#include "nic/base/system.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/object.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic {

// A promise that one thread at a time uses some queues. They get a worker of their own, if one is to be had.
class ThreadDomain : public Exposed<ibv_td, ThreadDomain>, public Object {
public:
    ThreadDomain(Context& context, const ibv_td_init_attr& attributes);
};

class ProtectionDomain : public Exposed<ibv_pd, ProtectionDomain>, public Object {
public:
    explicit ProtectionDomain(Context& context);
    // A parent domain: the same protection as another, with the program's allocator.
    ProtectionDomain(Context& context, const ibv_parent_domain_init_attr& attributes);

    [[nodiscard]] std::uint32_t number() const noexcept { return number_; }
    [[nodiscard]] bool has_thread_domain() const noexcept { return static_cast<bool>(thread_domain_); }
    // Null if it has none. A device with rings of its own uses it only for those.
    [[nodiscard]] const QueueAllocator* allocator() const noexcept {
        return allocator_.allocate != nullptr ? &allocator_ : nullptr;
    }
    [[nodiscard]] const QueueAllocator* queue_allocator() const noexcept;

    [[nodiscard]] const KnownSenders& known_senders() const noexcept {
        return protection_ ? protection_->known_senders() : known_senders_;
    }
    // Under the control lock.
    void count_address(const Path& path, int change);

private:
    void attach() override;
    void detach() noexcept override;

    std::uint32_t number_ = 0;
    Use<ProtectionDomain> protection_;
    Use<ThreadDomain> thread_domain_;
    QueueAllocator allocator_{&handle};
    KnownSenders known_senders_;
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
