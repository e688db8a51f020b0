// Packets made by hand and sent from a plain UDP socket on the other host. tests/interop/roce checks how each kind
// was counted.
#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/udp.h>
#include <sys/socket.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/endpoint.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

using Packet = std::vector<std::uint8_t>;

constexpr std::uint16_t roce_port = 4791;
constexpr std::uint8_t write_only = 0x0a;
constexpr std::uint8_t acknowledge = 0x11;
constexpr std::size_t base_header = 12;
constexpr std::size_t rdma_header = 16;
constexpr std::size_t icrc_length = 4;
constexpr std::size_t copies = 10;
constexpr std::uint32_t honest_length = 64;
constexpr std::uint32_t honest_offset = 32 * kib;  // Clear of what the forgeries aim at.

void append(Packet& packet, std::uint64_t value, unsigned bytes) {
    while (bytes-- > 0) packet.push_back(static_cast<std::uint8_t>(value >> (8 * bytes)));
}

bool is_ipv4() { return own_address().find(':') == std::string::npos; }

ibv_gid gid_of(const std::string& address) {
    ibv_gid gid{};
    must(inet_pton(AF_INET6, (is_ipv4() ? "::ffff:" + address : address).c_str(), &gid) - 1);
    return gid;
}

// Appends the invariant CRC. It covers the IP and UDP headers too, with ones for whatever a router may change.
Packet sealed(Packet packet) {
    const std::size_t udp_length = 8 + packet.size() + icrc_length;
    Packet covered(8, 0xff);
    if (is_ipv4()) {
        append(covered, 0x45ff0000 | (20 + udp_length), 4);
        append(covered, 0x00004000'ff11ffff, 8);  // Identification 0, and "don't fragment".
    } else {
        append(covered, 0x6fffffff'000011ff | udp_length << 16U, 8);
    }
    for (const ibv_gid& gid : {gid_of(own_address()), gid_of(other_address())}) {
        for (const std::uint8_t byte : std::span(gid.raw).last(is_ipv4() ? 4 : 16)) covered.push_back(byte);
    }
    for (const std::size_t field : std::array<std::size_t, 4>{roce_port, roce_port, udp_length, 0xffff}) {
        append(covered, field, 2);
    }
    for (std::size_t i = 0; i < packet.size(); ++i) covered.push_back(i == 4 ? 0xff : packet[i]);

    std::uint32_t crc = ~0U;
    for (const std::uint8_t byte : covered) {
        crc ^= byte;
        for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) != 0 ? 0xedb88320 : 0);
    }
    append(packet, __builtin_bswap32(~crc), icrc_length);
    return packet;
}

struct Write {
    Card to{};
    std::uint8_t opcode = write_only;
    std::uint32_t psn = first_psn;
    std::uint32_t offset = 0;
    std::uint32_t claimed = honest_length;
    std::size_t carried = honest_length;

    [[nodiscard]] Packet unsealed() const {
        Packet packet{opcode, 0, 0xff, 0xff};
        append(packet, to.address.qp_number, 4);
        append(packet, 0x80000000 | (psn & 0xffffffU), 4);  // Asks for an acknowledgement.
        append(packet, to.memory.address + offset, 8);
        append(packet, to.memory.key, 4);
        append(packet, claimed, 4);
        packet.resize(packet.size() + carried);
        fill(Bytes(packet).last(carried), 1);
        return packet;
    }
    [[nodiscard]] Packet packet() const { return sealed(unsealed()); }
};

class Forger {
public:
    Forger() {
        const int never_fragment = IP_PMTUDISC_DO;  // Makes the identification 0.
        if (is_ipv4()) must(setsockopt(socket_.get(), IPPROTO_IP, IP_MTU_DISCOVER, &never_fragment, sizeof(int)));
        const int no_checksum = 1;  // As RoCE devices send.
        if (!is_ipv4()) must(setsockopt(socket_.get(), SOL_UDP, UDP_NO_CHECK6_TX, &no_checksum, sizeof(int)));
        const Resolved own = resolve(own_address());
        must(bind(socket_.get(), own->ai_addr, own->ai_addrlen));
    }

    void send(const Packet& packet) const {
        ASSERT_EQ(sendto(socket_.get(), packet.data(), packet.size(), 0, peer_->ai_addr, peer_->ai_addrlen),
                  packet.size());
    }

