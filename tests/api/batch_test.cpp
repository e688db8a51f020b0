// Batches, tensors and sends without a copy, on any device.
#include <map>
#include <numeric>
#include <thread>

#include "api/connections.hpp"
#include "api/dl_tensor.hpp"

namespace anyverbs::test {
namespace {

constexpr Access both_ways = Access::remote_read | Access::remote_write;

void await_close(Connection& connection) { EXPECT_ERROR(EPIPE, "peer has closed", connection.receive(patience())); }

TEST(Transfers, MovePagesAndNotifyAfterThem) {
    static constexpr std::size_t page = 5000;
    static constexpr std::size_t count = 1000;
    std::vector<std::uint64_t> shuffled(count);
    std::iota(shuffled.begin(), shuffled.end(), 0);
    std::shuffle(shuffled.begin() + 10, shuffled.end(), std::minstd_rand(1));
    connected(
        [&](Connection& connection, Channel&) {
            const MemoryRegion region = open_memory(connection, page * count);
            connection.send(region.remote(), patience());
            EXPECT_EQ(text_of(connection.receive(patience())), "written");
            for (std::size_t i = count; i-- != 0;)
                ASSERT_TRUE(holds(region.as().subspan(shuffled[i] * page, page), i)) << i;
            connection.send("checked", patience());
            EXPECT_EQ(connection.receive(patience()), pattern(20'000, 1));
            await_close(connection);
        },
        [&](Connection& connection, Channel&) {
            const MemoryRegion region = open_memory(connection, page * count);
            Pages pages{std::vector<std::uint64_t>(count), shuffled, page};
            std::iota(pages.local.begin(), pages.local.end(), 0);
            for (std::size_t i = 0; i != count; ++i) fill(region.as().subspan(i * page, page), i);
            const RemoteBuffer remote = connection.receive_remote(patience());
            EXPECT_EQ(connection.start_write(Batch(region, remote, pages).notify("written")), 1U);
            connection.receive(patience());
            std::ranges::fill(region.as(), std::byte{});
            connection.read(Batch(region, remote, pages).notify(pattern(20'000, 1)), patience());
            for (std::size_t i = 0; i != count; ++i) ASSERT_TRUE(holds(region.as().subspan(i * page, page), i)) << i;
        });
}

TEST(Transfers, GoOnWhileNeitherSideMakesACall) {
    static constexpr std::size_t count = 3000;
    connected(
        [](Connection& connection, Channel& peer) {
            const MemoryRegion region = open_memory(connection, 16 * count);
            connection.send(region.remote(), patience());
            wait_until([&] { return std::atomic_ref(region.as<std::uint64_t>()[2 * count - 2]) != 0; });
            peer.barrier();
            await_close(connection);
        },
        [](Connection& connection, Channel& peer) {
            const MemoryRegion region = open_memory(connection, 8);
            region.as<std::uint64_t>()[0] = 1;
            const RemoteBuffer remote = connection.receive_remote(patience());
            std::vector<std::pair<Slice, RemoteBuffer>> pieces;
            for (std::size_t i = 0; i != count; ++i) pieces.emplace_back(region, remote.slice(16 * i));
            connection.start_write(pieces);
            peer.barrier();
            connection.flush(patience());
        });
}

TEST(Transfers, SplitWhatIsLongerThanOneRequest) {
    static constexpr std::size_t size = 17 * mib + 3;
    connected(
        [](Connection& connection, Channel&) {
            const MemoryRegion region = open_memory(connection, size);
            connection.send(region.remote(), patience());
            connection.receive(10 * patience());
            EXPECT_TRUE(holds(region.as(), 3));
        },
        [](Connection& connection, Channel&) {
            const MemoryRegion region = open_memory(connection, size);
            fill(region.as(), 3);
            connection.write(region, connection.receive_remote(patience()), 10 * patience());
            connection.send("done", patience());
        });
}

TEST(Transfers, KeepTheOrderOfWorkOnTheSameBytes) {
    connected(
        [](Connection& connection, Channel&) {
            const MemoryRegion region = open_memory(connection, 8);
            connection.send(region.remote(), patience());
            await_close(connection);
        },
        [](Connection& connection, Channel&) {
            const MemoryRegion region = open_memory(connection, std::size_t{8} * 201);
            const std::span words = region.as<std::uint64_t>();
            const RemoteBuffer word = connection.receive_remote(patience());
            std::iota(words.begin(), words.end(), 0);
            for (std::size_t i = 1; i != words.size(); ++i) connection.start(Work::write(region.slice(8 * i, 8), word));
            connection.read(region.slice(0, 8), word, patience());
            EXPECT_EQ(words[0], 200U);
        });
}

TEST(Transfers, RefuseWhatDoesNotFitBeforeAnythingMoves) {
    in_a_process([] {
        const ProtectionDomain domain(Device::open(chosen_device()));
        const auto region = MemoryRegion::allocate(domain, 1000);
        const RemoteBuffer remote = region.remote(0, 500);
        EXPECT_ERROR(EMSGSIZE, "piece 1 has 1000 bytes here", Batch(region.slice(0, 8), remote).add(region, remote));
        EXPECT_ERROR(ERANGE, "no page 5 at the peer: it holds 5 pages", Batch(region, remote, {{0, 5}, {}, 100}));
        EXPECT_ERROR(ERANGE, "here", Batch(region, remote, {{UINT64_MAX / 100 + 2}, {{0}}, 100}));
        EXPECT_ERROR(EINVAL, "2 local pages and 1 remote", Batch(region, remote, {{0, 1}, {{0}}, 100}));
        EXPECT_ERROR(EINVAL, "page size is 0", Batch(region, remote, {{0}}));
    });
}

TEST(Transfers, FailWithTheirIdAndThePiece) {
    connected(
        [](Connection& connection, Channel& peer) {
            const MemoryRegion open = open_memory(connection, 8);
            const auto shut = MemoryRegion::allocate(connection.domain(), 8, Access::remote_read);
            connection.send(open.remote(), patience());
            connection.send(shut.remote(), patience());
            EXPECT_ERROR(ECONNRESET, "", connection.receive(patience()));
            peer.barrier();
        },
        [](Connection& connection, Channel& peer) {
            const MemoryRegion region = open_memory(connection, 8);
            Batch batch(region, connection.receive_remote(patience()));
            batch.add(region, connection.receive_remote(patience())).notify("never").id(42);
            EXPECT_ERROR(EIO, "with id 42: remote_access_error: piece 1: ", connection.write(batch, patience()));
            peer.barrier();
        });
}

TEST(Regions, AreSentWithoutACopyInTheirTurn) {
    static constexpr std::array<std::size_t, 5> sizes{0, 100, 8193, 3 * mib, 70'000};
    connected(
        [](Connection& connection, Channel&) {
            const auto region = MemoryRegion::allocate(connection.domain(), 3 * mib, Access::none);
            fill(region.as(), 5);
            for (const std::size_t size : sizes) {
                connection.start(Work::send(region.slice(0, size)));
                connection.send(pattern(size, 6), patience());
            }
            connection.send(region, patience());
            std::ranges::fill(region.as(), std::byte{});
        },
        [](Connection& connection, Channel&) {
            for (const std::size_t size : sizes) {
                EXPECT_EQ(connection.receive(patience()), pattern(size, 5));
                EXPECT_EQ(connection.receive(patience()), pattern(size, 6));
            }
            EXPECT_EQ(connection.receive(patience()), pattern(3 * mib, 5));
        },
        {.receive_buffer = mib});
}

using Weights = std::map<std::string, std::vector<float>>;

TEST(Tensors, ArePulledAndPushedByName) {
    const Weights trained{{"bias", {1, 2}}, {"empty", {}}, {"weight", std::vector<float>(300'000, 3)}};
    connected(
        [&](Connection& connection, Channel&) {
            Weights weights = trained;
            const Tensors tensors(connection.domain(), weights, both_ways);
            connection.send(tensors.remote(), patience());
            connection.receive(patience());
            EXPECT_EQ(weights["bias"], (std::vector<float>{1, 7}));
            EXPECT_EQ(weights["weight"][0], 3);
        },
        [&](Connection& connection, Channel&) {
            Weights weights{{"bias", {0, 0}}, {"empty", {}}, {"weight", std::vector<float>(300'000)}};
            const Tensors tensors(connection.domain(), weights);
            const RemoteTensors theirs = connection.receive_remote_tensors(patience());
            EXPECT_EQ(theirs.tensors.at(0).type, "float32");
            connection.read({tensors, theirs}, patience());
            EXPECT_EQ(weights, trained);
            weights["bias"][0] = weights["weight"][0] = 7;
            connection.write(Batch(tensors, theirs, {{"bias"}}, Pages{{0}, {{1}}}).notify("done"), patience());
        });
}

TEST(Tensors, ThatDoNotMatchAreNamed) {
    in_a_process([] {
        const ProtectionDomain domain(Device::open(chosen_device()));
        std::array<float, 24> values{};
        const auto make = [&](const char* name, std::uint8_t code, std::vector<std::int64_t> shape,
                              std::vector<std::int64_t> strides) {
            const std::map<std::string, Tensor> one{
                {name, {values.data(), 3, {code, 32, 1}, shape.data(), strides.data(), 0}}};
            return Tensors(domain, one, both_ways);
        };
        const Tensors ours = make("w", 2, {2, 3, 4}, {12, 1, 3});
        EXPECT_EQ(RemoteTensors::parse(ours.remote().serialize()), ours.remote());
        EXPECT_EQ(ours.remote().tensors.at(0).memory.length, sizeof values);
        EXPECT_ERROR(EINVAL, R"("w" has the type "float32" here, and "int32")",
                     Batch(ours, make("w", 0, {2, 3, 4}, {12, 1, 3}).remote()));
        EXPECT_ERROR(EINVAL, R"("w" has the shape [2, 3, 4] here, and [2, 4, 3])",
                     Batch(ours, make("w", 2, {2, 4, 3}, {}).remote()));
        EXPECT_ERROR(EINVAL, R"("w" has the strides [12, 1, 3] here, and [12, 4, 1])",
                     Batch(ours, make("w", 2, {2, 3, 4}, {}).remote()));
        EXPECT_ERROR(EINVAL, R"(no tensor "w" at the peer)", Batch(ours, make("v", 2, {2, 3, 4}, {}).remote()));
        EXPECT_ERROR(EINVAL, R"(no tensor "w" here)", Batch(Tensors(), ours.remote()));
        EXPECT_ERROR(EINVAL, R"(tensor "w": its elements)", make("w", 2, {2, 3, 2}, {12, 4, 2}));
        const Tensors by_columns = make("w", 2, {2, 3, 4}, {1, 2, 6});
        EXPECT_ERROR(EINVAL, "first axis the slowest", Batch(by_columns, by_columns.remote(), {}, Pages{{0}}));
    });
}

TEST(Tensors, HaveADescriptionThatSurvivesAnyDamage) {
    const RemoteTensors whole{
        {{"a", "int8", {2, 3}, {3, 1}, {64, 6, 7}, Access::remote_read}, {"b\n", "bool", {}, {}, {}, {}}}};
    const std::vector<std::byte> bytes = whole.serialize();
    EXPECT_EQ(RemoteTensors::parse(bytes), whole);
    for (std::size_t place = 0; place != bytes.size(); ++place) {
        EXPECT_ERROR(EBADMSG, "", RemoteTensors::parse(std::span(bytes).first(place)));
        std::vector<std::byte> damaged = bytes;
        damaged[place] ^= std::byte{0xff};
        try {
            EXPECT_EQ(RemoteTensors::parse(damaged).tensors.size(), 2U);
        } catch (const Error& error) {
            EXPECT_EQ(error.code().value(), EBADMSG);
        }
    }
}

TEST(Flags, PrintByName) {
    EXPECT_EQ(to_string(both_ways | Access{1U << 25U}), "remote_write|remote_read|0x2000000");
    EXPECT_EQ(to_string(Access::none), "none");
    EXPECT_EQ(to_string(mlx5::SendOps::list_layout), "list_layout");
}

}  // namespace
}  // namespace anyverbs::test
