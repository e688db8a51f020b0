// The hooks of --check, --chaos, --fault and --pcap. It exists only once one of them is on, and is never destroyed. All
// of it needs the control lock, except where it says otherwise.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "nic/base/reactor.hpp"
#include "nic/inspect/work_notes.hpp"
#include "nic/objects/context.hpp"
#include "nic/protocol/work.hpp"
#include "nic/queues/completion.hpp"
#include "nic/transport/describe.hpp"
#include "nic/transport/link.hpp"
#include "settings/fault_rule.hpp"

namespace anyverbs::nic {

class Capture;
class Chaos;

namespace check {
class Checker;
}

class Inspector final : public ObjectHooks {
public:
    // Without the lock. Null while nothing is being inspected.
    static Inspector* if_any() noexcept;
    // Without the lock.
    static Inspector& obtain(Registry& registry);

    // None of these three ever changes, so asking needs no lock. The last two are null without --check and --pcap.
    [[nodiscard]] Core& core() const noexcept { return core_; }
    [[nodiscard]] check::Checker* checker() const noexcept { return checker_.get(); }
    [[nodiscard]] Capture* capture() const noexcept { return capture_.get(); }

    // The NIC's life. A rule that waits for a time needs the NIC thread.
    [[nodiscard]] bool needs_thread() const noexcept;
    void on_start();
    void on_stop() noexcept;
    void on_exit() noexcept;
    void after_fork_child() noexcept;
    // Once without a device, and once more when the call knows what it is about. Refuses if a rule says so.
    void on_call(std::string_view name, const Device* device, const QpContext* queue_pair);
    // As transmit(), with no fault.
    SendStatus pass_on(QpContext& owner, const Work& work, Route& route, Transfer& transfer) noexcept;

    [[nodiscard]] bool sees_each_request() const noexcept override;
    [[nodiscard]] bool has_faults() const noexcept override;
    [[nodiscard]] bool sees_each_verdict() const noexcept override;
    void progress(PollMode mode) noexcept override;
    void let_go() noexcept override;
    bool accepts_address(const ibv_ah* address) noexcept override;
    void on_posted(QpContext& owner, std::uint32_t first) noexcept override;
    bool admits(QpContext& owner, Work& work, std::uint32_t position, Sender& sender, bool alone) noexcept override;
    bool reorders(const QpContext& owner, const Work& work) noexcept override;
    SendStatus transmit(QpContext& owner, Work& work, std::uint32_t position, Route& route,
                        Transfer& transfer) noexcept override;
    void on_verdict(const QpContext& owner, const Work& work, std::uint32_t position, const Cookie& cookie,
                    Verdict verdict, const std::byte* response) noexcept override;
    void on_frame(std::span<const std::byte> frame) noexcept override;
    void on_part_done(const QpContext& owner, Work& work, std::uint32_t position) noexcept override;
    ibv_recv_wr* post_receives(ReceiveQueue& queue, ibv_recv_wr* chain, std::uint32_t scratch) noexcept override;
    ibv_wc_status on_receive(const Device& device, const QpContext* target, ReceiveQueue& receives, std::uint32_t index,
                             const Request& request) noexcept override;
    void on_remote_use(const Request& request) noexcept override;
    void on_flushed(const ReceiveQueue& queue) noexcept override;
    void on_emptied(QpContext& owner) noexcept override;
    void on_disagreement(std::uint32_t qpn, std::string_view cause) noexcept override;
    std::uint32_t visible(const CqContext& queue, std::uint32_t head, std::uint32_t ready) noexcept override;
    void on_polled(const Completion& completion) noexcept override;
    void on_failure_polled(ibv_wc& failure) noexcept override;
    const settings::FaultRule* on_connection(std::string_view call, const Device& device) noexcept override;
    void on_disconnected() noexcept override;
    void check_handle(const void* handle, const char* name) override;
    void on_other_context(const Object& object, std::string_view cause) noexcept override;
    void on_created(const void* handle, const Context& context, const char* noun) override;
    void on_not_created(const void* handle) noexcept override;
    void on_destroyed(Object& object) noexcept override;
    [[nodiscard]] bool keeps_storage() const noexcept override;
    void on_unacknowledged(const Object& object, std::int32_t count) noexcept override;
    void bury(const void* handle, void* storage) noexcept override;
    void on_registered(const KeyRecord& record, bool is_dma_buf) noexcept override;
    void on_imitation() noexcept override;
    void on_deregistering(const KeyRecord& record) noexcept override;
    void on_overrun(std::uint32_t cqn, std::string_view cause) noexcept override;

    // Rules that come and go while the program runs.
    std::uint32_t add_fault(settings::FaultRule rule);
    void remove_fault(std::uint32_t id);
    std::uint64_t times_fired(std::uint32_t id);
    // Takes on those of the fabric, as they are now.
    void follow_shared_rules();

private:
    struct Faults;
    static constexpr std::uint64_t shortest_watch_ns = 1'000'000;

    explicit Inspector(Registry& registry);
    virtual ~Inspector();

    [[nodiscard]] bool interferes() const noexcept;
    std::uint64_t inject(QpContext& owner, Work& work) noexcept;
    SendStatus transmit_datagram(QpContext& owner, Work& work, Route& route, Transfer& transfer,
                                 bool first_try) noexcept;
    std::uint32_t share(const settings::FaultRule& rule, settings::Lifetime lifetime);
    void share_standing_rules();
    void lift_given_rules() noexcept;
    void forget_rule(std::uint32_t id) noexcept;
    void start_watched() noexcept;
    void settle_outages() noexcept;
    void wake_at(std::uint64_t time_ns) noexcept;
    void on_timer() noexcept;
    void on_exit_status(int status) noexcept;

    Registry& registry_;
    Core& core_;
    Worker& worker_;  // The first. All share its lock.
    WorkNotes notes_;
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
