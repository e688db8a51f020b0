// What all the workers and devices of a software NIC have in common.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "nic/base/reactor.hpp"
#include "nic/memory/gpu_copier.hpp"
#include "nic/memory/key_table.hpp"
#include "nic/memory/shareable.hpp"
#include "nic/protocol/device.hpp"
#include "nic/protocol/directory.hpp"
#include "nic/transport/counters.hpp"
#include "nic/transport/doorbells.hpp"
#include "nic/transport/fabric.hpp"
#include "nic/transport/hooks.hpp"
#include "nic/transport/host_numbers.hpp"
#include "nic/transport/link.hpp"
#include "nic/transport/multicast.hpp"
#include "nic/transport/proxy_log.hpp"
#include "nic/transport/queue_table.hpp"
#include "nic/transport/shared_topology.hpp"
#include "nic/transport/unlanded.hpp"
#include "nic/transport/worker.hpp"
#include "nic/transport/workers.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic {

// What the core asks of whoever has put it together.
class Host {
public:
    // Under the control lock. Joins the fabric and starts the NIC thread, unless they are running.
    virtual void start() = 0;
    // Gives a new worker its links.
    virtual void connect(Worker& worker) = 0;
    // Without a lock. Starts, and gives the first worker its `frames`, unless it has them.
    virtual void join_ethernet() = 0;
    // Under the control lock. Carries out any munmap of registered memory that has had to wait.
    virtual void finish_unmappings() noexcept = 0;
    // Without a lock. Sees to it that the calling thread, if it never sleeps, cannot starve the NIC thread.
    virtual void keep_thread_running() noexcept = 0;
    // Without a lock. Brings the ports up to date with their interface and the fabric's fault rules.
    virtual void follow_interface() noexcept = 0;
    // Without a lock. Puts the fabric's fault rules into force, as they are now.
    virtual void follow_topology() noexcept = 0;
    // Without a lock. Refuses unless the next hop to another host answers. Gives the hop limit of the route.
    virtual std::uint8_t reach(const settings::Interface& interface, const ibv_gid& host) = 0;

protected:
    ~Host() = default;
};

class Core final : private KeyPublisher {
public:
    Core(Host& its_host, settings::Settings chosen);
    virtual ~Core() = default;

    [[nodiscard]] bool is_started() const noexcept { return fabric != nullptr; }
    // Without a lock. Null while nothing is being inspected.
    [[nodiscard]] Hooks* hooks() const noexcept { return hooks_; }
    // For a thread that has taken the control lock through an Exclusive, and holds nothing else.
    void set_hooks(Hooks& hooks) noexcept;

    // Without a lock. Returns once no peer is still acting on what has been closed.
    void await_revocation(const Revoked& revoked) const noexcept;
    // Under the control lock. Closes the key to peers, ahead of await_revocation().
    Revoked unpublish(const KeyRecord& record) const noexcept;
    // Without a lock. Calls `done` with all workers, until it says so or two seconds have passed.
    void wait_until(const std::function<bool()>& done);
    // Without a lock.
    void meet_multicast_peers();
    // Without a lock, or with all. A card hears a doorbell before any later command, or the end of the process.
    void hear_doorbells() noexcept;

    // A number that this process has not used before, and that is never zero.
    std::uint32_t next_serial() noexcept;

    Host& host;
    settings::Settings settings;  // Only the fabric ever changes.
    const std::uint16_t first_lid = first_lid_of(settings.host);
    std::vector<Device> devices;
    KeyTable keys;
    QueueTable queues;
    Fabric* fabric = nullptr;  // Null until the host has started.
    Reactor reactor;
    CounterMemory counters;
    WorkerRecord unshared_record{};  // Of workers that have no directory.
    // It serves no queue pair. Its lock is the control lock, which guards the reactor, the objects and the connection
    // manager.
    Worker control{*this, max_workers};
    Workers workers{*this};
    SharedTopology topology{settings, reactor, control.timers};
    SharedFiles shared_files;
    GpuCopier gpu;
    Unlanded unlanded;
    // The first worker serves these three.
    Doorbells doorbells;
    MulticastGroups groups{*this};
    HostNumbers hosts;

private:
    void publish(const KeyRecord& record) noexcept override;
    void withdraw(const KeyRecord& record) noexcept override;

    std::atomic<Hooks*> hooks_{nullptr};
    alignas(apart) std::atomic<std::uint32_t> serial_{0};
};

}  // namespace anyverbs::nic
