// The fault rules of this process: what each selects, and whether its turn has come. Needs the control lock.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <string_view>
#include <vector>

#include "nic/protocol/device.hpp"
#include "nic/protocol/work.hpp"
#include "nic/transport/shared_topology.hpp"
#include "settings/fault_rule.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic {

class QpContext;

using settings::FaultAction;

// Something that a rule may select. It is a call if it has a name, and otherwise a work request.
struct Occasion {
    std::string_view call;
    std::uint8_t operation;  // A fault_op.
    const Device* device;
    const QpContext* queue_pair;
    HostId peer;  // The simulated host that a request goes to.

    static Occasion of(const QpContext& owner, const Work& work) noexcept;
};

struct ArmedRule : settings::FaultRule {
    std::uint32_t id;
    std::uint64_t armed_ns;
    std::uint64_t seen = 0;
    std::uint64_t fired = 0;
    std::uint64_t busy_until_ns = 0;                               // For a bandwidth.
    std::array<std::uint64_t, settings::max_nics> out_until_ns{};  // For each device that it has taken down or killed.
    bool is_standing;  // It came with the settings. Then its id is its position among those.

    [[nodiscard]] bool covers(const Device& candidate) const noexcept;
    // It is a copy of one of the fabric's, whose id is the rest of this one's.
    static constexpr std::uint32_t shared_bit = 1U << 31;
    [[nodiscard]] bool is_shared() const noexcept { return (id & shared_bit) != 0; }
};

class FaultRules {
public:
    FaultRules(const settings::Settings& settings, SharedTopology& topology);

    std::uint32_t add(settings::FaultRule rule);
    void remove(std::uint32_t id) noexcept;
    // Copies the fabric's rules that are new. Gives the ids of the copies of those that have been lifted.
    std::vector<std::uint32_t> copy_shared();
    // Null unless it is a copy, and of one that still stands.
    [[nodiscard]] const settings::SharedRule* original_of(const ArmedRule& rule) const noexcept;
    // Gives the time at which the request may start.
    std::uint64_t spend_bandwidth(ArmedRule& rule, std::uint64_t bytes) const noexcept;
    // Null if there is none.
    [[nodiscard]] ArmedRule* find(std::uint32_t id) noexcept;

    // Counts the occasion for each rule that `wanted` accepts and that selects it, and calls `act` with those that
    // fire.
    template <class Wanted, class Act>
    void offer(const Occasion& occasion, Wanted wanted, Act act) {
        for (ArmedRule& rule : rules_) {
            if (wanted(rule) && selects(rule, occasion) && takes_turn(rule)) act(rule);
        }
    }
    // The first rule with that action to fire, or null.
    ArmedRule* fire(const Occasion& occasion, FaultAction action) noexcept;
    void count_fired(ArmedRule& rule) noexcept;

    [[nodiscard]] std::list<ArmedRule>& all() noexcept { return rules_; }
    // For the end of a process whose rules no supervisor watches.
    void report_unfired() const;
    void after_fork_child() noexcept;

private:
    [[nodiscard]] bool selects(const ArmedRule& rule, const Occasion& occasion) const noexcept;
    bool takes_turn(ArmedRule& rule) noexcept;

    std::list<ArmedRule> rules_;
    SharedTopology& topology_;
    HostId host_;
    std::uint64_t seed_;
    std::uint32_t next_id_ = 0;
    bool supervised_;
    bool is_child_ = false;
};

}  // namespace anyverbs::nic
