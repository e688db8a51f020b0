// The requester of RC, UC, UD, XRC, DC and raw packets. It takes work in order, and hands it to a route segment by
// segment.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/reactor.hpp"
#include "nic/base/timers.hpp"
#include "nic/queues/send_queue.hpp"
#include "nic/transport/link.hpp"
#include "nic/transport/requester.hpp"
#include "nic/transport/vendor.hpp"
#include "nic/transport/worker.hpp"

namespace anyverbs::nic {

class QpContext;

class OrderedRequester final : public Requester, public Sender {
public:
    explicit OrderedRequester(QpContext& owner);

    [[nodiscard]] bool keeps_order() const noexcept override { return true; }
    void run() noexcept override;
    bool find_memory(const Cookie& cookie, std::uint32_t offset, std::uint32_t length, IoVector& iov) noexcept override;

    // Starts a small RC send or write before queueing it, which takes the queueing off its latency. Anything unusual
    // or wrong is declined, with nothing done, and left to SendQueue::append() and run().
    bool post_fast(const ibv_send_wr& wr) noexcept;
    // Its most common case.
    bool post_words(const ibv_send_wr& wr) noexcept;
    bool post_addressed_fast(const ibv_send_wr& wr, const Destination& destination) noexcept override;
    void on_sends_accepted(const Cookie& first, std::uint32_t count) noexcept;

    void configure() noexcept override;
    [[nodiscard]] bool draining() const noexcept override { return done_ != started_; }
    [[nodiscard]] const Work* oldest_unfinished() const noexcept override {
        return done_ != queue_.posted() ? &queue_.at(done_) : nullptr;
    }
    void for_each_unfinished(const std::function<void(Work&, std::uint32_t)>& action) const override {
        for (std::uint32_t index = done_; index != queue_.posted(); ++index) action(queue_.at(index), index);
    }
    bool reset_stream(std::uint16_t stream) noexcept override { return std::erase(failed_streams_, stream) != 0; }
    void flush() noexcept override;
    void abandon() noexcept override;

private:
    void run_queue() noexcept;
    [[nodiscard]] bool may_start(const Work& work) const noexcept;
    bool step(Work& work, std::uint32_t& budget) noexcept;
    [[gnu::noinline]] bool step_local(Work& work, std::uint32_t& budget) noexcept;
    [[gnu::noinline]] void scatter_if_small(Work& work, IoVector& destination) const noexcept;
    [[gnu::noinline]] void hold_response(Work& work, Origin& origin) const noexcept;
    bool is_admitted(Work& work) noexcept;
    [[nodiscard]] Request next_request() const noexcept;
    Route* find_route(const Work& work, Transfer& transfer, ibv_grh& header) noexcept;
    Route* route_to_peer() noexcept;
    [[gnu::noinline]] bool change_keys(Work& work) noexcept;
    void on_verdict(const Cookie& cookie, Verdict verdict, const std::byte* response) noexcept override;
    [[gnu::noinline]] bool place_response(Work& work, const Cookie& cookie, const std::byte* response) const noexcept;
    [[gnu::cold, gnu::noinline]] void on_nak(const Cookie& cookie, Verdict verdict) noexcept;
    [[gnu::cold, gnu::noinline]] void give_up(ibv_wc_status status, std::uint32_t end) noexcept;
    [[gnu::cold, gnu::noinline]] void await_timeout() noexcept;
    [[gnu::cold, gnu::noinline]] void explain_loss(const Work& work, const Request& request) noexcept;
    [[gnu::noinline]] void settle_one_by_one(Cookie cookie, std::uint32_t count) noexcept;
    // These four are in requester_gpu.cpp. They give false if the requester must wait, or has failed.
    [[gnu::noinline]] bool can_reach_gpu(const Work& work) noexcept;
    [[gnu::cold, gnu::noinline]] bool wait_for_gpu() noexcept;
    [[gnu::noinline]] bool finish_when_landed() noexcept;
    bool finish_if_landed() noexcept;
    void on_timer() noexcept;
    void resume() noexcept;
    void pass(const Request& last_segment) noexcept {
        offset_ = 0;
        psn_ = last_segment.next_psn();
        ++next_;
    }
    // As post_fast(), for an RC request that has been queued: one of a chain or a batch, or one that had to wait.
    bool start_fast(Work& work) noexcept;
    // Finishes writes or reads that are queued together with one system call. False if it has finished none.
    [[gnu::noinline]] bool finish_batch(std::uint32_t& budget) noexcept;
    [[nodiscard]] LocalRoute* fast_route_for(const ibv_send_wr& wr) const noexcept;
    bool finish_write(const ShortWork& work, const std::byte* bytes, LocalRoute& route) noexcept;
    bool post_write(const ibv_send_wr& wr, LocalRoute& route) noexcept;
    template <ShortForm form>
    bool post_short(const ibv_send_wr& wr, LocalRoute& route) noexcept;
    template <ShortForm form>
    Work& send_and_queue(const ibv_send_wr& wr, std::uint32_t length, LocalRoute& route,
                         LocalRoute::Staged staged) noexcept;
    template <ShortForm form>
    bool start_short(Work& work, const std::byte* bytes) noexcept;
    template <ShortForm form>
    void send_staged(const ShortWork& work, LocalRoute& route, LocalRoute::Staged staged) noexcept;

