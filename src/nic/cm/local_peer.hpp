// One socket to another process. It carries the messages of any number of ids.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/reactor.hpp"
#include "nic/base/timers.hpp"
#include "nic/cm/transport.hpp"

namespace anyverbs::nic::cm {

class LocalPeer final : public Peer, public ListLink<LocalPeer>, public std::enable_shared_from_this<LocalPeer> {
public:
    LocalPeer(Descriptor socket, Reactor& reactor, TimerQueue& timers, Receiver& receiver);

    void send(const Message& message) noexcept override;
    void catch_up() override;

    // For the side that accepted the socket: the side that dialled decides when it is no longer needed.
    void stay_until_closed();
    [[nodiscard]] bool is_open() const noexcept { return static_cast<bool>(socket_); }
    // Tells nobody. May destroy this object.
    void close() noexcept;

private:
    void receive(unsigned limit);
    bool transmit(const Message& message) noexcept;
    void flush() noexcept;

    Receiver& receiver_;
    Descriptor socket_;
    std::optional<Watch> watch_;
    std::list<Message> unsent_;  // What a full socket would not take.
    Timer retry_;
    std::uint64_t retry_delay_ns_ = 0;
    bool accepted_ = false;
    std::shared_ptr<LocalPeer> self_;  // Set while it must outlive its ids.
};

}  // namespace anyverbs::nic::cm
