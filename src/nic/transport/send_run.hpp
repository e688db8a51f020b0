// Short RC sends that are like the last one that their queue pair has accepted. Responder::serve_fast() has checked all
// that they have in common, and made their completion.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "nic/transport/arrival.hpp"
#include "nic/transport/srq_context.hpp"

namespace anyverbs::nic {

class SendRun {
public:
    struct Arrival {
        const Request* head;  // Null if there is none.
        const std::byte* bytes;
    };

    // Null unless the request is like the last that its target has accepted.
    static QpContext* target_of(const Worker& worker, const Request& head) noexcept {
        QpContext* target = worker.core.queues.find_qp(qpn_of(head.destination));
        const bool is_expected = !rarely(target == nullptr) && !rarely(&target->worker() != &worker) &&
                                 !rarely(target->expected_send().kind != kind_of(head)) &&
                                 !rarely(target->held_receive() != no_receive) &&
                                 !rarely(target->record().gate.load(std::memory_order_relaxed) != head.destination);
        return is_expected ? target : nullptr;
    }

    // As Responder::serve_fast(), for up to `most` of those that `arrival(0)`, `arrival(1)`... give. Returns how many
    // it has served. `is_words` promises is_few_words().
    template <bool is_words, class Source>
    static std::uint32_t serve(const Worker& worker, QpContext& target, std::uint32_t most, Source arrival) noexcept {
        const ExpectedSend& expected = target.expected_send();
        CqContext& completions = target.receive_completions();
        ReceiveQueue& receives = *expected.receives;
        // Pairs with the release in advance(), which another process may have made.
        const std::uint64_t position = target.record().position.load(std::memory_order_acquire);
        if (rarely(static_cast<std::uint32_t>(position) != 0) || rarely(completions.is_full())) return 0;
        std::uint32_t psn = psn_at(position);
        std::uint32_t bytes = 0;
        const KeyRecord* key = nullptr;  // Of the last receive.
        const std::uint32_t tail = completions.tail();

        const auto fill = [&](std::uint32_t count, Receive& receive) {
            const auto [head, payload] = arrival(count);
            if (rarely(head == nullptr) || rarely(kind_of(*head) != expected.kind) ||
                rarely(head->source != expected.source) || rarely(head->psn != psn))
                return false;
            const std::uint32_t length = head->length;
            const ibv_sge& sge = *receive.sges().data();
            if (rarely(receive.num_sge == 0) || rarely(length - 1 >= sge.length)) return false;
            if ((count == 0 || rarely(sge.lkey != key->key)) &&
                rarely((key = worker.keys.find_key(sge.lkey, receives.list().pdn, IBV_ACCESS_LOCAL_WRITE)) == nullptr))
                return false;
            if (rarely(!key->covers(sge.addr, sge.length))) return false;
            std::byte* memory = to_pointer(key->translate(sge.addr));
            if (rarely(is_words ? address_of(memory) % 8 != 0 || !try_copy_words(memory, payload, length)
                                : !try_copy<copy_in_order>(memory, payload, length)))
                return false;

            psn = psn_after(psn, is_words ? 0 : length, head->mtu);
            bytes += length;
            if (!is_words) target.port_counts().received.add_packets(length, head->mtu);
            Completion& entry = completions.entry_at(tail + count);
            entry.wc = expected.completion;
            entry.origin = expected.origin;
            entry.wc.wr_id = receive.wr_id;
            entry.wc.byte_len = length;
            if (head->has(Request::with_immediate)) entry.wc.imm_data = head->immediate;
            entry.origin.slots = receive.slots;
            entry.origin.ring_index = receive.ring_index;
            return true;
        };
        const std::uint32_t count =
            receives.use_oldest(most == 1 ? 1 : std::min(most, completions.free_entries()), fill);
        if (rarely(count == 0)) return 0;
        // Pairs with the acquire in check_request().
        target.record().position.store(position_at(psn, 0), std::memory_order_release);
        target.traffic().receives += count;
        target.traffic().receive_bytes += bytes;
        target.port_counts().received.messages += count;
        target.port_counts().received.bytes += bytes;
        completions.add_written(count, expected.is_solicited);
        if (SrqContext* queue = target.shared_queue(); rarely(queue != nullptr)) queue->check_limit();
        return count;
    }
};

}  // namespace anyverbs::nic
