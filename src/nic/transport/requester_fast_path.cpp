// The requester's fast path, for small work in one piece. Most of it starts before it is queued.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/transport/describe.hpp"
#include "nic/transport/ordered_requester.hpp"

namespace anyverbs::nic {

bool OrderedRequester::post_fast(const ibv_send_wr& wr) noexcept {
    LocalRoute* route = route_.get();
    if (rarely(next_ != queue_.posted() || route == nullptr)) return false;
    if (!is_plain_send(wr)) return wr.opcode == IBV_WR_RDMA_WRITE && write_fast(wr);
    // A fence that has nothing to wait for now will have nothing when the send is tried again.
    if (rarely(fetches_in_flight_ != 0)) return false;
    const std::byte* bytes = queue_.small_payload(wr);
    if (rarely(bytes == nullptr)) return false;
    const ShortSend send{bytes, wr.sg_list->length, request_flags(wr.opcode, wr.send_flags), wr.imm_data};
    if (rarely(!start_short_send<false>(owner_, *route, pattern_, send, psn_, next_))) return false;
    ++in_flight_;
    pass(pattern_);
    started_ = next_;
    queue_.append_sent(wr, pattern_);
    return true;
}

[[gnu::flatten]] bool OrderedRequester::start_fast(Work& work) noexcept {
    if (work.length - 1 >= max_fast_length || (!work.is_inline && work.num_sge != 1)) return false;
    if (rarely(offset_ != 0 || work.marks != 0 || work.status != IBV_WC_SUCCESS)) return false;
    if (rarely(worker_.hooks != nullptr) && worker_.hooks->sees_each_request()) return false;
    const std::byte* bytes = work.is_inline ? work.data() : worker_.keys.find(work.sges().front(), owner_.pdn(), 0);
    if (rarely(bytes == nullptr ||
               !start_short_send<false>(owner_, *route_.get(), pattern_,
                                        {bytes, work.length, work.flags, work.immediate}, psn_, next_)))
        return false;
    ++in_flight_;
    pass(pattern_);
    return true;
}

[[gnu::flatten]] bool OrderedRequester::write_fast(const ibv_send_wr& wr) noexcept {
    if (rarely(in_flight_ != 0)) return false;
    const std::byte* bytes = queue_.small_payload(wr);
    if (rarely(bytes == nullptr)) return false;
    Request& request = pattern_;
    request.psn = psn_;
    request.total = request.length = wr.sg_list->length;
    request.remote_address = wr.wr.rdma.remote_addr;
    request.key = wr.wr.rdma.rkey;
    if (rarely(!route_.get()->write_fast(request, bytes))) return false;
    queue_.append_finished(wr, request.length);
    pass(request);
    started_ = next_;
    complete();
    return true;
}

[[gnu::flatten]] bool OrderedRequester::post_addressed_fast(const ibv_send_wr& wr,
                                                            const Destination& destination) noexcept {
    if (rarely(!is_plain_send(wr) || pattern_.transport != TransportType::dc || fetches_in_flight_ != 0 ||
               next_ != queue_.posted() || rewinding_ || held_ || !failed_streams_.empty()))
        return false;
    const std::byte* bytes = queue_.small_payload(wr);
    SendQueue::Joined joined;
    const std::uint32_t length = bytes != nullptr ? wr.sg_list->length : queue_.join_two_sges(wr, joined);
    if (bytes == nullptr && length != 0) bytes = joined.data();
    const auto [path, route] = aim_short_send(owner_, destination, pattern_);
    if (rarely(bytes == nullptr || route == nullptr || (in_flight_ != 0 && route != route_in_flight_))) return false;
    const auto flags =
        static_cast<std::uint8_t>(request_flags(wr.opcode, wr.send_flags) | (in_flight_ != 0 ? Request::chained : 0));
    if (rarely(!start_short_send<true>(owner_, *route, pattern_, {bytes, length, flags, wr.imm_data}, psn_, next_)))
        return false;
    Work& work = queue_.append_sent(wr, pattern_);
    if (bytes == joined.data()) {
        work.num_sge = 2;
        copy_sges(&work.sges()[1], &wr.sg_list[1], 1);
    }
    record_destination(destination, *path, work);
    route_in_flight_ = route;
    ++in_flight_;
    pass(pattern_);
    started_ = next_;
    return true;
}

bool OrderedRequester::finish_batch(std::uint32_t& budget) noexcept {
    constexpr std::uint32_t longest_in_batch = 64 * 1024 - 1;  // A longer copy is shared with the peer.
    const Work& first = queue_.at(next_);
    const bool reads = first.operation == Operation::read;
    LocalRoute* route = route_.get();
    if (!(reads ? owner_.attributes().max_rd_atomic != 0 : first.operation == Operation::write) || route == nullptr ||
        offset_ != 0 || worker_.hooks != nullptr || owner_.state() != IBV_QPS_RTS || !route->wants_batch(first.key))
        return false;
    // What a completion could hold must land only when that is polled.
    const std::uint32_t shortest = reads && owner_.options().scatters_responses ? HeldPayload::room + 1 : 1;
    // A completion that overruns its queue keeps all later work from starting.
    const std::uint32_t most =
        std::min<std::uint32_t>({queue_.posted() - next_, most_in_batch, owner_.send_completions().room()});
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
