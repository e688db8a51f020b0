// How an id gets its addresses, its device and its path, and joins multicast groups.
#include <linux/capability.h>

#include <algorithm>
#include <cerrno>
#include <optional>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/cm/id.hpp"
#include "nic/cm/manager.hpp"

namespace anyverbs::nic::cm {
namespace {

// On InfiniBand a route takes a query of the subnet administrator, which is all the head start that a server gets. On
// RoCE it takes only a turn of a kernel thread.
constexpr std::uint64_t kernel_turn_ns = 50'000;
constexpr std::uint64_t route_query_ns = 5'000'000;
constexpr std::uint32_t ipv4_gid_index = 3;
constexpr int kernel_not_supported = 524;  // ENOTSUPP, which was never meant to reach programs.

const Device& present(const Device& device) {
    if (device.condition() == Condition::dead) refuse(ENODEV, "a fault rule has removed {}", &device.name[0]);
    return device;
}

}  // namespace

const Device& Id::owner_of(const Address& address) const {
    const auto& devices = manager_.core.devices;
    const auto connects = [](const Device& device) { return !device.caps().has_own_fabric; };
    for (const Device& device : devices) {
        if (connects(device) && device.answers_to(address.as_gid())) return device;
    }
    const Device& named = devices[address.device_position(manager_.core.settings.host, devices.size())];
    if (connects(named)) return named;
    const auto first = std::ranges::find_if(devices, connects);
    if (first == devices.end())
        refuse(ENODEV, "EFA has no connection manager. Add a device with --nic generic or mlx5");
    return *first;
}

void Id::use_device_of(const Address& address) {
    route_.device = &present(owner_of(address));
    route_.source_gid = gid_for(*route_.device, address);
}

std::uint32_t Id::qkey() const noexcept {
    constexpr std::uint32_t ipoib_broadcast_qkey = 0x0b1b;
    return space_ == RDMA_PS_IPOIB ? ipoib_broadcast_qkey : RDMA_UDP_QKEY;
}

void Id::bind(const Address& address) { bind(address, reuse_address_ ? PortUse::shared : PortUse::exclusive); }

void Id::bind(const Address& address, PortUse use) {
    require(state_ == State::idle, "an id is bound only once");
    if (!address.is_wildcard() && (!address.is_local() || address.place_beyond(manager_.core.settings.host))) {
        refuse(EADDRNOTAVAIL,
               "{} is not an address of this host: bind the wildcard, loopback or an interface's address",
               address.text());
    }
    if (!address.is_wildcard()) present(owner_of(address));
    if (address.port() != 0 && address.port() < IPPORT_RESERVED && !has_capability(CAP_NET_BIND_SERVICE)) {
        refuse(EACCES, "port {} needs CAP_NET_BIND_SERVICE: use {} or above", address.port(), int{IPPORT_RESERVED});
    }
    binding_ = manager_.transport->bind({space_, address}, use, ipv6_only_);
    route_.source = address.with_port(binding_->port());
    route_.destination = Address::wildcard(address.family());
    // A simulated host has addresses of its own, so there, as in Linux, loopback is no device's. libfabric binds it,
    // and offers the host's addresses only if it gets no device.
    const bool is_hosts_loopback = manager_.core.settings.host && !place_of(address.as_gid());
    if (!address.is_wildcard() && !is_hosts_loopback) use_device_of(address);
    state_ = State::bound;
}

void Id::unbind() noexcept {
    binding_.reset();
    route_ = {};
    state_ = State::idle;
}

void Id::listen() {
    if (state_ == State::idle) bind(Address::wildcard(AF_INET));
    require(state_ == State::bound, "only an id that is new or just bound can listen");
    manager_.core.host.start();
    binding_->listen(ipv6_only_);
    manager_.add_listener(*this);
    state_ = State::listening;
}

bool Id::listens_for(const Service& service) const noexcept {
    const Address& own = route_.source;
    if (service.space != space_ || service.address.port() != own.port()) return false;
    if (!own.is_wildcard()) return own.same_host(service.address);
    return own.family() == service.address.family() || (!own.is_ipv4() && !ipv6_only_);
}

// For a destination on a real network. Explains why there is none.
std::optional<Address> Id::source_for(const Address& from, const Address& destination) const {
    const settings::Settings& settings = manager_.core.settings;
    std::optional<Address> source;
    const auto leaves_by_device = [&](const std::string& interface) {
        source = from.is_wildcard() ? destination.source_on(interface) : from;
        return source && owner_of(*source).find_gid(source->as_gid(), IBV_GID_TYPE_ROCE_V2);
    };
    // The routing table chooses first, since the kernel takes any IPv4 address to be on an interface that is named.
    if (settings.net.size() > 1 && leaves_by_device("")) return source;
    if (std::ranges::any_of(settings.net, leaves_by_device, &settings::Interface::name)) return source;
    if (settings.host) {
        explain("{} is on no simulated host: use a name such as host0", destination.text());
    } else if (settings.net.empty()) {
        explain("{} is on another host: run both sides with --net", destination.text());
    } else if (!source) {
        explain("no route leads to {} through {}: give --net the interface that has one", destination.text(),
                settings.net.front().name);
    } else {
        explain("{} cannot be reached from {}, which is no address of a device that --net has put on the network",
                destination.text(), source->text());
    }
    return std::nullopt;
}

void Id::resolve_address(const std::optional<Address>& source, Address destination) {
    require(state_ == State::idle || state_ == State::bound, "only an id that is new or just bound can resolve");
    const Address from =
        state_ == State::idle ? source.value_or(Address::wildcard(destination.family())) : route_.source;
    if (state_ == State::idle) {
        from.port() == 0 ? bind(from, PortUse::outgoing) : bind(from);
    }
    if (from.family() != destination.family()) {
        refuse(EINVAL, "source {} and destination {} must both be IPv4 or both IPv6", from.text(), destination.text());
    }
    if (destination.is_wildcard()) {
        destination = from.is_wildcard() ? Address::loopback(from.family(), destination.port())
                                         : from.with_port(destination.port());
    }
    const bool multicast = destination.is_multicast();
    const auto far = destination.place_beyond(manager_.core.settings.host);
    const bool remote = !multicast && !destination.is_local();
    std::optional<Address> near_end = multicast ? Address::loopback(from.family(), 0) : destination;
    if (far)
        near_end = Address::from_gid(
            default_gid(manager_.core.settings.host, owner_of(destination).index(), ipv4_gid_index), 0, 0);
    if (remote) near_end = source_for(from, destination);
    if (!near_end) return post(RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH);
    binding_->turn_outgoing();
    if (from.is_wildcard() || route_.device == nullptr) use_device_of(*near_end);
    if (from.is_wildcard()) route_.source = near_end->with_port(binding_->port());
    route_.destination = destination;
    route_.destination_gid = multicast ? group_gid_for(device(), destination, space_ == RDMA_PS_UDP)
                             : far     ? default_gid(far->host, far->rail, device().is_ethernet() ? ipv4_gid_index : 0)
                             : remote  ? destination.as_gid()
                                       : gid_for(owner_of(destination), destination);
    post(RDMA_CM_EVENT_ADDR_RESOLVED);
    state_ = State::address_resolved;
}

void Id::resolve_route() {
    require(state_ == State::address_resolved, "a route is resolved once, after RDMA_CM_EVENT_ADDR_RESOLVED");
    const ibv_gid& gid = route_.destination_gid;
    const auto far = route_.destination.place_beyond(device().host());
    const std::uint16_t lid = is_multicast(gid)            ? group_lid_for(gid)
                              : far && device().lid() != 0 ? lid_of(far->rail, first_lid_of(far->host))
                                                           : owner_of(route_.destination).lid();
    ibv_sa_path_rec path = make_path(device(), route_.source_gid, gid, lid, type_of_service_);
    // On Ethernet the path follows the ACK timeout, and so passes it on to the other side.
    if (const int timeout = ack_timeout_.value_or(0); timeout != 0 && device().is_ethernet())
        path.packet_life_time = static_cast<std::uint8_t>(std::min(timeout, 31) - 1);
    const std::uint64_t delay_ns =
        manager_.lateness_ns(settings::Liberty::no_grace, device().is_ethernet() ? kernel_turn_ns : route_query_ns);
    if (delay_ns != 0) manager_.core.host.start();
    route_.path = path;
    if (delay_ns == 0) return finish_route();
    state_ = State::resolving_route;
    set_alarm(Alarm::route, delay_ns);
}

void Id::finish_route() {
    post(RDMA_CM_EVENT_ROUTE_RESOLVED);
    state_ = State::route_resolved;
}

void Id::set_path(const ibv_path_record& record) {
    require(state_ == State::address_resolved, "a path is set once, after RDMA_CM_EVENT_ADDR_RESOLVED");
    const ibv_sa_path_rec path = unpack_path(record);
    if (path.mtu < IBV_MTU_256 || path.mtu > IBV_MTU_4096) {
        refuse(EINVAL, "the path's MTU code is {}: use one from IBV_MTU_256 (1) to IBV_MTU_4096 (5)", path.mtu);
    }
    if (!ends_at(reversed(path), device(), route_.source)) {
        refuse(EINVAL, "the path's sgid and slid are not those of {}, the id's device", &device().name[0]);
    }
    route_.path = path;
    finish_route();
}

void Id::join(const Address& group, bool receives, void* context) {
    if (!is_datagram()) refuse(EINVAL, "only a datagram id can join a group: create it with RDMA_PS_UDP");
    require(state_ == State::bound || state_ == State::address_resolved,
            "join a group after binding or resolving an address, and before resolving a route");
    if (device().is_ethernet() && !group.is_ipv4() && !group.is_wildcard()) {
        refuse(kernel_not_supported, "Linux joins no IPv6 group on RoCE v2: use a group in 224.0.0.0/4");
    }
    const ibv_gid gid = group_gid_for(device(), group, space_ == RDMA_PS_UDP);
    const std::uint16_t lid = group_lid_for(gid);

    auto event = make_event(RDMA_CM_EVENT_MULTICAST_JOIN);
    event->parameters.ud = {
        .private_data = context,
        .ah_attr = address_vector(device(), make_path(device(), route_.source_gid, gid, lid, type_of_service_)),
        .qp_num = multicast_qpn,
        .qkey = qkey()};
    event->attach = receives;
    event->join_count = std::make_shared<std::atomic<int>>(0);
    memberships_.push_back({group, gid, lid, receives, event->join_count});
    post(std::move(event));
}

Membership Id::leave(const Address& group) {
    require_usable();
    const auto found = std::ranges::find_if(memberships_, [&](const auto& held) {
        return held.group.same_host(group) && held.group.port() == group.port();
    });
    if (found == memberships_.end())
        refuse(EADDRNOTAVAIL, "the id has not joined {}: give the address and port with which it joined", group.text());
    Membership membership = *found;
    memberships_.erase(found);

    const auto unfetched = std::ranges::find_if(
        events_, [&](const auto& event) { return event->join_count == membership.unacknowledged; });
    if (unfetched != events_.end()) {
        channel_->withdraw(**unfetched);
        events_.erase(unfetched);
        membership.receives = false;  // Fetching the event is what attaches the queue pair.
    }
    return membership;
}

}  // namespace anyverbs::nic::cm
