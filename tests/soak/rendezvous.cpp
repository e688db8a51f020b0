#include "soak/rendezvous.hpp"

#include <arpa/inet.h>
#include <fcntl.h>

#include <cstdlib>
#include <cstring>
#include <system_error>

#include "soak/model.hpp"

namespace anyverbs::soak {
namespace {

using test::must;

constexpr int resolve_ms = 10'000;

// Of the first device.
sockaddr_in own_address(const test::Device& device) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (device.ethernet()) {
        std::memcpy(&address.sin_addr, &device.gid.raw[12], sizeof address.sin_addr);
    } else if (const char* host = secure_getenv("ANYVERBS_HOST")) {
        must(inet_pton(AF_INET, ("127.100.0." + std::to_string(std::stoi(host) + 1)).c_str(), &address.sin_addr) - 1);
    }
    return address;
}

sockaddr* generic(sockaddr_in& address) { return reinterpret_cast<sockaddr*>(&address); }

}  // namespace

Rendezvous::Rendezvous(const test::Device& device, const Lane& lane, unsigned end)
    : lane_(lane), end_(end), greeting_(lane.plan.seed + end), address_(own_address(device)) {
    must(fcntl(events_.get()->fd, F_SETFL, O_NONBLOCK));
    if (end != 0) return;
    listener_ = events_.create();
    must(rdma_bind_addr(listener_.get(), generic(address_)));
    must(rdma_listen(listener_.get(), 0));
    address_.sin_port = rdma_get_src_port(listener_.get());
}

bool Rendezvous::connect(ibv_qp* qp, const Card& peer) {
    qp_ = qp;
    peers_qp_ = peer.receiver.qp_number;
    if (end_ != 0 && !id_) {
        id_ = events_.create();
        sockaddr_in listener = peer.listener;
        succeeds(rdma_resolve_addr(id_.get(), nullptr, generic(listener), resolve_ms), "rdma_resolve_addr");
    }
    take_events();
    return established_;
}

void Rendezvous::expect_connected() {
    take_events();
    if (disconnected_ && !lane_.disturbed) violation("DISCONNECTED came although neither end had disconnected");
}

bool Rendezvous::disconnect() {
    take_events();
    if ((disconnected_ || end_ == lane_.plan.mishap_end) && !std::exchange(has_called_disconnect_, true))
        succeeds(rdma_disconnect(id_.get()), "rdma_disconnect");
    return disconnected_;
}

void Rendezvous::take_events() {
    for (rdma_cm_event* fetched = nullptr; rdma_get_cm_event(events_.get(), &fetched) == 0;) {
        test::Id stray;  // It can be destroyed only after its event has been acknowledged.
        const test::Event event(fetched);
        if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST) {
            handle(*event);
        } else if (!is_from_peer(*event)) {
            stray.reset(event->id);  // It was meant for a listener that had this port before.
        } else if (id_) {
            violation("CONNECT_REQUEST came twice");
        } else {
            id_.reset(event->id);
            accept();
        }
    }
    must(errno == EAGAIN ? 0 : -1);
}

void Rendezvous::handle(const rdma_cm_event& event) {
    const std::string name = rdma_event_str(event.event);
    switch (event.event) {
        case RDMA_CM_EVENT_ADDR_RESOLVED:
            succeeds(rdma_resolve_route(id_.get(), resolve_ms), "rdma_resolve_route");
            break;
        case RDMA_CM_EVENT_ROUTE_RESOLVED: {
            rdma_conn_param request = parameters();
            if (bring_to(IBV_QPS_INIT)) succeeds(rdma_connect(id_.get(), &request), "rdma_connect");
            break;
        }
        case RDMA_CM_EVENT_CONNECT_RESPONSE:
            if (!is_from_peer(event)) violation(name + " has the wrong private data or queue pair");
            established_ =
                bring_to(IBV_QPS_RTR) && bring_to(IBV_QPS_RTS) && succeeds(rdma_establish(id_.get()), "rdma_establish");
            break;
        case RDMA_CM_EVENT_ESTABLISHED:
            if (std::exchange(established_, true)) violation(name + " came twice");
            break;
        case RDMA_CM_EVENT_DISCONNECTED:
            if (std::exchange(disconnected_, true)) violation(name + " came twice");
            break;
        case RDMA_CM_EVENT_TIMEWAIT_EXIT: break;
        default:
            if (!lane_.disturbed) violation(name + " came, with status " + std::to_string(event.status));
    }
}

void Rendezvous::accept() {
    rdma_conn_param reply = parameters();
    if (bring_to(IBV_QPS_INIT) && bring_to(IBV_QPS_RTR) && bring_to(IBV_QPS_RTS))
        succeeds(rdma_accept(id_.get(), &reply), "rdma_accept");
}

bool Rendezvous::bring_to(ibv_qp_state state) {
    ibv_qp_attr attributes{.qp_state = state};
    int mask = 0;
    if (!succeeds(rdma_init_qp_attr(id_.get(), &attributes, &mask), "rdma_init_qp_attr")) return false;
    attributes.qp_access_flags = test::remote_access;
    attributes.timeout = lane_.plan.timeout();
    attributes.min_rnr_timer = Plan::rnr_timer;
    must(ibv_modify_qp(qp_, &attributes, mask));
    return true;
}

bool Rendezvous::succeeds(int result, const char* call) const {
    if (result != 0 && !lane_.disturbed) violation(call + (" failed: " + std::generic_category().message(errno)));
    return result == 0;
}

rdma_conn_param Rendezvous::parameters() const {
    return {.private_data = &greeting_,
            .private_data_len = sizeof greeting_,
            .responder_resources = 8,
            .initiator_depth = 8,
            .retry_count = 7,
            .rnr_retry_count = 7,
            .srq = lane_.plan.shared_receives,
            .qp_num = qp_->qp_num};
}

bool Rendezvous::is_from_peer(const rdma_cm_event& event) const {
    const rdma_conn_param& heard = event.param.conn;
    const std::uint64_t greeting = lane_.plan.seed + 1 - end_;
    return heard.private_data_len >= sizeof greeting && heard.qp_num == peers_qp_ &&
           std::memcmp(heard.private_data, &greeting, sizeof greeting) == 0;
}

}  // namespace anyverbs::soak
