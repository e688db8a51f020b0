// A receive queue that many queue pairs draw from, or that XRC requests name.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <unordered_map>

#include "nic/mlx5/work_rings.hpp"
#include "nic/objects/completion_queue.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/object.hpp"
#include "nic/transport/receive_queue.hpp"
#include "nic/transport/responder_record.hpp"

namespace anyverbs::nic {

class SharedReceiveQueue : public Exposed<ibv_srq, SharedReceiveQueue>, public Object {
public:
    SharedReceiveQueue(Context& context, const ibv_srq_init_attr_ex& attributes);

    [[nodiscard]] std::uint32_t number() const noexcept { return handle.handle; }
    [[nodiscard]] std::uint32_t domain() const noexcept { return domain_->number(); }
    // Null unless it is for XRC.
    [[nodiscard]] CompletionQueue* completions() const noexcept { return completions_.get(); }
    [[nodiscard]] ReceiveQueue& receives() noexcept { return receives_; }
    [[nodiscard]] std::uint32_t depth_wanted() const noexcept { return depth_wanted_; }

    // These four take the engine's lock themselves. The first returns 0 or an errno.
    int post(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept;
    void export_to(mlx5dv_srq& description);
    void modify(const ibv_srq_attr& attributes, int mask);
    [[nodiscard]] ibv_srq_attr query() const noexcept;

    // The receive that an unfinished message through this XRC target, or from this DC initiator, has taken, or
    // no_receive.
    std::uint32_t& held_through(std::uint32_t qpn, std::uint32_t attempt = 0) {
        Held& held = held_[qpn];
        held.attempt = attempt;
        return held.receive;
    }
    std::uint32_t release_held(std::uint32_t qpn) noexcept {
        const auto entry = held_.extract(qpn);
        return entry ? entry.mapped().receive : no_receive;
    }
    // Takes back those whose target or initiator has failed, gone or given the message up. Its process cannot tell us.
    void reclaim_abandoned() noexcept;

    // After a message has taken a receive.
    void check_limit() noexcept {
        if (rarely(limit_ != 0) && receives_.waiting() < limit_) raise_limit_event();
    }

    void leave_parent() noexcept override;

private:
    struct Held {
        std::uint32_t receive = no_receive;
        std::uint32_t attempt = 0;  // Of a DC initiator.
    };

    void attach() override;
    void detach() noexcept override;
    [[nodiscard]] std::uint64_t bytes_to_lock() const noexcept override;
    [[gnu::cold, gnu::noinline]] void raise_limit_event() noexcept;

    Use<ProtectionDomain> domain_;
    Use<XrcDomain> xrc_domain_;
    Use<CompletionQueue> completions_;
    ReceiveQueue receives_;
    std::uint32_t depth_wanted_;
    std::unique_ptr<mlx5::SharedRing> ring_;  // Made early if the program supplies its memory.
    std::uint32_t limit_ = 0;                 // Zero while it is not armed.
    std::unordered_map<std::uint32_t, Held> held_;
    SharedQueueRecord* record_ = nullptr;
};

}  // namespace anyverbs::nic
