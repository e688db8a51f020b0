// The ways that data takes between processes: each works, and the cheap ones are really taken.
#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "confinement.hpp"
#include "support/endpoint.hpp"

struct ibv_buf;

namespace anyverbs::test {
namespace {

constexpr Options roomy{.bytes = 4UL * mib};

// Both sides send, write, read and add, with small and large messages. `meanwhile` runs with work in flight.
void trade(Side& side, const std::function<void(std::size_t round)>& meanwhile) {
    std::size_t round = 0;
    for (const std::size_t size : {8U, 5000U, mib - 8, mib - 9, 70 * kib, 33U}) {
        fill(side.bytes(0, size), size);
        side.receive(size, mib);
        side.barrier();
        side.post(side.work(IBV_WR_RDMA_WRITE, size).to(side.peer.memory + 2UL * mib));
        side.post(side.work(IBV_WR_SEND, size));
        meanwhile(round);
        side.post(side.work(IBV_WR_RDMA_READ, size, 3UL * mib).to(side.peer.memory));
        side.post(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, mib - 8).to(side.peer.memory + (4 * mib - 8)).operands(1));
        side.received();
        for (int request = 0; request < 4; ++request) {
            side.sent();
        }
        for (const std::size_t part : {1, 2, 3}) {
            EXPECT_TRUE(holds(side.bytes(part * mib, size), size)) << size << " bytes in part " << part;
        }
        EXPECT_EQ(load_word(side.bytes(mib - 8)), round++);
        side.barrier();
    }
}

void just_trade(Side& side) {
    trade(side, [](std::size_t) {});
}

Part after(const std::function<void()>& preparation, const Part& part) {
    return [=](Channel& other) {
        preparation();
        part(other);
    };
}

TEST(DirectCopyDenied, OnBothSidesFromTheStart) {
    for (const int error : {EPERM, ENOSYS, EACCES}) {
        const Part denied = after([=] { deny_direct_copy(error); }, connected(roomy, just_trade));
        in_two_processes(denied, denied);
    }
}

TEST(DirectCopyDenied, OnOneSideOnly) {
    const Part free = connected(roomy, just_trade);
    in_two_processes(free, after([] { deny_direct_copy(EPERM); }, free));
}

TEST(DirectCopyDenied, InMidTraffic) {
    const Role denying = [](Side& side) {
        trade(side, [](std::size_t round) {
            if (round == 2) {
                deny_direct_copy(EPERM);
            }
        });
    };
    across(roomy, denying, just_trade);
    across(roomy, denying, denying);
}

TEST(DirectCopyOff, NeverMakesTheCall) {
    const Part free = connected(roomy, just_trade);
    const Part off = after(
        [] {
            must(setenv("ANYVERBS_DIRECT_COPY", "off", 1));
            forbid_direct_copy();
        },
        free);
    in_two_processes(off, off);
    in_two_processes(off, free);
}

// The leak checker cannot work in a new PID namespace, so these processes leave without it.
[[noreturn]] void leave() { _exit(testing::Test::HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS); }

Part in_own_pid_namespace(const Part& part) {
    return [=](Channel& other) {
        ASSERT_TRUE(enter_namespaces(CLONE_NEWPID));
        in_a_process([&] {
            EXPECT_EQ(getpid(), 1);
            part(other);
            leave();
        });
        leave();
    };
}

TEST(PidNamespaces, DoNotSeparateAFabric) {
    if (!namespaces_allowed(CLONE_NEWPID)) {
        GTEST_SKIP() << "this system does not allow PID namespaces";
    }
    const Part outside = connected(roomy, just_trade);
    in_two_processes(outside, in_own_pid_namespace(outside));
    in_two_processes(in_own_pid_namespace(outside), in_own_pid_namespace(outside));
}

void access_remotely(const Endpoint& end, std::uint64_t seed, bool atomics) {
    for (const std::size_t size : {8U, 5000U, mib}) {
        fill(end.bytes(0, size), seed + size);
        end.run(end.work(IBV_WR_RDMA_WRITE, size));
        end.run(end.work(IBV_WR_RDMA_READ, size, mib).to(end.peer.memory));
        EXPECT_TRUE(holds(end.bytes(mib, size), seed + size));
    }
    if (atomics) {
        end.run(end.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(1));
        end.run(end.work(IBV_WR_ATOMIC_CMP_AND_SWP, 8, 8).to(end.peer.memory).operands(0, 0));
        EXPECT_EQ(load_word(end.bytes(8)), load_word(end.bytes(0)) + 1);
    }
}

// The target names its memory and waits. Once the connection is warm it is stopped, and `use` runs.
void against_stopped(const Options& options, const Role& target, const std::function<void(const Endpoint&)>& use) {
    Child child(connected(options, target));
    const Device device;
    Endpoint end(device, roomy);
    end.connect(child.channel());
    end.peer.memory = child.channel().hear<Remote>();
    access_remotely(end, 1, true);
    child.stop();
    use(end);
    child.resume();
    child.channel().barrier();
    child.channel().barrier();
}

void offer_memory(Side& side) {
    side.other.tell(side.memory.remote());
    side.barrier();
}

void access_everything(const Endpoint& end) { access_remotely(end, 2, true); }

TEST(StoppedTarget, OrdinaryMemoryIsCopiedDirectly) {
    if (!direct_copy_works()) {
        GTEST_SKIP() << "this system does not allow process_vm_readv";
    }
    in_a_process(
        [] { against_stopped(roomy, offer_memory, [](const Endpoint& end) { access_remotely(end, 2, false); }); });
}

TEST(StoppedTarget, SharedMemoryIsMappedEvenWithoutDirectCopy) {
    for (const Memory memory : {Memory::memfd, Memory::dev_shm}) {
        SCOPED_TRACE(name_of(memory));
        in_a_process([&] {
            deny_direct_copy(EPERM);
            against_stopped({.bytes = mib, .memory = memory}, offer_memory, access_everything);
        });
    }
}

// These are newer than the headers that the tests are built with.
template <class Signature>
Signature* newer(const char* name) {
    void* const function = dlvsym(RTLD_DEFAULT, name, "IBVERBS_1.17");
    if (function == nullptr) {
        give_up(std::string(name) + " is not exported");
    }
    return reinterpret_cast<Signature*>(function);
}

TEST(StoppedTarget, AllocatedBuffersAreMapped) {
    const auto offer_buffer = [](Side& side) {
        const auto enrol = newer<ibv_mr*(ibv_pd*, ibv_buf*, void*, std::size_t, int)>("ibv_reg_buf_mr");
        ibv_pd* const pd = side.device.pd.get();
        ibv_buf* buffer = nullptr;
        void* const start = newer<void*(ibv_pd*, std::size_t, ibv_buf**)>("ibv_alloc_buf")(pd, 2UL * mib, &buffer);
        ASSERT_NE(start, nullptr);
        const std::unique_ptr<ibv_buf, void (*)(ibv_buf*)> owner(buffer, newer<void(ibv_buf*)>("ibv_free_buf"));
        const Bytes second_half(static_cast<std::uint8_t*>(start) + mib, mib);
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(start) % page_size(), 0U);
        EXPECT_EQ(refusal(enrol(pd, buffer, second_half.data(), mib + 1, full_access)), EINVAL);
        const auto mr = own(enrol(pd, buffer, second_half.data(), mib, full_access));
        side.other.tell(remote_of(mr.get()));
        side.barrier();
        EXPECT_TRUE(holds(second_half.subspan(8), 2 + mib, 8));
    };
    in_a_process([&] {
        deny_direct_copy(EPERM);
        against_stopped({}, offer_buffer, access_everything);
    });
}

