// libefa's entry points.

#include <mutex>

#include "abi/efa/newer.hpp"
#include "abi/efa/objects.hpp"
#include "abi/verbs/newer.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/objects/address_handle.hpp"
#include "nic/objects/memory_objects.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/efa/address_numbers.hpp"
#include "nic/profiles/efa/completion_ring.hpp"
#include "nic/profiles/efa/qp_plan.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::efa;
using namespace anyverbs::abi::newer;
using nic::CompletionQueue;

using std::uint32_t;

namespace {

constexpr uint32_t driver_type_srd = 0;

ibv_qp* make_srd(nic::Context& context, const ibv_qp_init_attr_ex& wanted, const EfaQueuePair& extras,
                 ibv_qp_cap& granted) {
    if (wanted.qp_type != IBV_QPT_DRIVER)
        nic::refuse(EINVAL, "qp_type must be IBV_QPT_DRIVER. Make UD with ibv_create_qp");
    if (extras.reserved != 0) nic::refuse(EINVAL, "the reserved byte is {}, and must be 0", extras.reserved);
    if (extras.driver_qp_type != driver_type_srd)
        nic::refuse(EOPNOTSUPP, "driver_qp_type is {}, and the only one is EFADV_QP_DRIVER_TYPE_SRD",
                    extras.driver_qp_type);
    if (extras.wr_flags > EfaQueuePair::with_hints)
        nic::refuse(EOPNOTSUPP, "wr_flags {:#x} are not supported: only EFADV_WR_EX_WITH_PROCESSING_HINTS is",
                    extras.wr_flags);
    nic::QueuePairPlan plan = nic::efa::plan_queue_pair(context.device(), wanted, nic::QpKind::srd, extras.flags);
    plan.options.vendor_operations = static_cast<std::uint8_t>(extras.wr_flags);
    return make_queue_pair(context, plan, granted);
}

// Hints only tell the card how to schedule its work.
void set_hints(EfaSetters* self, uint32_t /*hints*/) {
    const nic::QueuePair& owner = decltype(nic::WorkBatch::vendor)::from(self);
    if (owner.options().vendor_operations == 0)
        owner.batch()->misuse("efadv_wr_set_processing_hints needs its bit in wr_flags, and on hardware would crash");
}

using ReaderTable = decltype(CompletionQueue::vendor);
static_assert(sizeof(EfaReaders) <= sizeof(ReaderTable::slots));

int read_source_gid(EfaReaders* self, ibv_gid* gid) {
    const nic::Completion& current = ReaderTable::from(self).current;
    if (!current.is_receive() || current.wc.slid != nic::unknown_address_number) return -ENOENT;
    const std::uint16_t number = current.origin.address_number;
    nic::Core& core = ReaderTable::from(self).core();
    std::unique_lock guard(core.control, std::defer_lock);
    if (core.settings.has_wire()) guard.lock();
    const auto found = nic::efa::gid_of(core, number);
    if (found) *gid = *found;
    return found ? 0 : -ENOENT;
}

}  // namespace

ANYVERBS_NEWER_ENTRY(int, efadv_query_device, (ibv_context * context, void* result, uint32_t length)) {
    return returning_errno("efadv_query_device", [&] {
        efa_context(context);
        const EfaDevice limits{.max_sq_wr = nic::efa::caps.max_wr,
                               .max_rq_wr = nic::efa::caps.recv_descriptors,
                               .max_sq_sge = nic::efa::caps.max_sge,
                               .max_rq_sge = nic::efa::caps.max_recv_sge,
                               .inline_buf_size = nic::efa::narrow_inline,
                               .inline_buf_size_ex = nic::efa::caps.max_inline,
                               .device_caps = EfaDevice::read | EfaDevice::rnr_retry | EfaDevice::source_gid |
                                              EfaDevice::write | EfaDevice::unsolicited_write |
                                              EfaDevice::completions_in_dma_buf | EfaDevice::counters,
                               .max_rdma_size = nic::efa::caps.max_message};
        copy_out(limits, result, length, offsetof(EfaDevice, inline_buf_size_ex));
    });
}

