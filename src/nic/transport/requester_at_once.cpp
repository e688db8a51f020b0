// The requester's short way, for small work in one piece. Most of it starts before it is queued.
#include "nic/engine.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/transport/describe.hpp"
#include "nic/transport/requester.hpp"

namespace anyverbs::nic {

bool Requester::post_at_once(const ibv_send_wr& wr) noexcept {
    if (rarely(next_ != queue_.posted() || !connected_rc_ || owner_.state() != IBV_QPS_RTS)) return false;
    if (wr.opcode != IBV_WR_SEND && wr.opcode != IBV_WR_SEND_WITH_IMM)
        return wr.opcode == IBV_WR_RDMA_WRITE && write_at_once(wr);
    // A fence that has nothing to wait for now will have nothing when the send is tried again.
    if (rarely(fetches_in_flight_ != 0)) return false;
    const std::byte* bytes = queue_.small_payload(wr);
    if (rarely(bytes == nullptr)) return false;
    LocalRoute* route = engine().link->known_route_to(pattern_.destination);
    if (rarely(route == nullptr)) return false;

    Request& request = pattern_;
    request.psn = psn_;
    request.total = request.length = wr.sg_list->length;
    request.flags = request_flags(wr.opcode, wr.send_flags);
    request.immediate = wr.imm_data;
    if (rarely(!route->send_at_once(request, bytes, epoch_, next_))) return false;
    ++in_flight_;
    pass(request);
    started_ = next_;
    queue_.append_sent(wr, request);
    return true;
}

[[gnu::flatten]] bool Requester::start_at_once(Work& work) noexcept {
    if (work.length - 1 >= max_at_once || (!work.is_inline && work.entry_count != 1)) return false;
    if (rarely(offset_ != 0 || work.marks != 0 || work.status != IBV_WC_SUCCESS)) return false;
    const Inspector* inspector = engine().inspector;
    if (rarely(inspector != nullptr) && (inspector->interferes() || inspector->capture() != nullptr)) return false;
    const std::byte* bytes =
        work.is_inline ? work.data() : engine().keys.find_plain(work.entries().front(), owner_.domain(), 0);
    LocalRoute* route = engine().link->known_route_to(pattern_.destination);
    if (rarely(bytes == nullptr || route == nullptr)) return false;

    Request& request = pattern_;
    request.psn = psn_;
    request.total = request.length = work.length;
    request.flags = work.flags;
    request.immediate = work.immediate;
    if (rarely(!route->send_at_once(request, bytes, epoch_, next_))) return false;
    ++in_flight_;
    pass(request);
    return true;
}

[[gnu::flatten]] bool Requester::write_at_once(const ibv_send_wr& wr) noexcept {
    if (rarely(in_flight_ != 0)) return false;
    const std::byte* bytes = queue_.small_payload(wr);
    LocalRoute* route = engine().link->known_route_to(pattern_.destination);
    if (rarely(bytes == nullptr || route == nullptr)) return false;

    Request& request = pattern_;
    request.psn = psn_;
    request.total = request.length = wr.sg_list->length;
    request.remote_address = wr.wr.rdma.remote_addr;
    request.key = wr.wr.rdma.rkey;
    if (rarely(!route->write_at_once(request, bytes))) return false;
    queue_.append_finished(wr, request.length);
    pass(request);
    started_ = next_;
    complete();
    return true;
}

[[gnu::flatten]] bool Requester::post_at_once(const ibv_send_wr& wr, const Destination& destination) noexcept {
    if (rarely((wr.opcode != IBV_WR_SEND && wr.opcode != IBV_WR_SEND_WITH_IMM) || fetches_in_flight_ != 0 ||
               next_ != queue_.posted() || !plain_dc_ || owner_.state() != IBV_QPS_RTS || rewinding_ ||
               !failed_streams_.empty() ||
               (in_flight_ != 0 && (node_of(destination.qpn) != node_in_flight_ || flow_in_flight_ != nullptr))))
        return false;
    const std::byte* bytes = queue_.small_payload(wr);
    SendQueue::Joined joined;
    const std::uint32_t length = bytes != nullptr ? wr.sg_list->length : queue_.join_two_pieces(wr, joined);
    if (bytes == nullptr && length != 0) bytes = joined.data();
    const Path* path = queue_.plain_path(destination);
    LocalRoute* route = path != nullptr ? engine().link->route_to(destination.qpn) : nullptr;
    if (rarely(bytes == nullptr || route == nullptr)) return false;

    Request& request = pattern_;
    request.destination = queue_address(path->destination, destination.qpn);
    request.access_key = destination.access_key;
    request.service_level = path->service_level;
    request.psn = psn_;
    request.total = request.length = length;
    request.flags = request_flags(wr.opcode, wr.send_flags) | (in_flight_ != 0 ? Request::chained : 0);
    request.immediate = wr.imm_data;
    if (rarely(!route->send_addressed_at_once(request, bytes, epoch_, next_))) return false;
    Work& work = queue_.append_sent(wr, request);
    if (bytes == joined.data()) {
        work.entry_count = 2;
        copy_entries(&work.entries()[1], &wr.sg_list[1], 1);
    }
    record_destination(destination, *path, work);
    node_in_flight_ = node_of(destination.qpn);
    flow_in_flight_ = nullptr;
    ++in_flight_;
    pass(request);
    started_ = next_;
    return true;
}

}  // namespace anyverbs::nic
