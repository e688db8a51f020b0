// Gives simulated hosts their names. libc is asked about the address in digits, which it answers with no query.
#include <arpa/inet.h>
#include <netdb.h>

#include <array>
#include <cstdlib>
#include <optional>

#include "abi/paths/host.hpp"
#include "abi/paths/interfaces.hpp"
#include "abi/paths/next.hpp"

namespace anyverbs::abi::paths {
namespace {

using settings::Place;

std::optional<Place> place_named(const char* name) {
    if (name == nullptr || !own_host()) return std::nullopt;
    const auto number = settings::host_named(name);
    // That also takes "3" and "host03", which are no names.
    if (!number || std::strlen(name) != std::strlen(name_of_host(*number))) return std::nullopt;
    return (*name | 0x20) == settings::host_prefix.front() ? std::optional(Place{*number, 0}) : std::nullopt;
}

std::optional<Place> place_in_digits(const char* text) {
    in_addr address{};
    if (text == nullptr || !own_host() || inet_pton(AF_INET, text, &address) != 1) return std::nullopt;
    return settings::place_at(ntohl(address.s_addr));
}

std::optional<Place> place_in_bytes(const void* bytes, socklen_t length, int family) {
    in_addr address{};
    if (bytes == nullptr || family != AF_INET || length != sizeof address || !own_host()) return std::nullopt;
    std::memcpy(&address, bytes, sizeof address);
    return settings::place_at(ntohl(address.s_addr));
}

std::array<char, INET_ADDRSTRLEN> digits_of(Place place) {
    std::array<char, INET_ADDRSTRLEN> text{};
    const in_addr address{htonl(settings::address_of(place))};
    inet_ntop(AF_INET, &address, text.data(), text.size());
    return text;
}

hostent* named(hostent* entry, Place place) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the caller may only read it.
    if (entry != nullptr) entry->h_name = const_cast<char*>(name_of_host(place.host));
    return entry;
}

// Where the functions whose names end in _r put their answer.
struct Answer {
    hostent* entry;
    char* buffer;
    std::size_t room;
    hostent** out;
    int* error;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are glibc's.
DEFINE(int, getaddrinfo, (const char* name, const char* service, const addrinfo* hints, addrinfo** out)) {
    const auto by_name = hints == nullptr || (hints->ai_flags & AI_NUMERICHOST) == 0 ? place_named(name) : std::nullopt;
    const auto place = by_name ? by_name : place_in_digits(name);
    if (!place) return next_getaddrinfo.call<int>(name, service, hints, out);

    addrinfo wanted = hints != nullptr ? *hints : addrinfo{};
    // A simulated host has an IPv4 address, even on a machine that has only loopback.
    wanted.ai_flags = (wanted.ai_flags & ~AI_ADDRCONFIG) | AI_NUMERICHOST;
    const int result = next_getaddrinfo.call<int>(digits_of(*place).data(), service, &wanted, out);
    if (result == 0 && by_name && (*out)->ai_canonname != nullptr) {
        const char* canonical = name_of_host(place->host);
        std::memcpy((*out)->ai_canonname, canonical, std::strlen(canonical) + 1);  // It is shorter than the digits.
    }
    return result;
}

DEFINE(int, getnameinfo,
       (const sockaddr* address, socklen_t length, char* name, socklen_t room, char* service, socklen_t service_room,
        int flags)) {
    const bool wants_name = name != nullptr && room != 0 && (flags & NI_NUMERICHOST) == 0;
    const auto place = wants_name && own_host() ? place_of(address, length) : std::nullopt;
    if (!place) return next_getnameinfo.call<int>(address, length, name, room, service, service_room, flags);

    const char* found = name_of_host(place->host);
    if (std::strlen(found) >= room) return EAI_OVERFLOW;
    std::memcpy(name, found, std::strlen(found) + 1);
    if (service == nullptr) return 0;
    return next_getnameinfo.call<int>(address, length, nullptr, 0, service, service_room, flags & ~NI_NAMEREQD);
}

DEFINE(hostent*, gethostbyname, (const char* name)) {
    const auto place = place_named(name);
    return place ? named(next_gethostbyname.call<hostent*>(digits_of(*place).data()), *place)
                 : next_gethostbyname.call<hostent*>(name);
}

DEFINE(hostent*, gethostbyname2, (const char* name, int family)) {
    if (!place_named(name)) return next_gethostbyname2.call<hostent*>(name, family);
    if (family == AF_INET) return interposed_gethostbyname(name);
    h_errno = NO_DATA;
    return nullptr;
}

DEFINE(hostent*, gethostbyaddr, (const void* address, socklen_t length, int family)) {
    const auto place = place_in_bytes(address, length, family);
    return place ? named(next_gethostbyname.call<hostent*>(digits_of(*place).data()), *place)
                 : next_gethostbyaddr.call<hostent*>(address, length, family);
}

static int describe(Place place, Answer answer);

DEFINE(int, gethostbyname_r, (const char* name, hostent* entry, char* buffer, size_t n, hostent** out, int* error)) {
    const auto place = place_named(name);
    return place ? describe(*place, {entry, buffer, n, out, error})
                 : next_gethostbyname_r.call<int>(name, entry, buffer, n, out, error);
}

DEFINE(int, gethostbyname2_r,
       (const char* name, int family, hostent* entry, char* buffer, size_t n, hostent** out, int* error)) {
    const auto place = place_named(name);
    if (!place) return next_gethostbyname2_r.call<int>(name, family, entry, buffer, n, out, error);
    if (family == AF_INET) return describe(*place, {entry, buffer, n, out, error});
    *out = nullptr;
    *error = NO_DATA;
    return 0;
}

DEFINE(int, gethostbyaddr_r,
       (const void* address, socklen_t length, int family, hostent* entry, char* buffer, size_t n, hostent** out,
        int* error)) {
    const auto place = place_in_bytes(address, length, family);
    return place ? describe(*place, {entry, buffer, n, out, error})
                 : next_gethostbyaddr_r.call<int>(address, length, family, entry, buffer, n, out, error);
}
// NOLINTEND(readability-identifier-naming)

static int describe(Place place, Answer answer) {
    const int result = next_gethostbyname_r.call<int>(digits_of(place).data(), answer.entry, answer.buffer, answer.room,
                                                      answer.out, answer.error);
    if (result == 0) named(*answer.out, place);
    return result;
}

}  // namespace anyverbs::abi::paths
