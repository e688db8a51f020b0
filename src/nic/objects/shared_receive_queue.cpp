#include "nic/objects/shared_receive_queue.hpp"

#include <bit>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {
namespace {

bool is_xrc(const ibv_srq_init_attr_ex& attributes) noexcept {
    return (attributes.comp_mask & IBV_SRQ_INIT_ATTR_TYPE) != 0 && attributes.srq_type == IBV_SRQT_XRC;
}

const ibv_srq_init_attr_ex& checked(const Context& context, const ibv_srq_init_attr_ex& attributes) {
    const Profile& limits = context.device().profile();
    const std::uint32_t mask = attributes.comp_mask;
    if (mask >= IBV_SRQ_INIT_ATTR_RESERVED) refuse(EINVAL, "comp_mask {:#x} has unknown bits", mask);
    if ((mask & IBV_SRQ_INIT_ATTR_TYPE) != 0 && attributes.srq_type != IBV_SRQT_BASIC && !is_xrc(attributes)) {
        refuse(EOPNOTSUPP, "srq_type {} is not supported: only basic and XRC are",
               static_cast<int>(attributes.srq_type));
    }
    if ((mask & IBV_SRQ_INIT_ATTR_PD) == 0 || attributes.pd == nullptr) refuse(EINVAL, "a protection domain is needed");
    if (is_xrc(attributes) && ((mask & IBV_SRQ_INIT_ATTR_XRCD) == 0 || attributes.xrcd == nullptr ||
                               (mask & IBV_SRQ_INIT_ATTR_CQ) == 0 || attributes.cq == nullptr)) {
        refuse(EINVAL, "an XRC queue needs xrcd and cq, with their bits in comp_mask");
    }
    if ((attributes.attr.max_wr < 1 && !limits.is_mlx5()) || attributes.attr.max_wr > limits.max_srq_wr) {
        refuse(EINVAL, "max_wr is {}, and must be 1 to {}", attributes.attr.max_wr, limits.max_srq_wr);
    }
    if (attributes.attr.max_sge > limits.max_sge) {
        refuse(EINVAL, "max_sge is {}, over the limit of {}", attributes.attr.max_sge, limits.max_sge);
    }
    return attributes;
}

// ConnectX's ring, and each entry of it, has a power of two of places, of which one is not the program's.
std::uint32_t granted(const Device& device, std::uint32_t wanted) noexcept {
    return device.profile().is_mlx5() ? std::bit_ceil(std::max(wanted, 1U) + 1) - 1 : std::max(wanted, 1U);
}

}  // namespace

SharedReceiveQueue::SharedReceiveQueue(Context& context, const ibv_srq_init_attr_ex& attributes)
    : Object(context, ObjectKind::shared_receive_queue),
      domain_(use_in<ProtectionDomain>(context, checked(context, attributes).pd)),
      xrc_domain_(use_in<XrcDomain>(context, is_xrc(attributes) ? attributes.xrcd : nullptr)),
      completions_(use_in<CompletionQueue>(context, is_xrc(attributes) ? attributes.cq : nullptr)),
      receives_(domain_.get(), QueueMemory::Purpose::shared_receive_queue, granted(device(), attributes.attr.max_wr),
                granted(device(), attributes.attr.max_sge)),
      depth_wanted_(attributes.attr.max_wr) {
    if (device().profile().is_mlx5() &&
        QueueMemory::is_placed(domain_.get(), QueueMemory::Purpose::shared_receive_queue))
        ring_ = std::make_unique<mlx5::SharedRing>(domain_.get(), receives_.depth(), receives_.max_entries());
    handle.context = context.verbs();
    handle.srq_context = attributes.srq_context;
    handle.pd = attributes.pd;
}

