// A queue pair: its queues, its state, and what each change of state does to them.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "nic/base/reactor.hpp"
#include "nic/efa/unordered_requester.hpp"
#include "nic/mlx5/work_rings.hpp"
#include "nic/objects/completion_queue.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/object.hpp"
#include "nic/objects/qp_plan.hpp"
#include "nic/objects/shared_receive_queue.hpp"
#include "nic/objects/work_batch.hpp"
#include "nic/transport/receive_queue.hpp"
#include "nic/transport/requester.hpp"
#include "nic/transport/responder_record.hpp"
#include "nic/transport/send_queue.hpp"

namespace anyverbs::nic {

// ibv_qp_ex grows at the end, and programs built with newer headers call through its new slots unchecked.
struct QueuePairHandle {
    ibv_qp_ex extended;
    std::array<void*, 4> newer_slots;
};

// Since the queue pair was made. XRC receives belong to none.
struct Traffic {
    std::uint64_t requests;  // That succeeded.
    std::uint64_t request_bytes;
    std::uint64_t receives;
    std::uint64_t receive_bytes;
    std::uint64_t retries;  // After a timeout, or a receiver that was not ready.
    std::uint64_t errors;   // Error completions other than flushes.
};

class QueuePair : public Exposed<QueuePairHandle, QueuePair>, public Object {
public:
    QueuePair(Context& context, const QueuePairPlan& plan);
    // Another handle on an XRC target, which may be in another process.
    QueuePair(Context& context, const ibv_qp_open_attr& wanted);

    static QueuePair& from(const ibv_qp* qp) noexcept {
        return Exposed::from(reinterpret_cast<const QueuePairHandle*>(qp));
    }
    static QueuePair& from(const ibv_qp_ex* qp) noexcept { return from(&qp->qp_base); }
    [[nodiscard]] ibv_qp* verbs() noexcept { return &handle.extended.qp_base; }

