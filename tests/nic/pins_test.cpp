// How the NIC keeps registered pages without pinning them: what that leaves behind, and where the kernel is no help.
#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <fstream>
#include <thread>

#include "confinement.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

void replace(Bytes bytes) {
    must(mmap(bytes.data(), bytes.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
         MAP_FAILED);
}

std::size_t mapped_bytes() {
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return pages * page_size();
}

TEST(Pins, KeptPagesGoWithTheLastRegionThatHasThem) {
    in_a_process([] {
        const Device device;
        const Mapping memory(64UL * mib);
        auto whole = device.enrol(memory.bytes());
        auto half = device.enrol(memory.bytes(16UL * mib, 32UL * mib));
        const std::size_t before = mapped_bytes();
        const auto extra_mib = [before] { return (mapped_bytes() + mib / 2 - before) / mib / 8 * 8; };
        replace(memory.bytes());
        EXPECT_EQ(extra_mib(), 64U);
        whole.reset();
        EXPECT_EQ(extra_mib(), 32U);
        half.reset();
        EXPECT_EQ(extra_mib(), 0U);
    });
}

TEST(Pins, PrivatePagesAreCopiedWhereTheKernelWillNotMoveThem) {
    in_a_process([] {
        const Loopback pair;
        deny_call(SYS_mremap, EINVAL);
        fill(pair.b.bytes(), 1);
        replace(pair.b.bytes());
        pair.a.run(pair.a.work(IBV_WR_RDMA_READ, pair.a.bytes().size()));
        EXPECT_TRUE(holds(pair.a.bytes(), 1));
    });
}

TEST(Pins, SharedPagesThatCannotBeKeptFailTheRequestAndSayWhy) {
    in_a_process([] {
        const Loopback pair({.memory = Memory::shared_anonymous});
        deny_call(SYS_mremap, EINVAL);
        replace(pair.b.bytes());
        fill(pair.a.bytes(), 1);
        testing::internal::CaptureStderr();
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, kib), IBV_WC_REM_ACCESS_ERR);
        const std::string said = testing::internal::GetCapturedStderr();
        EXPECT_NE(said.find("would not let us keep its pages"), std::string::npos) << said;
        EXPECT_NE(said.find("is good, but"), std::string::npos) << said;
        EXPECT_TRUE(untouched(pair.b.bytes()));
    });
}

TEST(Pins, NeighboursAreKeptInOneMapping) {
    in_a_process([] {
        const auto mappings = [] {
            std::ifstream maps("/proc/self/maps");
            return std::count(std::istreambuf_iterator(maps), {}, '\n');
        };
        const Device device;
        const Mapping memory(1000 * page_size());
        std::vector<decltype(device.enrol(memory.bytes()))> regions;
        while (regions.size() < 1000)
            regions.push_back(device.enrol(memory.bytes(regions.size() * page_size(), page_size())));
        const auto before = mappings();
        replace(memory.bytes());
        EXPECT_LT(mappings(), before + 100);
    });
}

TEST(Pins, ProtectedPagesAreReachedWithoutProc) {
    in_a_process([] {
        const Loopback pair;
        fill(pair.a.bytes(), 1);
        must(mprotect(pair.b.bytes().data(), pair.b.bytes().size(), PROT_READ));
        deny_call(SYS_pwrite64, EACCES);
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, 10'000));
        EXPECT_TRUE(holds(pair.b.bytes(0, 10'000), 1));
        const Descriptor zeros(open("/dev/zero", O_RDONLY));
        EXPECT_EQ(syscall(SYS_read, zeros.get(), pair.b.bytes().data(), 1), -1) << "it has been left writable";
    });
}

TEST(Pins, AtomicsOnProtectedSharedPagesLoseNoUpdate) {
    in_a_process([] {
        constexpr std::uint64_t count = 2000;
        const Loopback pair({.memory = Memory::shared_anonymous});
        void* twin = mremap(pair.b.bytes().data(), 0, page_size(), MREMAP_MAYMOVE);
        must(twin == MAP_FAILED);
        const std::atomic_ref word(*static_cast<std::uint64_t*>(twin));
        word = 0;
        must(mprotect(pair.b.bytes().data(), pair.b.bytes().size(), PROT_READ));
        std::uint64_t own = 0;
        std::jthread rival([&](const std::stop_token& stop) {
            for (; !stop.stop_requested(); ++own) ++word;
        });
        for (std::uint64_t i = 0; i < count; ++i) pair.a.run(pair.a.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(1));
        rival = {};
        EXPECT_EQ(word.load(), own + count);
    });
}

TEST(Pins, ChildHasNoPagesWhereTheyWereNotInherited) {
    in_a_process([] {
        const Device device;
        const Mapping memory(page_size());
        const auto region = device.enrol(memory.bytes());
        must(madvise(memory.bytes().data(), page_size(), MADV_DONTFORK));
        in_a_process([&] {
            must(mmap(memory.bytes().data(), page_size(), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED);
            Endpoint own(device);
            Endpoint target(device);
            own.connect(target.card());
            target.connect(own.card());
            fill(own.bytes(), 1);
            own.run(own.work(IBV_WR_RDMA_WRITE, kib).to({reinterpret_cast<std::uintptr_t>(region->addr), region->rkey}),
                    IBV_WC_REM_ACCESS_ERR);
            EXPECT_EQ(std::ranges::count(memory.bytes(0, kib), 0), kib);
        });
    });
}

TEST(Pins, PagesAreTouchedWhereTheKernelHasNoAdviceForIt) {
    in_a_process([] {
        const Device device;
        const Mapping cut_short(2 * page_size(), Memory::memfd);
        must(ftruncate(cut_short.file(), static_cast<off_t>(page_size())));
        deny_call(SYS_madvise, EINVAL);
        const Region region(device.pd.get(), page_size());
        unsigned char present = 0;
        must(mincore(region.data(), region.size(), &present));
        EXPECT_EQ(present & 1, 1);
        for (const unsigned access : {full_access, 0U})
            EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), cut_short.data(), cut_short.size(), access)), EFAULT);
    });
}

