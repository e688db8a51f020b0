// A run of short RC sends from one queue pair, served in one turn of a worker. Responder::serve_fast() has checked
// the first. The target's state, rights and keys cannot change during the turn, so they are not checked again.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <cstring>

#include "nic/transport/arrival.hpp"

namespace anyverbs::nic {

class SendRun {
public:
    // Whether a run can follow a send that serve_fast() has just accepted.
    static bool can_follow(const Worker& worker, const Request& first) noexcept {
        QpContext& target = *worker.core.queues.find_qp(qpn_of(first.destination));
        return first.transport == TransportType::rc && target.receives_plainly() &&
               target.own_receives().has_fetched() && target.record().mtu == first.mtu;
    }

    // Not inlined, so that the compiler keeps `model_` whole in memory, from where each completion is one copy.
    [[gnu::noinline]] SendRun(const Worker& worker, const Request& first) noexcept
        : target_(*worker.core.queues.find_qp(qpn_of(first.destination))),
          completions_(target_.receive_completions()),
          kind_(kind_of(first)),
          source_(first.source),
          psn_(psn_at(target_.record().position.load(std::memory_order_relaxed))) {
        model_.opcode = IBV_WC_RECV;
        Origin origin{};
        describe_arrival(whole_message(first, Operation::send), target_.record(), model_, origin);
    }
    SendRun(const SendRun&) = delete;
    SendRun& operator=(const SendRun&) = delete;
    ~SendRun() {
        // Pairs with the acquire in check_request().
        target_.record().position.store(position_at(psn_, 0), std::memory_order_release);
    }

    // As serve_fast().
    bool serve(const Request& head, const std::byte* bytes) noexcept {
        ReceiveQueue& receives = target_.own_receives();
        if (rarely(kind_of(head) != kind_ || head.source != source_ || head.psn != psn_ || !receives.has_fetched() ||
                   !completions_.has_room()))
            return false;
        const ibv_sge* entry = receives.next_entry();
        if (rarely(entry == nullptr || head.length - 1 >= entry->length)) return false;
        if (rarely(key_ == nullptr || entry->lkey != key_->key)) {
            if (target_.worker().keys.find(*entry, target_.pdn(), IBV_ACCESS_LOCAL_WRITE) == nullptr) return false;
            key_ = &target_.core().keys.record(entry->lkey);
        }
        if (rarely(!key_->covers(entry->addr, entry->length) ||
                   !try_copy<copy_in_order>(to_pointer(key_->translate(entry->addr)), bytes, head.length)))
            return false;

        const Request request = whole_message(head, Operation::send);
        psn_ = request.next_psn();
        count_arrival(target_, request);
        receives.complete(receives.take_fetched(), completions_, request.has(Request::solicited),
                          [&](ibv_wc& wc, Origin&) {
                              const std::uint64_t wr_id = wc.wr_id;
                              wc = model_;
                              wc.wr_id = wr_id;
                              wc.byte_len = request.length;
                              if (request.has(Request::with_immediate)) wc.imm_data = request.immediate;
                          });
        return true;
    }

private:
    // The operation, flags, transport, MTU, service level and destination.
    static std::uint64_t kind_of(const Request& head) noexcept {
        static_assert(offsetof(Request, source) == sizeof(std::uint64_t));
        std::uint64_t kind = 0;
        std::memcpy(&kind, &head, sizeof kind);
        return kind;
    }

    QpContext& target_;
    CqContext& completions_;
    const KeyRecord* key_ = nullptr;  // Of the last receive.
    std::uint64_t kind_;
    QueueAddress source_;
    std::uint32_t psn_;
    ibv_wc model_{};
};

}  // namespace anyverbs::nic
