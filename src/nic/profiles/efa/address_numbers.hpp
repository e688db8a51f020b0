// EFA names a peer by the 16-bit number of its address handle. For the numbers of other hosts, these need the first
// worker.
#pragma once

#include <cstdint>
#include <optional>

#include "nic/transport/core.hpp"

namespace anyverbs::nic::efa {

// unknown_address_number if they have run out.
inline std::uint16_t number_of(Core& core, const Path& path) noexcept {
    return path.destination < wire_port ? position_of(path.destination) : core.hosts.number_of(path.destination_gid);
}

inline std::optional<ibv_gid> gid_of(const Core& core, std::uint16_t number) noexcept {
    if (number < core.devices.size()) return core.devices[number].gid(0);
    if (number < settings::max_nics) return default_gid(core.settings.host, position_of(number), 0);
    const ibv_gid* host = core.hosts.find(number);
    return host != nullptr ? std::optional(*host) : std::nullopt;
}

}  // namespace anyverbs::nic::efa
