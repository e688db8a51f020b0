// Memory regions of every kind.
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr std::size_t span = 20000;

// The target offers `bytes`, which the other process reads, overwrites, sends into and adds to.
void exercise_as_target(Side& side, Bytes bytes, const ibv_sge& local, Remote remote) {
    fill(bytes, 1);
    must(post_receive(side.qp.get(), {{local.addr + span / 2, span / 2, local.lkey}}));
    side.other.tell(remote);
    side.received();
    EXPECT_EQ(load_word(bytes), 12U);
    EXPECT_TRUE(holds(bytes.subspan(8, span - 8), 2, 8));
    side.run(side.work(IBV_WR_SEND).from({{local.addr + 8, span - 8, local.lkey}}));
    side.barrier();
}

void exercise_as_initiator(Side& side) {
    side.peer.memory = side.other.hear<Remote>();
    side.run(side.work(IBV_WR_RDMA_READ, span));
    EXPECT_TRUE(holds(side.bytes(0, span), 1));
    fill(side.bytes(0, span), 2);
    store_word(side.bytes(), 5);
    side.run(side.work(IBV_WR_RDMA_WRITE, span / 2));
    side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(7));
    side.receive(span, span);
    side.run(side.work(IBV_WR_SEND, span / 2, span / 2));
    side.received();
    EXPECT_TRUE(holds(side.bytes(span, span - 8), 2, 8));
    side.barrier();
}

void exercise(Side& side, Bytes bytes, unsigned access = full_access) {
    const auto mr = side.device.enrol(bytes, access);
    EXPECT_EQ(mr->addr, bytes.data());
    EXPECT_EQ(mr->length, bytes.size());
    EXPECT_EQ(mr->pd, side.device.pd.get());
    exercise_as_target(side, bytes, piece_of(mr.get(), 0, span), remote_of(mr.get()));
}

TEST(Regions, Heap) {
    across({}, exercise_as_initiator, [](Side& side) {
        std::vector<std::uint8_t> heap(span);
        exercise(side, heap);
    });
}

TEST(Regions, Stack) {
    across({}, exercise_as_initiator, [](Side& side) {
        alignas(8) std::array<std::uint8_t, span> stack{};
        exercise(side, stack);
    });
}

TEST(Regions, Static) {
    across({}, exercise_as_initiator, [](Side& side) {
        alignas(8) static std::array<std::uint8_t, span> storage{};
        exercise(side, storage);
    });
}

class Mapped : public testing::TestWithParam<Memory> {};

TEST_P(Mapped, FromTheMiddleOfAPage) {
    across({}, exercise_as_initiator, [](Side& side) {
        const std::size_t offset = page_size() + 40;
        const Mapping mapping(offset + 2 * span, GetParam());
        exercise(side, mapping.bytes(offset, span));
        EXPECT_TRUE(untouched(mapping.bytes(0, offset)) && untouched(mapping.bytes(offset + span)));
        if (mapping.file() >= 0) {
            std::uint64_t in_file = 1;
            ASSERT_EQ(pread(mapping.file(), &in_file, sizeof in_file, static_cast<off_t>(offset)), 8);
            EXPECT_EQ(in_file, GetParam() == Memory::private_file ? 0U : 12U);
        }
    });
}

INSTANTIATE_TEST_SUITE_P(Regions, Mapped,
                         testing::Values(Memory::ordinary, Memory::shared_anonymous, Memory::memfd, Memory::dev_shm,
                                         Memory::private_file),
                         [](const auto& memory) { return name_of(memory.param); });

void remap(Bytes bytes, int protection, int flags, int file = -1, std::size_t offset = 0) {
    void* const start =
        mmap(bytes.data(), bytes.size(), protection, flags | MAP_FIXED, file, static_cast<off_t>(offset));
    must(start == MAP_FAILED ? -1 : 0);
}

TEST(Regions, AcrossMappingsOfDifferentKindsAndFileOffsets) {
    across({}, exercise_as_initiator, [](Side& side) {
        const std::size_t page = page_size();
        const Mapping file(4 * page, Memory::memfd);
        const Mapping patchwork(3 * page + span);
        remap(patchwork.bytes(0, page), PROT_READ | PROT_WRITE, MAP_SHARED, file.file(), 3 * page);
        remap(patchwork.bytes(page, page), PROT_READ | PROT_WRITE, MAP_SHARED, file.file(), page);
        exercise(side, patchwork.bytes(0, span));
        EXPECT_EQ(load_word(file.bytes(3 * page)), 12U);
        EXPECT_TRUE(untouched(file.bytes(0, page)));
    });
}

