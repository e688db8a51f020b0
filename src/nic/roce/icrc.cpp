#include "nic/roce/icrc.hpp"

#include <endian.h>
#include <libdeflate.h>
#include <netinet/in.h>

#include <array>
#include <cstring>

#include "nic/base/big_endian.hpp"
#include "nic/roce/packet.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::size_t udp_header = 8;
constexpr std::size_t ipv4_header = 20;
constexpr std::size_t ipv4_id_offset = 4;
constexpr std::uint64_t ones = UINT64_MAX;  // What may change on the way counts as ones.

std::uint32_t compute(const Envelope& envelope, std::span<const std::byte> packet) noexcept {
    std::array<std::byte, 8 + 40 + udp_header + base_header> headers;
    const std::size_t udp_length = udp_header + packet.size();
    FieldWriter fields(headers.data());
    fields.number(ones);  // In place of InfiniBand's local route header.
    if (is_ipv4(envelope.from)) {
        fields.number(0x45ff, 2);
        fields.number(ipv4_header + udp_length, 2);
        fields.number(envelope.ipv4_id);
        fields.number(0x4000, 2);
        fields.number(0xff00ffff | IPPROTO_UDP << 16, 4);
        fields.raw(&envelope.from.raw[12], 4);
        fields.raw(&envelope.to.raw[12], 4);
    } else {
        fields.number(0x6fffffff, 4);
        fields.number(udp_length, 2);
        fields.number(IPPROTO_UDP << 8 | 0xff, 2);
        fields.raw(&envelope.from, sizeof envelope.from);
        fields.raw(&envelope.to, sizeof envelope.to);
    }
    fields.number(envelope.source_port);
    fields.number(udp_port);
    fields.number(udp_length, 2);
    fields.number(ones, 2);
    fields.raw(packet.data(), 4);
    fields.number(ones, 1);  // The congestion marks.
    fields.raw(&packet[5], base_header - 5);
    const std::uint32_t of_headers = libdeflate_crc32(0, headers.data(), fields.place() - headers.data());
    return libdeflate_crc32(of_headers, &packet[base_header], packet.size() - base_header - icrc_size);
}

// Polynomials modulo CRC-32's, with x^0 in the top bit.
constexpr std::uint32_t modulus = 0xedb88320;
constexpr std::uint32_t one = 1U << 31;
constexpr std::uint32_t inverse_of_x = modulus << 1 | 1;

std::uint32_t multiply(std::uint32_t a, std::uint32_t b) noexcept {
    std::uint32_t product = 0;
    for (; a != 0; a <<= 1, b = b >> 1 ^ (modulus & -(b & 1))) product ^= b & -(a >> 31);
    return product;
}

// Multiplying by this takes a difference between two CRCs that many bytes back towards where it arose.
std::uint32_t rewinder(std::size_t bytes) noexcept {
    std::uint32_t power = one;
    for (std::uint32_t square = inverse_of_x, bits = 8 * bytes; bits != 0;
         bits >>= 1, square = multiply(square, square)) {
        if ((bits & 1) != 0) power = multiply(power, square);
    }
    return power;
}

}  // namespace

void write_icrc(const Envelope& envelope, std::span<std::byte> packet) noexcept {
    const std::uint32_t icrc = htole32(compute(envelope, packet));
    std::memcpy(packet.last(icrc_size).data(), &icrc, icrc_size);
}

bool has_valid_icrc(const Envelope& envelope, std::span<const std::byte> packet) noexcept {
    std::uint32_t icrc = 0;
    std::memcpy(&icrc, packet.last(icrc_size).data(), icrc_size);
    const std::uint32_t difference = le32toh(icrc) ^ compute(envelope, packet);
    if (difference == 0 || !is_ipv4(envelope.from)) return difference == 0;

    // Streams repeat their lengths. The engine's lock guards this.
    static struct {
        std::size_t bytes;
        std::uint32_t rewinder;
    } last{};
    const std::size_t from_id = ipv4_header - ipv4_id_offset + udp_header + packet.size() - icrc_size;
    if (last.bytes != from_id) last = {from_id, rewinder(from_id)};
    return multiply(difference, last.rewinder) <= UINT16_MAX;
}

}  // namespace anyverbs::nic::roce
