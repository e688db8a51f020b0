// The fault rules of a Topology, as one process has read them, and what they make of each port and path.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "settings/fault_rule.hpp"
#include "settings/topology.hpp"

namespace anyverbs::settings {

// What fault rules have made of a device.
enum class Condition : std::uint8_t { active, down, dead };

enum class Lifetime : std::uint8_t { until_lifted, of_giver };

struct SharedRule : FaultRule {
    std::uint32_t id;
    std::uint64_t armed_ns;
    Topology::Giver giver;
    Topology::Rule* record;
    std::optional<NicKind> device_kind;  // These two are what `device` names.
    std::uint8_t device_ordinal;

    [[nodiscard]] std::uint64_t times_fired(std::uint64_t now_ns) const noexcept;
};

// What happens to a packet between two hosts.
struct Crossing {
    const SharedRule* stopped_by = nullptr;
    std::uint64_t latency_ns = 0;
};

// Times are of the monotonic clock.
class SharedRules {
public:
    // Null leaves it with no rules.
    void attach(Topology* topology) noexcept;
    // Reads them again if they have changed. What this class has given out is then no longer valid.
    void refresh() noexcept {
        if (topology_ != nullptr && topology_->generation != generation_) [[unlikely]] {
            read();
        }
    }

    // These three need a topology, and its bell must be rung after them. add() throws std::invalid_argument.
    std::uint32_t add(const FaultRule& rule, Lifetime lifetime, std::uint64_t now_ns);
    void lift(std::uint32_t id) noexcept;
    // For a rule on devices that waits for a request or a call.
    void set_off(const SharedRule& rule, std::optional<std::uint8_t> host, std::uint8_t rail,
                 std::uint64_t now_ns) noexcept;

    [[nodiscard]] std::span<const SharedRule> all() const noexcept { return rules_; }  // Oldest first.
    [[nodiscard]] const SharedRule* find(std::uint32_t id) const noexcept;

    [[nodiscard]] Condition condition(std::optional<std::uint8_t> host, std::uint8_t rail,
                                      std::uint64_t now_ns) const noexcept;
    // Null if the host is up.
    [[nodiscard]] const SharedRule* killer_of(std::uint8_t host, std::uint64_t now_ns) const noexcept;
    // When a port or a host of that row will next change by itself.
    [[nodiscard]] std::uint64_t next_change(std::optional<std::uint8_t> host, std::uint64_t now_ns) const noexcept;
    // Counts as a firing of the partitions and latencies that apply.
    [[nodiscard]] Crossing cross(Place from, Place to, std::uint64_t now_ns) const noexcept;

private:
    void read() noexcept;
    [[nodiscard]] bool covers(const SharedRule& rule, std::optional<std::uint8_t> host,
                              std::uint8_t rail) const noexcept;
    [[nodiscard]] std::uint64_t start_of(const SharedRule& rule, std::optional<std::uint8_t> host,
                                         std::uint8_t rail) const noexcept;
    [[nodiscard]] const SharedRule* outage_of(std::optional<std::uint8_t> host, std::uint8_t rail,
                                              std::uint64_t now_ns) const noexcept;
    [[nodiscard]] bool lies_between(const SharedRule& rule, Place near, Place far) const noexcept;

    Topology* topology_ = nullptr;
    std::uint32_t generation_ = 0;
    std::vector<SharedRule> rules_;
};

}  // namespace anyverbs::settings
