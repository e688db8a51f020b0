// A region keeps the pages that it was registered with, whatever the program does to their addresses.
#include <malloc.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr Options roomy{.bytes = 2UL * mib};
constexpr std::array sizes{8U, 5000U, mib};
constexpr std::uint64_t old_seed = 1;

void map_at(Bytes bytes, int how = MAP_FIXED_NOREPLACE) {
    const void* place =
        mmap(bytes.data(), bytes.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | how, -1, 0);
    must(place == bytes.data() ? 0 : -1);
}

// Each leaves other memory, all zeros, at the same addresses.
struct Replacement {
    const char* name;
    void (*apply)(Bytes);
    bool of_shared_too = true;
};

const std::array<Replacement, 7> replacements{{
    {"Munmap",
     [](Bytes bytes) {
         must(munmap(bytes.data(), bytes.size()));
         map_at(bytes);
     }},
    {"MunmapByNumber",
     [](Bytes bytes) {
         must(static_cast<int>(syscall(SYS_munmap, bytes.data(), bytes.size())));
         map_at(bytes);
     }},
    {"MapFixed", [](Bytes bytes) { map_at(bytes, MAP_FIXED); }},
    {"PageByPage",
     [](Bytes bytes) {
         for (const std::size_t first : {page_size(), std::size_t{0}}) {
             for (std::size_t at = first; at < bytes.size(); at += 2 * page_size())
                 map_at(bytes.subspan(at, page_size()), MAP_FIXED);
         }
     }},
    {"SeveralMappings",
     [](Bytes bytes) {
         must(mprotect(bytes.data() + page_size(), 2 * page_size(), PROT_NONE));
         map_at(bytes, MAP_FIXED);
     }},
    {"MremapOver",
     [](Bytes bytes) {
         void* other = mmap(nullptr, bytes.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
         must(mremap(other, bytes.size(), bytes.size(), MREMAP_MAYMOVE | MREMAP_FIXED, bytes.data()) == MAP_FAILED);
     }},
    {"DontNeed", [](Bytes bytes) { must(madvise(bytes.data(), bytes.size(), MADV_DONTNEED)); }, false},
}};

// The peer's memory holds `old_seed`, and has a receive for each size. Leaves seed 3 in its first MiB.
void use_every_way(Side& side) {
    for (const std::uint32_t size : sizes) {
        side.run(side.work(IBV_WR_RDMA_READ, size));
        EXPECT_TRUE(holds(side.bytes(0, size), old_seed));
    }
    const std::uint64_t word = load_word(side.bytes());
    side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(5));
    side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(0));
    EXPECT_EQ(load_word(side.bytes()), word + 5);
    std::uint64_t seed = 2;
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE}) {
        for (const std::uint32_t size : sizes) {
            fill(side.bytes(0, size), seed);
            side.run(side.work(opcode, size));
            side.run(side.work(IBV_WR_RDMA_READ, size, mib).to(side.peer.memory));
            EXPECT_TRUE(holds(side.bytes(mib, size), seed)) << opcode << ' ' << size;
        }
        ++seed;
    }
}

// `change` gets the target's memory, with receives posted, and gives back a check for when the peer has used it.
void as_target(Memory kind, const std::function<std::function<void()>(Side&)>& change) {
    across(
        {.bytes = roomy.bytes, .memory = kind},
        [](Side& side) {
            side.barrier();
            happens_within(a_while, [&] { return side.run(side.work(IBV_WR_RDMA_READ)).status != IBV_WC_SUCCESS; });
            side.barrier();
            side.barrier();
            use_every_way(side);
            side.barrier();
        },
        [&](Side& side) {
            fill(side.bytes(), old_seed);
            for (const std::uint32_t size : sizes) side.receive(size);
            side.barrier();
            side.barrier();
            const auto check = change(side);
            side.barrier();
            for (const std::uint32_t size : sizes) EXPECT_EQ(side.received().byte_len, size);
            side.barrier();
            check();
        });
}

class Pinned : public testing::TestWithParam<Replacement> {};

TEST_P(Pinned, TargetKeepsItsOldPages) {
    for (const Memory kind : {Memory::ordinary, Memory::memfd}) {
        if (kind != Memory::ordinary && !GetParam().of_shared_too) continue;
        as_target(kind, [](Side& side) {
            GetParam().apply(side.bytes());
            return [&side] { EXPECT_TRUE(untouched(side.bytes())); };
        });
    }
}

