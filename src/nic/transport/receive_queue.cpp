#include "nic/transport/receive_queue.hpp"

#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"

namespace anyverbs::nic {

int ReceiveQueue::post(ibv_recv_wr* chain, ibv_recv_wr** refused, const char* kind, std::uint32_t number) noexcept {
    for (ibv_recv_wr* wr = chain; wr != nullptr; wr = wr->next) {
        const auto count = static_cast<std::uint32_t>(wr->num_sge);
        if (posted_ - released_ == depth_) [[unlikely]] {
            *refused = wr;
            return explained(ENOMEM,
                             "{} {:#x}: receive refused: all {} slots are held, {} of them by completions that "
                             "wait to be polled",
                             kind, number, depth_, depth_ - waiting_);
        }
        if (count > max_entries_) [[unlikely]] {
            *refused = wr;
            return explained(EINVAL, "{} {:#x}: receive refused: num_sge is {}, and the queue was made for {}", kind,
                             number, wr->num_sge, max_entries_);
        }
        const std::uint32_t index = free_ != no_receive ? std::exchange(free_, at(free_).next) : never_used_++;
        Receive& receive = at(index);
        receive = {.wr_id = wr->wr_id, .capacity = 0, .next = no_receive, .entry_count = count};
        for (std::uint32_t i = 0; i < count; ++i) {
            const ibv_sge& entry = wr->sg_list[i];
            receive.entries()[i] = {entry.addr, entry.length, entry.lkey};
            receive.capacity += entry.length;
        }
        (waiting_++ == 0 ? oldest_ : at(newest_).next) = index;
        newest_ = index;
        ++posted_;
    }
    return 0;
}

bool ReceiveQueue::fail(std::uint32_t index, CompletionQueue& completions, ibv_wc_status status,
                        std::uint32_t qpn) noexcept {
    if (status != IBV_WC_WR_FLUSH_ERR) ++engine().counters.errors;
    return complete(index, completions, false, [&](ibv_wc& wc) {
        wc.status = status;
        wc.qp_num = qpn;
    });
}

}  // namespace anyverbs::nic
