// What all the processes and commands of a fabric share: its hosts' devices, and the fault rules that hold for all.
// It exists once the fabric has a simulated host, such a rule or raw packets, and for as long as any of them holds it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "settings/fault_rule.hpp"
#include "settings/hosts.hpp"
#include "settings/settings.hpp"

namespace anyverbs::settings {

// All zeros is an empty one.
struct Topology {
    static constexpr std::uint64_t format = 2;  // Change it with the layout, and with that of the Ethernet switch.
    // One for each simulated host, and the last for the processes that are on none.
    static constexpr std::size_t rows = max_hosts + 1;
    static constexpr std::size_t row_of(std::optional<std::uint8_t> host) noexcept { return host.value_or(max_hosts); }

    // Without the alignment, clang would call libatomic to exchange one.
    struct alignas(std::uint32_t) Equipment {
        std::uint8_t count;  // Zero for a host that has never been used.
        LinkLayer link;
        std::uint16_t kinds;  // Two bits for each device.

        static Equipment of(const Settings& settings) noexcept;
        [[nodiscard]] NicKind kind_at(std::size_t rail) const noexcept { return NicKind(kinds >> 2 * rail & 3); }
        [[nodiscard]] std::vector<NicKind> nics() const;
        bool operator==(const Equipment& other) const = default;
    };

    // The process that a rule ends with. Zeros are none.
    struct Giver {
        std::int32_t process;
        std::uint64_t pid_namespace;

        static Giver self() noexcept;
    };

    struct Rule {
        std::array<char, longest_shared_rule + 1> text;
        std::uint64_t armed_ns;
        Giver giver;
        std::atomic<std::uint64_t> fired;
        // For each port: when a request or a call last set the rule off, or until when a bandwidth is spent.
        std::array<std::array<std::atomic<std::uint64_t>, max_nics>, rows> times;
    };
    static constexpr std::uint32_t being_written = UINT32_MAX;

    std::atomic<std::uint32_t> generation;  // It changes with the rules, and when a request or a call sets one off.
    std::atomic<std::uint32_t> last_id;
    std::array<std::atomic<std::uint32_t>, max_fault_rules> ids;  // Zero where there is no rule.
    std::array<std::atomic<Equipment>, rows> equipment;
    // A bit for each seat of a host whose process may be in a multicast group.
    std::array<std::array<std::atomic<std::uint64_t>, 2>, max_hosts> members;
    std::array<Rule, max_fault_rules> rules;
};

}  // namespace anyverbs::settings