ANYVERBS_NEWER_ENTRY(int, efadv_query_ah, (ibv_ah * ah, void* result, uint32_t length)) {
    return returning_errno("efadv_query_ah", [&] {
        const nic::AddressHandle& address = on_efa(nic::AddressHandle::from(given(ah, "ibvah")));
        const nic::Exclusive all(address.core());
        const std::uint16_t number = nic::efa::number_of(address.core(), address.path());
        if (number == nic::unknown_address_number)
            nic::refuse(ENOMEM, "this process has seen more GIDs than there are 16-bit numbers");
        copy_out(EfaAddress{.ahn = number}, result, length, offsetof(EfaAddress, reserved));
    });
}

// The ids name the PCI links that the region is reached through. There are none, so none is marked valid.
ANYVERBS_NEWER_ENTRY(int, efadv_query_mr, (ibv_mr * mr, void* result, uint32_t length)) {
    return returning_errno("efadv_query_mr", [&] {
        on_efa(nic::MemoryRegion::from(given(mr, "ibvmr")));
        copy_out(EfaRegion{}, result, length, sizeof(EfaRegion));
    });
}

ANYVERBS_NEWER_ENTRY(int, efadv_get_max_sq_depth, (ibv_context * context, const void* attributes, uint32_t length)) {
    bool is_wide = false;
    const int error = returning_errno("efadv_get_max_sq_depth", [&] {
        efa_context(context);
        const auto wanted = copy_in<EfaSendDepth>(attributes, length, sizeof(EfaSendDepth));
        is_wide =
            nic::efa::has_wide_entries(wanted.max_inline_data, (wanted.flags & EfaSendDepth::with_inline_writes) != 0);
        nic::check_limit("max_send_sge", wanted.max_send_sge, nic::efa::caps.max_sge);
        nic::check_limit("max_rdma_sge", wanted.max_rdma_sge, nic::efa::caps.max_rdma_sge);
        nic::check_limit("max_inline_data", wanted.max_inline_data, nic::efa::caps.max_inline);
    });
    return error != 0 ? -error : static_cast<int>(nic::efa::deepest_send_queue(is_wide));
}

ANYVERBS_NEWER_ENTRY(int, efadv_get_max_rq_depth, (ibv_context * context, const void* attributes, uint32_t length)) {
    uint32_t entries = 0;
    const int error = returning_errno("efadv_get_max_rq_depth", [&] {
        efa_context(context);
        entries = copy_in<EfaReceiveDepth>(attributes, length, offsetof(EfaReceiveDepth, max_recv_sge) + sizeof entries)
                      .max_recv_sge;
        if (entries == 0) nic::efa::refuse_no_receive_entries();
        nic::check_limit("max_recv_sge", entries, nic::efa::caps.max_recv_sge);
    });
    return error != 0 ? -error : static_cast<int>(nic::efa::caps.recv_descriptors / entries);
}

ANYVERBS_NEWER_ENTRY(ibv_qp*, efadv_create_driver_qp, (ibv_pd * pd, ibv_qp_init_attr* attributes, uint32_t type)) {
    return returning_pointer("efadv_create_driver_qp", [&] {
        nic::Context& context = on_efa(domain_of(pd)).context();
        ibv_qp_init_attr& basic = *given(attributes, "attr");
        return make_srd(context, extended(basic, pd), {.driver_qp_type = type}, basic.cap);
    });
}

ANYVERBS_NEWER_ENTRY(ibv_qp*, efadv_create_qp_ex,
                     (ibv_context * context, ibv_qp_init_attr_ex* attributes, const void* extras, uint32_t length)) {
    return returning_pointer("efadv_create_qp_ex", [&] {
        nic::Context& owner = efa_context(context);
        ibv_qp_init_attr_ex& wanted = *given(attributes, "attr_ex");
        return make_srd(owner, wanted, copy_in<EfaQueuePair>(extras, length, offsetof(EfaQueuePair, flags)),
                        wanted.cap);
    });
}

ANYVERBS_NEWER_ENTRY(void*, efadv_qp_from_ibv_qp_ex, (ibv_qp_ex * qp)) {
    return returning_pointer("efadv_qp_from_ibv_qp_ex", [&]() -> void* {
        return on_efa(nic::QueuePair::from(given(qp, "ibvqpx"))).batch()->vendor.slots.data();
    });
}

