// What lies behind the connection manager's owners.
#pragma once

#include <sys/socket.h>

#include <atomic>
#include <deque>
#include <string_view>

#include "anyverbs/verbs/cm.hpp"
#include "api/node.hpp"

namespace anyverbs::detail {

struct EventChannelNode : Handle<rdma_event_channel> {
    static constexpr const char* name = "EventChannel";

    static std::shared_ptr<EventChannelNode> open();

    // Fetching an event touches its id and that id's queue pair, so destroying either takes this too.
    Mutex fetching;
};

// Throws in a forked child, where no event would come, or on hardware the parent's.
inline std::shared_ptr<EventChannelNode> own_channel(const cm::EventChannel& channel) {
    auto node = share<EventChannelNode>(channel);
    if (node->is_inherited()) fail_inherited(EventChannelNode::name);
    return node;
}

// The rdma_cm_id itself. Its queue pair holds it, and so it cannot hold that.
struct RawId : Node {
    explicit RawId(std::shared_ptr<EventChannelNode> events) : channel(std::move(events)) {}
    ~RawId() override;

    void leave_groups() noexcept;

    std::shared_ptr<EventChannelNode> channel;
    rdma_cm_id* raw = nullptr;
    Mutex mutex;
    std::vector<sockaddr_storage> groups;  // Changed under `mutex`.
};

struct IdNode : ParentsNode {
    static constexpr const char* name = "Id";

    ~IdNode() override;

    enum class Step : std::uint8_t { none, address, route, connect, accept, join };

    std::shared_ptr<RawId> id;
    std::shared_ptr<DomainNode> domain;
    CompletionQueue sends;
    CompletionQueue receives;
    SharedReceiveQueue shared_receives;
    QueuePair queue_pair;
    bool listening = false;
    mutable std::atomic<bool> is_removed{false};  // A listener has had its one event about that.

    // Every id has a channel, so that waits can time out. A synchronous one has its own, and these follow its events.
    bool synchronous = false;
    Step step = Step::none;
    std::string goal;      // What the step is about, for its error.
    bool reported = true;  // Whether a call has returned the outcome in `last`.
    std::optional<cm::Event> last;
    std::deque<cm::Event> unawaited;
};

// The next event, if there is one. With `apart`, a request's id is synchronous.
std::optional<cm::Event> take_event(const std::shared_ptr<EventChannelNode>& channel, bool apart);

// Throws if the event reports a failure. The cause starts with `goal`, if there is one.
void check_event(const cm::Event& event, const std::string& goal);

// An empty host is every IPv4 address if `passive`, and otherwise this machine.
sockaddr_storage look_up(const char* call, std::string_view host, std::uint16_t port, bool passive);
SocketAddress describe(const sockaddr_storage& address);

inline sockaddr* generic(sockaddr_storage& address) { return reinterpret_cast<sockaddr*>(&address); }

}  // namespace anyverbs::detail
