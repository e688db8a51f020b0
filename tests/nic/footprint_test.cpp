// What the library takes from the process and the system, and that it gives everything back.
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <thread>

#include "confinement.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

std::set<std::string> entries_of(const char* folder) {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
        names.insert(entry.path().filename());
    }
    return names;
}

std::size_t lines_with(const std::string& text, const char* path) {
    std::ifstream file(path);
    std::size_t count = 0;
    for (std::string line; std::getline(file, line);) {
        count += line.find(text) != std::string::npos ? 1 : 0;
    }
    return count;
}

std::size_t socket_names() {
    return lines_with("@anyverbs/" + std::to_string(geteuid()) + "/" + std::getenv("ANYVERBS_FABRIC") + "/",
                      "/proc/net/unix");
}

struct Footprint {
    std::size_t descriptors = entries_of("/proc/self/fd").size();
    std::size_t threads = entries_of("/proc/self/task").size();
    std::size_t shared_mappings = lines_with("/memfd:", "/proc/self/maps");
    bool operator==(const Footprint&) const = default;
};

// ThreadSanitizer starts a thread of its own along with the first other one.
Footprint settled_footprint() {
    pid_t helper = 0;
    std::thread([&] { helper = gettid(); }).join();
    wait_until([&] { return !entries_of("/proc/self/task").contains(std::to_string(helper)); });
    return {};
}

constexpr Options shareable{.bytes = mib, .memory = Memory::memfd};

void use_every_route(Side& side) {
    const Region ordinary(side.device.pd.get(), mib);
    const Remote theirs = side.other.exchange(ordinary.remote());
    side.receive(mib / 2, mib / 2);
    side.run(side.work(IBV_WR_SEND, mib / 2));
    side.received();
    side.run(side.work(IBV_WR_RDMA_READ));
    side.run(side.work(IBV_WR_RDMA_WRITE, kib).to(theirs));
    side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).to(theirs + kib));
    side.barrier();
}

TEST(Footprint, ListingDevicesTakesNothing) {
    in_a_process([] {
        const Footprint before = settled_footprint();
        ibv_device** const list = ibv_get_device_list(nullptr);
        ASSERT_NE(list, nullptr);
        EXPECT_NE(list[0], nullptr);
        EXPECT_TRUE(Footprint() == before);
        EXPECT_EQ(socket_names(), 0U);
        ibv_free_device_list(list);
    });
}

TEST(Footprint, IsGoneAfterTheLastClose) {
    const Part part = [](Channel& other) {
        const Footprint before = settled_footprint();
        for (int round = 0; round < 3; ++round) {
            connected(shareable, use_every_route)(other);
            // A joined thread leaves the list a moment later.
            happens_within(patience(), [&] { return Footprint().threads == before.threads; });
            const Footprint after;
            EXPECT_EQ(after.descriptors, before.descriptors);
            EXPECT_EQ(after.threads, before.threads);
            EXPECT_EQ(after.shared_mappings, before.shared_mappings);
        }
    };
    in_two_processes(part, part);
}

TEST(Footprint, DoesNotGrowAsPeersComeAndGo) {
    in_a_process([] {
        std::vector<std::unique_ptr<Child>> peers;
        peers.reserve(8);
        for (int i = 0; i < 8; ++i) {
            peers.push_back(std::make_unique<Child>(connected(shareable, use_every_route)));
        }
        const Loopback staying;
        staying.a.run(staying.a.work(IBV_WR_RDMA_WRITE));
        const Footprint before;
        for (const auto& peer : peers) {
            Side side(staying.device, shareable, peer->channel());
            side.connect(side.other);
            use_every_route(side);
            side.barrier();
            peer->join();
        }
        // What is set up on first use may stay, but nothing for each peer.
        wait_until([&] {
            const Footprint now;
            return now.descriptors < before.descriptors + 4 && now.shared_mappings < before.shared_mappings + 4;
        });
    });
}

TEST(Footprint, DescriptorsCloseOnExec) {
    const Part part = [](Channel& other) {
        const std::set<std::string> before = entries_of("/proc/self/fd");
        connected(shareable, [&](Side& side) {
            use_every_route(side);
            for (const std::string& name : entries_of("/proc/self/fd")) {
                EXPECT_TRUE(before.contains(name) || fcntl(std::stoi(name), F_GETFD) != 0) << name;
            }
        })(other);
    };
    in_two_processes(part, part);
}