TEST(Regions, SharedFileAtAnOffset) {
    across({}, exercise_as_initiator, [](Side& side) {
        const Mapping file(page_size() + span, Memory::dev_shm);
        const Mapping view(span);
        remap(view.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file.file(), page_size());
        exercise(side, view.bytes());
        EXPECT_TRUE(untouched(file.bytes(0, page_size())));
    });
}

TEST(Regions, SameAddressWithNewMemoryBehindIt) {
    const auto thrice = [](const Role& role) {
        return [=](Side& side) {
            for (int round = 0; round < 3; ++round) {
                role(side);
            }
        };
    };
    const Mapping view(span);
    across({}, thrice(exercise_as_initiator), thrice([&](Side& side) {
               const Mapping file(span, Memory::memfd);
               remap(view.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file.file());
               exercise(side, view.bytes());
           }));
}

int registration(const Device& device, Bytes bytes, unsigned access) {
    return refusal(ibv_reg_mr(device.pd.get(), bytes.data(), bytes.size(), access));
}

void expect_only_readable(Memory memory) {
    across(
        {},
        [](Side& side) {
            side.run(side.work(IBV_WR_RDMA_READ, span).to(side.other.hear<Remote>()));
            EXPECT_TRUE(holds(side.bytes(0, span), 1));
            side.barrier();
        },
        [&](Side& side) {
            const Mapping mapping(span, memory);
            fill(mapping.bytes(), 1);
            must(mprotect(mapping.data(), span, PROT_READ));
            EXPECT_EQ(registration(side.device, mapping.bytes(), IBV_ACCESS_LOCAL_WRITE), EFAULT);
            const auto mr = side.device.enrol(mapping.bytes(), IBV_ACCESS_REMOTE_READ);
            side.other.tell(remote_of(mr.get()));
            side.barrier();
        });
}

TEST(Regions, ReadOnlyPrivateMemory) { expect_only_readable(Memory::ordinary); }

TEST(Regions, ReadOnlySharedMemory) { expect_only_readable(Memory::dev_shm); }

TEST(Regions, EveryPageMustBeThere) {
    const Device device;
    const std::size_t page = page_size();
    const Mapping mapping(5 * page);
    must(mprotect(mapping.bytes(page).data(), page, PROT_NONE));
    EXPECT_EQ(registration(device, mapping.bytes(0, page), full_access), 0);
    EXPECT_EQ(registration(device, mapping.bytes(0, page + 1), 0), EFAULT);
    EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), nullptr, page, 0)), EFAULT);
    must(munmap(mapping.bytes(3 * page).data(), page));
    EXPECT_EQ(registration(device, mapping.bytes(2 * page), 0), EFAULT);
}

TEST(Regions, IllegalAccessFlagsAndLengths) {
    const Device device;
    const Mapping mapping(kib);
    EXPECT_EQ(registration(device, mapping.bytes(), IBV_ACCESS_REMOTE_WRITE), EINVAL);
    EXPECT_EQ(registration(device, mapping.bytes(), IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    EXPECT_EQ(registration(device, mapping.bytes(), 1U << 17U), EINVAL);
    EXPECT_EQ(registration(device, mapping.bytes(), full_access | IBV_ACCESS_RELAXED_ORDERING), 0);
    EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), mapping.data(), SIZE_MAX - 5, 0)), EINVAL);
}

TEST(Regions, OverlappingRegistrationsAreIndependent) {
    const Loopback pair;
    auto first = pair.device.enrol(pair.b.bytes());
    const auto second = pair.device.enrol(pair.b.bytes());
    EXPECT_NE(first->rkey, second->rkey);
    first.reset();
    fill(pair.a.bytes(0, 8), 1);
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(remote_of(second.get())));
    EXPECT_TRUE(holds(pair.b.bytes(0, 8), 1));
}

TEST(Regions, ChosenAddress) {
    for (const Memory memory : {Memory::ordinary, Memory::dev_shm}) {
        for (const std::uint64_t iova : {0UL, 0xabcd00000000UL}) {
            across({}, exercise_as_initiator, [&](Side& side) {
                const Mapping mapping(span, memory);
                const auto mr = own(ibv_reg_mr_iova(side.device.pd.get(), mapping.data(), span, iova, full_access));
                exercise_as_target(side, mapping.bytes(), {iova, span, mr->lkey}, {iova, mr->rkey});
            });
        }
    }
}

TEST(Regions, ChosenAddressMustKeepTheOffsetInThePage) {
    const Device device;
    const Mapping mapping(span);
    EXPECT_EQ(refusal(ibv_reg_mr_iova(device.pd.get(), mapping.data(), span, 0x10008, full_access)), EINVAL);
}

TEST(Regions, ZeroBasedFlagLeavesTheAddressesAsTheyAre) {
    const Loopback pair;
    const auto mr = pair.device.enrol(pair.b.bytes(), full_access | IBV_ACCESS_ZERO_BASED);
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(remote_of(mr.get())));
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to({0, mr->rkey}), IBV_WC_REM_ACCESS_ERR);
}

