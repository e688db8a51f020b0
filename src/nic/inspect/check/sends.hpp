// Work in send queues, from its post until the program polls its completion.
//
// A program may learn from a reply that its buffer has been read, and we cannot always see that. So work is watched for
// a moment before it starts, as hardware takes a moment too: what changes in that time has changed too early for sure.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>

#include "nic/base/fifo.hpp"
#include "nic/base/intrusive_list.hpp"
#include "nic/inspect/check/fences.hpp"
#include "nic/inspect/check/landings.hpp"
#include "nic/inspect/check/regions.hpp"
#include "nic/protocol/work.hpp"
#include "nic/queues/completion.hpp"

namespace anyverbs::nic {
class QueuePair;
}

namespace anyverbs::nic::check {

class Sends {
public:
    explicit Sends(Checker& checker) noexcept : checker_(checker) {}

    void on_posted(QueuePair& owner, std::uint32_t first);
    // False while it is being watched.
    bool may_start(QueuePair& owner, Work& work, std::uint32_t position, bool alone) noexcept;
    // For all that has been posted so far. It is the program that asks, or else a timer.
    void stop_watching(bool by_program) noexcept;
    void on_verdict(const QueuePair& owner, const Work& work, std::uint32_t position, Verdict verdict) noexcept;
    void on_arrival() noexcept { ++arrivals_; }
    void on_polled(const Completion& completion) noexcept;
    // Its queues have been emptied.
    void forget(const QueuePair& owner) noexcept;
    void on_loss(const Loss& loss);

private:
    struct Posted {
        std::uint64_t wr_id;
        const Stack* stack;
        std::uint64_t turn;        // In which it was posted.
        std::uint64_t arrivals;    // As arrivals_at() gave them when it started. Until then, for a fetch, the
                                   // position of its queue pair's responder at the post.
        std::uint64_t unmappings;  // Their count at that time.
        std::uint32_t position;
        std::optional<std::uint64_t> digest;
        std::uint32_t first_claim;  // Counted over all of its queue.
        std::uint8_t claims;
        bool needs_fence;  // It sends what an earlier fetch is to bring. That is in Queue::sources.
        bool signalled;
        bool watched;
        bool started = false;
        bool was_refused = false;
        bool polled = false;
    };
    // It is listed from a post until a loss finds that it has nothing unfinished.
    struct Queue : ListLink<Queue> {
        QueuePair* owner;
        std::uint32_t* owed;  // The signalled work of all that use its completion queue.
        Fifo<Posted> posted;
        std::uint32_t fetches = 0;  // A position: no work from there on changes local memory.
        std::uint32_t fenced = 0;   // A position: the work before it has ended when what is posted now starts.
        Fifo<Landings::Claim> claims;
        std::uint32_t claims_ended = 0;
        Fences fences;
        std::unordered_map<std::uint32_t, Fences::Fetch> sources;  // By the position of the work that needs a fence.
        bool peer_compared = false;
        bool depth_compared = false;
    };

    Queue* find(const QueuePair& owner) noexcept;
    static Posted* find(Queue& queue, std::uint32_t position) noexcept;
    // It changes with whatever may be an answer to the owner.
    [[nodiscard]] std::uint64_t arrivals_at(const QueuePair& owner) const noexcept;
    void compare_with_peer(Queue& queue, const Work& work, const Stack* posted, bool alone) noexcept;
    void claim_buffers(Queue& queue, Work& work, Posted& posted);
    void check_claims(Queue& queue, const Work& work, const Posted& posted) noexcept;
    void drop_oldest(Queue& queue) noexcept;
    void retire(Queue& queue, Posted& posted, bool succeeded) noexcept;
    [[gnu::cold, gnu::noinline]] void report_change(Severity severity, Queue& queue, Work& work, const Posted& posted,
                                                    const char* when) noexcept;
    [[gnu::cold, gnu::noinline]] void report_unfenced(Severity severity, Queue& queue, const Work& work,
                                                      const Posted& posted) noexcept;

    Checker& checker_;
    std::unordered_map<const QueuePair*, Queue> queues_;
    IntrusiveList<Queue> working_;
    std::uint64_t unmappings_ = 0;
    Queue* recent_ = nullptr;
    std::uint64_t turn_ = 0;
    std::uint64_t arrivals_ = 0;  // Messages that have taken a receive.

    // A program that posts and then watches its memory would wait for the timer each time, so it is watched more and
    // more rarely.
    bool any_watched_ = false;
    std::uint32_t timeouts_ = 0;
    std::uint32_t unwatched_ = 0;
};

}  // namespace anyverbs::nic::check
