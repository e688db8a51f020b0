// This process's part in its fabric's Topology. It needs the control lock, except where it says otherwise.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "nic/base/reactor.hpp"
#include "nic/base/timers.hpp"
#include "nic/base/topology_holder.hpp"
#include "settings/shared_rules.hpp"

namespace anyverbs::nic {

class SharedTopology {
public:
    SharedTopology(const settings::Settings& settings, Reactor& reactor, TimerQueue& timers);

    // Looks for it, unless this process has it. Only one whose NIC thread is running can hold it for others, or make
    // it.
    void look() noexcept;
    // Once started. Makes it if there is none, and gives its file. Refuses if it cannot be had.
    const Descriptor& hold();
    // Before that, for a process that is known to have the file.
    void borrow_from(const Descriptor& socket) { holder_.borrow_file(socket); }
    // These two follow the reactor's opening and closing.
    void start() noexcept;
    void stop() noexcept;
    // For a move to another fabric.
    void forget() noexcept;

    // Somebody may have made one, or changed it.
    void note_news() noexcept { has_news_ = true; }
    // Without the lock.
    bool take_news() noexcept { return has_news_ && has_news_.exchange(false); }
    void ring() const noexcept { holder_.ring(); }

    // Null if the fabric has none.
    [[nodiscard]] settings::Topology* get() const noexcept { return holder_.topology(); }
    [[nodiscard]] settings::SharedRules& rules() noexcept {
        rules_.refresh();
        return rules_;
    }
    // What would happen now to a packet between two simulated hosts.
    [[nodiscard]] settings::Crossing cross(settings::Place from, settings::Place to) noexcept {
        return rules().all().empty() ? settings::Crossing{} : rules_.cross(from, to, now_ns());
    }

private:
    void watch();
    void answer();

    const settings::Settings& settings_;
    Reactor& reactor_;
    TopologyHolder holder_;
    settings::SharedRules rules_;
    std::optional<Watch> door_watch_;
    std::optional<Watch> bell_watch_;
    Timer retry_;
    bool is_started_ = false;
    bool is_needed_;
    std::atomic<bool> has_news_{false};
};

}  // namespace anyverbs::nic
