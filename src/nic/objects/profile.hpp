// A kind of NIC: its capabilities, and the parts of its queues that it makes itself. The defaults keep to the
// specification.
#pragma once

#include <cstdint>
#include <memory>

#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {

// What the program has asked of a completion queue's entries, and what it gets.
struct EntryFormat {
    std::uint32_t size = 0;  // Zero for the default, and where the program never sees them.
    bool padded = false;
    std::uint32_t payload_room = 0;
};

// What a profile keeps beside an object.
struct VendorPart {
    virtual ~VendorPart() = default;
};

class Profile {
public:
    explicit Profile(const Caps& its_caps) noexcept : caps(its_caps) {}
    virtual ~Profile() = default;

    // These two refuse what the device cannot make.
    [[nodiscard]] virtual QueuePairPlan plan_queue_pair(const Device& device, const ibv_qp_init_attr_ex& wanted) const;
    [[nodiscard]] virtual EntryFormat plan_entries(EntryFormat /*wanted*/) const { return {}; }

    // What is granted when so many entries are asked for.
    [[nodiscard]] virtual std::uint32_t completion_queue_size(std::uint32_t wanted) const noexcept { return wanted; }
    // What a query reports of a shared receive queue that was asked to have so many.
    [[nodiscard]] virtual std::uint32_t shared_queue_size(std::uint32_t wanted) const noexcept { return wanted; }

    // The driver's part in a call, after the kernel's common checks. Each may refuse, or change the values.
    virtual void adapt_address(const Device& /*device*/, ibv_ah_attr& /*address*/) const {}
    virtual void adapt_change(const QpContext& /*owner*/, ibv_qp_attr& /*wanted*/, int /*mask*/) const {}
    virtual void adapt_answer(const QpContext& /*owner*/, int /*mask*/, ibv_qp_attr& /*current*/,
                              ibv_qp_init_attr& /*creation*/) const {}

    [[nodiscard]] virtual std::unique_ptr<Requester> make_requester(QpContext& owner) const;
    [[nodiscard]] virtual const WqeFormat* wqe_format() const noexcept { return nullptr; }

    // Rings whose place the program chooses are made with their queues. Otherwise these give null.
    virtual std::unique_ptr<WorkSource> place_work_rings(QpContext& /*owner*/,
                                                         const QueueAllocator* /*allocator*/) const {
        return nullptr;
    }
    virtual std::unique_ptr<VendorPart> place_shared_ring(const ReceiveQueue& /*queue*/,
                                                          const QueueAllocator* /*allocator*/) const {
        return nullptr;
    }
    virtual std::unique_ptr<CompletionSink> place_completion_ring(std::uint32_t /*places*/,
                                                                  std::uint32_t /*entry_size*/,
                                                                  const QueueAllocator* /*allocator*/) const {
        return nullptr;
    }

    const Caps& caps;
};

}  // namespace anyverbs::nic
