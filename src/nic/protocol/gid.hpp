// Facts about GIDs.
#pragma once

#include <arpa/inet.h>
#include <endian.h>
#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

namespace anyverbs::nic {

inline ibv_gid make_gid(std::uint64_t high, std::uint64_t low) noexcept {
    return {.global = {.subnet_prefix = htobe64(high), .interface_id = htobe64(low)}};
}
// From an IPv4 address in network order.
inline ibv_gid mapped_gid(std::uint32_t address) noexcept { return make_gid(0, 0xffff'0000'0000 | be32toh(address)); }

inline bool is_ipv4(const ibv_gid& gid) noexcept {
    return gid.global.subnet_prefix == 0 && be64toh(gid.global.interface_id) >> 32 == 0xffff;
}
inline bool is_link_local(const ibv_gid& gid) noexcept { return gid.raw[0] == 0xfe && gid.raw[1] >> 6 == 2; }
inline bool is_multicast(const ibv_gid& gid) noexcept {
    return gid.raw[0] == 0xff || (is_ipv4(gid) && gid.raw[12] >> 4 == 14);
}

inline std::array<char, INET6_ADDRSTRLEN> text_of(const ibv_gid& gid) noexcept {
    const bool short_form = is_ipv4(gid);
    std::array<char, INET6_ADDRSTRLEN> text{};
    inet_ntop(short_form ? AF_INET : AF_INET6, &gid.raw[short_form ? 12 : 0], text.data(), text.size());
    return text;
}

// For maps.
using GidKey = std::pair<std::uint64_t, std::uint64_t>;
inline GidKey key_of(const ibv_gid& gid) noexcept { return {gid.global.subnet_prefix, gid.global.interface_id}; }
inline bool same_gid(const ibv_gid& a, const ibv_gid& b) noexcept { return key_of(a) == key_of(b); }

// No two IPv4 addresses have the same one.
inline std::uint32_t digest_of(const ibv_gid& gid) noexcept {
    const std::uint64_t mixed = gid.global.subnet_prefix * 0x9e3779b97f4a7c15 ^ gid.global.interface_id;
    return static_cast<std::uint32_t>(mixed ^ mixed >> 32);
}

}  // namespace anyverbs::nic
