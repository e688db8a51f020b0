// All the objects of a process, and what they use up. Needs the control lock.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <numeric>
#include <unordered_map>

#include "nic/memory/locked_memory.hpp"
#include "nic/objects/object.hpp"
#include "nic/objects/object_hooks.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic {

class Context;
class QueuePair;

// The place on the registry's list of a completion queue whose entries may hold a payload.
struct PayloadHolder : ListLink<PayloadHolder> {
    explicit PayloadHolder(CompletionBuffer& of) noexcept : queue(of) {}
    CompletionBuffer& queue;
};

class Registry {
public:
    explicit Registry(Core& its_core) noexcept : core(its_core) {}

    // Without the lock. Null while nothing is being inspected.
    [[nodiscard]] ObjectHooks* hooks() const noexcept { return static_cast<ObjectHooks*>(core.hooks()); }
    // As Core::set_hooks().
    void set_hooks(ObjectHooks& hooks) noexcept;

    // A number of 24 bits for an object that others name. The core numbers queue pairs and shared receive queues.
    std::uint32_t take_number(Object& object);
    void release_number(std::uint32_t number) noexcept { numbered_.erase(number); }
    // Null if no object has it.
    [[nodiscard]] Object* find(std::uint32_t number) const noexcept;

    void for_each(ObjectKind kind, const std::function<void(Object&)>& action) const;
    // Inherited ones and further handles on XRC targets too.
    void for_each_queue_pair(const std::function<void(QueuePair&)>& action) const;
    // An event of the port or the device.
    void raise_on_contexts(const Device& device, ibv_event_type event) const noexcept;
    std::uint32_t& count_of(ObjectKind kind, const Device& device) noexcept {
        return counts_[static_cast<std::size_t>(kind)][device.index()];
    }
    [[nodiscard]] std::uint32_t count_of(ObjectKind kind) const noexcept {
        const auto& counts = counts_[static_cast<std::size_t>(kind)];
        return std::reduce(counts.begin(), counts.end());
    }

    Core& core;
    IntrusiveList<Context> contexts;
    LockedMemory locked_memory;
    Pins pins;
    IntrusiveList<PayloadHolder> payload_holders;
    std::uint64_t queue_pairs_made = 0;
    std::uint64_t device_memory_used = 0;
    std::uint32_t reserved_numbers = 0;

private:
    std::array<std::array<std::uint32_t, settings::max_nics>, object_kinds> counts_{};
    std::unordered_map<std::uint32_t, Object*> numbered_;
    std::uint32_t last_number_ = 0;
};

}  // namespace anyverbs::nic
