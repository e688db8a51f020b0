// Stands in front of the libc functions that list interfaces, ask about one, or choose a socket's own address.
#include "abi/paths/interfaces.hpp"

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <netpacket/packet.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "abi/paths/host.hpp"
#include "abi/paths/netlink/sockets.hpp"
#include "abi/paths/next.hpp"

namespace anyverbs::abi::paths {
namespace {

using InterfaceName = struct if_nameindex;  // A function has that name too.

union Address {
    sockaddr_storage room;  // A hardware address of InfiniBand runs past the end of sockaddr_ll.
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
    sockaddr_ll link;
};

Address ipv4(std::uint32_t address) {
    Address made{};
    made.v4 = {.sin_family = AF_INET, .sin_addr = {htonl(address)}};
    return made;
}

Address ipv6(const in6_addr& address) {
    Address made{};
    made.v6 = {.sin6_family = AF_INET6, .sin6_addr = address};
    return made;
}

Address hardware_address(const Interface& interface) {
    Address made{};
    made.link = {.sll_family = AF_PACKET,
                 .sll_ifindex = static_cast<int>(interface.index),
                 .sll_hatype = interface.hardware_type,
                 .sll_halen = interface.hardware_bytes};
    std::ranges::copy(interface.hardware_address,
                      reinterpret_cast<std::uint8_t*>(&made) + offsetof(sockaddr_ll, sll_addr));
    return made;
}

// What getifaddrs gives, in one allocation that begins with the list's head.
class AddressList {
public:
    explicit AddressList(bool has_ipv6) {
        for (const Interface& interface : interfaces_) add(interface, hardware_address(interface));
        for (const Interface& interface : interfaces_) {
            Entry& entry = add(interface, ipv4(interface.address));
            entry.head.ifa_netmask = &(entry.netmask = ipv4(interface.netmask)).any;
            if (!interface.is_loopback())
                entry.head.ifa_broadaddr = &(entry.broadcast = ipv4(interface.broadcast())).any;
        }
        if (has_ipv6) {
            in6_addr all_ones{};
            std::memset(&all_ones, 0xff, sizeof all_ones);
            Entry& entry = add(loopback, ipv6(in6addr_loopback));
            entry.head.ifa_netmask = &(entry.netmask = ipv6(all_ones)).any;
        }
    }

    ifaddrs* head() { return &entries_.front().head; }

private:
    struct Entry {
        ifaddrs head;
        std::array<char, IF_NAMESIZE> name;
        Address address, netmask, broadcast;
    };

    Entry& add(const Interface& interface, const Address& address) {
        Entry& entry = entries_[count_];
        if (count_ != 0) entries_[count_ - 1].head.ifa_next = &entry.head;
        ++count_;
        entry.name = interface.name;
        entry.address = address;
        entry.head = {.ifa_name = entry.name.data(), .ifa_flags = interface.flags, .ifa_addr = &entry.address.any};
        return entry;
    }

