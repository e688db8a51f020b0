// The ring that carries payloads to a peer, which widens once it is busy.
#include <deque>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr std::size_t longest = 48UL * kib;
constexpr std::size_t most_in_burst = 64;
constexpr Options roomy{.bytes = most_in_burst * longest};

// Lone messages and deep bursts, each of sizes up to a limit of its own.
std::vector<std::size_t> draw_burst(std::mt19937& random) {
    std::vector<std::size_t> lengths(random() % 3 == 0 ? 1 : 1 + random() % most_in_burst);
    const std::size_t limit = longest >> random() % 8;
    for (std::size_t& length : lengths) length = 1 + random() % limit;
    return lengths;
}

std::size_t resident_in_channels() {
    std::ifstream maps("/proc/self/smaps");
    std::size_t total = 0;
    bool is_channel = false;
    for (std::string line; std::getline(maps, line);) {
        is_channel |= line.find("anyverbs-link") != std::string::npos;
        if (line.starts_with("Rss:") && std::exchange(is_channel, false)) total += std::stoul(line.substr(4)) * kib;
    }
    return total;
}

// Its receives then complete in the first one's queue, so the two use the same channels.
void move_to_worker_of(const Endpoint& first, Endpoint& second) {
    second.qp = create_qp(first.device.context.get(),
                          describe_qp({}, first.device.pd.get(), second.send_cq.get(), first.receive_cq.get()));
}

TEST(Ring, CarriesEveryByteAsItWidensAndWraps) {
    constexpr unsigned bursts = 200;
    across(
        roomy,
        [](Side& side) {
            std::mt19937 random(1);
            for (unsigned burst = 0; burst < bursts; ++burst) {
                const std::vector<std::size_t> lengths = draw_burst(random);
                for (std::size_t i = 0; i < lengths.size(); ++i) fill(side.bytes(i * longest, lengths[i]), burst + i);
                side.barrier();
                for (std::size_t i = 0; i < lengths.size(); ++i)
                    side.post(side.work(IBV_WR_SEND, lengths[i], i * longest));
                for (std::size_t i = 0; i < lengths.size(); ++i) side.sent();
            }
        },
        [](Side& side) {
            std::mt19937 random(1);
            for (unsigned burst = 0; burst < bursts; ++burst) {
                const std::vector<std::size_t> lengths = draw_burst(random);
                for (std::size_t i = 0; i < lengths.size(); ++i) side.receive(longest, i * longest);
                side.barrier();
                for (std::size_t i = 0; i < lengths.size(); ++i) {
                    ASSERT_EQ(side.received().byte_len, lengths[i]);
                    ASSERT_TRUE(holds(side.bytes(i * longest, lengths[i]), burst + i)) << burst << " " << i;
                }
            }
        });
}

// Both end in one buffer, which shows their order.
TEST(Ring, LongSendDoesNotWaitBehindAnotherQueuePairsLaterOnes) {
    constexpr std::size_t small = 8UL * kib;
    constexpr std::size_t large = 32UL * kib;
    constexpr std::size_t warm_up = 128;  // Of each. The ring is then wide, and long sends are trying it.
    constexpr std::size_t backlog = 48;
    in_a_process([] {
        Child child(connected({}, [](Side& stream) {
            Endpoint other(stream.device);
            move_to_worker_of(stream, other);
            other.connect(stream.other);
            for (std::size_t i = 0; i < warm_up; ++i) {
                stream.receive(small);
                other.receive(large);
                stream.barrier();
                stream.received();
                stream.received();
            }
            for (std::size_t i = 0; i <= backlog; ++i) stream.receive(small);
            ibv_sge entry = stream.memory.piece(0, large);
            ibv_recv_wr receive{.sg_list = &entry, .num_sge = 1};
            ibv_recv_wr* refused = nullptr;
            must(ibv_post_recv(other.qp.get(), &receive, &refused));
            stream.barrier();
            for (std::size_t i = 0; i < backlog + 2; ++i) stream.received();
            EXPECT_TRUE(holds(stream.bytes(0, small), 1));
        }));
        const Device device;
        Endpoint stream(device);
        Endpoint other(stream.device);
        move_to_worker_of(stream, other);
        stream.connect(child.channel());
        other.connect(child.channel());
        fill(stream.bytes(), 1);
        fill(other.bytes(), 2);
        for (std::size_t i = 0; i < warm_up; ++i) {
            child.channel().barrier();
            stream.run(stream.work(IBV_WR_SEND, small));
            other.run(other.work(IBV_WR_SEND, large));
        }
        child.channel().barrier();
        child.stop();
        for (std::size_t i = 0; i < backlog; ++i) stream.post(stream.work(IBV_WR_SEND, small).unsignalled());
        other.post(other.work(IBV_WR_SEND, large));
        stream.post(stream.work(IBV_WR_SEND, small));
        child.resume();
        other.sent();
        stream.sent();
        child.channel().barrier();
    });
}

TEST(Ring, WidensForOnlyFourPeers) {
    constexpr std::size_t peers = 7;
    constexpr std::size_t messages = 300;
    constexpr std::size_t length = 8UL * kib;
    in_a_process([] {
        std::deque<Child> children;
        for (std::size_t i = 0; i < peers; ++i) {
            children.emplace_back(connected({}, [](Side& side) {
                for (std::size_t message = 0; message < messages; ++message) {
                    side.receive(length);
                    side.received();
                }
            }));
        }
        const Device device;
        std::deque<Endpoint> ends;
        for (Child& child : children) {
            Endpoint& end = ends.emplace_back(device);
            end.connect(child.channel());
            for (std::size_t message = 0; message < messages; ++message) end.run(end.work(IBV_WR_SEND, length));
        }
        EXPECT_EQ(resident_in_channels() / (2UL * mib), 4U);
        for (Child& child : children) child.channel().barrier();
    });
}

}  // namespace
}  // namespace anyverbs::test