    // Sends a proper write, and waits for the queue pair `from` to be told that it succeeded.
    void write_honestly(const Card& to, std::uint32_t from) const {
        send(Write{.to = to, .offset = honest_offset}.packet());
        Packet expected{acknowledge};
        append(expected, from, 3);
        append(expected, first_psn, 3);
        while (true) {
            std::array<std::uint8_t, base_header + 4 + icrc_length> got{};
            if (!readable_within(patience(), socket_.get())) give_up("a proper write was not acknowledged");
            must(recv(socket_.get(), got.data(), got.size(), 0) < 0 ? -1 : 0);
            const bool positive = got[base_header] < 0x20;
            if (positive && expected == Packet{got[0], got[5], got[6], got[7], got[9], got[10], got[11]}) return;
        }
    }

private:
    using Resolved = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;
    static Resolved resolve(const std::string& address) {
        const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
        addrinfo* found = nullptr;
        must(getaddrinfo(address.c_str(), std::to_string(roce_port).c_str(), &hints, &found));
        return {found, freeaddrinfo};
    }

    Resolved peer_ = resolve(other_address());
    Descriptor socket_{socket(peer_->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
};

enum class Victim : std::uint8_t { carries_on, may_break, has_another_peer };

// A second connection, the witness, shows when the forgeries have been dealt with, and that the NIC still works.
void expect_no_effect(const std::function<Packet(const Card&, std::uint32_t)>& forge,
                      Victim kind = Victim::carries_on) {
    constexpr std::uint32_t victims_peer = 0x41;
    constexpr std::uint32_t witnesses_peer = 0x42;
    if (!has_two_hosts()) give_up("TEST_HOSTS is not set; tests/interop/roce runs these tests");
    Child forger([&](Channel& target) {
        const Forger socket;
        const auto victim = target.hear<Card>();
        const auto witness = target.hear<Card>();
        for (std::uint32_t copy = 0; copy < copies; ++copy) socket.send(forge(victim, copy));
        if (kind == Victim::carries_on) socket.write_honestly(victim, victims_peer);
        socket.write_honestly(witness, witnesses_peer);
    });
    const Device device;
    Endpoint victim(device);
    Endpoint witness(device);
    ibv_gid gid = gid_of(other_address());
    witness.connect({.address = {gid, witnesses_peer}});
    std::optional<FormerNeighbour> known;
    if (kind == Victim::has_another_peer) {
        gid.raw[15] ^= 0x40U;
        known.emplace(gid);
    }
    victim.connect({.address = {gid, victims_peer}});
    forger.channel().tell(victim.card());
    forger.channel().tell(witness.card());
    forger.join();

    EXPECT_TRUE(holds(witness.bytes(honest_offset, honest_length), 1));
    EXPECT_TRUE(untouched(victim.bytes(0, honest_offset)));
    EXPECT_TRUE(untouched(victim.bytes(honest_offset + honest_length)));
    if (kind == Victim::carries_on) {
        EXPECT_TRUE(holds(victim.bytes(honest_offset, honest_length), 1));
    }
}

TEST(Forged, Stump) {
    expect_no_effect([](const Card& to, std::uint32_t copy) {
        Packet packet = Write{to}.packet();
        packet.resize(1 + copy);
        return packet;
    });
}

TEST(Forged, TruncatedHeader) {
    expect_no_effect([](const Card& to, std::uint32_t copy) {
        Packet packet = Write{to}.unsealed();
        packet.resize(base_header + std::size_t{4} * copy % rdma_header);
        return sealed(packet);
    });
}

TEST(Forged, Oversized) {
    expect_no_effect([](const Card& to, std::uint32_t copy) {
        const std::uint32_t length = 4100 + 400 * copy;
        return Write{.to = to, .claimed = length, .carried = length}.packet();
    });
}

TEST(Forged, UnknownOpcode) {
    expect_no_effect([](const Card& to, std::uint32_t) { return Write{.to = to, .opcode = 0x1f}.packet(); },
                     Victim::may_break);
}

TEST(Forged, Corrupt) {
    expect_no_effect([](const Card& to, std::uint32_t copy) {
        Packet packet = Write{to}.packet();
        packet.at(packet.size() - 1 - std::size_t{7} * copy) ^= 0x10U;
        return packet;
    });
}

TEST(Forged, OutOfWindow) {
    expect_no_effect([](const Card& to, std::uint32_t copy) {
        return Write{.to = to, .psn = first_psn + 1 + copy * 0x80000}.packet();
    });
}

TEST(Forged, NoSuchQueuePair) {
    expect_no_effect([](Card to, std::uint32_t) {
        to.address.qp_number ^= 0x20U;
        return Write{to}.packet();
    });
}

TEST(Forged, FromAnotherAddressThanThePeers) {
    expect_no_effect([](const Card& to, std::uint32_t) { return Write{to}.packet(); }, Victim::has_another_peer);
}

TEST(Forged, WrongKey) {
    expect_no_effect(
        [](Card to, std::uint32_t copy) {
            to.memory.key ^= 1U << copy;
            return Write{to}.packet();
        },
        Victim::may_break);
}

TEST(Forged, LongerThanItClaims) {
    expect_no_effect([](const Card& to, std::uint32_t) { return Write{.to = to, .claimed = 8}.packet(); },
                     Victim::may_break);
}

}  // namespace
}  // namespace anyverbs::test
