// The messages that carry our file. The kernel lets a user have only `ulimit -n` descriptors in
// flight, over all processes, and a job that connects all to all has more. So a message that is refused waits its turn.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/reactor.hpp"
#include "nic/links/shm/layout.hpp"
#include "nic/links/shm/peer_process.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::shm {

struct Introduction : ListLink<Introduction> {
    Introduction(const PeerProcess& to, std::function<void()> then) : peer(to), on_sent(std::move(then)) {}

    const PeerProcess& peer;
    std::function<void()> on_sent;  // Only if it has had to wait. May be empty.
    Message message;
};

class Introductions {
public:
    Introductions(Core& core, const Descriptor& file)
        : file_(file), retry_(core.control.timers, [this, &core] {
              const Exclusive all(core);
              retry();
          }) {}

    // It stays linked until it has been sent.
    void make(Introduction& introduction, const Message& message) noexcept;

private:
    bool send(const Introduction& introduction) const noexcept;
    void retry() noexcept;

    const Descriptor& file_;
    IntrusiveList<Introduction> waiting_;
    Timer retry_;
    std::uint32_t failures_ = 0;  // In a row.
};

}  // namespace anyverbs::nic::shm
