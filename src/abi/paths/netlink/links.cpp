// What routing netlink tells of a simulated host's interfaces, addresses and routes.
// clang-format off
#include "abi/paths/interfaces.hpp"  // glibc's headers must come before Linux's.
// clang-format on

#include <linux/if.h>
#include <linux/rtnetlink.h>

#include <bit>
#include <cerrno>

#include "abi/paths/netlink/messages.hpp"

namespace anyverbs::abi::paths::netlink {
namespace {

std::uint8_t prefix_bits(const Interface& interface) { return std::countl_one(interface.netmask); }

void describe_link(const Interface& interface, const Request& request, Reply& reply) {
    reply.begin(RTM_NEWLINK, request.is_dump());
    reply.append(ifinfomsg{.ifi_type = interface.hardware_type,
                           .ifi_index = static_cast<int>(interface.index),
                           .ifi_flags = interface.flags | IFF_LOWER_UP});
    reply.put_text(IFLA_IFNAME, interface.name.data());
    reply.put(IFLA_MTU, interface.mtu);
    reply.put(IFLA_TXQLEN, queue_length);
    reply.put(IFLA_OPERSTATE, static_cast<std::uint8_t>(interface.is_loopback() ? IF_OPER_UNKNOWN : IF_OPER_UP));
    reply.put_bytes(IFLA_ADDRESS, interface.hardware_address.data(), interface.hardware_bytes);
}

void describe_address(const Interface& interface, Reply& reply) {
    reply.begin(RTM_NEWADDR, true);
    reply.append(
        ifaddrmsg{.ifa_family = AF_INET,
                  .ifa_prefixlen = prefix_bits(interface),
                  .ifa_flags = IFA_F_PERMANENT,
                  .ifa_scope = static_cast<std::uint8_t>(interface.is_loopback() ? RT_SCOPE_HOST : RT_SCOPE_UNIVERSE),
                  .ifa_index = interface.index});
    reply.put(IFA_ADDRESS, htonl(interface.address));
    reply.put(IFA_LOCAL, htonl(interface.address));
    if (!interface.is_loopback()) reply.put(IFA_BROADCAST, htonl(interface.broadcast()));
    reply.put_text(IFA_LABEL, interface.name.data());
}

// To one destination, or to the interface's whole network.
void describe_route(const Interface& interface, std::optional<std::uint32_t> destination, Reply& reply) {
    const bool is_local = interface.is_loopback();
    const std::uint8_t table = is_local ? RT_TABLE_LOCAL : RT_TABLE_MAIN;
    reply.begin(RTM_NEWROUTE, !destination);
    reply.append(rtmsg{.rtm_family = AF_INET,
                       .rtm_dst_len = destination ? std::uint8_t{32} : prefix_bits(interface),
                       .rtm_table = table,
                       .rtm_protocol = RTPROT_KERNEL,
                       .rtm_scope = static_cast<std::uint8_t>(is_local ? RT_SCOPE_HOST : RT_SCOPE_LINK),
                       .rtm_type = static_cast<std::uint8_t>(is_local ? RTN_LOCAL : RTN_UNICAST)});
    reply.put(RTA_TABLE, std::uint32_t{table});
    reply.put(RTA_DST, htonl(destination.value_or(interface.address & interface.netmask)));
    reply.put(RTA_PREFSRC, htonl(interface.address));
    reply.put(RTA_OIF, interface.index);
}

int find_link(const Interfaces& interfaces, const Request& request, Reply& reply) {
    const auto name = find_attribute(after(request.body, sizeof(ifinfomsg)), IFLA_IFNAME);
    const Interface* found = name ? interfaces.named(value_in<decltype(Interface::name)>(*name).data())
                                  : interfaces.numbered(value_in<ifinfomsg>(request.body).ifi_index);
    if (found == nullptr) return ENODEV;
    describe_link(*found, request, reply);
    return 0;
}

int find_route(const Interfaces& interfaces, const Request& request, Reply& reply) {
    const auto wanted = find_attribute(after(request.body, sizeof(rtmsg)), RTA_DST);
    if (!wanted || value_in<rtmsg>(request.body).rtm_family != AF_INET) return ENETUNREACH;
    const std::uint32_t destination = ntohl(value_in<std::uint32_t>(*wanted));
    const Interface* found = nullptr;
    // Loopback has the widest network, and comes first.
    for (const Interface& interface : interfaces) {
        if (((destination ^ interface.address) & interface.netmask) == 0) found = &interface;
    }
    if (found == nullptr) return ENETUNREACH;
    describe_route(*found, destination, reply);
    return 0;
}

}  // namespace

int answer_about_links(const Request& request, Reply& reply) {
    const Interfaces interfaces;
    const std::uint16_t type = request.header.nlmsg_type;
    // Each kind of thing has four types: new, delete, get and set.
    if (type < RTM_BASE || type % 4 != RTM_GETLINK % 4) return EOPNOTSUPP;
    if (!request.is_dump()) {
        if (type == RTM_GETLINK) return find_link(interfaces, request, reply);
        return type == RTM_GETROUTE ? find_route(interfaces, request, reply) : EOPNOTSUPP;
    }
    const std::uint8_t family = value_in<rtgenmsg>(request.body).rtgen_family;
    const bool wants_ipv4 = family == AF_UNSPEC || family == AF_INET;
    // The host has nothing of any other kind, such as neighbours or rules.
    for (const Interface& interface : interfaces) {
        if (type == RTM_GETLINK) describe_link(interface, request, reply);
        if (type == RTM_GETADDR && wants_ipv4) describe_address(interface, reply);
        if (type == RTM_GETROUTE && wants_ipv4) describe_route(interface, std::nullopt, reply);
    }
    return 0;
}

}  // namespace anyverbs::abi::paths::netlink
