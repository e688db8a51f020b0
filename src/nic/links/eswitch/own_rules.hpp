// This process's flow rules: their table in shared memory, and what each does with a frame.
#pragma once

#include <cstdint>
#include <vector>

#include "nic/links/eswitch/layout.hpp"
#include "nic/transport/frame_switch.hpp"

namespace anyverbs::nic::eswitch {

// The slot of the rule that has just that match on that port, or zero.
std::uint32_t find_same(const RuleTable& table, std::uint8_t rail, const ethernet::Match& match) noexcept;

class OwnRules {
public:
    // A target or a count. Flows with the same match share a rule, and one that several of them name is used once.
    struct Action {
        FrameTarget* target;
        FrameCount* count;
        std::uint32_t flows;
    };
    struct Rule {
        std::uint32_t serial = 0;  // Zero while the slot is free.
        std::uint32_t tag = 0;
        const Device* device = nullptr;
        std::vector<Action> actions;
    };

    explicit OwnRules(const Seat& seat);

    void add(const Steering& steering, const ethernet::Match& match, std::uint32_t tag);
    void remove(const Steering& steering, const ethernet::Match& match) noexcept;

    // Null if it has gone since the sender saw it.
    [[nodiscard]] const Rule* find(std::uint32_t slot, std::uint32_t serial) const noexcept {
        return slot < rules_.size() && serial != 0 && rules_[slot].serial == serial ? &rules_[slot] : nullptr;
    }

private:
    std::uint32_t group_for(std::uint8_t rail, const ethernet::Match& match);
    std::uint32_t free_slot();
    void announce_reuse() noexcept;
    void unlink(std::uint32_t slot, const ethernet::Match& match) noexcept;

    Board& board_;
    Mapping memory_;
    RuleTable& table_ = *memory_.as<RuleTable>();
    std::vector<Rule> rules_ = std::vector<Rule>(1);  // By slot.
    std::vector<std::uint32_t> free_slots_;
};

}  // namespace anyverbs::nic::eswitch
