// Completion queues.
#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "nic/objects/completion_channel.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/domains.hpp"
#include "nic/transport/cq_context.hpp"

namespace anyverbs::nic {

// What a completion queue must have checked before it is made.
struct CompletionQueueParts {
    CompletionQueueParts(Context& context, const ibv_cq_init_attr_ex& attributes, EntryFormat wanted);

    std::uint32_t first_capacity;
    EntryFormat format;
    Use<CompletionChannel> channel;
    Use<ProtectionDomain> parent;
};

class CompletionQueue : public Exposed<ibv_cq_ex, CompletionQueue>,
                        public Object,
                        private CompletionQueueParts,
                        public CqContext {
public:
    CompletionQueue(Context& context, const ibv_cq_init_attr_ex& attributes, EntryFormat wanted = {});

    static CompletionQueue& from(const ibv_cq* cq) noexcept { return from(reinterpret_cast<const ibv_cq_ex*>(cq)); }
    using CqContext::core;
    using Exposed::from;

    [[nodiscard]] ibv_cq* verbs() noexcept { return ibv_cq_ex_to_cq(&handle); }
    [[nodiscard]] std::uint32_t entry_size() const noexcept { return format.size; }
    [[nodiscard]] std::uint32_t places() const noexcept { return mask_ + 1; }

    // Without any lock.
    void resize(int entries);
    // With all workers. The program may arm it behind our back from now on.
    void export_ring();
    // Before that, for a ring that the library never polls: it needs no spare place, and its events no channel.
    void leave_to_program(std::uint32_t entries) noexcept;
    void ignore_overrun() noexcept { ignore_overrun_ = true; }
    // With its worker. For an event that may have been asked for. None is added to one that waits to be read.
    void raise_doubtful_event() noexcept;
    [[nodiscard]] bool has_channel() const noexcept { return static_cast<bool>(channel); }

    std::unique_ptr<CompletionSink> ring;  // Made early if the program supplies its memory.

    // For the extended interface, which reads one completion field by field between start_poll and end_poll.
    locks::BiasedLock reading;
    bool is_single_threaded = false;
    Completion current{};
    VendorTable<CompletionQueue, 6> vendor{{}, this};

private:
    bool raise_completion_event() noexcept override;
    void on_armed(bool armed) noexcept override;
    void on_overrun(std::string_view cause) noexcept override;
    void after_fork_child() noexcept override;
    void attach() override;
    void detach() noexcept override;
    [[nodiscard]] std::uint64_t bytes_to_lock() const noexcept override { return pinned_for(capacity_); }
    [[nodiscard]] std::uint64_t pinned_for(std::uint32_t capacity) const noexcept;
    [[nodiscard]] std::unique_ptr<CompletionSink> place_ring(std::uint32_t capacity) const;

    friend class CompletionChannel;

    PayloadHolder holding_payloads_{*this};
    std::atomic<std::uint32_t> unread_events_{0};
};

}  // namespace anyverbs::nic
