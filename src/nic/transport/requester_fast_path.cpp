// The requester's fast path, for small work in one piece. Most of it starts before it is queued.
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "nic/transport/describe.hpp"
#include "nic/transport/ordered_requester.hpp"

namespace anyverbs::nic {

template <ShortForm form>
inline void OrderedRequester::send_staged(const ShortWork& work, LocalRoute& route,
                                          LocalRoute::Staged staged) noexcept {
    route.send<form>(staged, pattern_, work, {qpn_, epoch_, next_, psn_});
    psn_ = psn_after(psn_, form == ShortForm::words ? 0 : work.length, pattern_.mtu);
    ++next_;
    ++in_flight_;
}

template <ShortForm form>
inline Work& OrderedRequester::send_and_queue(const ibv_send_wr& wr, std::uint32_t length, LocalRoute& route,
                                              LocalRoute::Staged staged) noexcept {
    const ShortWork work = queue_.describe_short(wr, length);
    send_staged<form>(work, route, staged);
    started_ = next_;
    Work& queued = queue_.take_entry();
    queue_.describe_sent<form>(queued, wr, work);
    return queued;
}

template <ShortForm form>
inline bool OrderedRequester::post_short(const ibv_send_wr& wr, LocalRoute& route) noexcept {
    const std::uint32_t length = wr.sg_list->length;
    const std::byte* bytes = queue_.short_payload<form>(wr);
    if (rarely(bytes == nullptr)) return false;
    const LocalRoute::Staged staged = route.stage<form>(bytes, length, wr.wr.rdma.rkey);
    if (rarely(staged.slot == nullptr)) return false;
    send_and_queue<form>(wr, length, route, staged);
    route.notify(form);
    return true;
}

template <ShortForm form>
inline bool OrderedRequester::start_short(Work& work, const std::byte* bytes) noexcept {
    LocalRoute& route = *route_.get();
    const LocalRoute::Staged staged = route.stage<form>(bytes, work.length, work.key);
    if (staged.slot == nullptr) return false;
    ShortWork queued{0, work.length, work.immediate, work.remote_address, work.key};
    std::memcpy(&queued.head, &work.operation, sizeof queued.head);
    send_staged<form>(queued, route, staged);
    route.notify(form);
    return true;
}

// A fence that has nothing to wait for now will have nothing when the work is tried again.
inline LocalRoute* OrderedRequester::fast_route_for(const ibv_send_wr& wr) const noexcept {
    return rarely(next_ != queue_.posted()) || rarely(fetches_in_flight_ != 0) || rarely(wr.num_sge != 1)
               ? nullptr
               : route_.get();
}

bool OrderedRequester::post_words(const ibv_send_wr& wr) noexcept {
    if (rarely(!is_plain_send(wr)) || rarely(wr.num_sge != 1) || rarely(!is_few_words(wr.sg_list->length)))
        return false;
    LocalRoute* route = fast_route_for(wr);
    return !rarely(route == nullptr) && post_short<ShortForm::words>(wr, *route);
}

bool OrderedRequester::post_fast(const ibv_send_wr& wr) noexcept {
    LocalRoute* route = fast_route_for(wr);
    if (rarely(route == nullptr)) return false;
    if (is_plain_send(wr)) return post_short<ShortForm::send>(wr, *route);
    return wr.opcode == IBV_WR_RDMA_WRITE && post_write(wr, *route);
}

// Through a mapping, for a write that is alone. The caller completes it.
inline bool OrderedRequester::finish_write(const ShortWork& work, const std::byte* bytes, LocalRoute& route) noexcept {
    Request& request = pattern_;
    request.psn = psn_;
    request.total = request.length = work.length;
    request.remote_address = work.remote_address;
    request.key = work.key;
    if (rarely(!route.write_fast(request, bytes))) return false;
    pass(request);
    return true;
}

inline bool OrderedRequester::post_write(const ibv_send_wr& wr, LocalRoute& route) noexcept {
    if (in_flight_ != 0) return post_short<ShortForm::write>(wr, route);
    const std::byte* bytes = queue_.short_payload<ShortForm::write>(wr);
    const ShortWork work = queue_.describe_short(wr, wr.sg_list->length);
    if (rarely(bytes == nullptr || !finish_write(work, bytes, route))) return false;
    SendQueue::describe_head(queue_.take_entry(), wr, work);
    started_ = next_;
    complete();
    return true;
}

[[gnu::flatten]] bool OrderedRequester::start_fast(Work& work) noexcept {
    if (work.length - 1 >= max_fast_length || (!work.is_inline && work.num_sge != 1)) return false;
    if (rarely(offset_ != 0 || work.marks != 0 || work.status != IBV_WC_SUCCESS)) return false;
    if (rarely(worker_.hooks != nullptr) && worker_.hooks->sees_each_request()) return false;
    const std::byte* bytes = work.is_inline ? work.data() : worker_.keys.find(work.sges().front(), owner_.pdn(), 0);
    if (rarely(bytes == nullptr)) return false;
    if (work.operation == Operation::send) return start_short<ShortForm::send>(work, bytes);
    if (work.operation != Operation::write || (work.flags & Request::with_immediate) != 0 || worker_.hooks != nullptr)
        return false;
    if (in_flight_ != 0) return start_short<ShortForm::write>(work, bytes);
    if (!finish_write({0, work.length, 0, work.remote_address, work.key}, bytes, *route_.get())) return false;
    complete();
    return true;
}

[[gnu::flatten]] bool OrderedRequester::post_addressed_fast(const ibv_send_wr& wr,
                                                            const Destination& destination) noexcept {
    if (rarely(!is_plain_send(wr) || pattern_.transport != TransportType::dc || fetches_in_flight_ != 0 ||
               next_ != queue_.posted() || rewinding_ || held_ || !failed_streams_.empty()))
        return false;
    SendQueue::Joined joined;
    constexpr ShortForm form = ShortForm::addressed_send;
    const std::byte* bytes = wr.num_sge == 1 ? queue_.short_payload<form>(wr) : nullptr;
    const std::uint32_t length = bytes != nullptr ? wr.sg_list->length : queue_.join_two_sges(wr, joined);
    const auto [path, route] = aim_short_send(owner_, destination, pattern_);
    if (rarely(length == 0 || route == nullptr || (in_flight_ != 0 && route != route_in_flight_))) return false;
    const LocalRoute::Staged staged = route->stage<form>(bytes != nullptr ? bytes : joined.data(), length, 0);
    if (rarely(staged.slot == nullptr)) return false;
    qpn_ = owner_.number();
    epoch_ = owner_.epoch();
    pattern_.flags = in_flight_ != 0 ? Request::chained : 0;
    Work& queued = send_and_queue<form>(wr, length, *route, staged);
    if (bytes == nullptr) {
        queued.num_sge = 2;
        copy_sges(&queued.sges()[1], &wr.sg_list[1], 1);
    }
    record_destination(destination, *path, queued);
    route_in_flight_ = route;
    route->notify(form);
    return true;
}

}  // namespace anyverbs::nic
