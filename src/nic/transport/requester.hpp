// The sending half of a queue pair: takes work from the send queue in order, hands it to a route segment by segment,
// and turns verdicts into completions, retries and errors.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/reactor.hpp"
#include "nic/transport/link.hpp"
#include "nic/transport/send_queue.hpp"

namespace anyverbs::nic {

class QueuePair;
namespace mlx5 {
class QueuePairRings;
}

class Requester final : public Sender {
public:
    Requester(QueuePair& owner, SendQueue& queue);

    void run() noexcept override;
    bool find_memory(const Ticket& ticket, std::uint32_t offset, std::uint32_t length,
                     Pieces& pieces) noexcept override;

    // Starts a small RC send or write before queueing it, which takes the queueing off its latency. Anything unusual
    // or wrong is declined, with nothing done, and left to SendQueue::append() and run().
    bool post_at_once(const ibv_send_wr& wr) noexcept;
    // The same for a DC send.
    bool post_at_once(const ibv_send_wr& wr, const Destination& destination) noexcept;

    // `response` holds what an accepted request has fetched, or is null if the route has put that in place.
    static void settle(const Ticket& ticket, Verdict verdict, const std::byte* response) noexcept;
    // The same for `count` whole sends in a row, all accepted, of which `first` is the first.
    static void settle_sends(const Ticket& first, std::uint32_t count) noexcept;

    // The queue pair's attributes have changed.
    void configure() noexcept;
    void set_psn(std::uint32_t psn) noexcept { psn_ = psn; }
    [[nodiscard]] std::uint32_t psn() const noexcept { return psn_; }
    // In SQD: work that has started is still to finish.
    [[nodiscard]] bool draining() const noexcept { return done_ != started_; }

    [[nodiscard]] const Work* oldest_unfinished() const noexcept {
        return done_ != queue_.posted() ? &queue_.at(done_) : nullptr;
    }
    void for_each_unfinished(const std::function<void(Work&, std::uint32_t)>& action) const {
        for (std::uint32_t index = done_; index != queue_.posted(); ++index) action(queue_.at(index), index);
    }

    // From now on, work also comes from the send ring.
    void use_rings(mlx5::QueuePairRings& rings) noexcept;
    // False if that stream of a DC initiator is not in error.
    bool reset_stream(std::uint16_t stream) noexcept { return std::erase(failed_streams_, stream) != 0; }

    // Both end all outstanding work: one with flushed completions, and one without a trace.
    void flush() noexcept;
    void abandon() noexcept;

private:
    void run_queue() noexcept;
    [[nodiscard]] bool may_start(const Work& work) const noexcept;
    bool step(Work& work, std::uint32_t& budget) noexcept;
    [[gnu::noinline]] bool step_local(Work& work, std::uint32_t& budget) noexcept;
    [[gnu::noinline]] void scatter_if_small(Work& work, Pieces& destination) const noexcept;
    [[gnu::noinline]] void hold_response(Work& work, Origin& origin) const noexcept;
    bool is_admitted(Work& work) noexcept;
    [[nodiscard]] Request next_request() const noexcept;
    Route* route_to_shared_queue(const Work& work) noexcept;
    void on_verdict(const Ticket& ticket, Verdict verdict, const std::byte* response) noexcept;
    [[gnu::noinline]] bool place_response(Work& work, const Ticket& ticket, const std::byte* response) const noexcept;
    [[gnu::cold, gnu::noinline]] void on_refusal(const Ticket& ticket, Verdict verdict) noexcept;
    [[gnu::cold, gnu::noinline]] void give_up(ibv_wc_status status, std::uint32_t end) noexcept;
    [[gnu::cold, gnu::noinline]] void await_timeout() noexcept;
    [[gnu::cold, gnu::noinline]] void explain_loss(const Work& work, const Request& request) noexcept;
    [[gnu::noinline]] void settle_one_by_one(Ticket ticket, std::uint32_t count) noexcept;
    void on_timer() noexcept;
    static Requester* holder_of(const Ticket& ticket) noexcept;
    void resume() noexcept;
    void pass(const Request& last_segment) noexcept {
        offset_ = 0;
        psn_ = last_segment.next_psn();
        ++next_;
    }
    // As post_at_once(), for an RC send that has been queued: one of a chain or a batch, or one that had to wait.
    bool start_at_once(Work& work) noexcept;
    [[gnu::noinline]] bool write_at_once(const ibv_send_wr& wr) noexcept;
    void complete() noexcept;
    std::uint32_t complete_unsignalled(std::uint32_t most) noexcept;
    bool report(Work& work, ibv_wc_status status) noexcept;
    [[gnu::cold, gnu::noinline]] bool fail_when_oldest(ibv_wc_status status) noexcept;
    [[gnu::cold, gnu::noinline]] void fail(ibv_wc_status status) noexcept;
    bool fail_stream(ibv_wc_status status) noexcept;
    void stop() noexcept;

    enum class Pause : std::uint8_t { none, receiver_not_ready, timeout };

    QueuePair& owner_;
    SendQueue& queue_;
    Request pattern_{};          // What all requests of this connection have in common.
    bool local_rc_ = false;      // Allows start_at_once().
    bool connected_rc_ = false;  // These two allow post_at_once().
    bool plain_dc_ = false;
    bool on_wire_ = false;
    mlx5::QueuePairRings* rings_ = nullptr;
    std::vector<std::uint16_t> failed_streams_;

    // Positions in the send queue, in this order: done_ <= next_ <= started_ <= posted.
    std::uint32_t done_ = 0;
    std::uint32_t next_ = 0;
    std::uint32_t started_ = 0;
    std::uint32_t offset_ = 0;  // Of the next segment, within the work at next_.
    std::uint32_t psn_ = 0;     // Of the work at next_.
    std::uint32_t unreported_ = 0;

    std::uint32_t epoch_ = 0;  // Tickets from before a flush or reset have another.
    std::uint32_t in_flight_ = 0;
    std::uint32_t fetches_in_flight_ = 0;
    std::uint32_t node_in_flight_ = 0;  // For XRC and DC, whose requests may go to many processes.
    Route* flow_in_flight_ = nullptr;   // For DC on the wire, where each target has an order of its own.
    bool rewinding_ = false;            // What is in flight follows a refused segment, and will be refused too.
    Pause pause_ = Pause::none;
    std::uint8_t retries_used_ = 0;
    std::uint8_t rnr_retries_used_ = 0;
    Timer timer_;

    // For explaining, once each, the two mistakes that no completion reports.
    bool told_of_loss_ = false;
    bool told_of_waiting_ = false;
    std::uint32_t rnr_wait_of_ = 0;
    std::uint64_t rnr_since_ns_ = 0;
};

}  // namespace anyverbs::nic
