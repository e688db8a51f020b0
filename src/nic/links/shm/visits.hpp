// Counts for the peer at the end of a channel what a shortcut or a proxy has carried out in its name.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "nic/protocol/directory.hpp"
#include "nic/transport/counters.hpp"

namespace anyverbs::nic::shm {

class Visits {
public:
    Visits(std::uint32_t own_node, std::uint32_t own_worker) noexcept : visitor_(own_node * max_workers + own_worker) {}

    // For a request of which counts_as_served() is true. The peer seldom reads these lines, so they stay in our cache.
    void count(Directory& peer, NodeRecords& records, const Request& request) noexcept {
        const unsigned port = position_of(port_of(request.destination));
        if (rarely(places_[port] == nullptr)) places_[port] = &peer.visitors.place_for(visitor_, port);
        count_served(*places_[port], request);
        VisitRecord& visits = records.visits[index_of(request.destination)];
        add(visits.requests, 1);
        add(visits.bytes, request.total);
    }

private:
    static void add(std::atomic<std::uint64_t>& count, std::uint64_t more) noexcept {
        count.store(count.load(std::memory_order_relaxed) + more, std::memory_order_relaxed);
    }

    std::uint32_t visitor_;
    std::array<settings::Served*, settings::max_nics> places_{};
};

}  // namespace anyverbs::nic::shm
