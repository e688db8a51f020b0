#include "nic/transport/receive_queue.hpp"

#include "nic/efa/status.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"

namespace anyverbs::nic {

int ReceiveQueue::refuse(const ibv_recv_wr& wr, const char* kind, std::uint32_t number) const noexcept {
    if (posted_ - released_ == depth_ || !has_free_entry()) {
        return explained(
            ENOMEM,
            "{} {:#x}: receive refused: all {} slots are held, {} of them by completions that wait to be polled", kind,
            number, depth_, depth_ - waiting_);
    }
    if (wr.num_sge == 0) {
        return explained(EINVAL, "{} {:#x}: receive refused: EFA never sees one with no entries. Give it one", kind,
                         number);
    }
    return explained(EINVAL, "{} {:#x}: receive refused: num_sge is {}, and the queue was made for {}", kind, number,
                     wr.num_sge, max_entries_);
}

void ReceiveQueue::use_ring(mlx5::ReceiveRing& ring) noexcept {
    ring_ = &ring;
    ring.start_after(posted_ - waiting_);
    for (std::uint32_t left = waiting_, index = oldest_; left != 0; --left, index = at(index).next) {
        at(index).ring_index = ring.position();
        ring.show(at(index).entries());
    }
}

ibv_recv_wr* ReceiveQueue::post_and_show(ibv_recv_wr* chain) noexcept {
    while (fetch()) {
    }
    for (; chain != nullptr && has_free_entry() && append(*chain); chain = chain->next) {
        at(newest_).ring_index = ring_->position();
        ring_->show(at(newest_).entries());
    }
    return chain;
}

bool ReceiveQueue::fetch() noexcept {
    if (ring_ == nullptr || ring_->unread() == 0 || !has_free_entry()) return false;
    Receive& receive = enqueue();
    receive.wr_id = 0;
    receive.slots = 0;
    receive.ring_index = ring_->position();
    receive.entry_count = static_cast<std::uint8_t>(ring_->read(receive.entries().data()));
    return true;
}

bool ReceiveQueue::fail(std::uint32_t index, CompletionQueue& completions, ibv_wc_status status,
                        std::uint32_t qpn) noexcept {
    if (status != IBV_WC_WR_FLUSH_ERR) ++engine().counters.errors;
    return complete(index, completions, false, [&](ibv_wc& wc, Origin&) {
        wc.status = status;
        if (completions.device().profile().is_efa())
            wc.vendor_err = static_cast<std::uint32_t>(efa::local_status(status));
        wc.qp_num = qpn;
    });
}

}  // namespace anyverbs::nic
