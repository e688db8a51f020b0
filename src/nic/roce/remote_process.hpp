// One process of another host. All flows to it fill one socket, so they share an allowance and take turns at it.
#pragma once

#include <cstdint>

#include "nic/base/intrusive_list.hpp"

namespace anyverbs::nic::roce {

class Flow;

struct RemoteProcess {
    [[nodiscard]] bool is_full() const noexcept { return in_flight >= allowance; }

    std::uint64_t allowance = 0;  // In bytes, with each packet counted as a whole MTU, read responses too.
    std::uint64_t in_flight = 0;
    std::uint64_t round_trip_ns = 0;
    std::uint64_t answered_ns = 0;
    IntrusiveList<Flow> waiting;
    const Flow* called = nullptr;  // It has left `waiting`, and goes before those that are still there.
};

}  // namespace anyverbs::nic::roce