    std::array<Entry, 2 * (settings::max_nics + 1) + 1> entries_{};
    std::size_t count_ = 0;
    Interfaces interfaces_;
};

// What if_nameindex gives.
struct NameList {
    std::array<InterfaceName, settings::max_nics + 2> entries{};
    std::array<std::array<char, IF_NAMESIZE>, settings::max_nics + 1> names{};
};

bool has_ipv6_loopback(const ifaddrs* entry) {
    for (; entry != nullptr; entry = entry->ifa_next) {
        const bool is_ipv6 = entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == AF_INET6;
        if (is_ipv6 && (entry->ifa_flags & IFF_LOOPBACK) != 0) return true;
    }
    return false;
}

int list_addresses(ifconf& list) {
    const Interfaces interfaces;
    std::size_t count = interfaces.size();
    if (list.ifc_req != nullptr) {
        count = std::min(count, std::max(list.ifc_len, 0) / sizeof(ifreq));
        std::transform(interfaces.begin(), interfaces.begin() + count, list.ifc_req, [](const Interface& interface) {
            ifreq entry{};
            std::ranges::copy(interface.name, &entry.ifr_name[0]);
            entry.ifr_addr = ipv4(interface.address).any;
            return entry;
        });
    }
    list.ifc_len = static_cast<int>(count * sizeof(ifreq));
    return 0;
}

int tell_speed(ethtool_cmd* settings) {
    if (settings == nullptr) return fail(EFAULT);
    if (settings->cmd != ETHTOOL_GSET) return fail(EOPNOTSUPP);
    *settings = {.cmd = ETHTOOL_GSET, .duplex = DUPLEX_FULL, .port = PORT_OTHER};
    ethtool_cmd_speed_set(settings, megabits_per_second);
    return 0;
}

bool is_about_an_interface(std::uint32_t request) {
    return (request >= SIOCGIFNAME && request <= SIOCSIFNAME) || request == SIOCSIFHWADDR || request == SIOCGIFHWADDR ||
           request == SIOCGIFINDEX || (request >= SIOCGIFTXQLEN && request <= SIOCSMIIREG) || request == SIOCGIFMAP;
}

// Nothing for loopback, which is real. A request for eth0 must never reach the machine's eth0.
std::optional<int> answer(std::uint32_t request, ifreq& about) {
    const Interfaces interfaces;
    const Interface* found =
        request == SIOCGIFNAME ? interfaces.numbered(about.ifr_ifindex) : interfaces.named(&about.ifr_name[0]);
    if (found == nullptr) return fail(ENODEV);
    if (found->is_loopback()) return std::nullopt;
    switch (request) {
        case SIOCGIFNAME: std::ranges::copy(found->name, &about.ifr_name[0]); break;
        case SIOCGIFINDEX: about.ifr_ifindex = static_cast<int>(found->index); break;
        case SIOCGIFFLAGS: about.ifr_flags = static_cast<short>(found->flags); break;
        case SIOCGIFMTU: about.ifr_mtu = static_cast<int>(found->mtu); break;
        case SIOCGIFMETRIC: about.ifr_metric = 0; break;
        case SIOCGIFTXQLEN: about.ifr_qlen = queue_length; break;
        case SIOCGIFMAP: about.ifr_map = {}; break;
        case SIOCGIFADDR:
        case SIOCGIFDSTADDR: about.ifr_addr = ipv4(found->address).any; break;
        case SIOCGIFNETMASK: about.ifr_addr = ipv4(found->netmask).any; break;
        case SIOCGIFBRDADDR: about.ifr_addr = ipv4(found->broadcast()).any; break;
        case SIOCGIFHWADDR:
            about.ifr_hwaddr.sa_family = found->hardware_type;
            std::memcpy(&about.ifr_hwaddr.sa_data, found->hardware_address.data(), sizeof about.ifr_hwaddr.sa_data);
            break;
        case SIOCETHTOOL: return tell_speed(reinterpret_cast<ethtool_cmd*>(about.ifr_data));
        default: return fail(EOPNOTSUPP);
    }
    return 0;
}

// Linux would choose 127.0.0.1. If this fails, it still does.
void bind_to_own_address(int socket, std::uint8_t rail) {
    Address own{};
    socklen_t length = sizeof own;
    if (getsockname(socket, &own.any, &length) != 0) return;
    const Host host = own_host();
    const std::uint32_t address = htonl(host.address(rail < host.rails ? rail : 0));
    if (own.any.sa_family == AF_INET && own.v4.sin_port == 0 && own.v4.sin_addr.s_addr == INADDR_ANY) {
        own.v4.sin_addr.s_addr = address;
    } else if (own.any.sa_family == AF_INET6 && own.v6.sin6_port == 0 && IN6_IS_ADDR_UNSPECIFIED(&own.v6.sin6_addr)) {
        own.v6.sin6_addr.s6_addr32[2] = htonl(0xffff);
        own.v6.sin6_addr.s6_addr32[3] = address;
    } else {
        return;
    }
    // connect() then chooses the port, and can use one for many peers.
    const int yes = 1;
    setsockopt(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &yes, sizeof yes);
    static_cast<void>(bind(socket, &own.any, length));
}

}  // namespace

Interfaces::Interfaces() {
    const Host host = own_host();
    if (host) all_[count_++] = loopback;
    for (std::uint8_t rail = 0; rail < host.rails; ++rail)
        all_[count_++] = interface_at({host.number, rail}, (host.infiniband_rails >> rail & 1) != 0);
}

const Interface* Interfaces::named(const char* name) const {
    const Interface* found = std::find_if(
        begin(), end(), [name](const Interface& one) { return std::strncmp(one.name.data(), name, IF_NAMESIZE) == 0; });
    return found != end() ? found : nullptr;
}

const Interface* Interfaces::numbered(std::uint32_t index) const {
    const Interface* found = std::ranges::find(*this, index, &Interface::index);
    return found != end() ? found : nullptr;
}

std::optional<settings::Place> place_of(const sockaddr* address, socklen_t length) {
    if (address == nullptr || length < sizeof(sockaddr_in)) return std::nullopt;
    Address copy{};
    std::memcpy(&copy, address, std::min<std::size_t>(length, sizeof(sockaddr_in6)));
    if (copy.any.sa_family == AF_INET) return settings::place_at(ntohl(copy.v4.sin_addr.s_addr));
    if (copy.any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&copy.v6.sin6_addr)) return std::nullopt;
    return settings::place_at(ntohl(copy.v6.sin6_addr.s6_addr32[3]));
}

