#include "api/efa_direct.hpp"

#include <dlfcn.h>

namespace anyverbs::detail {
namespace {

template <class Function>
Function* newer_function(Library library, const char* name) {
    void* found = dlsym(verbs(library).handles[static_cast<std::size_t>(library)], name);
    if (found == nullptr) fail(name, EOPNOTSUPP, "this rdma-core does not have it. Install a later one");
    return reinterpret_cast<Function*>(found);
}

// For those that give an errno.
template <class... Arguments>
void call(Library library, const char* name, Arguments... arguments) {
    check(name, newer_function<int(Arguments...)>(library, name)(arguments...));
}

template <class Answer>
constexpr std::uint32_t length_of = sizeof(Answer);

}  // namespace

EfaWorkRings efa_work_rings(ibv_qp* pair) {
    EfaWorkRings rings{};
    call(Library::efa, "efadv_query_qp_wqs", pair, &rings.sends, &rings.receives, length_of<newer::EfaWorkRing>);
    return rings;
}

newer::EfaCompletionRing efa_completion_ring(ibv_cq* queue) {
    newer::EfaCompletionRing ring{};
    call(Library::efa, "efadv_query_cq", queue, &ring, length_of<newer::EfaCompletionRing>);
    return ring;
}

CompletionQueue efa_direct_queue(const Device& device, std::uint32_t depth, const newer::EfaRingPlace* place) {
    // struct efadv_cq_init_attr
    struct Extras {
        std::uint64_t comp_mask;
        std::uint64_t wc_flags;
        std::uint64_t flags;
        newer::EfaRingPlace place;
    };
    constexpr const char* name = "efadv_create_cq";
    Extras extras = place != nullptr ? Extras{.flags = 1, .place = *place} : Extras{};
    ibv_cq_init_attr_ex attributes{.cqe = depth, .wc_flags = IBV_WC_STANDARD_FLAGS};
    auto node = std::make_shared<CompletionsNode>(share<DeviceNode>(device));
    auto* create =
        newer_function<ibv_cq_ex*(ibv_context*, ibv_cq_init_attr_ex*, Extras*, std::uint32_t)>(Library::efa, name);
    node->own(name, ibv_cq_ex_to_cq(create(device.raw(), &attributes, &extras, sizeof extras)), verbs().ibv_destroy_cq);
    return owner_of<CompletionQueue>(node);
}

newer::EfaRegionAttributes efa_region_attributes(const MemoryRegion& region) {
    newer::EfaRegionAttributes attributes{};
    call(Library::efa, "efadv_query_mr", region.raw(), &attributes, length_of<newer::EfaRegionAttributes>);
    return attributes;
}

Status efa_status_of(std::uint32_t status) noexcept {
    switch (status) {
        case 0: return Status::success;
        case 1: return Status::flushed;
        case 2:
        case 3:
        case 4: return Status::local_operation_error;
        case 5: return Status::local_protection_error;
        case 6: return Status::local_length_error;
        case 7: return Status::remote_access_error;
        case 8: return Status::remote_abort;
        case 9: return Status::remote_invalid_destination;
        case 10: return Status::rnr_retries_exceeded;
        case 11:
        case 18: return Status::remote_invalid_request;
        case 12: return Status::bad_response;
        case 13:
        case 15: return Status::response_timeout;
        case 14: return Status::remote_operation_error;
        default: return Status::general_error;
    }
}

EfaCounter::EfaCounter(const Device& device, const newer::EfaCounterAttributes& attributes)
    : node_(share<DeviceNode>(device)),
      readers_{newer_function<Read>(Library::ibverbs, "ibv_read_comp_cntr"),
               newer_function<Read>(Library::ibverbs, "ibv_read_err_comp_cntr")} {
    constexpr const char* name = "efadv_create_comp_cntr";
    const std::array<std::uint32_t, 3> of_requests{};  // struct ibv_comp_cntr_init_attr
    auto* destroy = newer_function<int(void*)>(Library::ibverbs, "ibv_destroy_comp_cntr");
    auto* create = newer_function<void*(ibv_context*, const void*, const void*, std::uint32_t)>(Library::efa, name);
    node_.own(name, create(device.raw(), &of_requests, &attributes, sizeof attributes), destroy);
}

void EfaCounter::attach(ibv_qp* pair, std::uint32_t work) {
    const std::array<std::uint32_t, 2> attributes{0, work};  // struct ibv_qp_attach_comp_cntr_attr
    call(Library::ibverbs, "ibv_qp_attach_comp_cntr", pair, node_.raw, &attributes);
}

std::uint64_t EfaCounter::read(Of which) const {
    std::uint64_t value = 0;
    check("ibv_read_comp_cntr", readers_[static_cast<std::size_t>(which)](node_.raw, &value));
    return value;
}

void EfaCounter::add(Of which, std::uint64_t amount) {
    call(Library::ibverbs, which == Of::successes ? "ibv_inc_comp_cntr" : "ibv_inc_err_comp_cntr", node_.raw, amount);
}

void EfaCounter::set(Of which, std::uint64_t value) {
    call(Library::ibverbs, which == Of::successes ? "ibv_set_comp_cntr" : "ibv_set_err_comp_cntr", node_.raw, value);
}

}  // namespace anyverbs::detail
