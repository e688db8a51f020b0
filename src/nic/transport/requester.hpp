// The sending half of a queue pair: takes work from the send queue, hands it to routes, and turns their verdicts into
// completions, retries and errors. A profile chooses which kind a queue pair has.
#pragma once

#include <functional>

#include "nic/protocol/work.hpp"
#include "nic/transport/link.hpp"
#include "nic/transport/worker.hpp"

namespace anyverbs::nic {

class alignas(apart) Requester {
public:
    virtual ~Requester() = default;

    // `response` holds what an accepted request has fetched, or is null if the route has put that in place. A cookie
    // from before a flush, a reset or a destruction is ignored.
    static void settle(const Worker& worker, const Cookie& cookie, Verdict verdict, const std::byte* response) noexcept;
    // The same for `count` whole sends or writes in a row of a requester that keeps order, all accepted, from `first`
    // on.
    static void settle_sends(const Worker& worker, const Cookie& first, std::uint32_t count) noexcept;

    // Whether work completes in the order in which it was posted, and stops at the first that fails.
    [[nodiscard]] virtual bool keeps_order() const noexcept = 0;
    // The queue pair's attributes have changed.
    virtual void configure() noexcept = 0;
    // Does what can be done now, up to a bound, and sees to it that the rest will be.
    virtual void run() noexcept = 0;
    // The fast path for a DC or SRD send. It may decline, having done nothing.
    virtual bool post_addressed_fast(const ibv_send_wr& wr, const Destination& destination) noexcept = 0;

    // In SQD: work that has started is still to finish.
    [[nodiscard]] virtual bool draining() const noexcept = 0;
    // With the position in the send queue at which each was posted.
    virtual void for_each_unfinished(const std::function<void(Work&, std::uint32_t)>& action) const = 0;
    [[nodiscard]] virtual const Work* oldest_unfinished() const noexcept { return nullptr; }
    // False if that stream of a DC initiator is not in error.
    virtual bool reset_stream(std::uint16_t /*stream*/) noexcept { return false; }

    // Starts nothing more, until one of the next two.
    void hold() noexcept { held_ = true; }
    // Both end all outstanding work: one with flushed completions, and one without a trace.
    virtual void flush() noexcept = 0;
    virtual void abandon() noexcept = 0;

    void set_psn(std::uint32_t psn) noexcept { psn_ = psn; }
    [[nodiscard]] std::uint32_t psn() const noexcept { return psn_; }

protected:
    virtual void on_verdict(const Cookie& cookie, Verdict verdict, const std::byte* response) noexcept = 0;

    std::uint32_t psn_ = 0;  // Of the next work.
    bool held_ = false;
};

}  // namespace anyverbs::nic