TEST(Pins, SegmentThatDoesNotFitItsFileSystemIsRefused) {
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "the sanitizer's thread rules out a user namespace";
#endif
    if (!namespaces_allowed(CLONE_NEWNS)) GTEST_SKIP() << "no mount namespace can be made";
    in_a_process([] {
        ASSERT_TRUE(enter_namespaces(CLONE_NEWNS));
        must(mount("small", "/dev/shm", "tmpfs", 0, "size=1m"));
        const Device device;
        const Mapping segment(4UL * mib, Memory::dev_shm);
        EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), segment.data(), segment.size(), full_access)), EFAULT);
    });
}

// The allocator is locked while it gives pages back, and the NIC allocates while it is locked itself.
TEST(Pins, ThreadsThatFreeRegisteredMemoryAndForkDoNotDeadlock) {
    if (!can_watch_system_calls) GTEST_SKIP() << "ThreadSanitizer has an allocator of its own";
    in_a_process([] {
        mallopt(M_ARENA_MAX, 1);
        mallopt(M_MMAP_THRESHOLD, 16 * mib);
        mallopt(M_TRIM_THRESHOLD, 64 * kib);
        const auto churn = [] {
            const Loopback pair;
            for (const auto end = Clock::now() + 25 * a_while; Clock::now() < end;) {
                const Bytes block(static_cast<std::uint8_t*>(std::malloc(mib)), mib);
                const auto region = pair.device.enrol(block);
                pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, kib).to(remote_of(region.get())));
                std::free(block.data());
                const Endpoint passing(pair.device);
            }
        };
        const std::array threads{std::jthread(churn), std::jthread(churn), std::jthread(churn)};
        for (int count = 0; count < 20; ++count) Child([](Channel&) { _exit(0); }).join();
    });
}

// A collector suspends every other thread, wherever it is, and then changes memory.
TEST(Pins, MemoryCanBeChangedWhileAThreadIsSuspendedInsideTheNic) {
    if (!can_watch_system_calls) GTEST_SKIP() << "ThreadSanitizer puts signals off";
    in_a_process([] {
        static std::atomic<int> suspended{0};
        std::signal(SIGUSR1, [](int) {
            for (suspended = 1; suspended != 0;) std::this_thread::yield();
        });
        const Loopback pair({.bytes = mib});
        std::jthread mutator([&](const std::stop_token& stop) {
            while (!stop.stop_requested()) pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, mib));
        });
        for (int round = 0; round < 3; ++round) {
            void* garbage = mmap(nullptr, page_size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            const auto region = pair.device.enrol({static_cast<std::uint8_t*>(garbage), page_size()});
            std::this_thread::sleep_for(a_while);
            pthread_kill(mutator.native_handle(), SIGUSR1);
            wait_until([] { return suspended != 0; });
            EXPECT_EQ(mprotect(pair.b.bytes().data(), mib, PROT_READ), 0);
            EXPECT_EQ(munmap(garbage, page_size()), 0);
            suspended = 0;
        }
    });
}

// A writer can be held up between its checks and its copy for any time.
TEST(Pins, CopyNamesNothingThatOutlivesAnExec) {
    if (!can_watch_system_calls) GTEST_SKIP() << "system calls cannot be watched under ThreadSanitizer";
    if (!direct_copy_works()) GTEST_SKIP() << "process_vm_readv is denied here";
    in_a_process([] {
        Child target([](Channel& parent) {
            const Device device;
            Endpoint end(device);
            end.connect(parent);
            parent.barrier();
            unsetenv("LD_PRELOAD");
            execlp("sleep", "sleep", "60", nullptr);
        });
        const Device device;
        Endpoint end(device, {.timeout = 10, .retries = 1});
        end.connect(target.channel());
        happens_within(a_while, [&] { return end.run(end.work(IBV_WR_RDMA_WRITE, 4 * kib)).status != IBV_WC_SUCCESS; });
        std::vector<long> named;
        watch_system_call_arguments([&] { end.post(end.work(IBV_WR_RDMA_WRITE, 4 * kib)); },
                                    [&](int call, long first) {
                                        if (call == SYS_process_vm_writev) named.push_back(first);
                                    });
        ASSERT_EQ(named.size(), 1U);
        target.channel().barrier();
        const std::string name = "/proc/" + std::to_string(target.pid()) + "/comm";
        wait_until([&] { return (std::stringstream() << std::ifstream(name).rdbuf()).str() == "sleep\n"; });
        EXPECT_NE(access(("/proc/" + std::to_string(named[0])).c_str(), F_OK), 0);
        target.kill();
    });
}

}  // namespace
}  // namespace anyverbs::test