TEST(StoppedTarget, TakesAStreamOfSmallWrites) {
    if (!direct_copy_works()) GTEST_SKIP() << "this system does not allow process_vm_readv";
    constexpr std::size_t words = 4096;
    in_a_process([] {
        against_stopped(
            roomy,
            [](Side& side) {
                offer_memory(side);
                EXPECT_TRUE(holds(side.bytes(0, words * 8), 7));
            },
            [](const Endpoint& end) {
                fill(end.bytes(0, words * 8), 7);
                for (std::size_t word = 0; word < words; word += 16) {
                    for (std::size_t i = word; i < word + 16; ++i)
                        end.post(end.work(IBV_WR_RDMA_WRITE, 8, i * 8).id(i));
                    for (std::size_t i = word; i < word + 16; ++i) EXPECT_EQ(end.sent().wr_id, i);
                }
            });
    });
}

TEST(StoppedTarget, WhoseMemoryIsOutOfReachDelaysASendWithoutFailingIt) {
    in_a_process([] {
        setenv("ANYVERBS_DIRECT_COPY", "off", 1);
        Child child(connected({}, [](Side& side) {
            side.receive();
            side.barrier();
            side.received();
        }));
        const Device device;
        Endpoint end(device, {.timeout = 8, .retries = 0});  // One millisecond.
        end.connect(child.channel());
        child.channel().barrier();
        child.stop();
        end.post(end.work(IBV_WR_SEND));
        EXPECT_TRUE(stays_empty(end.send_cq.get()));
        child.resume();
        end.sent();
        child.channel().barrier();
    });
}