void SharedReceiveQueue::attach() {
    Engine& nic = engine();
    nic.start();
    const auto index = nic.shared_queues.find_free(false, [](std::uint32_t) { return true; });
    if (!index) refuse(ENOMEM, "all {} shared receive queue numbers are in use", queues_per_node);
    nic.shared_queues[*index] = this;
    handle.handle = number_at(nic.node, *index);
    record_ = &nic.link->shared_queue_record(*index);
    if (!xrc_domain_) return;
    record_->domain = domain();
    record_->xrc_domain = xrc_domain_->identity();
    record_->gate.store(number(), std::memory_order_release);  // Pairs with the acquire in vet().
}

void SharedReceiveQueue::detach() noexcept {
    if (completions_) completions_->purge([this](const Completion& entry) { return receives_.owns(entry); });
    if (record_ == nullptr) return;
    if (record_->gate.exchange(0) != 0) engine().revoke({.shared_queue = true});
    engine().shared_queues[index_of(number())] = nullptr;
}

std::uint64_t SharedReceiveQueue::bytes_to_lock() const noexcept {
    return pages_spanned(0, std::uint64_t{receives_.depth()} * (receives_.max_entries() + 1) * sizeof(ibv_sge));
}

int SharedReceiveQueue::post(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    const Guard guard(engine().lock);
    ibv_recv_wr* left_over = rarely(engine().inspector != nullptr)
                                 ? engine().inspector->post_receives(receives_, chain, 0)
                                 : receives_.post(chain);
    if (left_over == nullptr) return 0;
    *refused = left_over;
    return receives_.refuse(*left_over, "srq", number());
}

void SharedReceiveQueue::leave_parent() noexcept {
    if (std::exchange(record_, nullptr) != nullptr) engine().shared_queues[index_of(number())] = nullptr;
}

void SharedReceiveQueue::export_to(mlx5dv_srq& description) {
    const Guard guard(engine().lock);
    if (!ring_) ring_ = std::make_unique<mlx5::SharedRing>(nullptr, receives_.depth(), receives_.max_entries());
    if (!receives_.has_ring()) {
        ring_->receives().format();
        receives_.use_ring(ring_->receives());
    }
    ring_->describe(description, receives_.outstanding());
    description.comp_mask &= MLX5DV_SRQ_MASK_SRQN;
    if (description.comp_mask != 0) description.srqn = number();
}

void SharedReceiveQueue::modify(const ibv_srq_attr& attributes, int mask) {
    if ((mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) != 0) refuse(EINVAL, "the mask {:#x} has unknown bits", mask);
    if ((mask & IBV_SRQ_MAX_WR) != 0) refuse(EOPNOTSUPP, "the device lacks IBV_DEVICE_SRQ_RESIZE");
    if ((mask & IBV_SRQ_LIMIT) == 0) return;
    if (attributes.srq_limit > receives_.depth()) {
        refuse(EINVAL, "srq_limit {} is more than the queue's {} entries", attributes.srq_limit, receives_.depth());
    }
    const Guard guard(engine().lock);
    engine().catch_up();
    limit_ = attributes.srq_limit;
}

ibv_srq_attr SharedReceiveQueue::query() const noexcept {
    const Guard guard(engine().lock);
    return {receives_.depth(), receives_.max_entries(), limit_};
}

void SharedReceiveQueue::reclaim_abandoned() noexcept {
    for (auto& [qpn, held] : held_) {
        if (held.receive == no_receive) continue;
        const auto [record, pending] = engine().link->foreign_record(qpn);
        const bool open =
            record && record->handles != 0 && record->state >= IBV_QPS_RTR && record->state != IBV_QPS_ERR &&
            (record->transport != Transport::dc || static_cast<std::uint32_t>(record->position) == held.attempt);
        if (open || pending) continue;
        engine().revoke({.qpn = qpn});
        receives_.put_back(std::exchange(held.receive, no_receive));
    }
}

void SharedReceiveQueue::raise_limit_event() noexcept {
    limit_ = 0;
    context().raise(this, {.element = {.srq = &handle}, .event_type = IBV_EVENT_SRQ_LIMIT_REACHED});
}

}  // namespace anyverbs::nic
