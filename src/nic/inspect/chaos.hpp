// The liberties of --chaos on the data path: what cards do, and ours does not otherwise.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "nic/protocol/work.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic {

class CqContext;
class QpContext;

class Chaos {
public:
    explicit Chaos(const settings::Settings& settings) noexcept : settings_(settings) {}

    // How long the work at that position waits before its memory is read. Other queue pairs overtake it meanwhile.
    [[nodiscard]] std::uint64_t delay_ns(const QpContext& owner, std::uint32_t position) const noexcept;
    // These three are for work that starts with nothing in flight. It may be made partial: a write by narrowing it to
    // its end, and a read by putting the write that follows it in its place.
    void split(const QpContext& owner, Work& work, std::uint32_t position) const noexcept;
    [[nodiscard]] bool is_to_be_overtaken(const QpContext& owner, Work& work, std::uint32_t position) const noexcept;
    void let_overtake(QpContext& owner, Work& work, std::uint32_t position);
    // For partial work that has been carried out: makes it the rest.
    void turn_to_rest(const QpContext& owner, Work& work, std::uint32_t position) noexcept;

    // How many of all the `ready` completions, from `head` on, a poll may see.
    std::uint32_t visible(const CqContext& queue, std::uint32_t head, std::uint32_t ready);
    // Fills the fields that an error completion leaves undefined.
    void garble(ibv_wc& failure) noexcept;
    // News of a disconnection comes through the same NIC, after the traffic, and so cannot overtake a completion.
    void on_disconnected() noexcept { ++disconnections_; }
    void forget(const CqContext& queue) noexcept { queues_.erase(&queue); }
    void forget(const QpContext& owner) noexcept { overtaken_.erase(&owner); }

private:
    struct Lateness {
        std::uint32_t shown_end = 0;
        std::uint64_t show_at_ns = 0;
        std::uint64_t disconnections = 0;
    };

    [[nodiscard]] bool makes_way(const QpContext& owner, const Work& work, std::uint32_t position) const noexcept;

    const settings::Settings& settings_;
    std::uint64_t disconnections_ = 0;
    std::uint64_t failures_ = 0;
    std::unordered_map<const CqContext*, Lateness> queues_;
    std::unordered_map<const QpContext*, std::vector<std::byte>> overtaken_;  // The entry of a read that has made way.
};

}  // namespace anyverbs::nic
