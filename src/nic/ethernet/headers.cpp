#include "nic/ethernet/headers.hpp"

#include <linux/if_ether.h>
#include <netinet/in.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>

#include <cstring>

namespace anyverbs::nic::ethernet {
namespace {

constexpr std::uint16_t vxlan_port = 4789;
constexpr std::uint32_t most_vlan_tags = 2;

// One stack of headers. Each step copies its header first, since the frame may lie in memory that others can write.
class Parser {
public:
    Parser(std::span<const std::byte> frame, std::uint32_t start, Fields& fields, Offsets& offsets) noexcept
        : frame_(frame), position_(start), fields_(fields), offsets_(offsets) {}

    // These two are true if they have come to the payload of an IP packet that is no fragment.
    bool read_ethernet() noexcept {
        if (!take(fields_.destination_mac) || !take(fields_.source_mac) || !take(fields_.ether_type)) return false;
        for (std::uint32_t tags = 0; tags != most_vlan_tags; ++tags) {
            const bool is_customers = fields_.ether_type == htons(ETH_P_8021Q);
            std::array<__be16, 2> tag{};
            if ((!is_customers && fields_.ether_type != htons(ETH_P_8021AD)) || !take(tag)) break;
            if (tags == 0 && is_customers) {
                fields_.has_vlan = 1;
                fields_.vlan = tag[0];
            }
            fields_.ether_type = tag[1];
        }
        return read_network(fields_.ether_type);
    }
    bool read_network(__be16 type) noexcept {
        return type == htons(ETH_P_IP) ? read_ipv4() : type == htons(ETH_P_IPV6) && read_ipv6();
    }

    void read_transport() noexcept {
        const std::uint32_t start = position_;
        if (udphdr udp{}; fields_.protocol == IPPROTO_UDP && take(udp)) {
            fields_.source_port = udp.source;
            fields_.destination_port = udp.dest;
        } else if (tcphdr tcp{};
                   fields_.protocol == IPPROTO_TCP && take(tcp) && tcp.doff >= 5 && skip(4 * tcp.doff - sizeof tcp)) {
            fields_.source_port = tcp.source;
            fields_.destination_port = tcp.dest;
        } else {
            return;
        }
        offsets_.transport = start;
        offsets_.payload = position_;
        if (offsets_.end < position_) offsets_.end = 0;
    }

    // Gives the ether type of what the tunnel carries, or zero.
    __be16 read_tunnel(MatchKey& key) noexcept {
        if (fields_.protocol == IPPROTO_GRE) return read_gre(key);
        std::array<__be32, 2> vxlan{};
        if (fields_.protocol != IPPROTO_UDP || fields_.destination_port != htons(vxlan_port) || !take(vxlan)) return 0;
        key.vxlan_id = htonl(ntohl(vxlan[1]) >> 8);
        return htons(ETH_P_TEB);
    }

    [[nodiscard]] std::uint32_t position() const noexcept { return position_; }

private:
    bool skip(std::size_t length) noexcept {
        if (length > frame_.size() - position_) return false;
        position_ += static_cast<std::uint32_t>(length);
        return true;
    }
    template <class T>
    bool take(T& value) noexcept {
        if (!skip(sizeof value)) return false;
        std::memcpy(&value, &frame_[position_ - sizeof value], sizeof value);
        return true;
    }
    void found_network(std::uint32_t start, std::uint8_t version, std::uint32_t length) noexcept {
        fields_.ip_version = version;
        offsets_.network = start;
        if (start + length >= position_ && start + length <= frame_.size()) offsets_.end = start + length;
    }

    bool read_ipv4() noexcept {
        const std::uint32_t start = position_;
        iphdr ip{};
        if (!take(ip) || ip.version != 4 || ip.ihl < 5 || !skip(4 * ip.ihl - sizeof ip)) return false;
        found_network(start, 4, ntohs(ip.tot_len));
        std::memcpy(fields_.source_ip.data(), &ip.saddr, sizeof ip.saddr);
        std::memcpy(fields_.destination_ip.data(), &ip.daddr, sizeof ip.daddr);
        fields_.protocol = ip.protocol;
        fields_.traffic_class = ip.tos;
        return (ip.frag_off & htons(IP_MF | IP_OFFMASK)) == 0;
    }

    bool read_ipv6() noexcept {
        const std::uint32_t start = position_;
        ip6_hdr ip{};
        if (!take(ip) || ntohl(ip.ip6_flow) >> 28 != 6) return false;
        found_network(start, 6, sizeof ip + ntohs(ip.ip6_plen));
        std::memcpy(fields_.source_ip.data(), &ip.ip6_src, sizeof ip.ip6_src);
        std::memcpy(fields_.destination_ip.data(), &ip.ip6_dst, sizeof ip.ip6_dst);
        fields_.traffic_class = static_cast<std::uint8_t>(ntohl(ip.ip6_flow) >> 20);
        fields_.flow_label = ip.ip6_flow & htonl(0xfffff);
        fields_.protocol = ip.ip6_nxt;
        while (fields_.protocol == IPPROTO_HOPOPTS || fields_.protocol == IPPROTO_DSTOPTS) {
            ip6_ext options{};
            if (!take(options) || !skip(8 * (options.ip6e_len + std::size_t{1}) - sizeof options)) return false;
            fields_.protocol = options.ip6e_nxt;
        }
        return true;
    }

    __be16 read_gre(MatchKey& key) noexcept {
        constexpr std::uint16_t with_checksum = 0x8000;
        constexpr std::uint16_t with_key = 0x2000;
        constexpr std::uint16_t with_sequence = 0x1000;
        std::array<__be16, 2> head{};
        if (!take(head)) return 0;
        key.gre_protocol = head[1];
        const auto has = [flags = ntohs(head[0])](std::uint16_t flag) { return (flags & flag) != 0; };
        const bool is_whole = (!has(with_checksum) || skip(4)) && (!has(with_key) || take(key.gre_key)) &&
                              (!has(with_sequence) || skip(4));
        return is_whole ? head[1] : 0;
    }

    std::span<const std::byte> frame_;
    std::uint32_t position_;
    Fields& fields_;
    Offsets& offsets_;
};

}  // namespace

Headers::Headers(std::span<const std::byte> frame) noexcept {
    Parser outside(frame, 0, key.outer, outer);
    if (!outside.read_ethernet()) return;
    outside.read_transport();
    const __be16 carried = outside.read_tunnel(key);
    if (carried == 0) return;
    Parser inside(frame, outside.position(), key.inner, inner);
    if (carried == htons(ETH_P_TEB) ? inside.read_ethernet() : inside.read_network(carried)) inside.read_transport();
    is_tunnelled = inside.position() != outside.position();
}

}  // namespace anyverbs::nic::ethernet
