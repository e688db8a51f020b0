#include "nic/ethernet/rss.hpp"

#include <netinet/in.h>

#include <cerrno>

#include "nic/base/misuse.hpp"
#include "nic/base/refusal.hpp"
#include "nic/protocol/caps.hpp"

namespace anyverbs::nic::ethernet {
namespace {

constexpr std::size_t key_length = 40;

void check(const ibv_rx_hash_conf& wanted, std::size_t table_size, bool sees_tunnels) {
    const auto has = [&](std::uint64_t bits) { return (wanted.rx_hash_fields_mask & bits) != 0; };
    if (wanted.rx_hash_function != IBV_RX_HASH_FUNC_TOEPLITZ)
        refuse(EOPNOTSUPP, "rx_hash_function is {}, and the only one is IBV_RX_HASH_FUNC_TOEPLITZ",
               wanted.rx_hash_function);
    if (wanted.rx_hash_key_len != key_length)
        refuse(EINVAL, "rx_hash_key_len is {}, and must be {}", wanted.rx_hash_key_len, key_length);
    if (wanted.rx_hash_key == nullptr) refuse_null("rx_hash_key");
    if (has(~rss_fields))
        refuse(EOPNOTSUPP, "rx_hash_fields_mask has {:#x}, and only addresses and TCP or UDP ports can be hashed",
               wanted.rx_hash_fields_mask & ~rss_fields);
    if (has(IBV_RX_HASH_INNER) && !sees_tunnels)
        refuse(EOPNOTSUPP, "IBV_RX_HASH_INNER needs mlx5dv_create_qp with MLX5DV_QP_CREATE_TUNNEL_OFFLOADS");
    if (wanted.rx_hash_fields_mask == 0 && table_size != 1)
        refuse(EINVAL, "rx_hash_fields_mask is 0, and the table has {} entries. Name the fields to hash", table_size);
    if (has(IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4) && has(IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6))
        refuse(EINVAL, "one queue pair cannot hash both IPv4 and IPv6 addresses. Make one for each");
    if (has(IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP) &&
        has(IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP))
        refuse(EINVAL, "one queue pair cannot hash both TCP and UDP ports. Make one for each");
}

}  // namespace

RssHash::RssHash(const ibv_rx_hash_conf& wanted, std::size_t table_size, bool sees_tunnels)
    : fields_(wanted.rx_hash_fields_mask) {
    check(wanted, table_size, sees_tunnels);
    for (std::size_t bit = 0; bit != 8 * longest_input; ++bit) {
        std::uint64_t bytes = 0;
        for (std::size_t i = 0; i != 5; ++i) bytes = bytes << 8 | wanted.rx_hash_key[bit / 8 + i];
        const auto window = static_cast<std::uint32_t>(bytes >> (8 - bit % 8));
        for (std::uint32_t value = 0; value != 16; ++value) {
            if ((value & 8U >> bit % 4) != 0) terms_[bit / 4][value] ^= window;
        }
    }
}

std::uint32_t RssHash::of(const Headers& headers) const noexcept {
    const bool is_inner = (fields_ & IBV_RX_HASH_INNER) != 0;
    const Fields& fields = is_inner ? headers.key.inner : headers.key.outer;
    std::uint32_t hash = 0;
    const auto* term = terms_.data();
    const auto add = [&](std::uint64_t field, const void* bytes, std::size_t length) {
        if ((fields_ & field) == 0) return;
        for (const std::uint8_t byte : std::span(static_cast<const std::uint8_t*>(bytes), length)) {
            hash ^= term[0][byte >> 4] ^ term[1][byte & 15];
            term += 2;
        }
    };
    if (fields.ip_version == 0) return 0;
    const bool is_ipv4 = fields.ip_version == 4;
    add(is_ipv4 ? IBV_RX_HASH_SRC_IPV4 : IBV_RX_HASH_SRC_IPV6, &fields.source_ip, is_ipv4 ? 4 : 16);
    add(is_ipv4 ? IBV_RX_HASH_DST_IPV4 : IBV_RX_HASH_DST_IPV6, &fields.destination_ip, is_ipv4 ? 4 : 16);
    const bool is_tcp = fields.protocol == IPPROTO_TCP;
    add(is_tcp ? IBV_RX_HASH_SRC_PORT_TCP : IBV_RX_HASH_SRC_PORT_UDP, &fields.source_port, 2);
    add(is_tcp ? IBV_RX_HASH_DST_PORT_TCP : IBV_RX_HASH_DST_PORT_UDP, &fields.destination_port, 2);
    return hash;
}

}  // namespace anyverbs::nic::ethernet
