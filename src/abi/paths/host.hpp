// The simulated host that this process is on. It comes from the environment, so asking for it does not make the NIC.
#pragma once

#include <cstdint>
#include <span>

#include "abi/paths/view.hpp"
#include "settings/hosts.hpp"

namespace anyverbs::abi::paths {

struct Host {
    std::uint32_t fabric_digest = 0;
    std::uint8_t number = 0;
    std::uint8_t rails = 0;             // None on the machine itself.
    std::uint8_t infiniband_rails = 0;  // A bit for each.
    bool is_known = false;              // The environment has been read.

    explicit operator bool() const { return rails != 0; }
    [[nodiscard]] std::uint32_t address(std::uint8_t rail) const { return settings::address_of({number, rail}); }
};

// As the environment was when the process started.
Host own_host();

// The text lasts as long as the process.
const char* name_of_host(std::uint8_t number);

// The files that name the host, such as /etc/hostname, sorted by path. There are none on the machine itself.
std::span<const Node> identity_files();

}  // namespace anyverbs::abi::paths
