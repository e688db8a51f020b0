// What hardware is spared, and we must survive: memory that goes away, peers that stop, and the lack of descriptors.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "confinement.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr Options roomy{.bytes = 2UL * mib};

void protect(const Endpoint& end) { must(mprotect(end.bytes().data(), end.bytes().size(), PROT_NONE)); }

struct Case {
    ibv_wr_opcode opcode;
    std::size_t size;
};

std::vector<Case> every_case() {
    std::vector<Case> cases;
#if !defined(__SANITIZE_THREAD__)  // It carries out atomics under a lock of its own, which a fault would leave held.
    cases.push_back({IBV_WR_ATOMIC_FETCH_AND_ADD, 8});
#endif
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
        for (const std::size_t size : {8U, 5000U, mib}) cases.push_back({opcode, size});
    }
    return cases;
}

TEST(VanishedMemory, OfAFileThatThePeerTruncatesIsARemoteError) {
    for (const Case& one : every_case()) {
        if (one.opcode == IBV_WR_SEND) continue;
        across(
            {.bytes = mib, .memory = Memory::dev_shm},
            [&](Side& side) {
                // Long enough for the mapping to arrive.
                happens_within(a_while,
                               [&] { return side.run(side.work(IBV_WR_RDMA_WRITE)).status != IBV_WC_SUCCESS; });
                side.barrier();
                side.barrier();
                side.run(side.work(one.opcode, one.size), IBV_WC_REM_ACCESS_ERR);
            },
            [](Side& side) {
                side.barrier();
                must(ftruncate(side.memory.file(), 0));
                side.barrier();
            });
    }
}

TEST(VanishedMemory, OfATruncatedFileIsAnErrorForItsOwnerToo) {
    const Options in_a_file{.bytes = mib, .memory = Memory::dev_shm};
    for (const std::size_t size : {8U, 5000U, mib}) {
        across(
            in_a_file,
            [&](Side& side) {
                side.barrier();
                side.run(side.work(IBV_WR_SEND, size), IBV_WC_REM_OP_ERR);
            },
            [](Side& side) {
                side.receive(mib);
                must(ftruncate(side.memory.file(), 0));
                side.barrier();
                side.received(IBV_WC_LOC_PROT_ERR);
            });
        across(
            in_a_file,
            [&](Side& side) {
                must(ftruncate(side.memory.file(), 0));
                side.run(side.work(IBV_WR_RDMA_WRITE, size), IBV_WC_LOC_PROT_ERR);
            },
            [](Side&) {});
    }
}

// A peer reads these without a guard.
TEST(OwnSharedFiles, CannotBeTruncatedUnderAPeer) {
    const auto role = [](Side& side) {
        int found = 0;
        for (int number = 0; number < 256; ++number) {
            const std::string path = "/proc/self/fd/" + std::to_string(number);
            std::error_code not_open;
            if (!std::filesystem::read_symlink(path, not_open).string().starts_with("/memfd:anyverbs")) continue;
            EXPECT_NE(truncate(path.c_str(), 0), 0);
            ++found;
        }
        EXPECT_GT(found, 0);
        side.barrier();
        side.run(side.work(IBV_WR_RDMA_WRITE));
    };
    across({}, role, role);
}

// On hardware that call knows nothing of the peer.
TEST(PeerKilledWhileBeingGreeted, DoesNotFailTheTransition) {
    if (!can_watch_system_calls) GTEST_SKIP() << "system calls cannot be watched under ThreadSanitizer";
    in_a_process([] {
        Child peer([](Channel& parent) {
            const Device device;
            const Endpoint end(device);
            parent.tell(end.card());
            parent.barrier();
        });
        const Device device;
        Endpoint end(device, {.timeout = 10, .retries = 1});
        const auto card = peer.channel().hear<Card>();
        watch_system_calls([&] { end.connect(card); },
                           [&](int call) {
                               if (call == SYS_sendmsg) peer.kill();
                           });
        EXPECT_EQ(peer.pid(), 0);
        end.run(end.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
    });
}

// The wait status of a process that runs `body` and does not return from it.
int fate_of(const std::function<void()>& body) {
    const pid_t pid = fork();
    if (pid == 0) {
        const rlimit no_core{0, 0};
        setrlimit(RLIMIT_CORE, &no_core);
        body();
        _exit(99);
    }
    int status = 0;
    if (!happens_within(patience(), [&] { return waitpid(pid, &status, WNOHANG) == pid; })) {
        kill(pid, SIGKILL);
        waitpid(pid, &status, 0);
    }
    return status;
}

int fate_of_a_fault(void (*handler)(int)) {
    return fate_of([&] {
        signal(SIGSEGV, handler);
        const Loopback pair;
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
        protect(pair.a);
        store_word(pair.a.bytes(), 1);
    });
}

TEST(ProgramsOwnFault, ReachesItsHandlerOrKillsIt) {
    const int handled = fate_of_a_fault([](int) { _exit(7); });
    EXPECT_TRUE(WIFEXITED(handled) && WEXITSTATUS(handled) == 7) << handled;
    const int unhandled = fate_of_a_fault(SIG_DFL);
    EXPECT_TRUE(WIFSIGNALED(unhandled) && WTERMSIG(unhandled) == SIGSEGV) << unhandled;
}

TEST(LastThread, EndsTheProcessThoughTheDeviceIsOpen) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "the sanitizers have threads of their own, and would report the open device as a leak";
#endif
    const auto leave_main_thread = [] {
        const auto* pair = new Loopback;
        pair->a.run(pair->a.work(IBV_WR_RDMA_WRITE));
        syscall(SYS_exit, 0);  // What pthread_exit comes to, without unwinding through GoogleTest.
    };
    EXPECT_EQ(fate_of(leave_main_thread), 0);
}

TEST(StoppedInMidCopy, HoldsUpOnlyWhatItIsUsing) {
    in_a_process([] {
        Child writer([](Channel& parent) {
            const Device device;
            Endpoint end(device, roomy);
            end.connect(parent);
            while (!parent.has_news()) end.run(end.work(IBV_WR_RDMA_WRITE, mib));
        });
        const Device device;
        Endpoint end(device, roomy);
        end.connect(writer.channel());
        for (int round = 0; round < 10; ++round) {
            std::this_thread::sleep_for(std::chrono::milliseconds(2));
            writer.stop();
            Endpoint unrelated(device);
            unrelated.connect(unrelated.card());
            unrelated.qp.reset();
            unrelated.memory.mr.reset();
            writer.resume();
        }
        writer.channel().tell('.');
        writer.join();
    });
}

TEST(NoDescriptorLeft, IsReportedAndChangesNothing) {
    in_a_process([] {
        const Device device;
        const Endpoint end(device);
        const Mapping unreadable(page_size());
        must(mprotect(unreadable.data(), unreadable.size(), PROT_NONE));
        bring_up(end.qp.get(), device, {}, end.card().address, IBV_QPS_INIT);
        Transition to_ready = transition_to(IBV_QPS_RTR, device, {}, end.card().address);

        int connecting = 0;
        int registering = 0;
        with_limit(RLIMIT_NOFILE, 0, [&] {
            connecting = to_ready.apply(end.qp.get());
            registering = refusal(ibv_reg_mr(device.pd.get(), unreadable.data(), unreadable.size(), full_access));
        });

        EXPECT_EQ(connecting, EMFILE);
        EXPECT_EQ(registering, EFAULT);
        EXPECT_EQ(to_ready.apply(end.qp.get()), 0);
    });
}

}  // namespace
}  // namespace anyverbs::test
