// The parts of --check. All of it needs the control lock.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>

#include "nic/inspect/check/findings.hpp"
#include "nic/inspect/check/handles.hpp"
#include "nic/inspect/check/landings.hpp"
#include "nic/inspect/check/overruns.hpp"
#include "nic/inspect/check/receives.hpp"
#include "nic/inspect/check/regions.hpp"
#include "nic/inspect/check/sends.hpp"
#include "nic/inspect/check/stacks.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic::check {

class Checker {
public:
    explicit Checker(Registry& of);

    // Without the lock. Null without --check.
    static Checker* if_any() noexcept { return instance; }
    // Without the lock, before a call returns: the program may be about to crash of what has been found.
    static void print_findings() noexcept {
        if (Checker* checker = if_any()) checker->findings.printer.catch_up();
    }

    // A finding about the call that this thread is in, and about the object behind a handle, which may be null.
    template <class... Arguments>
    void blame(Severity severity, FindingKind kind, const void* handle, fmt::format_string<Arguments...> text,
               Arguments... arguments) noexcept {
        despite_memory([&] {
            findings.add<Arguments...>(severity, kind,
                                       {{"noticed", stacks.here()}, {"created", handles.creation_of(handle)}}, text,
                                       arguments...);
        });
    }

    // It has been reset, or is being destroyed.
    // `wanted` has the capacities that the program has asked for.
    void on_created(QueuePair& queue_pair, const ibv_qp_cap& wanted);
    void on_emptied(QueuePair& queue_pair) noexcept;
    void on_destroyed(Object& object) noexcept;
    void on_closing(const Context& context);
    void on_exit();
    void after_fork_child() noexcept;

    Registry& registry;
    Core& core;
    std::atomic<bool> is_failing{false};  // The process has called exit() with an error.
    Findings findings;
    Stacks stacks;
    Handles handles{*this};
    Regions regions{*this};
    Overruns overruns{*this};
    Landings landings{*this};
    Sends sends{*this};
    Receives receives{*this};

private:
    static inline std::atomic<Checker*> instance{nullptr};

    pid_t parent_ = 0;  // At the fork, in a child.

    void report_unacknowledged(const Context& context) noexcept;
};

}  // namespace anyverbs::nic::check
