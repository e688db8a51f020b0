// Giving out the rings of EFA's queues.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "abi/efa/newer.hpp"
#include "abi/efa/objects.hpp"
#include "abi/verbs/newer.hpp"
#include "nic/profiles/efa/completion_ring.hpp"
#include "nic/profiles/efa/work_rings.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::efa;
using namespace anyverbs::abi::newer;

ANYVERBS_NEWER_ENTRY(int, efadv_query_qp_wqs, (ibv_qp * qp, void* sends, void* receives, std::uint32_t length)) {
    return returning_errno("efadv_query_qp_wqs", [&] {
        constexpr std::size_t shortest = offsetof(EfaWorkRing, caps);
        constexpr std::uint32_t longest_send_batch = 16;
        auto& queue_pair = on_efa(nic::QueuePair::from(given(qp, "ibvqp")));
        for (const void* result : {sends, receives}) check_length(result, length, shortest);
        const auto describe = [length](const nic::efa::WorkRings::Ring& ring, std::uint32_t longest_batch,
                                       void* result) {
            copy_out(EfaWorkRing{0, ring.entries, ring.entry_size, ring.count, ring.doorbell,
                                 std::min(ring.count, longest_batch)},
                     result, length, shortest);
        };
        const auto& rings = nic::efa::WorkRings::of(queue_pair);
        describe(rings.send_ring(), longest_send_batch, sends);
        describe(rings.receive_ring(), UINT32_MAX, receives);
    });
}

ANYVERBS_NEWER_ENTRY(int, efadv_query_cq, (ibv_cq * cq, void* result, std::uint32_t length)) {
    return returning_errno("efadv_query_cq", [&] {
        constexpr std::size_t shortest = offsetof(EfaCompletionRing, doorbell);
        auto& queue = on_efa(nic::CompletionQueue::from(given(cq, "ibvcq")));
        check_length(result, length, shortest);
        const auto& ring = nic::efa::CompletionRing::of(queue);
        copy_out(EfaCompletionRing{0, ring.entries(), sizeof(nic::efa::CompletionEntry),
                                   static_cast<std::uint32_t>(cq->cqe), ring.doorbell()},
                 result, length, shortest);
    });
}
