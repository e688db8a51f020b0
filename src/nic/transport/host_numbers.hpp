// The address handle numbers of other hosts. This host's ports have their positions, which come first.
#pragma once

#include <cstdint>
#include <map>
#include <new>
#include <vector>

#include "nic/protocol/device.hpp"

namespace anyverbs::nic {

inline constexpr std::uint16_t unknown_address_number = 0xffff;

class HostNumbers {
public:
    // Unknown if they have run out. A number is never taken back, since completions may hold it.
    std::uint16_t number_of(const ibv_gid& host) noexcept {
        if (const auto found = numbers_.find(key_of(host)); found != numbers_.end()) return found->second;
        if (settings::max_nics + hosts_.size() == unknown_address_number) return unknown_address_number;
        try {
            hosts_.push_back(host);
            return numbers_[key_of(host)] = static_cast<std::uint16_t>(settings::max_nics + hosts_.size() - 1);
        } catch (const std::bad_alloc&) {
            return unknown_address_number;
        }
    }
    // Null for a number that is not of another host.
    [[nodiscard]] const ibv_gid* find(std::uint16_t number) const noexcept {
        const std::size_t index = std::size_t{number} - settings::max_nics;
        return index < hosts_.size() ? &hosts_[index] : nullptr;
    }

private:
    std::map<GidKey, std::uint16_t> numbers_;
    std::vector<ibv_gid> hosts_;
};

}  // namespace anyverbs::nic