    void complete() noexcept;
    std::uint32_t complete_unsignalled(std::uint32_t most) noexcept;
    bool report(Work& work, ibv_wc_status status) noexcept;
    [[gnu::cold]] bool report_error(Work& work, ibv_wc_status status) noexcept;
    [[gnu::cold, gnu::noinline]] bool fail_when_oldest(ibv_wc_status status) noexcept;
    [[gnu::cold, gnu::noinline]] void fail(ibv_wc_status status) noexcept;
    [[nodiscard]] bool is_in_order() const noexcept {
        return next_ - done_ <= started_ - done_ && started_ - done_ <= queue_.posted() - done_;
    }
    bool fail_stream(ibv_wc_status status) noexcept;
    void stop() noexcept;

    enum class Pause : std::uint8_t { none, receiver_not_ready, timeout, landing };

    QpContext& owner_;
    SendQueue& queue_;
    Request pattern_{};      // What all requests of this connection have in common.
    std::uint32_t qpn_ = 0;  // These two are the owner's, for the fast path.
    std::uint32_t epoch_ = 0;
    Worker& worker_;
    RouteCache route_;  // Only for RC on this host.
    bool on_wire_;
    bool is_terse_;  // Its completions are as ConnectX's library gives them.
    WorkSource* rings_ = nullptr;
    std::vector<std::uint16_t> failed_streams_;

    // Positions in the send queue, in this order: done_ <= next_ <= started_ <= posted.
    std::uint32_t done_ = 0;
    std::uint32_t next_ = 0;
    std::uint32_t started_ = 0;
    std::uint32_t offset_ = 0;  // Of the next segment, within the work at next_.
    std::uint32_t unreported_ = 0;

    std::uint32_t in_flight_ = 0;
    std::uint32_t fetches_in_flight_ = 0;
    const Route* route_in_flight_ = nullptr;  // Two routes cannot keep an order between them.
    bool rewinding_ = false;                  // What is in flight follows a refused segment, and will be refused too.
    Pause pause_ = Pause::none;
    std::uint8_t retries_used_ = 0;
    std::uint8_t rnr_retries_used_ = 0;
    Timer timer_;
    // The position of a fetch whose bytes the GpuCopier may land. Nothing starts behind it until it has completed.
    std::optional<std::uint32_t> landing_;
    std::uint64_t landing_ticket_ = 0;

    // For explaining, once each, the two mistakes that no completion reports.
    bool told_of_loss_ = false;
    bool told_of_waiting_ = false;
    std::uint32_t rnr_wait_of_ = 0;
    std::uint64_t rnr_since_ns_ = 0;
};

}  // namespace anyverbs::nic
