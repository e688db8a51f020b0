// Short RC sends that are like the last one that their queue pair has accepted. Responder::serve_fast() has checked all
// that they have in common, and made their completion.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>
#include <cstring>

#include "nic/transport/arrival.hpp"
#include "nic/transport/srq_context.hpp"

namespace anyverbs::nic {

class SendRun {
public:
    // Null unless the request is like the last that its target has accepted.
    static QpContext* target_of(const Worker& worker, const Request& head) noexcept {
        QpContext* target = worker.core.queues.find_qp(qpn_of(head.destination));
        const bool is_expected = !rarely(target == nullptr) && !rarely(&target->worker() != &worker) &&
                                 !rarely(target->expected_send().kind != kind_of(head)) &&
                                 !rarely(target->held_receive() != no_receive) &&
                                 !rarely(target->record().gate.load(std::memory_order_relaxed) != head.destination);
        return is_expected ? target : nullptr;
    }

    SendRun(const Worker& worker, QpContext& target) noexcept : keys_(worker.keys), target_(target) {}
    SendRun(const SendRun&) = delete;
    SendRun& operator=(const SendRun&) = delete;
    ~SendRun() {
        if (SrqContext* queue = target_.shared_queue(); rarely(queue != nullptr) && has_served_) queue->check_limit();
    }

    [[nodiscard]] bool takes(const Request& head) const noexcept {
        return kind_of(head) == target_.expected_send().kind;
    }

    // As Responder::serve_fast(), for a request that it takes. `is_words` promises is_few_words().
    template <bool is_words>
    bool serve(const Request& head, const std::byte* bytes) noexcept {
        const ExpectedSend& expected = target_.expected_send();
        std::atomic<std::uint64_t>& position = target_.record().position;
        ReceiveQueue& receives = *expected.receives;
        CqContext& completions = target_.receive_completions();
        const std::uint32_t psn = head.psn;
        const std::uint32_t length = head.length;
        // Pairs with the release in advance(), which another process may have made.
        if (rarely(position.load(std::memory_order_acquire) != position_at(psn, 0)) ||
            rarely(head.source != expected.source) || rarely(!receives.has_fetched()) || rarely(completions.is_full()))
            return false;
        const ibv_sge* entry = receives.next_entry();
        if (rarely(entry == nullptr) || rarely(length - 1 >= entry->length)) return false;
        std::byte* memory = keys_.find(*entry, receives.list().pdn, IBV_ACCESS_LOCAL_WRITE);
        if (rarely(memory == nullptr) ||
            rarely(is_words ? address_of(memory) % 8 != 0 || !survives_word_copy(memory, bytes, length)
                            : !try_copy<copy_in_order>(memory, bytes, length)))
            return false;

        // Pairs with the acquire in check_request().
        position.store(position_at(psn_after(psn, is_words ? 0 : length, head.mtu), 0), std::memory_order_release);
        count_arrival(target_, length);
        receives.complete<true>(receives.take_fetched(), completions, head.has(Request::solicited),
                                [&](ibv_wc& wc, Origin&) {
                                    const std::uint64_t wr_id = wc.wr_id;
                                    wc = expected.completion;
                                    wc.wr_id = wr_id;
                                    wc.status = IBV_WC_SUCCESS;
                                    wc.byte_len = length;
                                    if (head.has(Request::with_immediate)) wc.imm_data = head.immediate;
                                });
        return has_served_ = true;
    }

private:
    PlainKeys keys_;
    QpContext& target_;
    bool has_served_ = false;
};

}  // namespace anyverbs::nic
