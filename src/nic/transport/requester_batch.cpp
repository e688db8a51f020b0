// Writes or reads that are queued together, and share a system call.
#include <algorithm>
#include <array>
#include <span>

#include "nic/transport/describe.hpp"
#include "nic/transport/ordered_requester.hpp"

namespace anyverbs::nic {

bool OrderedRequester::finish_batch(std::uint32_t& budget) noexcept {
    constexpr std::uint32_t longest_in_batch = 64 * 1024 - 1;  // A longer copy is shared with the peer.
    const Work& first = queue_.at(next_);
    const bool reads = first.operation == Operation::read;
    LocalRoute* route = route_.get();
    if (!(reads ? owner_.attributes().max_rd_atomic != 0 : first.operation == Operation::write) || route == nullptr ||
        offset_ != 0 || worker_.hooks != nullptr || owner_.state() != IBV_QPS_RTS ||
        !route->wants_batch(first.key, has_company(owner_)))
        return false;
    // What a completion could hold must land only when that is polled.
    const std::uint32_t shortest = reads && owner_.options().response_scatter != 0 ? HeldPayload::room + 1 : 1;
    // A completion that overruns its queue keeps all later work from starting.
    const std::uint32_t most =
        std::min<std::uint32_t>({queue_.posted() - next_, most_in_batch, owner_.send_completions().free_entries()});
    std::array<BatchEntry, most_in_batch> batch;
    std::uint32_t count = 0;
    for (std::uint32_t bytes = 0; count != most && bytes < budget; bytes += batch[count++].length) {
        Work& work = queue_.at(next_ + count);
        if (work.operation != first.operation || work.key != first.key || (work.flags & Request::with_immediate) != 0 ||
            work.marks != 0 || work.status != IBV_WC_SUCCESS || work.length < shortest ||
            work.length > longest_in_batch || (!work.is_inline && work.num_sge != 1))
            break;
        std::byte* local =
            work.is_inline ? work.data()
                           : worker_.keys.find(work.sges().front(), owner_.pdn(), reads ? IBV_ACCESS_LOCAL_WRITE : 0);
        if (local == nullptr) break;
        batch[count] = {local, work.remote_address, work.length};
    }
    if (count < 2) return false;
    Request request = pattern_;
    describe_segment(first, 0, request);
    request.psn = psn_;
    const std::size_t finished = route->copy_batch(request, {batch.data(), count});
    if (finished == 0) return false;
    psn_ = request.psn;
    for (const BatchEntry& entry : std::span(batch).first(finished)) {
        budget -= std::min(budget, entry.length);
        worker_.bytes_copied += entry.length;
        if (next_++ == started_) ++started_;
        complete();
    }
    return true;
}

}  // namespace anyverbs::nic
