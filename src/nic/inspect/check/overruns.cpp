#include "nic/inspect/check/overruns.hpp"

#include "nic/inspect/check/checker.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic::check {

void Overruns::on_created(QueuePair& queue_pair, const ibv_qp_cap& wanted) {
    const ibv_qp& verbs = *queue_pair.verbs();
    auto* shared = static_cast<SharedReceiveQueue*>(queue_pair.shared_queue());
    const std::uint32_t receives = shared == nullptr && verbs.recv_cq != nullptr ? wanted.max_recv_wr : 0;
    const bool one_queue = verbs.send_cq == verbs.recv_cq;
    if (verbs.send_cq != nullptr && queue_pair.qp_kind() != QpKind::dc_target)
        add(CompletionQueue::from(verbs.send_cq), queue_pair, wanted.max_send_wr + (one_queue ? receives : 0),
            queue_pair);
    if (receives != 0 && !one_queue) add(CompletionQueue::from(verbs.recv_cq), queue_pair, receives, queue_pair);
    if (shared != nullptr && verbs.recv_cq != nullptr && queue_pair.qp_kind() != QpKind::dc_initiator)
        add(CompletionQueue::from(verbs.recv_cq), *shared, shared->depth_wanted(), queue_pair);
}

void Overruns::add(CompletionQueue& queue, const Object& user, std::uint32_t depth, QueuePair& cause) {
    Load& load = loads_[&queue];
    if (!load.users.insert(&user).second) return;
    users_[&user][&queue] = depth;
    load.depth += depth;
    if (load.depth <= static_cast<std::uint64_t>(queue.handle.cqe) || queue.ignores_overrun()) return;
    checker_.findings.add(
        Severity::advice, FindingKind::cq_overrun,
        {{"the queue pair was created", checker_.handles.creation_of(cause.verbs())},
         {"the completion queue was created", checker_.handles.creation_of(queue.verbs())}},
        "cq {:#x} has {} entries, and with qp {:#x} the queues that use it can hold {} work requests. A burst "
        "can overrun it, and so can a flush, which completes unsignalled work too. Make it that large",
        queue.handle.handle, queue.handle.cqe, cause.number(), load.depth);
}

void Overruns::on_destroyed(const Object& object) noexcept {
    if (object.kind() == ObjectKind::completion_queue) loads_.erase(&static_cast<const CompletionQueue&>(object));
    const auto gone = users_.extract(&object);
    if (!gone) return;
    for (const auto& [queue, depth] : gone.mapped()) {
        // A shared receive queue can outlive a completion queue that it has fed.
        if (const auto load = loads_.find(queue); load != loads_.end() && load->second.users.erase(&object) != 0)
            load->second.depth -= depth;
    }
}

void Overruns::check_sge(QueuePair& sender, std::uint32_t owed, const Stack* posted) noexcept {
    auto& queue = static_cast<CompletionQueue&>(sender.send_completions());
    if (owed <= static_cast<std::uint32_t>(queue.handle.cqe) || queue.ignores_overrun() || queue.is_exported()) return;
    checker_.findings.add(
        Severity::error, FindingKind::cq_overrun,
        {{"posted", posted}, {"the completion queue was created", checker_.handles.creation_of(queue.verbs())}},
        "qp {:#x}: with this post, {} signalled requests wait to be polled from cq {:#x}, which has {} entries. "
        "It overruns unless the program is quicker than the NIC. Poll first, signal fewer, or make it larger",
        sender.number(), owed, queue.handle.handle, queue.handle.cqe);
}

}  // namespace anyverbs::nic::check
