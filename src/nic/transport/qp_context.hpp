// A queue pair as the transport has it: its queues, its state, and what each change of state does to them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "nic/base/timers.hpp"
#include "nic/protocol/qp_plan.hpp"
#include "nic/protocol/setup.hpp"
#include "nic/protocol/work.hpp"
#include "nic/queues/send_queue.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/cq_context.hpp"
#include "nic/transport/frame_losses.hpp"
#include "nic/transport/known_senders.hpp"
#include "nic/transport/requester.hpp"
#include "nic/transport/srq_context.hpp"
#include "nic/transport/tally.hpp"
#include "nic/transport/vendor.hpp"

namespace anyverbs::nic {

class OrderedRequester;

// Since the queue pair was made. XRC receives belong to none.
struct Traffic {
    std::uint64_t requests;  // That succeeded.
    std::uint64_t request_bytes;
    std::uint64_t receives;
    std::uint64_t receive_bytes;
    std::uint64_t served;  // Reads, atomics and plain writes. Those that a peer has carried out are in its VisitRecord.
    std::uint64_t served_bytes;
    std::uint64_t retries;  // After a timeout, or a receiver that was not ready.
    std::uint64_t errors;   // Error completions other than flushes.
};

// The last RC send that a queue pair has accepted, since its state or its hooks changed. One more like it needs only
// its sequence number and its receive checked.
struct ExpectedSend {
    std::uint64_t kind;  // Zero if there is none. See kind_of().
    QueueAddress source;
    bool is_solicited;
    ReceiveQueue* receives;
    ibv_wc completion;
    Origin origin;
};

// What a queue pair works with. Each outlives it, and any may be null.
struct QpResources {
    std::uint32_t pdn;
    const KnownSenders* known_senders;
    std::uint64_t xrc_domain;  // Zero unless it is an XRC target.
    CqContext* send_completions;
    CqContext* receive_completions;
    SrqContext* shared_queue;
    const QueueAllocator* allocator;
    const WqeFormat* wqe_format;
    const void* transport_domain;  // A card does not give a frame back to the one that has sent it, unless asked.
};

constexpr bool accepts_requests(ibv_qp_state state) noexcept { return state >= IBV_QPS_RTR && state <= IBV_QPS_SQE; }

// All of it needs the worker's lock, except where it says otherwise.
class QpContext : public WorkerUser {
public:
    // These take the lock themselves, and return 0 or an errno.
    int post_send(ibv_send_wr* chain, ibv_send_wr** refused) noexcept;
    int post_all_or_nothing(const BuiltRequest* chain) noexcept;
    int post_receive(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept;

    [[nodiscard]] std::uint32_t number() const noexcept { return number_; }
    // Among those that the process has made, from 1.
    [[nodiscard]] std::uint64_t ordinal() const noexcept { return ordinal_; }
    [[nodiscard]] const Device& device() const noexcept { return device_; }
    [[nodiscard]] QpKind qp_kind() const noexcept { return qp_kind_; }
    [[nodiscard]] const QpOptions& options() const noexcept { return options_; }
    [[nodiscard]] TransportType transport() const noexcept { return transport_; }
    [[nodiscard]] ibv_qp_state state() const noexcept { return attributes_.qp_state; }
    [[nodiscard]] bool can_send() const noexcept { return state() == IBV_QPS_RTS || state() == IBV_QPS_SQD; }
    [[nodiscard]] const ibv_qp_attr& attributes() const noexcept { return attributes_; }
    [[nodiscard]] const Path& path() const noexcept { return path_; }
    [[nodiscard]] std::uint32_t pdn() const noexcept { return resources_.pdn; }
    [[nodiscard]] bool knows_host(const ibv_gid& host) const noexcept {
        return resources_.known_senders->knows_host(host);
    }
    [[nodiscard]] const void* transport_domain() const noexcept { return resources_.transport_domain; }
    [[nodiscard]] bool signals_all() const noexcept { return signal_all_; }
    [[nodiscard]] bool blocks_own_multicast() const noexcept { return blocks_own_multicast_; }
    [[nodiscard]] const WqeFormat& wqe_format() const noexcept { return *resources_.wqe_format; }
    [[nodiscard]] WorkSource* rings() const noexcept { return rings_; }

    [[nodiscard]] SendQueue& send_queue() noexcept { return send_queue_; }
    [[nodiscard]] const SendQueue& send_queue() const noexcept { return send_queue_; }
    [[nodiscard]] Requester& requester() const noexcept { return *requester_; }
    // With any worker's lock. Cookies from before a flush or a reset have another, as do those of other queue pairs.
    [[nodiscard]] std::uint32_t epoch() const noexcept { return epoch_.load(std::memory_order_relaxed); }
    // For a requester that gives up all that it has in flight.
    void begin_epoch() noexcept;

    // The receive that an unfinished message has taken, or no_receive.
    [[nodiscard]] std::uint32_t& held_receive() noexcept { return held_receive_; }
    [[nodiscard]] ResponderRecord& record() const noexcept { return *record_; }
    [[nodiscard]] const std::shared_ptr<ResponderRecord>& foreign_record() const noexcept { return foreign_record_; }
    [[nodiscard]] SrqContext* shared_queue() const noexcept { return resources_.shared_queue; }
    [[nodiscard]] ReceiveQueue& receives() noexcept {
        return shared_queue() != nullptr ? shared_queue()->receives() : own_receives_;
    }
    [[nodiscard]] ReceiveQueue& own_receives() noexcept { return own_receives_; }
    // Nothing is inspected, and it scatters no receive to its completion.
    [[nodiscard]] bool receives_plainly() const noexcept { return receives_plainly_; }
    [[nodiscard]] ExpectedSend& expected_send() noexcept { return expected_send_; }
    [[nodiscard]] CqContext& send_completions() const noexcept { return *resources_.send_completions; }
    [[nodiscard]] CqContext& receive_completions() const noexcept { return *resources_.receive_completions; }
    [[nodiscard]] bool sends() const noexcept { return resources_.send_completions != nullptr; }
    [[nodiscard]] Traffic& traffic() const noexcept { return traffic_; }
    // Of its worker and its port.
    [[nodiscard]] settings::PortCounts& port_counts() const noexcept { return *port_counts_; }

    void count(Counted kind, bool succeeded) const noexcept {
        if (rarely(tallies_ != nullptr)) count_slowly(kind, succeeded);
    }

    // With all workers. From now on, work also comes from the rings.
    void use_rings(WorkSource& rings);
    // For those rings, which have added to the send queue from `first` on. False if they have added nothing.
    bool note_fetched(std::uint32_t first) noexcept;
    // After the hooks have been set.
    void choose_paths() noexcept;

    // These say what the program is about to see: an error completion, and the flushes that follow from one.
    [[gnu::cold, gnu::noinline]] void note_error(const char* work, std::uint64_t wr_id,
                                                 ibv_wc_status status) const noexcept;
    [[gnu::cold, gnu::noinline]] void note_flush() noexcept;
    [[gnu::cold, gnu::noinline]] void note_no_receive(std::uint32_t sender) const noexcept;
    bool is_first_of_its_kind(FrameLoss loss) const noexcept {
        const unsigned bit = 1U << static_cast<unsigned>(loss);
        return (std::exchange(losses_told_, losses_told_ | bit) & bit) == 0;
    }
    // A fault rule has changed the device's condition.
    void follow_device() noexcept;

    // Enters ERR, flushes both queues, and raises the event if there is one.
    [[gnu::cold, gnu::noinline]] void fail(std::optional<ibv_event_type> event) noexcept;
    // After a send has failed. Only RC, XRC and DC cannot go on.
    void fail_sending() noexcept;
    // Lets DC targets take back the receives that its unfinished sends hold.
    void abandon_long_sends() noexcept;
    [[gnu::cold, gnu::noinline]] void announce_if_drained() noexcept;
    // For the responder, which knows a number that any count of handles in this process may have.
    [[gnu::cold, gnu::noinline]] static void fail_handles(const Core& core, ResponderRecord& record, std::uint32_t qpn,
                                                          std::optional<ibv_event_type> event) noexcept;
    static void raise_on_handles(const Core& core, std::uint32_t qpn, ibv_event_type event) noexcept;

    void check_not_inherited() const;

    std::atomic<Setup> setup{Setup::by_hand};  // Only for explanations, and without the lock.
    std::uint32_t memberships = 0;             // Of multicast groups.

protected:
    QpContext(Core& core, const Device& device, const QueuePairPlan& plan, const QpResources& resources);
    ~QpContext() override;

    // These need all workers. A further handle on an XRC target enters with that target's record.
    void enter(std::uint64_t ordinal, Workers::Need need);
    void enter_as_handle(std::uint32_t number, const ForeignRecord& target);
    void leave() noexcept;
    // In the child of a fork.
    void stay_with_parent() noexcept;
    [[nodiscard]] virtual std::unique_ptr<Requester> make_requester() = 0;
    virtual void raise(ibv_event_type event) noexcept = 0;

    // Without the lock, before it stops for good or is reset: waits for what it has sent, and for peers that are using
    // it.
    void quiesce() noexcept;
    // For a transition that has been checked. `mask` names the attributes that were given.
    void change_state(ibv_qp_state to, const ibv_qp_attr& attributes, const Path& path, int mask) noexcept;
    void learn_state_from_record() noexcept;
    // These two have a bit for each Counted. The queue pair must not be receiving yet.
    [[nodiscard]] std::uint32_t counted_operations() const noexcept;
    void count_with(Tally& tally, std::uint32_t operations);
    // The program has asked for the present state, or has been told of it.
    void note_state_known() noexcept;

private:
    // What has stopped the queue pair, until a flush has pointed to it.
    struct FirstError {
        const char* what = nullptr;  // An event, or the kind of work.
        std::uint64_t wr_id = 0;
        ibv_wc_status status = IBV_WC_SUCCESS;
    };

    [[gnu::noinline]] void count_slowly(Counted kind, bool succeeded) const noexcept;
    void take_worker(Workers::Need need);
    bool post_words(const ibv_send_wr* wr) noexcept;
    // The ways on from post_send() and post_receive(), which call nothing that they must come back from.
    template <class Wr>
    [[gnu::noinline]] int lock_and_post(Wr* chain, Wr** refused) noexcept;
    [[gnu::noinline]] int post_and_unlock(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept;
    [[gnu::noinline]] int post_and_unlock(ibv_send_wr* chain, ibv_send_wr** refused) noexcept;
    [[gnu::noinline]] int queue_and_run(ibv_send_wr* chain, ibv_send_wr** refused) noexcept;
    [[gnu::noinline]] int queue_and_run(const BuiltRequest* chain) noexcept;
    [[nodiscard]] int check_address(const ibv_send_wr& wr, const Destination& destination) const noexcept;
    int append(const BuiltRequest& request) noexcept;
    void run_from(std::uint32_t first) noexcept;
    [[gnu::cold, gnu::noinline]] int post_unusual_receive(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept;
    [[gnu::cold, gnu::noinline]] int refuse_receive(ibv_recv_wr* left_over, ibv_recv_wr** refused) noexcept;
    [[nodiscard]] bool takes_receives() const noexcept { return state() != IBV_QPS_RESET && !refuses_receives_; }
    [[nodiscard]] int prepare_to_post() noexcept;

    [[nodiscard]] bool is_xrc_target() const noexcept { return resources_.xrc_domain != 0; }
    void set_state(ibv_qp_state state) noexcept;
    void close_gate(bool keeps_connection) noexcept;
    void publish(int mask) noexcept;
    [[gnu::cold, gnu::noinline]] void flush_receives() noexcept;
    std::pair<SrqContext*, std::uint32_t> release_held_receive() noexcept;
    void flush_later_receives(std::uint64_t pause_ns) noexcept;
    void empty_queues(bool for_good) noexcept;

    OrderedRequester* fast_rc_ = nullptr;  // Null unless it is RC, and allows the fast path.
    bool sends_fast_ = false;
    bool posts_receives_fast_ = false;
    bool receives_plainly_ = false;
    QpKind qp_kind_;
    TransportType transport_;
    bool signal_all_;
    bool blocks_own_multicast_;
    bool opened_ = false;
    bool refuses_sends_ = false;  // These two are the library's doing, in a state where the card would flush them.
    bool refuses_receives_ = false;
    std::uint32_t number_ = 0;
    std::atomic<std::uint32_t> epoch_{0};
    std::uint32_t held_receive_ = no_receive;
    QpOptions options_;
    QpResources resources_;
    const Device& device_;
    ResponderRecord* record_ = nullptr;                // Null in the child of a fork.
    std::shared_ptr<ResponderRecord> foreign_record_;  // Keeps an opened target usable after its creator has gone.
    settings::PortCounts* port_counts_ = nullptr;      // Null until it has a worker.
    mutable Traffic traffic_{};
    std::unique_ptr<Tallies> tallies_;  // Null until it has one.
    ExpectedSend expected_send_{};
    SendQueue send_queue_;
    ReceiveQueue own_receives_;
    std::unique_ptr<Requester> requester_;  // Null until it has a worker.
    WorkSource* rings_ = nullptr;
    ibv_qp_attr attributes_{};
    Path path_{};
    std::uint64_t ordinal_ = 0;
    mutable FirstError first_error_;
    mutable bool told_of_no_receive_ = false;
    mutable std::uint8_t losses_told_ = 0;
    std::unique_ptr<Timer> flush_timer_;  // Once it has rings.
    std::uint64_t flush_pause_ns_ = 0;
};

}  // namespace anyverbs::nic