TEST(Regions, NullRegionReadsAsZeroAndSwallowsWrites) {
    const Loopback pair;
    const auto null = own(ibv_alloc_null_mr(pair.device.pd.get()));
    const Region& to = pair.b.memory;
    fill(to.bytes(0, span), 1);
    pair.a.run(pair.a.work(IBV_WR_RDMA_READ).from({{0, span, null->lkey}}));
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).from({{0x1000, span, null->lkey}}));
    EXPECT_TRUE(untouched(to.bytes()));
    fill(pair.a.bytes(0, span), 2);
    must(post_receive(pair.b.qp.get(), {{0, 100, null->lkey}, to.piece(0, span)}));
    pair.a.run(pair.a.work(IBV_WR_SEND, span));
    EXPECT_EQ(pair.b.received().byte_len, span);
    EXPECT_TRUE(holds(to.bytes(0, span - 100), 2, 100));
}

TEST(Reregistration, MovesTheRegion) {
    across(
        {},
        [](Side& side) {
            exercise_as_initiator(side);
            exercise_as_initiator(side);
        },
        [](Side& side) {
            const Region first(side.device.pd.get(), span, full_access, Memory::memfd);
            const Mapping second(span, Memory::memfd);
            exercise_as_target(side, first.bytes(), first.piece(0, span), first.remote());
            clear(first.bytes());
            must(ibv_rereg_mr(first.mr.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, second.data(), span, 0));
            EXPECT_EQ(first.mr->addr, second.data());
            exercise_as_target(side, second.bytes(), first.piece(0, span), first.remote());
            EXPECT_TRUE(untouched(first.bytes()));
        });
}

TEST(Reregistration, ChangesRights) {
    const Loopback pair({.mr_access = IBV_ACCESS_LOCAL_WRITE});
    const Region& target = pair.b.memory;
    must(ibv_rereg_mr(target.mr.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, full_access));
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(target.remote()));
    must(ibv_rereg_mr(target.mr.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, IBV_ACCESS_REMOTE_READ));
    pair.a.run(pair.a.work(IBV_WR_RDMA_READ).to(target.remote()));
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(target.remote()), IBV_WC_REM_ACCESS_ERR);
}

TEST(Reregistration, ChangesDomain) {
    const Loopback pair;
    auto other = own(ibv_alloc_pd(pair.device.context.get()));
    const Region target(other.get(), span);
    must(ibv_rereg_mr(target.mr.get(), IBV_REREG_MR_CHANGE_PD, pair.device.pd.get(), nullptr, 0, 0));
    EXPECT_EQ(target.mr->pd, pair.device.pd.get());
    other.reset();  // No longer busy.
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(target.remote()));
}

TEST(Reregistration, BadInputLeavesTheRegionAlone) {
    const Loopback pair;
    ibv_mr* const mr = pair.b.memory.mr.get();
    EXPECT_EQ(ibv_rereg_mr(mr, 1 << 10, nullptr, nullptr, 0, 0), IBV_REREG_MR_ERR_INPUT);
    EXPECT_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, mr->addr, 0, 0), IBV_REREG_MR_ERR_INPUT);
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
}

constexpr unsigned on_demand = full_access | IBV_ACCESS_ON_DEMAND;

bool pages_on_demand(std::uint64_t kind = IBV_ODP_SUPPORT) { return (advertised().odp_caps.general_caps & kind) != 0; }

TEST(OnDemand, FollowsWhateverIsMappedNow) {
    SKIP_UNLESS(pages_on_demand());
    across(
        {},
        [](Side& side) {
            exercise_as_initiator(side);
            exercise_as_initiator(side);
        },
        [](Side& side) {
            const Region region(side.device.pd.get(), span, on_demand, Memory::memfd);
            exercise_as_target(side, region.bytes(), region.piece(0, span), region.remote());
            remap(region.bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
            exercise_as_target(side, region.bytes(), region.piece(0, span), region.remote());
        });
}

TEST(OnDemand, AbsentPagesFailTheRequestNotTheProcess) {
    SKIP_UNLESS(pages_on_demand());
    const auto with_absent = [](const Side& side, const std::function<void(const ibv_mr*)>& use) {
        const Mapping mapping(span);
        must(mprotect(mapping.data(), span, PROT_NONE));
        use(side.device.enrol(mapping.bytes(), on_demand).get());
    };
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
        across(
            {},
            [&](Side& side) {
                side.run(side.work(opcode).to(side.other.hear<Remote>()), IBV_WC_REM_ACCESS_ERR);
                side.barrier();
            },
            [&](Side& side) {
                with_absent(side, [&](const ibv_mr* mr) {
                    side.other.tell(remote_of(mr));
                    side.barrier();
                });
            });
    }
    across(
        {},
        [&](Side& side) {
            with_absent(side, [&](const ibv_mr* mr) {
                side.run(side.work(IBV_WR_SEND).from({piece_of(mr, 0, 8)}), IBV_WC_LOC_PROT_ERR);
            });
        },
        [](Side& side) { side.receive(); });
}

