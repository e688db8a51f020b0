#include "nic/profiles/mlx5/exports.hpp"

#include <cerrno>
#include <memory>

#include "nic/profiles/mlx5/completion_ring.hpp"
#include "nic/profiles/mlx5/work_rings.hpp"
#include "nic/profiles/mlx5/wqe_writer.hpp"

namespace anyverbs::nic::mlx5 {

namespace {

struct ExportedAddress final : VendorPart {
    explicit ExportedAddress(const AddressHandle& address) noexcept
        : vector(address_vector(address.device(), address.path())) {}
    mlx5_wqe_av vector;
};

}  // namespace

void export_to(QueuePair& queue_pair, mlx5dv_qp& description) {
    const Exclusive all(queue_pair.core());
    queue_pair.check_not_inherited();
    if (!queue_pair.sends())
        refuse(EINVAL, "this type of queue pair has no rings. Export its shared receive queue, or its work queues");
    if (!queue_pair.vendor_rings) queue_pair.vendor_rings = std::make_unique<QueuePairRings>(queue_pair, nullptr);
    auto& rings = static_cast<QueuePairRings&>(*queue_pair.vendor_rings);
    if (queue_pair.rings() == nullptr) rings.open();
    rings.describe(description);
}

void export_to(CompletionQueue& queue, mlx5dv_cq& description) {
    const Exclusive all(queue.core());
    if (!queue.ring) queue.ring = std::make_unique<CompletionRing>(nullptr, queue.places(), queue.entry_size());
    auto& ring = static_cast<CompletionRing&>(*queue.ring);
    if (!queue.is_exported()) {
        queue.core().workers.place_with_doorbells(queue);
        ring.open(queue);
        queue.export_ring();
    }
    description = {.cqn = queue.number()};
    ring.describe(description);
}

void export_to(SharedReceiveQueue& queue, mlx5dv_srq& description) {
    const Exclusive all(queue.core());
    const WithoutProxy alone(queue.worker());
    ReceiveQueue& receives = queue.receives();
    if (!queue.ring) queue.ring = std::make_unique<SharedRing>(nullptr, receives.depth(), receives.max_sge());
    auto& ring = static_cast<SharedRing&>(*queue.ring);
    if (!receives.has_ring()) {
        ring.receives().format();
        receives.use_ring(ring.receives());
    }
    ring.describe(description, receives.outstanding());
    description.comp_mask &= MLX5DV_SRQ_MASK_SRQN;
    if (description.comp_mask != 0) description.srqn = queue.number();
}

void export_to(WorkQueue& queue, mlx5dv_rwq& description) {
    const Exclusive all(queue.core());
    if (!queue.ring) queue.ring = std::make_unique<WorkQueueRing>(queue.receives(), queue.options.strides.has_value());
    static_cast<WorkQueueRing&>(*queue.ring).describe(description);
}

void export_to(AddressHandle& address, mlx5dv_ah& description) {
    const Guard guard(address.core().control);
    if (!address.vendor_part) address.vendor_part = std::make_unique<ExportedAddress>(address);
    description = {&static_cast<ExportedAddress&>(*address.vendor_part).vector, 0};
}

}  // namespace anyverbs::nic::mlx5
