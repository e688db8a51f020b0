// Records traffic for --pcap. All of it needs the engine's lock.
#pragma once

#include <cstddef>
#include <string>

#include "nic/transport/link.hpp"
#include "nic/transport/work.hpp"

namespace anyverbs::nic {

class QueuePair;

class Capture {
public:
    explicit Capture(const std::string& path);

    // A route has taken this segment. If it is `finished`, what it fetched is in its local memory, and no verdict
    // follows.
    void on_request(const QueuePair& owner, const Work& work, const Transfer& transfer, Carried carried) noexcept;
    // `response` holds what an accepted request has fetched, or is null.
    void on_verdict(const QueuePair& owner, const Work& work, const Ticket& ticket, Verdict verdict,
                    const std::byte* response) noexcept;
    // In the child of a fork.
    void leave_parent() noexcept;
};

}  // namespace anyverbs::nic
