#include "ethernet/frames.hpp"

#include <arpa/inet.h>

#include <numeric>
#include <stdexcept>

namespace anyverbs::test {
namespace {

Frame number(std::uint64_t value, unsigned width) {
    Frame bytes;
    while (width-- != 0) bytes.push_back(static_cast<std::uint8_t>(value >> 8 * width));
    return bytes;
}

Frame address(const std::string& text) {
    Frame bytes(text.find(':') == std::string::npos ? 4 : 16);
    if (inet_pton(bytes.size() == 4 ? AF_INET : AF_INET6, text.c_str(), bytes.data()) != 1)
        throw std::invalid_argument(text);
    return bytes;
}

void put_checksum(Frame& into, std::size_t offset, const Frame& covered) {
    std::uint32_t sum = 0;
    for (std::size_t i = 0; i != covered.size(); ++i) sum += covered[i] << (i % 2 == 0 ? 8 : 0);
    while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
    into[offset] = static_cast<std::uint8_t>(~sum >> 8);
    into[offset + 1] = static_cast<std::uint8_t>(~sum);
}

Frame transport_of(const Packet& packet, const Frame& addresses) {
    if (packet.protocol != tcp && packet.protocol != udp) return packet.payload;
    const Frame rest = packet.protocol == udp ? number(8 + packet.payload.size(), 2) + Frame(2)
                                              : number(packet.sequence, 4) + number(1, 4) +
                                                    Frame{0x50, packet.tcp_flags, 0xff, 0xff, 0, 0, 0, 0};
    Frame all = number(packet.source_port, 2) + number(packet.port, 2) + rest + packet.payload;
    const Frame pseudo_header = addresses + number(packet.protocol, 2) + number(all.size(), 2);
    if (packet.has_checksums) put_checksum(all, packet.protocol == udp ? 6 : 16, pseudo_header + all);
    return all;
}

}  // namespace

Frame filler(std::size_t length, std::uint8_t first) {
    Frame bytes(length);
    std::iota(bytes.begin(), bytes.end(), first);
    return bytes;
}

Frame operator+(Frame first, const Frame& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

Frame Packet::frame() const {
    const Frame addresses = address(source) + address(destination);
    const Frame transport = transport_of(*this, addresses);
    Frame link = Frame(to.begin(), to.end()) + Frame(from.begin(), from.end());
    if (vlan) link = link + number(0x8100, 2) + number(*vlan, 2);
    if (addresses.size() == 32) {
        return link + number(0x86dd, 2) + number(6U << 28 | traffic_class << 20 | flow_label, 4) +
               number(transport.size(), 2) + Frame{protocol, 64} + addresses + transport;
    }
    Frame network = Frame{0x45, traffic_class} + number(20 + transport.size(), 2) + number(identification, 2) +
                    Frame{0x40, 0, 64, protocol, 0, 0} + addresses;
    if (has_checksums) put_checksum(network, 10, Frame(network));
    return link + number(0x0800, 2) + network + transport;
}

Packet in_vxlan(Packet outer, std::uint32_t id, const Packet& inner) {
    outer.port = 4789;
    outer.payload = Frame{8, 0, 0, 0} + number(id << 8, 4) + inner.frame();
    return outer;
}

Packet in_gre(Packet outer, std::uint32_t key, const Packet& inner) {
    outer.protocol = gre;
    outer.payload = Frame{0x20, 0, 0x65, 0x58} + number(key, 4) + inner.frame();
    return outer;
}

}  // namespace anyverbs::test