// Without the helpers' sleeping; the parent's deadline ends a process that spins for ever.
void spin_for(ibv_cq* cq) {
    ibv_wc got{};
    for (unsigned tries = 1; ibv_poll_cq(cq, 1, &got) == 0; ++tries) {
        if (tries % 1024 == 0) {
            sched_yield();
        }
    }
    must(got.status == IBV_WC_SUCCESS ? 0 : EIO);
}

TEST(SystemCalls, AreSeenByTheCounter) {
    if (!can_watch_system_calls) GTEST_SKIP() << "system calls cannot be watched under ThreadSanitizer";
    in_a_process([] { EXPECT_GE(count_system_calls([] { EXPECT_GT(getppid() + getppid() + getppid(), 0); }), 3U); });
}

TEST(SystemCalls, AreNotMadePerMappedWrite) {
    if (!can_watch_system_calls) GTEST_SKIP() << "system calls cannot be watched under ThreadSanitizer";
    const auto writes = [](const Endpoint& end) {
        const std::size_t calls = count_system_calls([&] {
            for (int i = 0; i < 2000; ++i) {
                end.post(end.work(IBV_WR_RDMA_WRITE, 100));
                spin_for(end.send_cq.get());
            }
        });
        EXPECT_LT(calls, 40U);
    };
    in_a_process([&] { against_stopped({.bytes = mib, .memory = Memory::dev_shm}, offer_memory, writes); });
}

TEST(SystemCalls, AreNotMadePerSmallSend) {
    if (!can_watch_system_calls) GTEST_SKIP() << "system calls cannot be watched under ThreadSanitizer";
    static constexpr std::size_t depth = 256;
    static constexpr std::size_t messages = 10 * depth;
    // A side that loses its core may have to be woken, once for each full queue.
    const auto streaming = [](bool sends) {
        return [=](Side& side) {
            const auto stream = [&](std::size_t count) {
                for (std::size_t i = 0; i < count + depth; ++i) {
                    if (i >= depth) {
                        spin_for((sends ? side.send_cq : side.receive_cq).get());
                    }
                    if (i < count) {
                        sends ? side.post(side.work(IBV_WR_SEND)) : side.receive();
                    }
                }
            };
            // On a busy machine that can be often, so one undisturbed stream is what shows the route.
            for (int tries = 0; tries < 30; ++tries) {
                const bool few = count_system_calls([&] { stream(messages); }) < messages / 10;
                if (side.other.exchange(few) && few) {
                    return;
                }
            }
            ADD_FAILURE() << "every stream took a system call for each ten messages, or more";
        };
    };
    across({.depth = depth}, streaming(true), streaming(false));
}

TEST(Huge, TwoGibibytesIsTheLongestMessage) {
    static constexpr std::size_t longest = 2048UL * mib;
    static constexpr std::size_t stride = 64UL * mib - 1;
    // Registering for writes would give the sender 2 GiB of pages of its own, which takes seconds of processor time.
    const Part sender = connected({.bytes = longest, .mr_access = 0}, [](Side& side) {
        ASSERT_EQ(side.device.port.max_msg_sz, longest);
        for (std::size_t at = 0; at < longest; at += stride) {
            fill(side.bytes(at, 32), 1, at);
        }
        side.run(side.work(IBV_WR_SEND, longest));
        side.run(side.work(IBV_WR_RDMA_WRITE).from({side.memory.piece(0, longest), side.memory.piece(0, 1)}),
                 IBV_WC_LOC_LEN_ERR);
    });
    const Part receiver = connected({.bytes = longest}, [](Side& side) {
        side.receive(longest);
        EXPECT_EQ(side.received().byte_len, longest);
        for (std::size_t at = 0; at < longest; at += stride) {  // The last sample ends with the message.
            EXPECT_TRUE(holds(side.bytes(at, 32), 1, at)) << at;
        }
    });
    in_two_processes(sender, receiver);
}

TEST(SharedRegions, TakeABoundedNumberOfMappingsAndGiveThemBack) {
    constexpr std::size_t count = 3000;
    const auto mappings = [] {
        std::ifstream maps("/proc/self/maps");
        return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
    };
    Child target(connected({.memory = Memory::memfd}, [](Side& side) {
        std::vector<Owned<ibv_mr>> regions;
        for (std::size_t i = 0; i < count; ++i) {
            side.other.tell(remote_of(regions.emplace_back(side.device.enrol(side.bytes(0, 8))).get()));
        }
        side.barrier();
    }));
    in_a_process([&] {
        connected({}, [&](Side& side) {
            const auto before = mappings();
            for (std::size_t i = 0; i < count; ++i)
                side.run(side.work(IBV_WR_RDMA_WRITE).to(side.other.hear<Remote>()));
            EXPECT_LT(mappings(), before + 1200);
            side.barrier();
            wait_until([&] { return mappings() < before + 100; });
        })(target.channel());
    });
}

}  // namespace
}  // namespace anyverbs::test
