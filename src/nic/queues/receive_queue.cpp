#include "nic/queues/receive_queue.hpp"

#include "nic/base/assert.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/held.hpp"

namespace anyverbs::nic {

int ReceiveQueue::refuse(const ibv_recv_wr& wr, const char* kind, std::uint32_t number) const noexcept {
    // EFA's library looks at the receive before the queue.
    const bool is_malformed = caps_.needs_plain_requests && static_cast<std::uint32_t>(wr.num_sge) > max_sge_;
    if (!is_malformed && (posted_ - released_ == depth_ || !has_free_entry())) {
        const Routine routine;  // Programs fill the queue by posting until it is full.
        return explained(
            ENOMEM,
            "{} {:#x}: receive refused: all {} slots are held, {} of them by completions that wait to be polled", kind,
            number, depth_, depth_ - list_.waiting);
    }
    if (wr.num_sge == 0) {
        return explained(EINVAL, "{} {:#x}: receive refused: {} never sees one with no entries. Give it one", kind,
                         number, caps_.name);
    }
    return explained(EINVAL, "{} {:#x}: receive refused: num_sge is {}, and the queue was made for {}", kind, number,
                     wr.num_sge, max_sge_);
}

void ReceiveQueue::use_ring(ReceiveSource& ring) noexcept {
    list_.ring = &ring;
    ring.start_after(posted_ - list_.waiting);
    for (std::uint32_t left = list_.waiting, index = list_.oldest; left != 0; --left, index = at(index).next) {
        at(index).ring_index = ring.position();
        ring.show(at(index).sges());
    }
}

ibv_recv_wr* ReceiveQueue::post_and_show(ibv_recv_wr* chain) noexcept {
    while (fetch()) {
    }
    for (; chain != nullptr && has_free_entry() && append(*chain); chain = chain->next) {
        at(newest_).ring_index = list_.ring->position();
        list_.ring->show(at(newest_).sges());
    }
    return chain;
}

bool ReceiveQueue::fetch() noexcept {
    const std::uint32_t unread = list_.ring != nullptr ? list_.ring->unread() : 0;
    if (unread == 0 || !has_free_entry()) return false;
    if (rarely(unread > list_.ring->capacity())) {
        explain(
            "a receive ring of {} entries is said to hold {}, so the oldest have been written over. Post only as many "
            "as "
            "have completed",
            list_.ring->capacity(), unread);
    }
    enqueue([this](Receive& receive) {
        receive.wr_id = 0;
        receive.slots = 0;
        receive.ring_index = list_.ring->position();
        list_.ring->read(receive);
    });
    return true;
}

bool ReceiveQueue::fail(std::uint32_t index, CompletionBuffer& completions, ibv_wc_status status,
                        std::uint32_t qpn) noexcept {
    return complete(index, completions, false, [&](ibv_wc& wc, Origin&) {
        wc.status = status;
        wc.vendor_err = caps_.vendor_error({.status = status, .fills_memory = true, .has_unknown_key = true});
        wc.qp_num = qpn;
    });
}

void ReceiveQueue::take(std::uint32_t index) noexcept {
    ANYVERBS_ASSERT(list_.waiting != 0);
    --list_.waiting;
    if (list_.oldest == index) return void(list_.oldest = at(index).next);
    std::uint32_t before = list_.oldest;
    while (at(before).next != index) before = at(before).next;
    at(before).next = at(index).next;
    if (newest_ == index) newest_ = before;
}

}  // namespace anyverbs::nic
