// On a fabric of its own, a queue pair knows the senders that its protection domain has an address handle for.
#pragma once

#include <array>
#include <cstdint>
#include <map>

#include "nic/protocol/address.hpp"
#include "nic/protocol/gid.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic {

class KnownSenders {
public:
    void count(const Path& path, int change) {
        if (path.destination != wire_port) {
            ports_[position_of(path.destination)] += static_cast<std::uint32_t>(change);
        } else if ((hosts_[key_of(path.destination_gid)] += static_cast<std::uint32_t>(change)) == 0) {
            hosts_.erase(key_of(path.destination_gid));
        }
    }

    [[nodiscard]] bool knows_host(const ibv_gid& host) const noexcept { return hosts_.contains(key_of(host)); }
    // A bit for each port of this host.
    [[nodiscard]] std::uint8_t ports() const noexcept {
        std::uint8_t bits = 0;
        for (std::size_t position = 0; position < ports_.size(); ++position)
            bits |= ports_[position] != 0 ? 1U << position : 0;
        return bits;
    }

private:
    std::array<std::uint32_t, settings::max_nics> ports_{};
    std::map<GidKey, std::uint32_t> hosts_;
};

}  // namespace anyverbs::nic