ANYVERBS_NEWER_ENTRY(ibv_cq_ex*, efadv_create_cq,
                     (ibv_context * context, ibv_cq_init_attr_ex* attributes, const void* extras, uint32_t length)) {
    return returning_pointer("efadv_create_cq", [&] {
        nic::Context& owner = efa_context(context);
        const auto wanted = copy_in<EfaCompletionQueue>(extras, length, offsetof(EfaCompletionQueue, flags));
        if (wanted.wc_flags > (EfaCompletionQueue::source_gid | EfaCompletionQueue::unsolicited))
            nic::refuse(EOPNOTSUPP, "the EFA wc_flags {:#x} have bits that are not supported", wanted.wc_flags);
        if (wanted.flags > EfaCompletionQueue::in_dma_buf)
            nic::refuse(EOPNOTSUPP, "flags {:#x} have unknown bits", wanted.flags);
        ibv_cq_ex* cq = make_completion_queue(owner, *given(attributes, "attr_ex"));
        if (const auto& place = wanted.ext_mem_dmabuf; wanted.flags != 0) {
            try {
                nic::efa::CompletionRing::place(CompletionQueue::from(cq), {place.fd, place.offset, place.length},
                                                place.buffer);
            } catch (const std::exception&) {
                CompletionQueue::from(cq).discard();
                throw;
            }
        }
        install_efa_readers(CompletionQueue::from(cq), wanted.wc_flags);
        return cq;
    });
}

ANYVERBS_NEWER_ENTRY(void*, efadv_cq_from_ibv_cq_ex, (ibv_cq_ex * cq)) {
    return returning_pointer("efadv_cq_from_ibv_cq_ex", [&]() -> void* {
        return on_efa(CompletionQueue::from(given(cq, "ibvcqx"))).vendor.slots.data();
    });
}

ANYVERBS_NEWER_ENTRY(void*, efadv_create_comp_cntr,
                     (ibv_context * context, const CounterAttributes* attributes, const void* extras,
                      uint32_t length)) {
    return returning_pointer("efadv_create_comp_cntr", [&] {
        nic::Context& owner = efa_context(context);
        const auto wanted = copy_in<EfaCounter>(extras, length, sizeof(EfaCounter));
        if (wanted.flags > (EfaCounter::with_successes | EfaCounter::with_errors))
            nic::refuse(EOPNOTSUPP, "flags {:#x} have unknown bits", wanted.flags);
        const auto address = [&](uint32_t flag, const EfaCounter::Place& place) -> nic::CompletionCounter::Place {
            constexpr std::uint64_t size = sizeof(std::uint64_t);
            if ((wanted.flags & flag) == 0) return std::nullopt;
            if (place.type > 1)
                nic::refuse(EINVAL, "a count's memory has the type {}, which must be 0 or 1", place.type);
            if (place.type == 1) return nic::DmaBufPart{place.dmabuf.fd, place.dmabuf.offset, size};
            return nic::PinnedMemory::Pointed{nic::address_of(place.ptr), size};
        };
        return make_counter(owner, *given(attributes, "attr"),
                            address(EfaCounter::with_successes, wanted.comp_cntr_ext_mem),
                            address(EfaCounter::with_errors, wanted.err_cntr_ext_mem));
    });
}

void abi::install_efa_readers(CompletionQueue& queue, std::uint64_t wc_flags) noexcept {
    const auto no_gid = [](EfaReaders* self, ibv_gid*) {
        read_unasked(ReaderTable::from(self), "efadv_wc_read_sgid", "EFADV_WC_EX_WITH_SGID");
        return -EINVAL;
    };
    const auto mark = [](EfaReaders* self) { return ReaderTable::from(self).current.origin.unsolicited; };
    const auto no_mark = [](EfaReaders* self) {
        read_unasked(ReaderTable::from(self), "efadv_wc_is_unsolicited", "EFADV_WC_EX_WITH_IS_UNSOLICITED");
        return false;
    };
    new (queue.vendor.slots.data())
        EfaReaders{0, (wc_flags & EfaCompletionQueue::source_gid) != 0 ? read_source_gid : +no_gid,
                   (wc_flags & EfaCompletionQueue::unsolicited) != 0 ? +mark : +no_mark};
}

void abi::install_efa_setters(nic::QueuePair& queue_pair) noexcept {
    new (queue_pair.batch()->vendor.slots.data()) EfaSetters{0, set_hints};
}
