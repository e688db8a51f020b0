#include "nic/transport/receive_queue.hpp"

#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"

namespace anyverbs::nic {

int ReceiveQueue::refuse(const ibv_recv_wr& wr, const char* kind, std::uint32_t number) const noexcept {
    if (posted_ - released_ == depth_) {
        return explained(
            ENOMEM,
            "{} {:#x}: receive refused: all {} slots are held, {} of them by completions that wait to be polled", kind,
            number, depth_, depth_ - waiting_);
    }
    return explained(EINVAL, "{} {:#x}: receive refused: num_sge is {}, and the queue was made for {}", kind, number,
                     wr.num_sge, max_entries_);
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
