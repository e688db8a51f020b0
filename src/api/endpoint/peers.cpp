#include "api/endpoint/peers.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "anyverbs/vendors/efa.hpp"
#include "api/endpoint/queues.hpp"
#include "api/wire.hpp"

namespace anyverbs {

using namespace detail;

namespace {

// With SRD first, its addresses are also libfabric's FI_ADDR_EFA.
constexpr std::array transports{Transport::srd, Transport::ud, Transport::dc_target};
constexpr std::uint32_t max_number = 0xffffff;
constexpr std::uint8_t names_senders_bit = 0x80;

// FNV-1a. Both ends compute signatures with it, so it cannot change.
std::uint64_t hash(Bytes bytes, std::uint64_t state = 0xcbf29ce484222325) noexcept {
    for (const std::byte byte : bytes) state = (state ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3;
    return state;
}

// It is computed for every routed datagram, so it takes whole words. It never leaves this process.
std::uint64_t far_mark(const Gid& gid, std::uint32_t number) noexcept {
    std::uint64_t state = 0;
    for (const std::uint64_t word : std::bit_cast<std::array<std::uint64_t, 2>>(gid)) {
        state ^= word;
        state = (state ^ state >> 32U) * 0x9e3779b97f4a7c15;
        state = (state ^ state >> 32U) * 0x9e3779b97f4a7c15;
    }
    return state ^ number;
}

// Whether a datagram from there is known by its GID, since its LID is a router's or none.
bool is_far(const LocalEnd& local, const Gid& gid) noexcept {
    return local.port.link_layer == IBV_LINK_LAYER_ETHERNET ||
           !std::equal(gid.begin(), gid.begin() + 8, local.source.gid.begin());
}

// RoCE v2 over IPv4 puts its header in the last 20 of the 40 bytes, and leaves the others undefined.
Gid source_in(const std::byte* header, bool over_ipv4) noexcept {
    Gid gid{};
    if (over_ipv4) {
        gid[10] = gid[11] = 0xff;
        std::memcpy(&gid[12], header + 32, 4);
    } else {
        std::memcpy(gid.data(), header + offsetof(ibv_grh, sgid), gid.size());
    }
    return gid;
}

const char* name_of(Transport transport) {
    return transport == Transport::srd ? "srd" : transport == Transport::ud ? "ud" : "dc";
}

void check_address(const char* call, int error, const EndpointAddress& address) {
    if (std::ranges::count(transports, address.transport) == 0) {
        fail(call, error, "an endpoint's transport is srd, ud or dc_target, not {}", to_string(address.transport));
    }
    const bool is_dc = address.transport == Transport::dc_target;
    if (address.number > max_number || address.write_number > (address.transport != Transport::ud ? max_number : 0) ||
        address.key > INT32_MAX || (address.names_senders && !is_dc) || (address.gid == Gid{} && address.lid == 0)) {
        fail(call, error, "no endpoint has the address {}. Take it from Endpoint::address()", to_string(address));
    }
}

}  // namespace

std::array<std::byte, EndpointAddress::serialized_size> EndpointAddress::serialize() const noexcept {
    std::array<std::byte, serialized_size> bytes{};
    std::memcpy(bytes.data(), gid.data(), gid.size());
    store(&bytes[16], number);
    store(&bytes[20], key);
    store(&bytes[24], write_number);
    store(&bytes[28], lid);
    const auto code = std::ranges::find(transports, transport) - transports.begin();
    store(&bytes[30], static_cast<std::uint16_t>(code | (names_senders ? names_senders_bit : 0)));
    return bytes;
}

EndpointAddress EndpointAddress::parse(Bytes bytes) {
    constexpr const char* call = "EndpointAddress::parse";
    if (bytes.size() != serialized_size) {
        fail(call, EBADMSG, "an endpoint's address has {} bytes, not {}", serialized_size, bytes.size());
    }
    const auto kind = load<std::uint16_t>(&bytes[30]);
    const std::size_t code = kind & ~unsigned{names_senders_bit};
    if (code >= transports.size()) fail(call, EBADMSG, "these bytes are not the address of an endpoint");
    EndpointAddress address{.transport = transports[code],
                            .lid = load<std::uint16_t>(&bytes[28]),
                            .number = load<std::uint32_t>(&bytes[16]),
                            .write_number = load<std::uint32_t>(&bytes[24]),
                            .key = load<std::uint32_t>(&bytes[20]),
                            .names_senders = (kind & names_senders_bit) != 0};
    std::memcpy(address.gid.data(), bytes.data(), address.gid.size());
    check_address(call, EBADMSG, address);
    return address;
}

std::string to_string(const EndpointAddress& address) {
    return fmt::format("{}://[{}]:{}/{:#x}?key={:#x}", name_of(address.transport), to_string(address.gid), address.lid,
                       address.number, address.key);
}

std::uint64_t detail::signature_of(const EndpointAddress& address) noexcept { return hash(address.serialize()); }

PeersNode::PeersNode(const ProtectionDomain& parent, EndpointType type, const Path& path)
    : domain(owner_of<ProtectionDomain>(share<DomainNode>(parent))),
      limits(endpoint_limits(domain.device(), type, path.port)),
      local(domain.device(), path),
      is_efa(efa::is_supported(domain.device())) {}

PeersNode::~PeersNode() {
    if (!may_destroy()) return;
    for (const auto& [where, port] : ports) chosen_table()->ibv_destroy_ah(port.handle);
}

void PeersNode::fail_unknown(const char* call, Peer peer) const {
    fail(call, EINVAL, "there is no peer {} among the {} of the address table. Use what insert() returned",
         static_cast<std::int64_t>(peer), entries.size() - free_places.size());
}

EndpointAddress PeersNode::address_of(const Entry& entry) const {
    const auto& [gid, lid] = entry.port->first;
    return {limits.transport, gid, lid, entry.number, entry.write_number, entry.key, entry.names_senders};
}

std::uint64_t PeersNode::mark_of(const EndpointAddress& address, ibv_ah* handle) const {
    if (limits.transport == Transport::dc_target) return signature_of(address);
    if (is_efa) return near_mark(efa::handle_number(borrowed(handle)), address.number);
    return is_far(local, address.gid) ? far_mark(address.gid, address.number) : near_mark(address.lid, address.number);
}

std::uint64_t PeersNode::routed_mark(const ibv_wc& completion, const std::byte* header) const noexcept {
    const Gid gid = source_in(header, local.source.type == IBV_GID_TYPE_ROCE_V2 && is_ipv4(local.source.gid));
    return is_far(local, gid) ? far_mark(gid, completion.src_qp) : near_mark(completion.slid, completion.src_qp);
}

void PeersNode::grow_index() {
    for (const std::uint32_t place : std::exchange(index, std::vector(2 * index.size(), no_place))) {
        if (place != no_place) index[slot_of(entries[place].mark)] = place;
    }
}

// Those after it may have been pushed past it, so they are put in again.
void PeersNode::drop_from_index(std::size_t slot) noexcept {
    index[slot] = no_place;
    while (index[slot = (slot + 1) % index.size()] != no_place) {
        const std::uint32_t place = std::exchange(index[slot], no_place);
        index[slot_of(entries[place].mark)] = place;
    }
}

std::uint32_t PeersNode::place_of(const EndpointAddress& address, std::uint64_t mark) const {
    const std::uint32_t holder = index[slot_of(mark)];
    if (holder == no_place || address_of(entries[holder]) == address) return holder;
    for (auto [earlier, end] = displaced.equal_range(mark); earlier != end; ++earlier) {
        if (address_of(entries[earlier->second]) == address) return earlier->second;
    }
    return no_place;
}

void PeersNode::forget_mark(std::uint64_t mark, Peer peer) noexcept {
    const std::size_t slot = slot_of(mark);
    const auto [first, end] = displaced.equal_range(mark);
    if (first == end) return drop_from_index(slot);
    if (index[slot] == peer) peer = index[slot] = std::prev(end)->second;
    displaced.erase(std::find_if(first, end, [&](const auto& earlier) { return earlier.second == peer; }));
}

// insert() has made room in the list.
void PeersNode::release(Ports::iterator port) noexcept {
    if (--port->second.users != 0) return;
    if (port->second.handle == nullptr) {
        ports.erase(port);
    } else if (!std::exchange(port->second.retired, true)) {
        retired_ports.push_back(port);
    }
}

void PeersNode::destroy_retired() noexcept {
    if (retired_ports.empty()) return;
    if (std::ranges::any_of(endpoints, [](const EndpointNode* one) { return one->sends_under_way != 0; })) return;
    for (const Ports::iterator port : retired_ports) {
        port->second.retired = false;
        if (port->second.users != 0) continue;
        chosen_table()->ibv_destroy_ah(port->second.handle);
        ports.erase(port);
    }
    retired_ports.clear();
}

AddressTable::AddressTable(const ProtectionDomain& domain, EndpointType type, const Path& path) {
    Inside::set(*this, domain.raw(), make_guarded<PeersNode>(domain, type, path));
}

Peer AddressTable::insert(const EndpointAddress& address) {
    constexpr const char* call = "AddressTable::insert";
    auto& node = node_of<PeersNode>(*this);
    check_address(call, EINVAL, address);
    if (address.transport != node.limits.transport) {
        fail(call, EINVAL, "this table is for {} endpoints, which cannot reach {}", name_of(node.limits.transport),
             to_string(address));
    }
    const std::lock_guard guard(node.mutex);
    node.destroy_retired();
    node.retired_ports.reserve(std::bit_ceil(node.ports.size() + 1));
    const auto port = node.ports.try_emplace({address.gid, address.lid}).first;
    ++port->second.users;
    try {
        ibv_ah*& handle = port->second.handle;
        if (handle == nullptr) {
            ibv_ah_attr route = node.local.route_to({.gid = address.gid, .lid = address.lid});
            handle = check("ibv_create_ah", verbs().ibv_create_ah(raw(), &route));
        }
        const std::uint64_t mark = node.mark_of(address, handle);
        if (const std::uint32_t known = node.place_of(address, mark); known != PeersNode::no_place) {
            node.release(port);
            return known;
        }
        if (2 * node.entries.size() >= node.index.size()) node.grow_index();
        if (node.free_places.empty()) {
            node.entries.emplace_back();
            node.free_places.insert(node.entries.size() - 1);
        }
        const std::uint32_t place = *node.free_places.begin();
        std::uint32_t& holder = node.index[node.slot_of(mark)];
        if (holder != PeersNode::no_place) node.displaced.emplace(mark, holder);
        holder = place;
        node.free_places.erase(place);
        node.entries[place] = {
            handle, port, mark, address.number, address.write_number, address.key, address.names_senders};
        return place;
    } catch (...) {
        node.release(port);
        throw;
    }
}

void AddressTable::remove(Peer peer) {
    auto& node = node_of<PeersNode>(*this);
    const PeersNode::Entry entry = node.at("AddressTable::remove", peer);
    const std::lock_guard guard(node.mutex);
    for (EndpointNode* endpoint : node.endpoints) endpoint->flush_sends();
    node.free_places.insert(peer);
    node.forget_mark(entry.mark, peer);
    node.entries[peer] = {};
    node.release(entry.port);
    node.destroy_retired();
}

EndpointAddress AddressTable::address(Peer peer) const {
    const auto& node = node_of<PeersNode>(*this);
    return node.address_of(node.at("AddressTable::address", peer));
}

std::size_t AddressTable::size() const {
    const auto& node = node_of<PeersNode>(*this);
    return node.entries.size() - node.free_places.size();
}

}  // namespace anyverbs
