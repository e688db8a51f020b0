// Thread domains, parent domains with allocators, and imported objects.
#include <unistd.h>

#include <algorithm>
#include <map>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// A queue pair in `domain` talks to itself, in memory that was registered in the device's own protection domain.
void expect_traffic(
    const Device& device, ibv_pd* domain, const std::function<void()>& meanwhile = [] {}) {
    const Region memory(device.pd.get(), kib);
    const auto cq = device.create_cq(8);
    const auto qp = create_qp(device.context.get(), describe_qp({}, domain, cq.get(), cq.get()));
    bring_up(qp.get(), device, {}, device.address(qp->qp_num));
    fill(memory.bytes(0, 100), 1);
    must(post_receive(qp.get(), {memory.piece(100, 100)}));
    must(Work(IBV_WR_SEND, {memory.piece(0, 100)}).post(qp.get()));
    next(cq.get(), IBV_WC_SUCCESS);
    next(cq.get(), IBV_WC_SUCCESS);
    EXPECT_TRUE(holds(memory.bytes(100, 100), 1));
    meanwhile();
}

TEST(ParentDomain, StandsForItsProtectionDomainAndHoldsItsParts) {
    const Device device;
    ibv_td_init_attr thread{};
    const auto td = own(ibv_alloc_td(device.context.get(), &thread));
    ibv_parent_domain_init_attr description{.pd = device.pd.get(), .td = td.get()};
    const auto parent = own(ibv_alloc_parent_domain(device.context.get(), &description));
    expect_traffic(device, parent.get(), [&] { ASSERT_EQ(ibv_dealloc_pd(parent.get()), EBUSY); });
    ASSERT_EQ(ibv_dealloc_td(td.get()), EBUSY);
    ASSERT_EQ(ibv_dealloc_pd(device.pd.get()), EBUSY);
    description.pd = nullptr;
    EXPECT_EQ(refusal(ibv_alloc_parent_domain(device.context.get(), &description)), EINVAL);
}

// Hands out memory for a parent domain, and checks what comes back.
struct Allocator {
    struct Block {
        std::unique_ptr<Mapping> memory;
        std::uint64_t type;
    };

    static void* allocate(ibv_pd* /*pd*/, void* context, std::size_t size, std::size_t alignment, std::uint64_t type) {
        Allocator& self = *static_cast<Allocator*>(context);
        EXPECT_LE(alignment, page_size());
        if (self.calls++ >= self.grants) {
            return self.afterwards;
        }
        auto memory = std::make_unique<Mapping>(size);
        void* const start = memory->data();
        self.blocks[start] = {std::move(memory), type};
        return start;
    }
    static void release(ibv_pd* /*pd*/, void* context, void* start, std::uint64_t type) {
        auto& blocks = static_cast<Allocator*>(context)->blocks;
        ASSERT_TRUE(blocks.contains(start));
        EXPECT_EQ(blocks[start].type, type);
        blocks.erase(start);
    }
    Owned<ibv_pd> domain_on(const Device& device) {
        ibv_parent_domain_init_attr description{
            .pd = device.pd.get(),
            .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
            .alloc = allocate,
            .free = release,
            .pd_context = this,
        };
        return own(ibv_alloc_parent_domain(device.context.get(), &description));
    }

    int grants = 1000;
    void* afterwards = nullptr;
    int calls = 0;
    std::map<void*, Block> blocks;
};

TEST(ParentDomain, QueuesLiveInTheAllocatorsMemory) {
    const Device device;
    Allocator allocator;
    const auto parent = allocator.domain_on(device);
    expect_traffic(device, parent.get(), [&] {
        EXPECT_TRUE(std::any_of(allocator.blocks.begin(), allocator.blocks.end(),
                                [](const auto& block) { return !untouched(block.second.memory->bytes()); }));
    });
    EXPECT_TRUE(allocator.blocks.empty());
    {
        const auto srq = create_srq(parent.get(), 8);
        EXPECT_FALSE(allocator.blocks.empty());
    }
    EXPECT_TRUE(allocator.blocks.empty());
    {
        ibv_cq_init_attr_ex description{.cqe = 8, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = parent.get()};
        const auto cq = own(ibv_create_cq_ex(device.context.get(), &description));
        EXPECT_FALSE(allocator.blocks.empty());
    }
    EXPECT_TRUE(allocator.blocks.empty());
}

TEST(ParentDomain, AllocatorMayDeferToTheDefault) {
    const Device device;
    Allocator allocator{.grants = 0, .afterwards = IBV_ALLOCATOR_USE_DEFAULT};
    expect_traffic(device, allocator.domain_on(device).get());
    EXPECT_GT(allocator.calls, 0);
}

TEST(ParentDomain, FailedAllocationFailsTheCreationAndLeaksNothing) {
    const Device device;
    const auto cq = device.create_cq(1);
    for (int grants = 0, failed = 1; failed != 0; ++grants) {
        Allocator allocator{.grants = grants};
        const auto parent = allocator.domain_on(device);
        auto description = describe_qp({}, parent.get(), cq.get(), cq.get());
        failed = refusal(ibv_create_qp_ex(device.context.get(), &description));
        ASSERT_EQ(failed != 0, allocator.calls > grants);
        ASSERT_TRUE(allocator.blocks.empty());
        ASSERT_TRUE(grants > 0 || failed != 0);
    }
}

}  // namespace
}  // namespace anyverbs::test
