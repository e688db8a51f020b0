#include "cm/ids.hpp"

#include <arpa/inet.h>

#include <array>
#include <cstdlib>

#include "support/hosts.hpp"

namespace anyverbs::test {

bool on_anyverbs() { return std::getenv("ANYVERBS_FABRIC") != nullptr; }  // NOLINT(concurrency-mt-unsafe)

Ip::Ip(const std::string& host, std::uint16_t port) {
    auto& ipv4 = reinterpret_cast<sockaddr_in&>(storage_);
    auto& ipv6 = reinterpret_cast<sockaddr_in6&>(storage_);
    if (host.find(':') == std::string::npos) {
        ipv4 = {.sin_family = AF_INET, .sin_port = htons(port)};
        must(inet_pton(AF_INET, host.c_str(), &ipv4.sin_addr) - 1);
    } else {
        ipv6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
        must(inet_pton(AF_INET6, host.c_str(), &ipv6.sin6_addr) - 1);
    }
}

std::string local_host() {
    if (has_two_hosts()) return own_address();
    if (on_anyverbs()) return "127.0.0.1";
    const Device device;
    if (!device.ethernet()) give_up("these tests take their address from a RoCE port's GID table");
    std::array<char, INET_ADDRSTRLEN> text{};
    return inet_ntop(AF_INET, &device.gid.raw[12], text.data(), text.size());
}

std::string peer_host() { return has_two_hosts() ? other_address() : local_host(); }

std::string host_of(const sockaddr* address) {
    std::array<char, INET6_ADDRSTRLEN> text{};
    const void* host = &reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
    if (address->sa_family == AF_INET6) host = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    inet_ntop(address->sa_family, host, text.data(), text.size());
    return text.data();
}

std::uint16_t port_of(rdma_cm_id* id) { return ntohs(rdma_get_src_port(id)); }

Events::Events() : channel_(rdma_create_event_channel()) { must(channel_ ? 0 : -1); }

Event Events::expect(rdma_cm_event_type type, Here here) const {
    while (true) {
        if (!readable_within(patience(), channel_->fd)) give_up(std::string("no ") + rdma_event_str(type), here);
        rdma_cm_event* fetched = nullptr;
        must(rdma_get_cm_event(channel_.get(), &fetched), here);
        Event event(fetched);
        if (event->event == type) return event;
        if (event->event == RDMA_CM_EVENT_TIMEWAIT_EXIT) continue;
        give_up(std::string(rdma_event_str(event->event)) + " with status " + std::to_string(event->status) +
                    " came instead of " + rdma_event_str(type),
                here);
    }
}

Id Events::create(rdma_port_space space) const {
    rdma_cm_id* id = nullptr;
    must(rdma_create_id(channel_.get(), &id, nullptr, space));
    return Id(id);
}

Id Events::bound(const Ip& address, rdma_port_space space, Here here) const {
    Id id = create(space);
    must(rdma_bind_addr(id.get(), address.get()), here);
    return id;
}

Id Events::listener(const Ip& address, rdma_port_space space) const {
    Id id = bound(address, space);
    must(rdma_listen(id.get(), 0));
    return id;
}

Id Events::routed(const Ip& destination, rdma_port_space space) const {
    Id id = create(space);
    resolve(id.get(), destination);
    return id;
}

void Events::resolve(rdma_cm_id* id, const Ip& destination) const {
    must(rdma_resolve_addr(id, nullptr, destination.get(), 2000));
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    must(rdma_resolve_route(id, 2000));
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

Id Events::request(Here here) const { return Id(expect(RDMA_CM_EVENT_CONNECT_REQUEST, here)->id); }

Id Events::serve(Channel& client, const std::string& host) const {
    const Id listening = listener(host);
    client.tell(port_of(listening.get()));
    Id id = request();
    create_queue_pair(id.get());
    must(rdma_accept(id.get(), nullptr));
    expect(RDMA_CM_EVENT_ESTABLISHED);
    return id;
}

Id Events::dial(Channel& server, const std::string& host) const {
    Id id = routed({host, server.hear<std::uint16_t>()});
    create_queue_pair(id.get());
    must(rdma_connect(id.get(), nullptr));
    expect(RDMA_CM_EVENT_ESTABLISHED);
    return id;
}

BothEnds::BothEnds() {
    must(rdma_connect(active.get(), nominal_parameters()));
    passive = server.request();
}

void BothEnds::accept() const {
    must(rdma_accept(passive.get(), nominal_parameters()));
    client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
    must(rdma_establish(active.get()));
}

void BothEnds::establish() const {
    accept();
    server.expect(RDMA_CM_EVENT_ESTABLISHED);
}

ibv_qp_init_attr queue_pair_for(ibv_qp_type type) {
    return {.cap = {.max_send_wr = 8, .max_recv_wr = 8, .max_send_sge = 1, .max_recv_sge = 1},
            .qp_type = type,
            .sq_sig_all = 1};
}

void create_queue_pair(rdma_cm_id* id, Here here) {
    ibv_qp_init_attr wanted = queue_pair_for(id->qp_type);
    must(rdma_create_qp(id, nullptr, &wanted), here);
}

ibv_qp_attr attributes_of(ibv_qp* qp) {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr initial{};
    must(ibv_query_qp(qp, &attributes, IBV_QP_STATE, &initial));
    return attributes;
}

rdma_conn_param* nominal_parameters() {
    static rdma_conn_param parameters{.qp_num = 0x100};
    ++parameters.qp_num;  // Linux rejects a second connection from one queue pair as stale.
    return &parameters;
}

rdma_conn_param carrying(Bytes private_data) {
    rdma_conn_param parameters = *nominal_parameters();
    parameters.private_data = private_data.data();
    parameters.private_data_len = static_cast<std::uint8_t>(private_data.size());
    return parameters;
}

Bytes private_data_of(const Event& event) {
    const rdma_conn_param& parameters = event->param.conn;
    return {static_cast<std::uint8_t*>(const_cast<void*>(parameters.private_data)), parameters.private_data_len};
}

void exchange_messages(rdma_cm_id* id, Channel& peer) {
    constexpr std::size_t length = 1000;
    const Mapping memory(2 * length);
    const auto mr = own(rdma_reg_msgs(id, memory.data(), memory.size()));
    fill(memory.bytes(0, length), id->qp->qp_num);
    must(rdma_post_recv(id, id, memory.data() + length, length, mr.get()));
    const auto peers_seed = peer.exchange(id->qp->qp_num);
    must(rdma_post_send(id, nullptr, memory.data(), length, mr.get(), 0));

    ibv_wc completion{};
    ASSERT_EQ(rdma_get_send_comp(id, &completion), 1);
    ASSERT_EQ(completion.status, IBV_WC_SUCCESS);
    ASSERT_EQ(rdma_get_recv_comp(id, &completion), 1);
    ASSERT_EQ(completion.status, IBV_WC_SUCCESS);
    EXPECT_EQ(completion.wr_id, reinterpret_cast<std::uintptr_t>(id));
    EXPECT_TRUE(holds(memory.bytes(length, length), peers_seed));
    peer.barrier();
}

}  // namespace anyverbs::test
