// The command's part in a fabric's topology: it holds that for the processes, and sets and lifts its rules.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "settings/core_entries.hpp"
#include "settings/settings.hpp"
#include "settings/shared_rules.hpp"

namespace anyverbs::cli {

std::uint64_t now_ns();

// A process may hold only one.
class Fabric {
public:
    // Nothing if it has no topology, and that is not to be made.
    static std::optional<Fabric> hold(const std::string& name, bool create);

    // Call answer() whenever the door is readable. Each write to the bell tells of a change in the rules.
    [[nodiscard]] int door() const { return held_.door; }
    [[nodiscard]] int bell() const { return held_.bell; }
    void answer() const { hand_over_(); }

    // Nothing for a host that has not been used.
    [[nodiscard]] std::optional<settings::Topology::Equipment> equipment(std::optional<std::uint8_t> host) const;
    // Unless it has been equipped before. Gives what it now has.
    [[nodiscard]] settings::Topology::Equipment equip(std::uint8_t host, settings::Topology::Equipment wanted) const;

    [[nodiscard]] const settings::SharedRules& rules();
    std::uint32_t set(const settings::FaultRule& rule, settings::Lifetime lifetime);
    void lift(std::uint32_t id);
    // Lifts the rules whose givers were killed before they could. True if others' rules may yet need that.
    bool lift_orphans();

private:
    Fabric() = default;
    void ring() const;

    settings::HeldTopology held_{};
    decltype(&anyverbs_hand_over_topology) hand_over_ = nullptr;
    settings::SharedRules rules_;
    settings::Topology::Giver self_ = settings::Topology::Giver::self();
};

}  // namespace anyverbs::cli