    // These take the engine's lock themselves. The posts return 0 or an errno.
    int post_send(ibv_send_wr* chain, ibv_send_wr** refused) noexcept;
    int post_all_or_nothing(const BuiltRequest* chain) noexcept;
    int post_receive(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept;
    void modify(const ibv_qp_attr& wanted, int mask);
    void query(ibv_qp_attr& current, ibv_qp_init_attr& creation);
    void export_to(mlx5dv_qp& description);
    void reset_stream(std::uint16_t stream);

    // Null unless it was made for the ibv_wr_* calls.
    [[nodiscard]] WorkBatch* batch() const noexcept { return batch_.get(); }

    [[nodiscard]] std::uint32_t number() const noexcept { return number_; }
    // Among those that the process has made, from 1.
    [[nodiscard]] std::uint64_t ordinal() const noexcept { return ordinal_; }
    [[nodiscard]] QpKind qp_kind() const noexcept { return qp_kind_; }
    [[nodiscard]] const QpOptions& options() const noexcept { return options_; }
    [[nodiscard]] Transport transport() const noexcept { return transport_; }
    [[nodiscard]] ibv_qp_state state() const noexcept { return attributes_.qp_state; }
    [[nodiscard]] bool can_send() const noexcept { return state() == IBV_QPS_RTS || state() == IBV_QPS_SQD; }
    [[nodiscard]] const ibv_qp_attr& attributes() const noexcept { return attributes_; }
    [[nodiscard]] const Path& path() const noexcept { return path_; }
    [[nodiscard]] std::uint32_t domain() const noexcept { return domain_number_; }
    [[nodiscard]] bool knows_host(const ibv_gid& host) const noexcept { return domain_->knows_host(host); }
    [[nodiscard]] bool signals_all() const noexcept { return signal_all_; }
    [[nodiscard]] bool blocks_own_multicast() const noexcept { return blocks_own_multicast_; }
    [[nodiscard]] SendQueue& send_queue() noexcept { return send_queue_; }
    [[nodiscard]] const SendQueue& send_queue() const noexcept { return send_queue_; }
    [[nodiscard]] Requester& requester() noexcept { return requester_; }
    // On EFA this does the requester's work. Elsewhere it is null.
    [[nodiscard]] efa::UnorderedRequester* unordered() const noexcept { return unordered_.get(); }
    // The receive that an unfinished message has taken, or no_receive.
    [[nodiscard]] std::uint32_t& held_receive() noexcept { return held_receive_; }
    [[nodiscard]] ResponderRecord& record() const noexcept { return *record_; }
    [[nodiscard]] const std::shared_ptr<ResponderRecord>& foreign_record() const noexcept { return foreign_record_; }
    [[nodiscard]] SharedReceiveQueue* shared_queue() const noexcept { return shared_queue_.get(); }
    [[nodiscard]] ReceiveQueue& receives() noexcept {
        return shared_queue_ ? shared_queue_->receives() : own_receives_;
    }
    [[nodiscard]] ReceiveQueue& own_receives() noexcept { return own_receives_; }
    [[nodiscard]] CompletionQueue& send_completions() const noexcept { return *send_completions_; }
    [[nodiscard]] CompletionQueue& receive_completions() const noexcept { return *receive_completions_; }

    [[nodiscard]] Traffic& traffic() const noexcept { return traffic_; }

    // With the position in the send queue at which each was posted.
    void for_each_unfinished(const std::function<void(Work&, std::uint32_t)>& action);

    // These say what the program is about to see: an error completion, and the flushes that follow from one.
    [[gnu::cold, gnu::noinline]] void note_error(const char* work, std::uint64_t wr_id,
                                                 ibv_wc_status status) const noexcept;
    [[gnu::cold, gnu::noinline]] void note_flush() noexcept;
    [[gnu::cold, gnu::noinline]] void note_no_receive(std::uint32_t sender) const noexcept;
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
    [[gnu::cold, gnu::noinline]] static void fail_handles(ResponderRecord& record, std::uint32_t qpn,
                                                          std::optional<ibv_event_type> event) noexcept;
    static void raise_on_handles(std::uint32_t qpn, ibv_event_type event) noexcept;

    // Adds its traffic to the engine's counters, when it ends or the process does.
    void hand_in_counts() noexcept;

    void check_not_inherited() const;
    void leave_parent() noexcept override;

private:
    void attach() override;
    void attach_opened();
    void detach() noexcept override;
    [[nodiscard]] std::uint64_t bytes_to_lock() const noexcept override;
    template <class Action>
    auto with_requester(Action action) noexcept {
        return unordered_ ? action(*unordered_) : action(requester_);
    }
    [[gnu::noinline]] int queue_and_run(ibv_send_wr* chain, ibv_send_wr** refused) noexcept;
    [[gnu::noinline]] int queue_and_run(const BuiltRequest* chain) noexcept;
    void run_from(std::uint32_t first) noexcept;
    [[gnu::noinline]] int queue_receives(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept;
    [[gnu::cold, gnu::noinline]] int post_unusual_receive(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept;
    [[gnu::cold, gnu::noinline]] int refuse_receive(ibv_recv_wr* left_over, ibv_recv_wr** refused) noexcept;
    [[nodiscard]] bool takes_receives() noexcept;
    [[nodiscard]] int prepare_to_post() noexcept;
    [[nodiscard]] Path checked_path(const ibv_ah_attr& address) const;
    [[nodiscard]] bool draining() noexcept {
        return with_requester([](auto& requester) { return requester.draining(); });
    }
    void learn_state_from_record() noexcept;
    void set_state(ibv_qp_state state) noexcept;
    void close_gate() noexcept;
    void publish(int mask) noexcept;
    [[gnu::cold, gnu::noinline]] void flush_receives() noexcept;
    std::pair<SharedReceiveQueue*, std::uint32_t> release_held_receive() noexcept;
    void flush_later_receives(std::uint64_t pause_ns) noexcept;
    void empty_queues() noexcept;
    void raise(ibv_event_type event) noexcept;

    // What has stopped the queue pair, until a flush has pointed to it.
    struct FirstError {
        const char* what = nullptr;  // An event, or the kind of work.
        std::uint64_t wr_id = 0;
        ibv_wc_status status = IBV_WC_SUCCESS;
    };

    std::uint32_t number_ = 0;  // The program sees that of a DC target only from RTR on.
    QpKind qp_kind_;
    Transport transport_;
    bool exported_ = false;
    bool signal_all_;
    bool blocks_own_multicast_;
    bool opened_ = false;
    QpOptions options_;
    Use<ProtectionDomain> domain_;
    Use<XrcDomain> xrc_domain_;
    Use<CompletionQueue> send_completions_;
    Use<CompletionQueue> receive_completions_;
    Use<SharedReceiveQueue> shared_queue_;
    std::uint32_t domain_number_;
    std::uint32_t held_receive_ = no_receive;
    ResponderRecord* record_ = nullptr;                // Null in the child of a fork.
    std::shared_ptr<ResponderRecord> foreign_record_;  // Keeps an opened target usable after its creator has gone.
    mutable Traffic traffic_{};
    SendQueue send_queue_;
    ReceiveQueue own_receives_;
    Requester requester_;
    ibv_qp_attr attributes_{};
    Path path_{};
    std::uint64_t ordinal_ = 0;
    mutable FirstError first_error_;
    mutable bool told_of_no_receive_ = false;
    std::unique_ptr<WorkBatch> batch_;
    std::unique_ptr<efa::UnorderedRequester> unordered_;
    std::unique_ptr<mlx5::QueuePairRings> rings_;  // Made early if the program supplies their memory.
    std::unique_ptr<Timer> flush_timer_;           // Once they are exported.
    std::uint64_t flush_pause_ns_ = 0;
};

}  // namespace anyverbs::nic