TEST_P(Pinned, SourceKeepsItsOldPages) {
    across(
        roomy,
        [](Side& side) {
            fill(side.bytes(), old_seed);
            side.post(side.work(IBV_WR_SEND, mib));  // It has to wait for its receive.
            GetParam().apply(side.bytes());
            side.barrier();
            side.sent();
            side.run(side.work(IBV_WR_RDMA_WRITE, mib, mib));
            side.run(side.work(IBV_WR_RDMA_READ, mib));
            EXPECT_TRUE(untouched(side.bytes()));
            side.barrier();
        },
        [](Side& side) {
            side.barrier();
            side.receive(mib);
            side.received();
            side.barrier();
            EXPECT_TRUE(holds(side.bytes(), old_seed));
        });
}

INSTANTIATE_TEST_SUITE_P(Pinning, Pinned, testing::ValuesIn(replacements),
                         [](const auto& about) { return about.param.name; });

TEST(Pinning, RegionFollowsMremap) {
    for (const Memory kind : {Memory::ordinary, Memory::memfd}) {
        as_target(kind, [](Side& side) {
            const auto room = std::make_shared<Mapping>(side.bytes().size());
            // The kernel takes the highest hole, so fill the others: the library must put nothing in the new one.
            // ThreadSanitizer has reserved the place that it would use instead.
#ifndef __SANITIZE_THREAD__
            for (int pages = 0; pages < 16'384; ++pages) {
                if (mmap(nullptr, page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) < side.bytes().data())
                    break;
            }
#endif
            must(mremap(side.bytes().data(), room->size(), room->size(), MREMAP_MAYMOVE | MREMAP_FIXED, room->data()) ==
                 MAP_FAILED);
            map_at(side.bytes());
            return [&side, room] {
                EXPECT_TRUE(holds(room->bytes(0, mib), 3));
                EXPECT_TRUE(untouched(side.bytes()));
            };
        });
    }
}

TEST(Pinning, RegionKeepsWhatMremapCutsOff) {
    as_target(Memory::ordinary, [](Side& side) {
        must(mremap(side.bytes().data(), side.bytes().size(), page_size(), 0) == MAP_FAILED);
        map_at(side.bytes(page_size()));
        return [&side] {
            EXPECT_TRUE(holds(side.bytes(0, page_size()), 3));
            EXPECT_TRUE(untouched(side.bytes(page_size())));
        };
    });
}

// Threads that poll often block every signal, and then a fault would kill the process.
TEST(Pinning, ProtectionDisturbsNothing) {
    for (const Memory kind : {Memory::ordinary, Memory::memfd}) {
        for (const int protection : {PROT_READ, PROT_NONE}) {
            as_target(kind, [protection](Side& side) {
                sigset_t all;
                sigfillset(&all);
                must(pthread_sigmask(SIG_BLOCK, &all, nullptr));
                must(mprotect(side.bytes().data(), side.bytes().size(), protection));
                return [&side] {
                    must(mprotect(side.bytes().data(), side.bytes().size(), PROT_READ));
                    EXPECT_TRUE(holds(side.bytes(0, mib), 3));
                };
            });
        }
    }
}

// What a read through that key finds, in the first bytes of `pair.a`.
Bytes read_through(const Loopback& pair, Remote remote, std::size_t length) {
    pair.a.run(pair.a.work(IBV_WR_RDMA_READ, length).to(remote));
    return pair.a.bytes(0, length);
}

TEST(Pinning, OverlappingRegionsStillShareTheirPagesAndANewOneHasItsOwn) {
    in_a_process([] {
        const Loopback pair;
        const std::size_t page = page_size();
        const Mapping memory(3 * page);
        auto front = pair.device.enrol(memory.bytes(0, 2 * page));
        const auto back = pair.device.enrol(memory.bytes(page));
        map_at(memory.bytes(), MAP_FIXED);
        const auto fresh = pair.device.enrol(memory.bytes());

        fill(pair.a.bytes(0, 2 * page), 1);
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, 2 * page).to(remote_of(front.get())));
        front.reset();
        EXPECT_TRUE(holds(read_through(pair, remote_of(back.get()), page), 1, page));
        EXPECT_TRUE(untouched(read_through(pair, remote_of(fresh.get()), 3 * page)));
    });
}

TEST(Pinning, WindowsKeepTheOldPagesWhetherBoundBeforeOrAfter) {
    SKIP_UNLESS(offers(IBV_DEVICE_MEM_WINDOW));
    in_a_process([] {
        const Loopback pair({.mr_access = full_access | IBV_ACCESS_MW_BIND});
        const auto bound = [&] {
            auto window = own(ibv_alloc_mw(pair.device.pd.get(), IBV_MW_TYPE_1));
            ibv_mw_bind how{
                0, IBV_SEND_SIGNALED, {pair.b.memory.mr.get(), pair.b.memory.remote().address, kib, remote_access}};
            must(ibv_bind_mw(pair.b.qp.get(), window.get(), &how));
            pair.b.sent();
            return window;
        };
        fill(pair.b.bytes(), old_seed);
        const auto before = bound();
        map_at(pair.b.bytes(), MAP_FIXED);
        const auto after = bound();
        for (const ibv_mw* window : {before.get(), after.get()})
            EXPECT_TRUE(holds(read_through(pair, {pair.b.memory.remote().address, window->rkey}, kib), old_seed));
    });
}

