// From IP addresses to the fabric's: what a subnet administrator or a neighbour table would answer.
#pragma once

#include <infiniband/sa.h>
#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>

#include "nic/cm/address.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic::cm {

// What an id knows of its two ends. It fills up as the id is bound and resolved.
struct ResolvedRoute {
    Address source;
    Address destination;
    const Device* device = nullptr;
    ibv_gid source_gid{};
    ibv_gid destination_gid{};
    std::optional<ibv_sa_path_rec> path;
};

// The GID that stands for `address` on a device.
ibv_gid gid_for(const Device& device, const Address& address) noexcept;
ibv_gid group_gid_for(const Device& device, const Address& group, bool udp_port_space);
std::uint16_t group_lid_for(const ibv_gid& group) noexcept;

ibv_sa_path_rec make_path(const Device& from, const ibv_gid& source, const ibv_gid& destination,
                          std::uint16_t destination_lid, std::uint8_t type_of_service) noexcept;
ibv_sa_path_rec unpack_path(const ibv_path_record& record) noexcept;
ibv_sa_path_rec reversed(ibv_sa_path_rec path) noexcept;
[[nodiscard]] bool ends_at(const ibv_sa_path_rec& path, const Device& device, const Address& address) noexcept;
ibv_ah_attr address_vector(const Device& from, const ibv_sa_path_rec& path) noexcept;

}  // namespace anyverbs::nic::cm
