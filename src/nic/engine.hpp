// The software NIC of this process. All its devices share one engine, one lock and one thread.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "nic/base/biased_lock.hpp"
#include "nic/base/intrusive_list.hpp"
#include "nic/base/reactor.hpp"
#include "nic/device.hpp"
#include "nic/efa/host_numbers.hpp"
#include "nic/inspect/counters.hpp"
#include "nic/inspect/locked_memory.hpp"
#include "nic/memory/key_table.hpp"
#include "nic/memory/pins.hpp"
#include "nic/memory/shareable.hpp"
#include "nic/mlx5/doorbells.hpp"
#include "nic/nic_thread.hpp"
#include "nic/number_table.hpp"
#include "nic/objects/object.hpp"
#include "nic/transport/link.hpp"
#include "nic/transport/multicast.hpp"
#include "nic/transport/wire.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic {

struct ListedQueue;
class Context;
class Inspector;
class QueuePair;
class SharedReceiveQueue;
class Status;

class Engine {
public:
    // Makes the engine on first use; it is never destroyed, since threads may outlive exit(). Refuses bad settings.
    static Engine& obtain();
    // Changes the default devices. False if it is too late.
    static bool offer_all_profiles() noexcept;

    Context& open(Device& device);
    // Destroys what the program left in the context. Closing the last one stops the link and the thread.
    void close(Context& context);
    // Refuses while anything is on the present one. No other thread may be making such a thing.
    void join_fabric(std::string_view name);

    // For the end of the process, which may have interrupted this very thread inside the lock. Then it does nothing.
    void with_lock_at_exit(const std::function<void()>& action) noexcept;

    // Guards everything below it, and every verbs object.
    BiasedLock lock;

    // What start() calls for --net. A simulation may replace it.
    std::function<SeatedWire(Engine&)> open_wire = make_wire;

    // Joins the fabric and starts the NIC thread, unless they are running. Some context must be open.
    void start();
    // One bounded round of whatever is waiting. False if nothing was.
    bool progress(Look look = Look::thorough) noexcept;
    // Takes in what has already happened, before a control call changes what it would mean.
    void catch_up() noexcept;
    // Returns once no peer can still be acting on a record that has been closed.
    void revoke(const Revoked& revoked) noexcept {
        if (link) link->revoke(revoked);
    }

    // Returns once nothing that the queue pair has sent can still take effect.
    void recall(std::uint32_t qpn) noexcept {
        if (link) link->recall(qpn);
    }

    // Drops the lock, for the NIC thread to hear from peers, until `done` says so or two seconds have passed.
    void wait_until(const std::function<bool()>& done);

    // The index of a queue pair number that is not in use. Refuses if there is none that the device could have.
    std::uint32_t free_queue_pair_index(const Device& device);

    // The way to a queue pair at the end of a path, or null if there is none.
    Route* route_to(const QueuePair& from, const Path& path, std::uint32_t qpn) const noexcept {
        return rarely(path.destination == wire_port) ? wire->route(from, path, qpn) : link->route_to(qpn);
    }

    // Null if this process has no such queue.
    [[nodiscard]] QueuePair* find_queue_pair(std::uint32_t number) const noexcept {
        return rarely(node_of(number) != node) ? nullptr : queue_pairs[index_of(number)];
    }
    [[nodiscard]] SharedReceiveQueue* find_shared_queue(std::uint32_t number) const noexcept {
        return node_of(number) == node ? shared_queues[index_of(number)] : nullptr;
    }

    std::unique_ptr<Link> link;       // Null until start().
    std::unique_ptr<Wire> wire;       // The same, and always without --net.
    std::uint32_t node = node_count;  // No number matches until start().
#ifdef ANYVERBS_WITHOUT_HOOKS         // For the benchmark of what they cost.
    static constexpr Inspector* inspector = nullptr;
#else
    Inspector* inspector = nullptr;  // Null until something asks for it, and then never destroyed.
#endif
    IntrusiveList<Sender> runnable;
    IntrusiveList<ListedQueue> unannounced;  // Empty whenever the lock is free.
    KeyTable keys;
    NumberTable<QueuePair> queue_pairs;
    NumberTable<SharedReceiveQueue> shared_queues;
    Counters counters;
    NicThread thread{*this};
    Reactor reactor;
    mlx5::Doorbells doorbells;
    MulticastGroups groups;
    efa::HostNumbers hosts;
    SharedFiles shared_files;
    std::unordered_multimap<std::uint32_t, QueuePair*> opened_queue_pairs;  // Handles from ibv_open_qp.
    std::array<std::uint32_t, object_kinds> object_counts{};
    LockedMemory locked_memory;
    Pins pins;
    IntrusiveList<ListedQueue> queues_with_payloads;  // Those of mlx5, whose entries may hold one.
    std::uint64_t queue_pairs_made = 0;
    std::uint64_t device_memory_used = 0;
    std::uint32_t connection_ids = 0;
    std::uint32_t reserved_numbers = 0;

    settings::Settings settings;  // Only the fabric ever changes.
    std::vector<Device> devices;

    [[nodiscard]] const IntrusiveList<Context>& contexts() const noexcept { return contexts_; }
    // Inherited ones and further handles on XRC targets too.
    void for_each_queue_pair(const std::function<void(QueuePair&)>& action) const;

    // A number that this process has not used before, and that is never zero.
    std::uint32_t next_serial() noexcept { return ++serial_ != 0 ? serial_ : ++serial_; }

private:
    explicit Engine(settings::Settings chosen);
    ~Engine();
    [[gnu::noinline]] void announce_completions() noexcept;
    [[gnu::noinline]] bool run_requesters() noexcept;
    void stop() noexcept;
    void report_counters() noexcept;
    void leave_parent() noexcept;
    void finish_at_exit() noexcept;

    std::mutex lifecycle_;  // Taken before `lock`. Keeps an open from meeting a half-stopped engine.
    IntrusiveList<Context> contexts_;
    std::unique_ptr<Status> status_;
    std::uint32_t serial_ = 0;
};

extern Engine* the_engine;

// For code that holds a verbs object, which proves that the engine exists.
inline Engine& engine() noexcept { return *the_engine; }

}  // namespace anyverbs::nic
