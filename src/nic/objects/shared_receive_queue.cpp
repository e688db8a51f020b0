#include "nic/objects/shared_receive_queue.hpp"

#include <algorithm>
#include <bit>
#include <mutex>

#include "nic/base/refusal.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {
namespace {

bool is_xrc(const ibv_srq_init_attr_ex& attributes) noexcept {
    return (attributes.comp_mask & IBV_SRQ_INIT_ATTR_TYPE) != 0 && attributes.srq_type == IBV_SRQT_XRC;
}

const ibv_srq_init_attr_ex& checked(const Context& context, const ibv_srq_init_attr_ex& attributes) {
    const Caps& limits = context.device().caps();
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
    if ((attributes.attr.max_wr < 1 && !limits.has_vendor_rings) || attributes.attr.max_wr > limits.max_srq_wr) {
        refuse(EINVAL, "max_wr is {}, and must be 1 to {}", attributes.attr.max_wr, limits.max_srq_wr);
    }
    if (attributes.attr.max_sge > limits.max_srq_sge) {
        refuse(EINVAL, "max_sge is {}, over the limit of {}", attributes.attr.max_sge, limits.max_srq_sge);
    }
    return attributes;
}

// A vendor's ring, and each entry of it, has a power of two of places, of which one is not the program's.
std::uint32_t granted(const Device& device, std::uint32_t wanted) noexcept {
    return device.caps().has_vendor_rings ? std::bit_ceil(std::max(wanted, 1U) + 1) - 1 : std::max(wanted, 1U);
}

}  // namespace

SharedQueueParts::SharedQueueParts(Context& context, const ibv_srq_init_attr_ex& attributes)
    : protection(use_in<ProtectionDomain>(context, checked(context, attributes).pd)),
      xrc_domain(use_in<XrcDomain>(context, is_xrc(attributes) ? attributes.xrcd : nullptr)),
      xrc_completions(use_in<CompletionQueue>(context, is_xrc(attributes) ? attributes.cq : nullptr)) {}

SharedReceiveQueue::SharedReceiveQueue(Context& context, const ibv_srq_init_attr_ex& attributes)
    : Object(context, ObjectKind::shared_receive_queue),
      SharedQueueParts(context, attributes),
      SrqContext(
          context.registry().core, context.device(), protection->number(), protection->queue_allocator(),
          {granted(context.device(), attributes.attr.max_wr), granted(context.device(), attributes.attr.max_sge)},
          xrc_completions.get()),
      ring(context.profile().place_shared_ring(receives(), protection->allocator())),
      depth_wanted_(attributes.attr.max_wr),
      pinned_bytes_(
          pages_spanned(0, std::uint64_t{receives().depth()} * (receives().max_sge() + 1) * sizeof(ibv_sge))) {
    handle.context = context.verbs();
    handle.srq_context = attributes.srq_context;
    handle.pd = attributes.pd;
}

void SharedReceiveQueue::attach() {
    const Exclusive all(core());
    enter(xrc_domain ? xrc_domain->identity() : 0);
    set_handle(handle.handle, number());
}

void SharedReceiveQueue::detach() noexcept {
    const Exclusive all(core());
    leave();
}

void SharedReceiveQueue::modify(const ibv_srq_attr& attributes, int mask) {
    if ((mask & IBV_SRQ_MAX_WR) != 0)
        refuse(device().caps().has_vendor_rings ? EINVAL : EOPNOTSUPP, "the device lacks IBV_DEVICE_SRQ_RESIZE");
    if ((mask & IBV_SRQ_LIMIT) == 0) return;
    if (const std::uint32_t size = context().profile().shared_queue_size(depth_wanted_); attributes.srq_limit > size)
        refuse(EINVAL, "srq_limit {} is more than the queue's {} entries", attributes.srq_limit, size);
    const Guard guard(lock_worker(), std::adopt_lock);
    worker().catch_up();
    limit_ = attributes.srq_limit;
}

ibv_srq_attr SharedReceiveQueue::query() noexcept {
    const Guard guard(lock_worker(), std::adopt_lock);
    return {context().profile().shared_queue_size(depth_wanted_), receives().max_sge(), limit_};
}

}  // namespace anyverbs::nic
