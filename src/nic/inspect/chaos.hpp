// The choices of --chaos: freedom that the specification gives a NIC, and that ours does not otherwise use.
#pragma once

#include <cstdint>
#include <unordered_map>

#include "nic/protocol/work.hpp"

namespace anyverbs::nic {

class CqContext;
class QpContext;

class Chaos {
public:
    explicit Chaos(std::uint64_t seed) noexcept : seed_(seed) {}

    // How long the work at that position waits before its memory is read. Other queue pairs overtake it meanwhile.
    [[nodiscard]] std::uint64_t delay_ns(const QpContext& owner, std::uint32_t position) const noexcept;
    // May narrow a write to its end, which is then placed before the rest.
    void split(const QpContext& owner, Work& work, std::uint32_t position) const noexcept;
    // For the end of a split write that has been placed: makes it the rest.
    static void turn_to_front(Work& work) noexcept;

    // How many of all the `ready` completions, from `head` on, a poll may see.
    std::uint32_t visible(const CqContext& queue, std::uint32_t head, std::uint32_t ready);
    // News of a disconnection comes through the same NIC, after the traffic, and so cannot overtake a completion.
    void on_disconnected() noexcept { ++disconnections_; }
    void forget(const CqContext& queue) noexcept { queues_.erase(&queue); }

private:
    struct Lateness {
        std::uint32_t shown_end = 0;
        std::uint64_t show_at_ns = 0;
        std::uint64_t disconnections = 0;
    };

    std::uint64_t seed_;
    std::uint64_t disconnections_ = 0;
    std::unordered_map<const CqContext*, Lateness> queues_;
};

}  // namespace anyverbs::nic
