// A completion queue as the transport has it: polling it makes progress, and arming it asks for an event.
#pragma once

#include <cstdint>
#include <utility>

#include "nic/queues/completion.hpp"
#include "nic/queues/completion_buffer.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic {

class CqContext : public CompletionBuffer, public WorkerUser, public ListLink<CqContext> {
public:
    // These take the worker's lock themselves. Polls give a count, or a negative errno.
    int poll(int wanted, ibv_wc* results) noexcept;
    int poll_one(Completion& result) noexcept;
    // The program has finished with what poll_one() gave it. Only one thread at a time may call those two.
    void leave_polled() noexcept {
        if (std::exchange(holds_polled_, false)) lock_and_release_polled();
    }
    void arm(bool solicited_only) noexcept;

    // Writes new completions to an exported ring, and raises any event that they call for.
    void show() noexcept;
    // With all workers. From now on, completions are also written to the ring, which is empty.
    void use_ring(CompletionSink& ring);
    // For a program that arms through the ring. It gives the bits in `mask` of the first index that it has not seen.
    void arm_through_ring(std::uint32_t first_unseen, std::uint32_t mask, bool solicited_only) noexcept;
    // For an exported queue. False unless the completion with that index of 24 bits has been written. The sender is
    // then made runnable at the next one.
    bool has_reached(std::uint32_t index, Sender& sender) noexcept;
    // From now on, polling it does the work of any doorbell that has been rung.
    void serve_doorbells() noexcept { serves_doorbells_ = true; }

protected:
    CqContext(Core& core, const Caps& caps, const QueueAllocator* allocator, std::uint32_t capacity,
              std::uint32_t payload_room, bool has_events);
    ~CqContext() override = default;

    // False if there is no memory for it.
    virtual bool raise_completion_event() noexcept = 0;
    virtual void on_armed(bool armed) noexcept = 0;
    void disarm() noexcept;
    void stop_using_ring() noexcept;

    bool has_events_;

private:
    template <class Take>
    int poll_with(std::uint32_t wanted, Take take) noexcept;
    [[gnu::noinline]] Worker* lock_for_poll() noexcept;
    [[gnu::noinline]] void lock_and_release_polled() noexcept;
    bool fill(Worker& own, std::uint32_t wanted) noexcept;
    [[gnu::cold, gnu::noinline]] int drop_orphan(Worker& own) noexcept;
    [[gnu::cold, gnu::noinline]] void give_failure(const ibv_wc& failure, ibv_wc& result) const noexcept;
    [[gnu::noinline]] std::uint32_t inspect(std::uint32_t ready) noexcept;
    [[gnu::noinline]] void announce(bool solicited) noexcept final;
    void on_moved(Worker& from) noexcept final;
    void arm_from(std::uint32_t first_unheard, bool solicited_only) noexcept;
    [[gnu::noinline]] void notify(bool urgent) noexcept;

    void wake_waiters() noexcept;

    const Caps& caps_;
    bool holds_polled_ = false;
    bool serves_doorbells_ = false;
    bool has_urgent_news_ = false;
    std::uint32_t shown_end_ = 0;  // The tail of the exported ring.
    IntrusiveList<Sender> waiters_;
};

}  // namespace anyverbs::nic
