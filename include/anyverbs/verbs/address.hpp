// How queue pairs find each other.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "anyverbs/base/types.hpp"
#include "anyverbs/verbs/device.hpp"

namespace anyverbs {

class Completion;

// The values are part of a serialised Address.
enum class Transport : std::uint8_t {
    rc = 0,
    uc = 1,
    ud = 2,
    xrc_initiator = 3,
    xrc_target = 4,
    dc_initiator = 5,  // mlx5
    dc_target = 6,     // mlx5
    srd = 7,           // EFA
    raw_packet = 8,    // Ethernet frames: see anyverbs/ethernet.hpp.
};

std::string to_string(Transport transport);

// All that a peer needs to connect or send to a queue pair.
struct Address {
    static constexpr std::size_t serialized_size = 40;

    Transport transport = Transport::rc;
    Gid gid{};
    std::uint16_t lid = 0;
    std::uint32_t number = 0;  // Of the queue pair.
    std::uint64_t key = 0;     // The Q_Key, or a DC target's access key.
    std::uint32_t psn = 0;     // The first sequence number that it sends.
    std::uint16_t mtu = 0;     // In bytes.
    std::uint8_t reads = 0;    // How many reads and atomics it serves at once.

    // The same bytes on every machine. parse() throws EBADMSG for anything else.
    [[nodiscard]] std::array<std::byte, serialized_size> serialize() const noexcept;
    static Address parse(Bytes bytes);
    bool operator==(const Address&) const = default;
};

std::string to_string(const Gid& gid);
std::string to_string(const Address& address);

// The local end of a route.
struct Path {
    std::uint8_t port = 1;
    // By default 0, but on Ethernet the best RoCE v2 entry: IPv4, then global IPv6, then link-local. On InfiniBand,
    // packets carry a GRH only if this is set, the port demands one, or the peer is in another subnet.
    std::optional<int> gid_index{};
    std::uint8_t service_level = 0;
    std::uint8_t traffic_class = 0;
    std::uint8_t hop_limit = 64;
};

// A destination for UD, SRD and DC work. It remembers the peer's number and key for Work::to().
class AddressHandle : public Owner<ibv_ah> {
public:
    AddressHandle() = default;
    AddressHandle(const ProtectionDomain& domain, const Address& peer, const Path& path = {});
    AddressHandle(const ProtectionDomain& domain, const ibv_ah_attr& attributes, std::uint32_t number,
                  std::uint64_t key);
    // The sender of a UD message. `received` is the receive buffer, which starts with 40 bytes of header.
    static AddressHandle reply_to(const ProtectionDomain& domain, const Completion& completion, Bytes received,
                                  std::uint32_t key, std::uint8_t port = 1);

    [[nodiscard]] std::uint32_t number() const noexcept { return number_; }
    [[nodiscard]] std::uint64_t key() const noexcept { return key_; }

private:
    std::uint32_t number_ = 0;
    std::uint64_t key_ = 0;
};

}  // namespace anyverbs
