#include "nic/transport/srq_context.hpp"

#include <mutex>
#include <utility>

#include "nic/transport/core.hpp"

namespace anyverbs::nic {

SrqContext::SrqContext(Core& core, const Device& device, std::uint32_t pdn, const QueueAllocator* allocator,
                       const ibv_srq_attr& size, CqContext* completions)
    : WorkerUser(core),
      device_(device),
      completions_(completions),
      receives_(device.caps(), pdn, allocator, QueueMemory::Purpose::shared_receive_queue, size.max_wr, size.max_sge) {}

void SrqContext::enter(std::uint64_t xrc_domain) {
    Core& shared = core();
    shared.host.start();
    number_ = shared.queues.free_srq_number();
    if (xrc_domain != 0) shared.workers.place({this, completions_}, Workers::Need::first);
    shared.queues.set_srq(number_, this);
    record_ = &shared.queues.srq_record(number_);
    if (xrc_domain == 0) return;
    record_->pdn = pdn();
    record_->xrc_domain = xrc_domain;
    record_->receives = address_of(&receives_.list());
    record_->gate.store(number_, std::memory_order_release);  // Pairs with the acquire in check_request().
}

void SrqContext::leave() noexcept {
    if (record_ != nullptr) {
        const WithoutProxy alone(worker());
        if (record_->gate.exchange(0) != 0) worker().revoke({.shared_queue = true});
        core().queues.set_srq(number_, nullptr);
    }
    if (completions_ != nullptr) completions_->purge([this](const Completion& entry) { return receives_.owns(entry); });
    core().workers.release(*this);
}

int SrqContext::post(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    Worker& own = lock_worker();
    const Guard guard(own, std::adopt_lock);
    own.judge_arrivals(receives_, device_);
    ibv_recv_wr* left_over =
        rarely(own.hooks != nullptr) ? own.hooks->post_receives(receives_, chain, 0) : receives_.post(chain);
    if (left_over == nullptr) return 0;
    *refused = left_over;
    return receives_.refuse(*left_over, "srq", number_);
}

void SrqContext::reclaim_abandoned() noexcept {
    for (auto& [qpn, held] : held_) {
        if (held.receive == no_receive) continue;
        const auto [record, pending] = core().fabric->foreign_record(qpn);
        const bool open = record && record->handles != 0 && record->state >= IBV_QPS_RTR &&
                          record->state != IBV_QPS_ERR &&
                          (record->transport != TransportType::dc || record->dc_attempt == held.attempt);
        if (open || pending) continue;
        worker().revoke({.qpn = qpn});
        receives_.put_back(std::exchange(held.receive, no_receive));
    }
}

void SrqContext::raise_limit_event() noexcept {
    limit_ = 0;
    raise(IBV_EVENT_SRQ_LIMIT_REACHED);
}

}  // namespace anyverbs::nic
