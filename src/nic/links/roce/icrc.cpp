#include "nic/links/roce/icrc.hpp"

#include <endian.h>
#include <libdeflate.h>
#include <netinet/in.h>

#include "nic/protocol/gid.hpp"
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "nic/base/big_endian.hpp"
#include "nic/links/roce/packet.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::size_t ipv4_id_offset = 4;
constexpr std::uint64_t ones = UINT64_MAX;  // What may change on the way counts as ones.

// Polynomials modulo CRC-32's, with x^0 in the top bit.
constexpr std::uint32_t modulus = 0xedb88320;
constexpr std::uint32_t one = 1U << 31;
constexpr std::uint32_t inverse_of_x = modulus << 1 | 1;

constexpr std::uint32_t multiply(std::uint32_t a, std::uint32_t b) noexcept {
    std::uint32_t product = 0;
    for (; a != 0; a <<= 1, b = b >> 1 ^ (modulus & -(b & 1))) product ^= b & -(a >> 31);
    return product;
}

constexpr std::uint32_t power(std::uint32_t base, std::size_t exponent) noexcept {
    std::uint32_t result = one;
    for (; exponent != 0; exponent >>= 1, base = multiply(base, base)) {
        if ((exponent & 1) != 0) result = multiply(result, base);
    }
    return result;
}

// Before 1.20 the library uses a quarter of the width that some processors have, and then takes half of a stream's
// time.
#if defined(__x86_64__) && LIBDEFLATE_VERSION_MAJOR == 1 && LIBDEFLATE_VERSION_MINOR < 20
constexpr std::size_t stride = 2 * sizeof(__m512i);

constexpr long long for_first_word = power(one >> 1, 8 * stride + 31);
constexpr long long for_second_word = power(one >> 1, 8 * stride - 33);

using Stride = std::array<std::byte, stride>;

// These two multiply each stride onto the next, which keeps the CRC, and leave the last.
[[gnu::target("avx512f,vpclmulqdq")]] void fold_512(std::uint32_t crc, std::span<const std::byte> bytes,
                                                    Stride& last) noexcept {
    const __m512i factors = _mm512_set4_epi64(for_second_word, for_first_word, for_second_word, for_first_word);
    __m512i front = _mm512_loadu_si512(bytes.data()) ^ _mm512_maskz_set1_epi32(1, static_cast<int>(~crc));
    __m512i back = _mm512_loadu_si512(&bytes[stride / 2]);
    for (std::size_t at = stride; at != bytes.size(); at += stride) {
        front = _mm512_clmulepi64_epi128(front, factors, 0) ^ _mm512_clmulepi64_epi128(front, factors, 0x11) ^
                _mm512_loadu_si512(&bytes[at]);
        back = _mm512_clmulepi64_epi128(back, factors, 0) ^ _mm512_clmulepi64_epi128(back, factors, 0x11) ^
               _mm512_loadu_si512(&bytes[at + stride / 2]);
    }
    _mm512_storeu_si512(last.data(), front);
    _mm512_storeu_si512(&last[stride / 2], back);
    _mm256_zeroupper();
}

[[gnu::target("avx2,vpclmulqdq")]] void fold_256(std::uint32_t crc, std::span<const std::byte> bytes,
                                                 Stride& last) noexcept {
    constexpr std::size_t lanes = stride / sizeof(__m256i);
    const __m256i factors = _mm256_set_epi64x(for_second_word, for_first_word, for_second_word, for_first_word);
    const __m256i_u* next =
        static_cast<const __m256i_u*>(static_cast<const void*>(bytes.data()));  // NOLINT(modernize-use-auto)
    __m256i sums[lanes] = {next[0] ^ _mm256_set_epi64x(0, 0, 0, ~crc), next[1], next[2], next[3]};
    for (const __m256i_u* end = next + bytes.size() / sizeof(__m256i); (next += lanes) != end;) {
#pragma GCC unroll 4
        for (std::size_t lane = 0; lane != lanes; ++lane)
            sums[lane] = _mm256_clmulepi64_epi128(sums[lane], factors, 0) ^ next[lane] ^
                         _mm256_clmulepi64_epi128(sums[lane], factors, 0x11);
    }
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane != lanes; ++lane) reinterpret_cast<__m256i_u*>(last.data())[lane] = sums[lane];
    _mm256_zeroupper();
}

std::uint32_t extend_crc(std::uint32_t crc, std::span<const std::byte> bytes) noexcept {
    if (__builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx2") && bytes.size() >= 2 * stride) {
        const std::size_t whole = bytes.size() / stride * stride;
        alignas(__m512i) Stride last;
        (__builtin_cpu_supports("avx512f") ? fold_512 : fold_256)(crc, bytes.first(whole), last);
        crc = libdeflate_crc32(UINT32_MAX, last.data(), last.size());
        bytes = bytes.subspan(whole);
    }
    return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}
#else
std::uint32_t extend_crc(std::uint32_t crc, std::span<const std::byte> bytes) noexcept {
    return libdeflate_crc32(crc, bytes.data(), bytes.size());
}
#endif

constexpr std::size_t block = 16;  // The library takes whole, aligned blocks many times as fast as other bytes.
constexpr std::size_t longest_copy = 128;

// The CRC starts from ones, which the first four of the ones that stand for InfiniBand's local route header turn to
// zero. So it may start from zero after those, and then zeros in front, which fill a block, change nothing.
std::uint32_t compute(const Envelope& envelope, std::span<const std::byte> packet) noexcept {
    const auto rest = packet.subspan(base_header, packet.size() - base_header - icrc_size);
    const std::size_t copied = rest.size() <= longest_copy ? rest.size() : 0;
    const std::size_t length =
        4 + (is_ipv4(envelope.from) ? ipv4_header : ipv6_header) + udp_header + base_header + copied;
    alignas(block) std::array<std::byte, 4 + ipv6_header + udp_header + base_header + longest_copy> start;
    std::fill_n(start.begin(), block, std::byte{});
    FieldWriter fields(&start[-length % block]);
    fields.number(ones, 4);
    const std::size_t udp_length = udp_header + packet.size();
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
    fields.raw(&packet[5], base_header - 5 + copied);
    const std::uint32_t crc = libdeflate_crc32(UINT32_MAX, start.data(), fields.place() - start.data());
    return copied == rest.size() ? crc : extend_crc(crc, rest);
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

    // Streams repeat their lengths.
    static thread_local struct {
        std::size_t bytes;
        std::uint32_t rewinder;
    } last{};
    const std::size_t from_id = ipv4_header - ipv4_id_offset + udp_header + packet.size() - icrc_size;
    // Multiplying by this takes the difference back to where it arose.
    if (last.bytes != from_id) last = {from_id, power(inverse_of_x, 8 * from_id)};
    return multiply(difference, last.rewinder) <= UINT16_MAX;
}

}  // namespace anyverbs::nic::roce
