// Where the engine meets --check, --chaos, --fault and --pcap. It exists only while one of them is on, and then all
// work takes the long way. All of it needs the engine's lock.
#pragma once

#include <memory>

#include "nic/transport/link.hpp"
#include "nic/transport/work.hpp"

namespace anyverbs::nic {

class Capture;
class QueuePair;

class Inspector {
public:
    explicit Inspector(Engine& engine);
    ~Inspector();

    // In place of route.carry().
    Carried carry(QueuePair& owner, Work& work, Route& route, Transfer& transfer) noexcept;
    void on_verdict(const QueuePair& owner, const Work& work, const Ticket& ticket, Verdict verdict,
                    const std::byte* response) noexcept;
    void leave_parent() noexcept;

    // Null without --pcap.
    [[nodiscard]] Capture* capture() const noexcept { return capture_.get(); }

private:
    std::unique_ptr<Capture> capture_;
};

}  // namespace anyverbs::nic
