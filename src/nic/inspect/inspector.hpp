// Where the engine meets --check, --chaos, --fault and --pcap. It exists only once one of them is on, and then all work
// takes the long way. All of it needs the engine's lock, except where it says otherwise.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "nic/base/reactor.hpp"
#include "nic/transport/link.hpp"
#include "nic/transport/work.hpp"
#include "settings/fault_rule.hpp"

namespace anyverbs::nic {

class Capture;
class Chaos;
class CompletionQueue;
class Object;
class QueuePair;
class ReceiveQueue;
struct Completion;
namespace check {
class Checker;
}

class Inspector {
public:
    // Without the lock. Null while nothing is being inspected.
    static Inspector* if_any() noexcept;
    static Inspector& obtain(Engine& engine);

    // Null without --check, and without --pcap. Neither ever changes, so asking needs no lock.
    [[nodiscard]] check::Checker* checker() const noexcept { return checker_.get(); }
    [[nodiscard]] Capture* capture() const noexcept { return capture_.get(); }

    // Whether it has to see a request before that takes effect.
    [[nodiscard]] bool has_faults() const noexcept;
    // Whether carry() may do more than pass a request on.
    [[nodiscard]] bool interferes() const noexcept;

    // The engine's life. A rule that waits for a time needs the NIC thread.
    [[nodiscard]] bool needs_thread() const noexcept;
    void on_start();
    void on_stop() noexcept;
    void progress(Look look) noexcept;
    // The program is about to wait, or to change what its work means: whatever only --check holds back must go.
    void let_go() noexcept;
    void on_exit() noexcept;
    void leave_parent() noexcept;

    // Once without a device, and once more when the call knows what it is about. Refuses if a rule says so.
    void on_call(std::string_view name, const Device* device, const QueuePair* queue_pair);
    // The rule that rejects a connection, or lets it time out.
    const settings::FaultRule* on_connection(std::string_view call, const Device& device) noexcept;
    void on_disconnected() noexcept;
    void on_destroyed(Object& object) noexcept;
    bool accepts_address(const ibv_ah* address) noexcept;

    // The life of work in a send queue, from `first` on. `position` is where it was posted.
    void on_posted(QueuePair& owner, std::uint32_t first) noexcept;
    // For work that has not started. If it must wait, the sender is kept, and will be made runnable.
    bool admits(QueuePair& owner, Work& work, std::uint32_t position, Sender& sender, bool alone) noexcept;
    bool reorders(const QueuePair& owner, const Work& work) noexcept;
    // In place of route.carry(). What it loses on purpose is unreachable, and on EFA stays marked as lost.
    Carried carry(QueuePair& owner, Work& work, Route& route, Transfer& transfer) noexcept;
    // The same with no fault.
    Carried pass_on(QueuePair& owner, const Work& work, Route& route, Transfer& transfer) noexcept;
    void on_verdict(const QueuePair& owner, const Work& work, std::uint32_t position, const Ticket& ticket,
                    Verdict verdict, const std::byte* response) noexcept;
    // The end of a write that went first has been placed, and the work becomes the rest.
    static void on_end_placed(const QueuePair& owner, Work& work) noexcept;

    // In place of queue.post(). The first `scratch` bytes of each are for a routing header.
    ibv_recv_wr* post_receives(ReceiveQueue& queue, ibv_recv_wr* chain, std::uint32_t scratch) noexcept;
    // A message has taken a receive. Gives the status that it must end with.
    ibv_wc_status on_receive(const Device& device, const QueuePair* target, ReceiveQueue& receives, std::uint32_t index,
                             const Request& request) noexcept;
    // How many of the completions that are ready, and that the program has not been told of, it may see.
    std::uint32_t visible(const CompletionQueue& queue, std::uint32_t head, std::uint32_t ready) noexcept;

    // Rules that come and go while the program runs.
    std::uint32_t add_fault(settings::FaultRule rule);
    void remove_fault(std::uint32_t id);
    std::uint64_t times_fired(std::uint32_t id);

private:
    struct Faults;
    static constexpr std::uint64_t shortest_watch_ns = 1'000'000;

    explicit Inspector(Engine& engine);
    ~Inspector();
    std::uint64_t inject(QueuePair& owner, Work& work) noexcept;
    Carried carry_datagram(QueuePair& owner, Work& work, Route& route, Transfer& transfer, bool first_try) noexcept;
    void start_watched() noexcept;
    void settle_outages() noexcept;
    void wake_at(std::uint64_t time_ns) noexcept;
    void on_timer() noexcept;

    Engine& engine_;
    std::unique_ptr<check::Checker> checker_;
    std::unique_ptr<Capture> capture_;
    std::unique_ptr<Chaos> chaos_;
    std::unique_ptr<Faults> faults_;

    IntrusiveList<Sender> delayed_;  // Until a time.
    std::uint64_t delayed_until_ns_ = UINT64_MAX;
    IntrusiveList<Sender> watched_;  // Until the program's next poll.
    bool watch_is_timed_ = false;
    bool polled_ = false;
    std::uint64_t watch_ns_ = shortest_watch_ns;
    Timer timer_;
    std::uint64_t timer_ns_ = UINT64_MAX;
};

}  // namespace anyverbs::nic
