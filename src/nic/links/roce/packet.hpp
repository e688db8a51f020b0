// The transport headers of a RoCEv2 packet, unpacked.
//
// DC and SRD have no public format. Ours is RC's, with the opcodes from 0xc0 and 0xe0, and a session header after the
// base header: session (8 bytes), generation (4), source queue pair (3), flags and MTU (1), and access key (8).
// Nor have masked atomics. Ours have the reserved opcodes 30 and 31, and after the atomic header two masks (8 bytes
// each) and the word's length (4). An EFA datagram that is too long for one packet travels as the parts of an SRD send,
// with a flag of its own. Their generation names the datagram, their sequence numbers count from zero, and nothing
// answers them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "nic/protocol/request.hpp"

namespace anyverbs::nic::roce {

inline constexpr std::uint16_t udp_port = 4791;
inline constexpr std::uint32_t management_qpn = 1;
inline constexpr std::uint32_t management_qkey = 0x80010000;
inline constexpr std::uint8_t usual_hop_limit = 64;  // A socket shows the real one only at a cost to every packet.
inline constexpr std::size_t ipv4_header = 20;
inline constexpr std::size_t ipv6_header = 40;
inline constexpr std::size_t udp_header = 8;
inline constexpr std::size_t base_header = 12;
inline constexpr std::size_t session_header = 24;
inline constexpr std::size_t longest_headers = base_header + session_header + 48;
inline constexpr std::size_t longest_payload = 4096;

constexpr std::uint32_t packets_for(std::uint32_t length, std::uint8_t mtu) noexcept {
    return length == 0 ? 1 : (length - 1) / bytes_of(mtu) + 1;
}
// How far `later` is after `earlier`, on a circle of 2^24.
constexpr std::uint32_t psn_distance(std::uint32_t earlier, std::uint32_t later) noexcept {
    return (later - earlier) & low_24_bits;
}

// The requests are numbered as Operation numbers them.
enum class Kind : std::uint8_t {
    send,
    write,
    atomic_write,
    read,
    compare_swap,
    fetch_add,
    read_response,
    acknowledge,
    atomic_acknowledge
};
static_assert(static_cast<int>(Kind::fetch_add) == static_cast<int>(Operation::fetch_add));

// The first byte of an acknowledgement.
namespace syndrome {
inline constexpr std::uint8_t accepted = 0x1f;  // With no count of credits.
inline constexpr std::uint8_t no_credits = 0;
inline constexpr std::uint8_t out_of_sequence = 0x60;
constexpr bool is_positive(std::uint8_t code) noexcept { return code <= accepted; }
std::uint8_t of(Verdict refusal) noexcept;
// Nothing for a code that is reserved.
std::optional<Verdict> verdict_in(std::uint8_t code) noexcept;
}  // namespace syndrome

// Fields that its kind lacks are zero.
struct Packet {
    TransportType transport;
    Kind kind;
    bool first = true;  // Of its message.
    bool last = true;
    bool wants_acknowledgement;
    bool is_datagram_part;
    std::uint8_t flags;  // Of a Request.
    std::uint8_t mtu;    // Only a session says.
    std::uint8_t syndrome;
    std::uint32_t destination;
    std::uint32_t psn;
    std::uint32_t source;
    std::uint32_t generation;
    std::uint64_t session;
    std::uint64_t access_key;
    std::uint64_t remote_address;
    std::uint32_t key;
    std::uint32_t total;
    std::uint32_t earlier;  // With the immediate data of a write in a session: the bytes of its earlier segments.
    std::uint64_t value;    // To add or swap in, or that an atomic has found.
    std::uint64_t compare;
    AtomicMasks masks;
    std::uint32_t shared_queue;
    std::uint32_t immediate;  // As in a Request.
    std::uint32_t messages;   // That the responder has completed.
    std::uint32_t length;
    const std::byte* payload;

    [[nodiscard]] bool is_request() const noexcept { return kind < Kind::read_response; }
    [[nodiscard]] bool has_session() const noexcept {
        return transport == TransportType::dc || transport == TransportType::srd;
    }
    [[nodiscard]] Operation operation() const noexcept { return static_cast<Operation>(kind); }
};

// `bytes` is a UDP payload without its ICRC. Nothing if it is malformed, or of a kind that we do not have.
std::optional<Packet> parse(std::span<const std::byte> bytes) noexcept;
// Returns the place for the payload.
std::byte* write_headers(const Packet& packet, std::byte* place) noexcept;

}  // namespace anyverbs::nic::roce
