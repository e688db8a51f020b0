// What librdmacm keeps for the whole process: the manager, the event channels, and a context on each device.
#pragma once

#include <rdma/rdma_cma.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "abi/rdmacm/ledger.hpp"
#include "nic/assembly/nic.hpp"
#include "nic/cm/event_channel.hpp"
#include "nic/cm/manager.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/domains.hpp"

namespace anyverbs::abi::rdmacm {

struct EventChannel : rdma_event_channel {
    EventChannel() : rdma_event_channel{} { fd = events.fd(); }
    nic::cm::EventChannel events;
};

// Call all of this without the control lock.
class Library {
public:
    // Made on first use and never destroyed, like the NIC.
    static Library& obtain();
    static inline std::atomic<bool> exists{false};

    // A synchronous id's channel is not the program's.
    rdma_event_channel* create_channel(bool is_programs);
    // A thread that is waiting on the channel keeps it alive, as it would keep the kernel's file.
    std::shared_ptr<EventChannel> find_channel(rdma_event_channel* channel);
    void destroy_channel(rdma_event_channel* channel);

    // Each is made when first asked for, and stays for good.
    [[nodiscard]] std::size_t device_count() const noexcept { return devices_.size(); }
    ibv_context* context(std::size_t device);
    ibv_xrcd* default_xrcd(std::size_t device);

    // As in librdmacm, the default protection domain ends with a device's last id, unless a list of devices is held.
    ibv_pd* attach_id(std::size_t device);
    void detach_id(std::size_t device) noexcept;
    void count_listed(const ibv_context* context, int change) noexcept;

    nic::Worker& lock;  // The control lock.
    nic::cm::Manager& manager;
    Ledger ledger;

private:
    // A handle points inside its object, which a leak checker would take to be lost.
    struct OpenDevice {
        nic::Context* context = nullptr;
        nic::ProtectionDomain* pd = nullptr;
        nic::XrcDomain* xrcd = nullptr;
        int users = 0;
    };

    explicit Library(nic::Nic& own);
    void after_fork_child() noexcept;

    std::mutex opening_;  // Guards `devices_`. Taken before the core's locks.
    std::vector<OpenDevice> devices_;
};

// Passes on the failure of a verbs call, which has explained itself.
void check_verb(int result, const char* verb);
template <class T>
T* check_verb(T* result, const char* verb) {
    if (result == nullptr) check_verb(errno != 0 ? errno : EIO, verb);
    return result;
}

}  // namespace anyverbs::abi::rdmacm