// NOLINTBEGIN(readability-identifier-naming): the names are glibc's.
DEFINE(void, freeifaddrs, (ifaddrs * list)) { own_host() ? std::free(list) : next_freeifaddrs.call<void>(list); }

DEFINE(int, getifaddrs, (ifaddrs * *out)) {
    if (!own_host()) return next_getifaddrs.call<int>(out);
    ifaddrs* real = nullptr;
    const bool has_ipv6 = next_getifaddrs.call<int>(&real) == 0 && has_ipv6_loopback(real);
    if (real != nullptr) next_freeifaddrs.call<void>(real);
    void* memory = std::malloc(sizeof(AddressList));
    if (memory == nullptr) return -1;
    *out = (new (memory) AddressList(has_ipv6))->head();
    return 0;
}

DEFINE(unsigned, if_nametoindex, (const char* name)) {
    if (!own_host()) return next_if_nametoindex.call<unsigned>(name);
    const Interfaces interfaces;
    const Interface* found = interfaces.named(name);
    if (found == nullptr) errno = ENODEV;
    return found != nullptr ? found->index : 0;
}

DEFINE(char*, if_indextoname, (unsigned index, char* out)) {
    if (!own_host()) return next_if_indextoname.call<char*>(index, out);
    const Interfaces interfaces;
    const Interface* found = interfaces.numbered(index);
    return found != nullptr ? std::strncpy(out, found->name.data(), IF_NAMESIZE) : fail<char*>(ENXIO);
}

DEFINE(InterfaceName*, if_nameindex, ()) {
    if (!own_host()) return next_if_nameindex.call<InterfaceName*>();
    void* memory = std::malloc(sizeof(NameList));
    if (memory == nullptr) return nullptr;
    auto* list = new (memory) NameList;
    std::size_t count = 0;
    for (const Interface& interface : Interfaces()) {
        list->entries[count] = {interface.index, (list->names[count] = interface.name).data()};
        ++count;
    }
    return list->entries.data();
}

DEFINE(void, if_freenameindex, (InterfaceName * list)) {
    own_host() ? std::free(list) : next_if_freenameindex.call<void>(list);
}

DEFINE(int, ioctl, (int file, unsigned long request, void* argument)) {
    const auto number = static_cast<std::uint32_t>(request);
    if (is_about_an_interface(number) && argument != nullptr && own_host()) {
        if (number == SIOCGIFCONF) return list_addresses(*static_cast<ifconf*>(argument));
        if (const auto result = answer(number, *static_cast<ifreq*>(argument))) return *result;
    }
    return next_ioctl.call<int>(file, request, argument);
}

DEFINE(int, setsockopt, (int socket, int level, int option, const void* value, socklen_t length)) {
    if (level == SOL_NETLINK && netlink::is_ours(socket)) return 0;
    if (level == SOL_SOCKET && option == SO_BINDTODEVICE && value != nullptr && own_host()) {
        std::array<char, IF_NAMESIZE> name{};
        std::memcpy(name.data(), value, std::min<std::size_t>(length, name.size() - 1));
        if (name.front() != '\0') {
            if (Interfaces().named(name.data()) == nullptr) return fail(ENODEV);
            value = loopback.name.data();
            length = loopback.name.size();
        }
    }
    return next_setsockopt.call<int>(socket, level, option, value, length);
}

DEFINE(int, connect, (int socket, const sockaddr* address, socklen_t length)) {
    if (netlink::is_ours(socket)) return 0;
    if (const auto place = own_host() ? place_of(address, length) : std::nullopt)
        bind_to_own_address(socket, place->rail);
    return next_connect.call<int>(socket, address, length);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace anyverbs::abi::paths