TEST(Pinning, MessageThatHasNotBeenPolledStaysInTheOldPages) {
    in_a_process([] {
        const Loopback pair;
        fill(pair.a.bytes(0, 8), 2);
        pair.b.receive();
        pair.a.run(pair.a.work(IBV_WR_SEND));
        map_at(pair.b.bytes(), MAP_FIXED);
        pair.b.received();
        EXPECT_TRUE(untouched(pair.b.bytes()));
    });
}

TEST(Pinning, CallThatFailsLeavesTheMemoryAsItWas) {
    in_a_process([] {
        const Loopback pair;
        const Bytes bytes = pair.b.bytes();
        fill(bytes, old_seed);
        EXPECT_EQ(mmap(bytes.data(), bytes.size(), PROT_READ, MAP_SHARED | MAP_FIXED, -1, 0), MAP_FAILED);
        EXPECT_EQ(errno, EBADF);
        EXPECT_EQ(munmap(bytes.data() + 1, page_size()), -1);
        must(static_cast<int>(syscall(SYS_mlock, bytes.data(), page_size())));
        EXPECT_EQ(madvise(bytes.data(), page_size(), MADV_DONTNEED), -1);
        EXPECT_TRUE(holds(bytes, old_seed));
        fill(pair.a.bytes(0, kib), 2);
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, kib));
        EXPECT_TRUE(holds(bytes.first(kib), 2));
    });
}

TEST(Pinning, DetachedSegmentIsKept) {
    in_a_process([] {
        const Loopback pair;
        const int segment = shmget(IPC_PRIVATE, 4 * page_size(), 0600);
        if (segment < 0) GTEST_SKIP() << "there is no System V shared memory";
        const Bytes bytes(static_cast<std::uint8_t*>(shmat(segment, nullptr, 0)), 4 * page_size());
        must(shmctl(segment, IPC_RMID, nullptr));
        fill(bytes, old_seed);
        const auto region = pair.device.enrol(bytes);
        must(shmdt(bytes.data()));
        map_at(bytes);
        EXPECT_TRUE(holds(read_through(pair, remote_of(region.get()), bytes.size()), old_seed));
    });
}

// glibc gives back a large block with munmap, the top of the heap with brk, and that of a thread's with madvise.
TEST(Pinning, FreedBlocksThatGoBackToTheKernelAreKept) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "the sanitizers have allocators of their own";
#endif
    const auto free_and_reuse = [](const Loopback& pair, int threshold) {
        constexpr std::size_t size = 4UL * mib;
        mallopt(M_MMAP_THRESHOLD, threshold);
        mallopt(M_TRIM_THRESHOLD, mib);
        // Whatever else is allocated goes in a hole below the block, which stays at the top of the heap.
        auto hole = std::make_unique<std::array<char, 512 * kib>>();
        const auto divider = std::make_unique<std::array<char, 512 * kib>>();
        auto* block = static_cast<std::uint8_t*>(std::malloc(size));
        hole.reset();
        const Bytes end(block + size - 8 * kib, 8 * kib);
        fill(end, old_seed);
        const auto region = pair.device.enrol(end);
        std::free(block);
        const std::unique_ptr<std::uint8_t, void (*)(void*)> next(static_cast<std::uint8_t*>(std::malloc(size)),
                                                                  std::free);
        ASSERT_EQ(next.get() + size, end.data() + end.size());
        fill(end, 2);
        EXPECT_TRUE(holds(read_through(pair, remote_of(region.get()), end.size()), old_seed));
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, end.size()).to(remote_of(region.get())));
        EXPECT_TRUE(holds(end, 2));
    };
    for (const int threshold : {mib, 16 * mib}) in_a_process([&] { free_and_reuse(Loopback(), threshold); });
    in_a_process([&] { std::thread([&] { free_and_reuse(Loopback(), 16 * mib); }).join(); });
}

TEST(Pinning, RegistrationMakesEveryPagePresent) {
    in_a_process([] {
        const Device device;
        const Region region(device.pd.get(), 16UL * mib);
        std::vector<unsigned char> present(region.size() / page_size());
        must(mincore(region.data(), region.size(), present.data()));
        EXPECT_TRUE(std::ranges::all_of(present, [](unsigned char state) { return (state & 1) != 0; }));
    });
}

}  // namespace
}  // namespace anyverbs::test
