// Takes the frames that senders have steered to this process, and carries out their rules.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "nic/links/eswitch/frame_ring.hpp"
#include "nic/links/eswitch/own_rules.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::eswitch {

class Ingress {
public:
    // Senders come to the door only to wake us.
    Ingress(Worker& worker, const Seat& own, const OwnRules& rules, const Descriptor& door);

    // These two are as FrameSwitch's.
    bool progress(PollMode mode) noexcept;
    void judge_arrivals(std::uint32_t receives) noexcept;

private:
    struct Source {
        Source(const Seat& own, std::uint32_t sender) : ring(own, sender) {}

        RingReader ring;
        std::size_t actions_done = 0;  // For a frame that waits for a GPU.
    };
    struct Caller {
        Descriptor socket;
        std::optional<Watch> watch;
    };

    void find_sources() noexcept;
    [[gnu::cold, gnu::noinline]] void open_sources() noexcept;
    bool drain(Source& source, std::uint32_t most) noexcept;
    bool carry_out(Source& source, const FrameRecord& record) noexcept;
    void look_again_at(std::uint64_t time_ns) noexcept;
    void watch_door();
    void accept();

    Worker& worker_;
    const Seat& own_;
    const OwnRules& rules_;
    const Descriptor& door_;
    std::array<std::uint64_t, seats / 64> opened_{};
    std::list<Source> sources_;
    bool is_draining_ = false;
    std::optional<Watch> door_watch_;
    std::list<Caller> callers_;
    Timer door_retry_;
    Timer next_look_;
    std::uint64_t next_look_ns_ = UINT64_MAX;
};

}  // namespace anyverbs::nic::eswitch
