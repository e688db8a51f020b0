// The requester's fast path, for small work in one piece. Most of it starts before it is queued.
#include <cstddef>
#include <cstdint>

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

}  // namespace anyverbs::nic