TEST(Footprint, LackOfDescriptorsIsAnOrdinaryError) {
    in_a_process([] {
        const Footprint before = settled_footprint();
        ibv_device** const list = ibv_get_device_list(nullptr);
        rlimit usual{};
        must(getrlimit(RLIMIT_NOFILE, &usual));
        int error = EMFILE;
        for (rlimit tight{0, usual.rlim_max}; error == EMFILE; ++tight.rlim_cur) {
            must(setrlimit(RLIMIT_NOFILE, &tight));
            error = refusal(ibv_open_device(list[0]));
            must(setrlimit(RLIMIT_NOFILE, &usual));
            ASSERT_EQ(Footprint().descriptors, before.descriptors);
        }
        EXPECT_EQ(error, 0);
        ibv_free_device_list(list);
    });
}

void kill_a_busy_pair(const std::function<void()>& while_alive) {
    auto ends = Channel::pair();
    const auto victim = [](Channel& peer) {
        return [&](Channel& parent) {
            connected(shareable, [&](Side& side) {
                use_every_route(side);
                parent.tell('.');
                parent.hear<char>();
            })(peer);
        };
    };
    Child first(victim(ends.first));
    Child second(victim(ends.second));
    first.channel().hear<char>();
    second.channel().hear<char>();
    while_alive();
    first.kill();
    second.kill();
}

TEST(Killing, LeavesNoSocketNames) {
    kill_a_busy_pair([] { EXPECT_GT(socket_names(), 0U); });
    EXPECT_TRUE(happens_within(patience(), [] { return socket_names() == 0; }));
}

TEST(Killing, LeavesNoFiles) {
    if (!namespaces_allowed(CLONE_NEWNS)) {
        GTEST_SKIP() << "this system does not allow mount namespaces";
    }
    in_a_process([] {
        ibv_free_device_list(ibv_get_device_list(nullptr));  // Loads what the mounts may hide.
        ASSERT_TRUE(enter_namespaces(CLONE_NEWNS));
        must(mount("test", "/tmp", "tmpfs", 0, nullptr));
        must(mount("test", "/dev/shm", "tmpfs", 0, nullptr));
        const auto expect_no_files = [] { EXPECT_TRUE(entries_of("/tmp").empty() && entries_of("/dev/shm").empty()); };
        kill_a_busy_pair(expect_no_files);
        expect_no_files();
    });
}

TEST(Killing, IsNoticedThoughAForkedChildLivesOn) {
    in_a_process([] {
        auto lifeline = Channel::pair();
        const Options options{.memory = Memory::memfd, .timeout = 12};
        Child victim(connected(options, [&](Side& side) {
            side.receive();
            side.receive();
            side.received();
            if (fork() == 0) {
                lifeline.first = Channel();
                lifeline.second.tell('.');
                wait_until([&] { return lifeline.second.has_news(); });
                _exit(0);
            }
        }));
        const Device device;
        Endpoint end(device, options);
        end.connect(victim.channel());
        end.run(end.work(IBV_WR_SEND));
        lifeline.first.hear<char>();
        victim.kill();
        end.run(end.work(IBV_WR_SEND), IBV_WC_RETRY_EXC_ERR);
    });
}

TEST(Signals, NeverGoToTheLibrarysThreads) {
    const auto role = [](Side& side) {
        use_every_route(side);
        sigset_t blocked;
        must(pthread_sigmask(SIG_BLOCK, nullptr, &blocked));
        EXPECT_EQ(sigismember(&blocked, SIGUSR2), 0) << "the caller's own mask has changed";
        const auto signals = {SIGHUP, SIGINT, SIGUSR1, SIGUSR2, SIGPIPE, SIGALRM, SIGTERM, SIGIO, SIGRTMIN};
        for (const int number : signals) {
            sigaddset(&blocked, number);
        }
        must(pthread_sigmask(SIG_SETMASK, &blocked, nullptr));
        for (const int number : signals) {
            must(kill(getpid(), number));  // Fatal, if any thread accepts it.
        }
        use_every_route(side);
        sigset_t pending;
        must(sigpending(&pending));
        for (const int number : signals) {
            EXPECT_EQ(sigismember(&pending, number), 1) << number;
        }
    };
    across(shareable, role, role);
}

}  // namespace
}  // namespace anyverbs::test