TEST(OnDemand, ImplicitRegionCoversMemoryMappedLater) {
    SKIP_UNLESS(pages_on_demand(IBV_ODP_SUPPORT_IMPLICIT));
    across({}, exercise_as_initiator, [](Side& side) {
        const auto mr = own(ibv_reg_mr(side.device.pd.get(), nullptr, SIZE_MAX, on_demand));
        const Mapping later(span);
        const auto address = reinterpret_cast<std::uintptr_t>(later.data());
        exercise_as_target(side, later.bytes(), {address, span, mr->lkey}, {address, mr->rkey});
    });
}

TEST(OnDemand, PagesComeOnlyWithUseOrAdvice) {
    SKIP_UNLESS(pages_on_demand());
    const Device device;
    const Region lazy(device.pd.get(), page_size(), on_demand, Memory::memfd);
    const Region pinned(device.pd.get(), page_size());
    const auto resident = [&] {
        unsigned char state = 0;
        must(mincore(lazy.data(), lazy.size(), &state));
        return (state & 1U) != 0;
    };
    const auto advise = [&](ibv_sge range) {
        return ibv_advise_mr(device.pd.get(), IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &range, 1);
    };
    EXPECT_FALSE(resident());
    EXPECT_EQ(advise(lazy.piece(0, lazy.size())), 0);
    EXPECT_TRUE(resident());
    EXPECT_NE(advise(lazy.piece(lazy.size(), lazy.size())), 0);
    EXPECT_NE(advise(pinned.piece(0, 8)), 0);
}

TEST(DeviceMemory, IsCopiedInAndOutWithinBounds) {
    SKIP_UNLESS(advertised().max_dm_size > 0);
    const Device device;
    ibv_alloc_dm_attr too_much{.length = advertised().max_dm_size + 1};
    EXPECT_NE(refusal(ibv_alloc_dm(device.context.get(), &too_much)), 0);
    ibv_alloc_dm_attr wanted{.length = kib};
    const auto dm = own(ibv_alloc_dm(device.context.get(), &wanted));
    const Mapping host(kib);
    fill(host.bytes(0, 64), 1);
    EXPECT_EQ(ibv_memcpy_to_dm(dm.get(), kib - 64, host.data(), 64), 0);
    EXPECT_EQ(ibv_memcpy_from_dm(host.bytes(64).data(), dm.get(), kib - 32, 32), 0);
    EXPECT_TRUE(holds(host.bytes(64, 32), 1, 32));
    EXPECT_EQ(ibv_memcpy_to_dm(dm.get(), kib - 60, host.data(), 64), EFAULT);
    EXPECT_EQ(ibv_memcpy_from_dm(host.data(), dm.get(), kib, 4), EFAULT);
}

TEST(DeviceMemory, IsReachedByOffsetThroughARegion) {
    SKIP_UNLESS(advertised().max_dm_size > 0);
    across(
        {},
        [](Side& side) {
            fill(side.bytes(0, 64), 1);
            side.receive(64, 64);
            side.run(side.work(IBV_WR_RDMA_WRITE, 64).to(side.other.hear<Remote>()));
            side.barrier();
            side.received();
            EXPECT_TRUE(holds(side.bytes(64, 64), 1));
        },
        [](Side& side) {
            ibv_alloc_dm_attr wanted{.length = kib};
            const auto dm = own(ibv_alloc_dm(side.device.context.get(), &wanted));
            ibv_pd* const pd = side.device.pd.get();
            EXPECT_EQ(refusal(ibv_reg_dm_mr(pd, dm.get(), 0, kib, full_access)), EINVAL);
            EXPECT_EQ(refusal(ibv_reg_dm_mr(pd, dm.get(), 128, kib, full_access | IBV_ACCESS_ZERO_BASED)), EINVAL);
            const auto mr = own(ibv_reg_dm_mr(pd, dm.get(), 128, 256, full_access | IBV_ACCESS_ZERO_BASED));
            ASSERT_EQ(ibv_free_dm(dm.get()), EBUSY);
            side.other.tell(Remote{64, mr->rkey});
            side.barrier();
            side.run(Work(IBV_WR_SEND, {{64, 64, mr->lkey}}));
            must(ibv_memcpy_from_dm(side.memory.data(), dm.get(), 128 + 64, 64));
            EXPECT_TRUE(holds(side.bytes(0, 64), 1));
        });
}

}  // namespace
}  // namespace anyverbs::test
