// A shared receive queue as the transport has it. Many queue pairs draw from it, or XRC requests name it.
#pragma once

#include <cstdint>
#include <unordered_map>

#include "nic/transport/core.hpp"
#include "nic/transport/cq_context.hpp"

namespace anyverbs::nic {

class SrqContext : public WorkerUser {
public:
    [[nodiscard]] std::uint32_t number() const noexcept { return number_; }
    [[nodiscard]] const Device& device() const noexcept { return device_; }
    [[nodiscard]] std::uint32_t pdn() noexcept { return receives_.list().pdn; }
    // Null unless it is for XRC.
    [[nodiscard]] CqContext* completions() const noexcept { return completions_; }
    [[nodiscard]] ReceiveQueue& receives() noexcept { return receives_; }

    // It takes the worker's lock itself, and returns 0 or an errno.
    int post(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept;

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

protected:
    SrqContext(Core& core, const Device& device, std::uint32_t pdn, const QueueAllocator* allocator,
               const ibv_srq_attr& size, CqContext* completions);
    ~SrqContext() override = default;

    // These two need all workers. An `xrc_domain` of zero is none.
    void enter(std::uint64_t xrc_domain);
    void leave() noexcept;
    void forget_record() noexcept { record_ = nullptr; }
    virtual void raise(ibv_event_type event) noexcept = 0;

    std::uint32_t limit_ = 0;  // Zero while it is not armed.

private:
    struct Held {
        std::uint32_t receive = no_receive;
        std::uint32_t attempt = 0;  // Of a DC initiator.
    };

    [[gnu::cold, gnu::noinline]] void raise_limit_event() noexcept;

    const Device& device_;
    std::uint32_t number_ = 0;
    CqContext* completions_;
    ReceiveQueue receives_;
    std::unordered_map<std::uint32_t, Held> held_;
    SharedQueueRecord* record_ = nullptr;
};

}  // namespace anyverbs::nic
