// Event channels, and what events mean.
#include <poll.h>

#include "api/cm/nodes.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

static_assert(static_cast<int>(cm::EventType::timewait_exit) == RDMA_CM_EVENT_TIMEWAIT_EXIT);

namespace {

// The reasons of an InfiniBand rejection, and the statuses of a datagram id's answer.
constexpr int no_such_service = 8;
constexpr int rejected_by_peer = 28;
constexpr int no_such_datagram_service = 1;
constexpr int datagram_rejected_by_peer = 2;

std::vector<std::byte> private_bytes(const void* data, std::size_t length) {
    const auto* start = static_cast<const std::byte*>(data);
    return start != nullptr ? std::vector(start, start + length) : std::vector<std::byte>();
}

void copy_event(const rdma_cm_event& source, cm::Event& event) {
    event.type = static_cast<cm::EventType>(source.event);
    event.status = source.status;
    event.id = source.listen_id != nullptr ? source.listen_id : source.id;
    if (source.id->qp_type == IBV_QPT_UD) {
        const rdma_ud_param& peer = source.param.ud;
        event.parameters.private_data = private_bytes(peer.private_data, peer.private_data_len);
        event.route = peer.ah_attr;
        event.number = event.parameters.queue_pair = peer.qp_num;
        event.key = peer.qkey;
    } else {
        const rdma_conn_param& peer = source.param.conn;
        event.parameters = {private_bytes(peer.private_data, peer.private_data_len),
                            peer.responder_resources,
                            peer.initiator_depth,
                            peer.retry_count,
                            peer.rnr_retry_count,
                            peer.qp_num};
    }
}

std::pair<int, std::string> failure_of(const cm::Event& event) {
    using enum cm::EventType;
    const int number = event.status < 0 ? -event.status : EHOSTUNREACH;
    const bool is_datagram = event.type == unreachable && event.status > 0;
    if (event.type == rejected || is_datagram) {
        if (event.status == (is_datagram ? no_such_datagram_service : no_such_service)) {
            return {ECONNREFUSED, "nobody listens there"};
        }
        if (event.status == (is_datagram ? datagram_rejected_by_peer : rejected_by_peer)) {
            return {ECONNREFUSED, "the peer rejected the request, or closed its id"};
        }
        return {ECONNREFUSED, fmt::format("the request was rejected with reason {}", event.status)};
    }
    switch (event.type) {
        case address_error:
            return {number, verbs().is_software() ? "the software NIC reaches only this machine's addresses"
                                                  : "no RDMA device has a route to that address"};
        case route_error: return {number, "the fabric has no path to that address"};
        case connect_error: return {number, "the queue pair could not be connected"};
        case unreachable: return {number, "the peer did not answer"};
        case multicast_error: return {number, "the group could not be joined"};
        case device_removal: return {ENODEV, "the device has been removed. Close the id"};
        default: return {};
    }
}

}  // namespace

std::shared_ptr<EventChannelNode> EventChannelNode::open() {
    auto node = std::make_shared<EventChannelNode>();
    rdma_event_channel* made = verbs(Library::rdmacm).rdma_create_event_channel();
    if (made == nullptr) {
        refused("rdma_create_event_channel", errno, "/dev/infiniband/rdma_cm cannot be opened. Load rdma_ucm");
    }
    node->own("rdma_create_event_channel", made, [](rdma_event_channel* channel) {
        chosen_table()->rdma_destroy_event_channel(channel);
        return 0;
    });
    make_nonblocking(node->raw->fd);
    return node;
}

std::optional<cm::Event> detail::take_event(const std::shared_ptr<EventChannelNode>& channel, bool apart) {
    // rdma-core allocates even when there is no event, and a Connection asks between its messages.
    if (pollfd watched{.fd = channel->raw->fd, .events = POLLIN}; !verbs().is_software() && ::poll(&watched, 1, 0) == 0)
        return std::nullopt;
    // These come before the lock, which destroying an id takes.
    cm::Event event;
    std::shared_ptr<IdNode> request;
    const std::lock_guard guard(channel->fetching);
    rdma_cm_event* next = nullptr;
    if (verbs().rdma_get_cm_event(channel->raw, &next) != 0) {
        check_empty("rdma_get_cm_event");
        return std::nullopt;
    }
    {
        const std::unique_ptr<rdma_cm_event, int (*)(rdma_cm_event*)> source(next, verbs().rdma_ack_cm_event);
        if (source->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            request = std::make_shared<IdNode>();
            request->id = std::make_shared<RawId>(channel);
            request->id->raw = source->id;
            source->id->context = request->id.get();
            Inside::set(event.request, source->id, request);
        }
        copy_event(*source, event);
    }
    if (request && apart) {
        auto own = EventChannelNode::open();
        check("rdma_migrate_id", verbs().rdma_migrate_id(request->id->raw, own->raw));
        request->id->channel = std::move(own);
        request->synchronous = true;
    }
    return event;
}

void detail::check_event(const cm::Event& event, const std::string& goal) {
    const auto [number, cause] = failure_of(event);
    if (number != 0) throw Error(goal.empty() ? to_string(event.type) : goal, number, cause);
}

namespace cm {

std::string to_string(EventType type) {
    constexpr std::array names{"address_resolved", "address_error",    "route_resolved", "route_error",
                               "connect_request",  "connect_response", "connect_error",  "unreachable",
                               "rejected",         "established",      "disconnected",   "device_removal",
                               "multicast_join",   "multicast_error",  "address_change", "timewait_exit"};
    const auto index = static_cast<std::size_t>(type);
    return index < names.size() ? names[index] : fmt::format("event {}", index);
}

void Event::check() const { check_event(*this, {}); }

EventChannel EventChannel::open() { return owner_of<EventChannel>(EventChannelNode::open()); }

int EventChannel::descriptor() const { return node_of<EventChannelNode>(*this).raw->fd; }

Event EventChannel::next_event(Timeout timeout) {
    return or_timeout("EventChannel::next_event", try_next_event(timeout));
}

std::optional<Event> EventChannel::try_next_event(Timeout timeout) {
    const Deadline deadline(timeout);
    const auto channel = own_channel(*this);
    do {
        if (auto event = take_event(channel, false)) return event;
    } while (sleep_on({channel->raw->fd}, deadline));
    return std::nullopt;
}

}  // namespace cm
}  // namespace anyverbs
