#include "anyverbs/verbs/address.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>

#include "api/node.hpp"
#include "api/route.hpp"

namespace anyverbs {

using namespace detail;

namespace {

struct HandleNode : Protected<ibv_ah> {
    using Protected::Protected;
};

// Higher is better.
int rank_of(const GidEntry& entry) {
    if (entry.type != IBV_GID_TYPE_ROCE_V2) return 0;
    if (is_ipv4(entry.gid)) return entry.gid[12] == 169 && entry.gid[13] == 254 ? 2 : 4;
    return entry.gid[0] == 0xfe ? 1 : 3;
}

}  // namespace

bool detail::is_ipv4(const Gid& gid) {
    constexpr std::array<std::uint8_t, 12> prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
    return std::equal(prefix.begin(), prefix.end(), gid.begin());
}

LocalEnd::LocalEnd(const Device& device, const Path& chosen) : path(chosen), port(device.port(chosen.port)) {
    const std::vector<GidEntry> table = device.gids(path.port);
    const auto entry = path.gid_index ? std::ranges::find(table, *path.gid_index, &GidEntry::index)
                                      : std::ranges::max_element(table, {}, rank_of);
    if (entry == table.end()) {
        fail("Path", EADDRNOTAVAIL, "port {} of {} has no GID{}. Device::gids() lists its {}", path.port,
             device.info().name, path.gid_index ? fmt::format(" at index {}", *path.gid_index) : "", table.size());
    }
    source = *entry;
    check_limit("Path", "service_level", path.service_level, 15, "a packet");
}

ibv_ah_attr LocalEnd::route_to(const Address& peer) const {
    ibv_ah_attr route{.dlid = peer.lid, .sl = path.service_level, .port_num = path.port};
    const bool same_subnet = std::equal(peer.gid.begin(), peer.gid.begin() + 8, source.gid.begin());
    if (port.link_layer == IBV_LINK_LAYER_ETHERNET || (port.flags & IBV_QPF_GRH_REQUIRED) != 0 || peer.lid == 0 ||
        path.gid_index || (!same_subnet && peer.gid != Gid{})) {
        route.is_global = 1;
        std::ranges::copy(peer.gid, route.grh.dgid.raw);
        route.grh.sgid_index = static_cast<std::uint8_t>(source.index);
        route.grh.hop_limit = path.hop_limit;
        route.grh.traffic_class = path.traffic_class;
    }
    return route;
}

std::string to_string(Transport transport) {
    constexpr std::array names{"rc",           "uc",        "ud",  "xrc_initiator", "xrc_target",
                               "dc_initiator", "dc_target", "srd", "raw_packet"};
    const auto index = static_cast<std::size_t>(transport);
    return index < names.size() ? names[index] : fmt::format("transport {}", index);
}

std::string to_string(const Gid& gid) {
    std::array<char, INET6_ADDRSTRLEN> text{};
    return inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
}

std::string to_string(const Address& address) {
    return fmt::format("{} queue pair {:#x} at LID {}, GID {}", to_string(address.transport), address.number,
                       address.lid, to_string(address.gid));
}

AddressHandle::AddressHandle(const ProtectionDomain& domain, const Address& peer, const Path& path)
    : AddressHandle(domain, LocalEnd(domain.device(), path).route_to(peer), peer.number, peer.key) {}

AddressHandle::AddressHandle(const ProtectionDomain& domain, const ibv_ah_attr& attributes, std::uint32_t number,
                             std::uint64_t key)
    : number_(number), key_(key) {
    auto node = std::make_shared<HandleNode>(share<DomainNode>(domain));
    ibv_ah_attr copy = attributes;
    node->own("ibv_create_ah", verbs().ibv_create_ah(domain.raw(), &copy), verbs().ibv_destroy_ah);
    give(*this, node);
}

AddressHandle AddressHandle::reply_to(const ProtectionDomain& domain, const Completion& completion, Bytes received,
                                      std::uint32_t key, std::uint8_t port) {
    auto node = std::make_shared<HandleNode>(share<DomainNode>(domain));
    ibv_wc copy = completion.check().raw();
    ibv_grh header{};
    if (received.size() < sizeof header) {
        fail("AddressHandle::reply_to", EINVAL, "{} bytes cannot hold the 40 of the header", received.size());
    }
    std::memcpy(&header, received.data(), sizeof header);
    node->own("ibv_create_ah_from_wc", verbs().ibv_create_ah_from_wc(domain.raw(), &copy, &header, port),
              verbs().ibv_destroy_ah);
    auto handle = owner_of<AddressHandle>(node);
    handle.number_ = completion.source();
    handle.key_ = key;
    return handle;
}

}  // namespace anyverbs
