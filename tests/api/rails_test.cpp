// Connections on several devices of the software NIC, and what they do when rails or peers are lost.
#include <anyverbs/fault.hpp>
#include <thread>

#include "api/connections.hpp"

namespace anyverbs::test {
namespace {

using namespace std::chrono_literals;
using Names = std::vector<std::string>;

struct Cluster {
    std::string nic;
    bool has_hosts;

    [[nodiscard]] std::string device(int rail) const {
        return (nic == "generic" ? "any" : nic) + "_" + std::to_string(rail);
    }
    void enter(int host) const {
        setenv("ANYVERBS_NIC", (nic + "," + nic + "," + nic).c_str(), 1);
        setenv("ANYVERBS_QUIET", "1", 1);
        if (nic == "efa") setenv("ANYVERBS_REORDER", "1", 1);
        if (has_hosts) setenv("ANYVERBS_HOST", std::to_string(host).c_str(), 1);
    }
    // The server is on host 0.
    void play(const ConnectionOptions& servers, const ConnectionOptions& clients, const Play& server,
              const Play& client) const {
        in_two_processes(
            [&](Channel& peer) {
                enter(0);
                Connection connection = accepted(peer, servers);
                server(connection, peer);
            },
            [&](Channel& peer) {
                enter(1);
                Connection connection =
                    connect(has_hosts ? "127.100.0.1" : "", peer.hear<std::uint16_t>(), patience(), clients);
                client(connection, peer);
            });
    }
    [[nodiscard]] ConnectionOptions on_all() const {
        return {.devices = {device(0), device(1), device(2)}, .peer_timeout = 2s};
    }
};

class SoftwareRails : public testing::TestWithParam<Cluster> {};
INSTANTIATE_TEST_SUITE_P(, SoftwareRails,
                         testing::Values(Cluster{"mlx5", false}, Cluster{"generic", true}, Cluster{"efa", false},
                                         Cluster{"efa", true}),
                         [](const auto& cluster) {
                             return cluster.param.nic + (cluster.param.has_hosts ? "_hosts" : "");
                         });

TEST_P(SoftwareRails, AreThoseThatBothSidesName) {
    const Cluster& cluster = GetParam();
    const auto expecting = [](const Names& names) {
        return [names](Connection& connection, Channel& peer) {
            connection.send(pattern(mib, 1), patience());
            EXPECT_EQ(connection.receive(patience()), pattern(mib, 1));
            EXPECT_EQ(connection.devices(), names);
            connection.flush(patience());
            peer.barrier();
        };
    };
    const Names last{cluster.device(2)};
    const Names first{cluster.device(0)};
    const Names two{cluster.device(2), cluster.device(1)};
    cluster.play({.devices = last}, {}, expecting(last), expecting(first));
    cluster.play({}, {.devices = two}, expecting(first), expecting(last));
    cluster.play(cluster.on_all(), {.devices = two}, expecting({cluster.device(0), cluster.device(1)}), expecting(two));
}

TEST_P(SoftwareRails, ShareALargeTransfer) {
    const Cluster& cluster = GetParam();
    cluster.play(
        cluster.on_all(), cluster.on_all(),
        [](Connection& connection, Channel&) {
            const MemoryRegion region = open_memory(connection, 6 * mib);
            connection.send(region.remote(), patience());
            connection.receive(patience());
            EXPECT_TRUE(holds(region.as(), 1));
        },
        [&](Connection& connection, Channel&) {
            const MemoryRegion region = open_memory(connection, 6 * mib);
            fill(region.as(), 1);
            std::vector<Fault> counters;
            for (int rail = 0; rail != 3; ++rail)
                counters.emplace_back("delay=1us op=write device=" + cluster.device(rail));
            connection.write(Batch(region, connection.receive_remote(patience())).notify("done"), patience());
            for (const Fault& counter : counters) EXPECT_EQ(counter.fired(), 4U);
        });
}

// Each round writes all of the peer's memory, and then sends a message of each kind.
TEST_P(SoftwareRails, LoseAndDoubleNothingWhenTheyFail) {
    constexpr unsigned rounds = 6;
    constexpr std::size_t size = 3 * mib;
    const Cluster& cluster = GetParam();
    std::minstd_rand chance(std::hash<std::string>()(cluster.nic) + (cluster.has_hosts ? 1 : 0));
    for (const bool is_at_server : {false, true}) {
        const std::string rule = std::string(is_at_server ? "port-down" : "kill") +
                                 " nth=" + std::to_string(2 + chance() % 12) + " device=" + cluster.device(0);
        SCOPED_TRACE(rule);
        const auto end = [&](Connection& connection, Channel& peer) {
            connection.flush(patience());
            EXPECT_EQ(connection.devices(), (Names{cluster.device(1), cluster.device(2)}));
            peer.barrier();
        };
        cluster.play(
            cluster.on_all(), cluster.on_all(),
            [&](Connection& connection, Channel& peer) {
                const MemoryRegion region = open_memory(connection, size);
                connection.send(region.remote(), patience());
                const Fault fault(is_at_server ? rule : "drop nth=1000000");
                for (unsigned round = 0; round != rounds; ++round) {
                    ASSERT_EQ(text_of(connection.receive(patience())), std::to_string(round));
                    ASSERT_TRUE(holds(region.as(), round));
                    std::ranges::fill(region.as(), std::byte{});
                    ASSERT_EQ(connection.receive(patience()), pattern(size, round));
                    ASSERT_EQ(connection.receive(patience()), pattern(mib, round + 1));
                    for (unsigned i = 0; i != 40; ++i) ASSERT_EQ(connection.receive(patience()), pattern(i, i));
                    ASSERT_EQ(std::ranges::count(region.as(), std::byte{}), size);
                    connection.send("next", patience());
                }
                end(connection, peer);
            },
            [&](Connection& connection, Channel& peer) {
                const RemoteBuffer remote = connection.receive_remote(patience());
                const Fault fault(is_at_server ? "drop nth=1000000" : rule);
                for (unsigned round = 0; round != rounds; ++round) {
                    const auto region = MemoryRegion::allocate(connection.domain(), size);
                    fill(region.as(), round);
                    connection.start_write(Batch(region, remote).notify(std::to_string(round)));
                    const Ticket last = connection.start(Work::send(region));
                    connection.send(pattern(mib, round + 1), patience());
                    for (unsigned i = 0; i != 40; ++i) connection.send(pattern(i, i), patience());
                    ASSERT_EQ(text_of(connection.receive(patience())), "next");
                    connection.wait(last, patience());
                }
                end(connection, peer);
            });
    }
}

TEST_P(SoftwareRails, NoticeAPeerThatFallsSilent) {
    const Cluster& cluster = GetParam();
    if (!cluster.has_hosts) GTEST_SKIP() << "it needs a partition";
    for (ConnectionOptions options : {ConnectionOptions{}, cluster.on_all()}) {
        options.peer_timeout = 1s;
        const auto wait = [](Connection& connection, Channel& peer) {
            EXPECT_ERROR(ECONNRESET, "cut off", connection.receive(patience()));
            peer.barrier();
        };
        cluster.play(options, options, wait, [&](Connection& connection, Channel& peer) {
            EXPECT_FALSE(connection.try_receive(1200ms)) << "a peer that is only idle must be kept";
            const Fault fault("partition host=1");
            wait(connection, peer);
        });
    }
}

TEST_P(SoftwareRails, CarryAGoodbyeIfTheFirstHasJustFailed) {
    const Cluster& cluster = GetParam();
    if (!cluster.has_hosts) GTEST_SKIP() << "it needs a partition";
    ConnectionOptions options = cluster.on_all();
    options.peer_timeout = 10s;
    cluster.play(
        options, options,
        [](Connection& connection, Channel& peer) {
            connection.send("ready", patience());
            EXPECT_ERROR(EPIPE, "peer has closed", connection.receive(patience()));
            peer.barrier();
        },
        [&](Connection& connection, Channel& peer) {
            connection.receive(patience());
            const Fault fault("partition host=1 device=" + cluster.device(0));
            connection.disconnect();
            peer.barrier();
        });
}

TEST_P(SoftwareRails, AreNotHeldUpByASlowOne) {
    const Cluster& cluster = GetParam();
    if (!cluster.has_hosts) GTEST_SKIP() << "it needs a latency";
    cluster.play(
        cluster.on_all(), cluster.on_all(),
        [](Connection& connection, Channel& peer) {
            const MemoryRegion region = open_memory(connection, 3 * mib);
            connection.send(region.remote(), patience());
            connection.receive(patience());
            EXPECT_TRUE(holds(region.as(), 1));
            peer.barrier();
        },
        [&](Connection& connection, Channel& peer) {
            const MemoryRegion region = open_memory(connection, 3 * mib);
            fill(region.as(), 1);
            const RemoteBuffer remote = connection.receive_remote(patience());
            const Fault fault("latency=50s host=1 device=" + cluster.device(1));
            connection.write(Batch(region, remote).notify("done"), patience());
            EXPECT_EQ(connection.devices(), (Names{cluster.device(0), cluster.device(2)}));
            peer.barrier();
        });
}

TEST(SoftwareRail, OptionsAndMemoryThatDoNotFitAreRefused) {
    in_a_process([] {
        setenv("ANYVERBS_NIC", "mlx5,mlx5,efa", 1);
        EXPECT_ERROR(ENODEV, "no device 'mlx5_9'", listen("", 0, {.devices = {"mlx5_9"}}));
        EXPECT_ERROR(EINVAL, "twice", listen("", 0, {.devices = {"mlx5_0", "mlx5_0"}}));
        EXPECT_ERROR(EINVAL, "only some are EFA", listen("", 0, {.devices = {"mlx5_0", "efa_0"}}));
        EXPECT_ERROR(EINVAL, "at most 8", listen("", 0, {.devices = Names(9)}));
        EXPECT_ERROR(EINVAL, "peer_timeout is 0.01 s", listen("", 0, {.peer_timeout = 10ms}));

        const ConnectionOptions options{.devices = {"mlx5_0", "mlx5_1"}};
        Listener listener = listen("", 0, options);
        Connection near = start_connect("", listener.local_address().port, options);
        const Connection far = listener.accept(patience());
        ASSERT_TRUE(near.try_establish(patience()));
        const CompletionQueue completions(near.domain().device());
        EXPECT_ERROR(EINVAL, "spans the rails", QueuePair(near.domain(), completions));
        const auto stranger = MemoryRegion::allocate(ProtectionDomain(near.domain().device()), 8);
        MemoryRegion region = open_memory(far, 8);
        const RemoteBuffer remote = region.remote();
        EXPECT_ERROR(EINVAL, "connection's domain", near.write(stranger, remote));
        region.close();
        EXPECT_ERROR(EIO, "no open region", near.write(open_memory(near, 8), remote, patience()));
    });
}

TEST(SoftwareRail, ThatIsDownAtTheStartIsLeftOut) {
    in_a_process([] {
        setenv("ANYVERBS_NIC", "generic,generic", 1);
        const ConnectionOptions options{.devices = {"any_0", "any_1"}};
        Listener listener = listen("", 0, options);
        const Fault fault("port-down device=any_1");
        Connection near = start_connect("", listener.local_address().port, options);
        Connection far = listener.accept(patience());
        near.send(pattern(mib, 1), patience());
        EXPECT_EQ(far.receive(patience()), pattern(mib, 1));
        EXPECT_EQ(far.devices(), Names{"any_0"});
    });
}

}  // namespace
}  // namespace anyverbs::test
