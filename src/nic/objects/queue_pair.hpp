// A queue pair as the program has it: how it is made, changed and asked about.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "nic/objects/completion_counter.hpp"
#include "nic/objects/shared_receive_queue.hpp"
#include "nic/objects/work_batch.hpp"
#include "nic/objects/work_queue.hpp"
#include "nic/transport/frame_target.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {

// ibv_qp_ex grows at the end, and programs built with newer headers call through its new slots unchecked.
struct QueuePairHandle {
    ibv_qp_ex extended;
    std::array<void*, 4> newer_slots;
};

// What it keeps from being destroyed.
struct QueuePairParts {
    QueuePairParts(Context& context, const ibv_qp_init_attr_ex& wanted);

    [[nodiscard]] QpResources resources(const Context& context) const noexcept;

    Use<ProtectionDomain> protection;
    Use<XrcDomain> xrc_domain;
    Use<CompletionQueue> send_cq;
    Use<CompletionQueue> receive_cq;
    Use<SharedReceiveQueue> srq;
    Use<IndirectionTable> rss_table;
};

class QueuePair : public Exposed<QueuePairHandle, QueuePair>, public Object, private QueuePairParts, public QpContext {
public:
    QueuePair(Context& context, const QueuePairPlan& plan);
    // Another handle on an XRC target, which may be in another process.
    QueuePair(Context& context, const ibv_qp_open_attr& wanted);

    static QueuePair& from(const ibv_qp* qp) noexcept {
        return Exposed::from(reinterpret_cast<const QueuePairHandle*>(qp));
    }
    static QueuePair& from(const ibv_qp_ex* qp) noexcept { return from(&qp->qp_base); }
    using QpContext::core;
    using QpContext::device;

    [[nodiscard]] ibv_qp* verbs() noexcept { return &handle.extended.qp_base; }

    // These take the locks that they need.
    void modify(ibv_qp_attr wanted, int mask);
    // The card's part of that, without what the kernel and the driver do first.
    void modify_on_card(const ibv_qp_attr& wanted, int mask);
    void query(int mask, ibv_qp_attr& result, ibv_qp_init_attr& creation);
    // `operations` has a bit for each Counted.
    void attach_counter(CompletionCounter& counter, std::uint32_t operations);
    void reset_stream(std::uint16_t stream);
    void attach_to(const ibv_gid& group, std::uint16_t lid);
    void detach_from(const ibv_gid& group, std::uint16_t lid);

    // Null unless it was made for the ibv_wr_* calls.
    [[nodiscard]] WorkBatch* batch() const noexcept { return batch_.get(); }
    // Null unless it receives raw packets.
    [[nodiscard]] FrameTarget* frame_target() const noexcept { return frame_target_.get(); }
    [[nodiscard]] std::uint32_t users() const noexcept override { return memberships + Object::users(); }
    void after_fork_child() noexcept override;

    std::unique_ptr<WorkSource> vendor_rings;  // Made early if the program supplies their memory.

private:
    struct Transition {
        ibv_qp_state to;
        int mask;
        ibv_qp_attr attributes;
        Path path;
    };

    void prepare_to_attach() override;
    void attach() override;
    void prepare_to_detach() noexcept override { quiesce(); }
    void detach() noexcept override;
    [[nodiscard]] std::uint64_t bytes_to_lock() const noexcept override;
    [[nodiscard]] std::unique_ptr<Requester> make_requester() override;
    void raise(ibv_event_type event) noexcept override;
    // Refuses a transition that is not allowed.
    Transition check_transition(const ibv_qp_attr& wanted, int mask);
    void carry_out(const Transition& transition) noexcept;
    void check_has_state() const;
    [[nodiscard]] Path checked_path(const ibv_ah_attr& address) const;

    Use<CompletionQueue> idle_cq_;
    std::set<std::pair<GidKey, std::uint16_t>> groups_;  // The kernel tells attachments apart by their LIDs too.
    std::optional<std::uint32_t> opens_;                 // The number of the target that it is a further handle on.
    std::unique_ptr<WorkBatch> batch_;
    std::unique_ptr<FrameTarget> frame_target_;
    std::vector<Use<CompletionCounter>> counters_in_use_;
};

}  // namespace anyverbs::nic
