// Packets that are damaged, forged or out of place, and the ICRC that guards them.
#include <gtest/gtest.h>

#include <algorithm>
#include <span>
#include <vector>

#include "nic/links/roce/icrc.hpp"
#include "nic/links/roce/packet.hpp"
#include "nic/links/roce/rx_connection.hpp"
#include "payloads.hpp"
#include "simulation.hpp"

namespace anyverbs::simulation {
namespace {

using namespace nic::roce;

TEST(Wire, DropsAndCountsWhatItMustNotTake) {
    Network& network = Network::get();
    Pair pair(TransportType::rc);
    network.reset({}, 0);
    const Bytes ones(8, std::byte{1});
    Packet write = pair.request(Kind::write, 0);
    write.total = write.length = ones.size();
    write.payload = ones.data();
    Bytes bytes(100);
    bytes.resize(std::copy(ones.begin(), ones.end(), write_headers(write, bytes.data())) - bytes.data());

    network.inject(std::span(bytes).first(20));
    network.inject_raw(std::span(bytes).first(5));
    network.inject(Bytes(5000));
    EXPECT_EQ(Network::counters().malformed, 3U);
    network.inject_raw(bytes);
    EXPECT_EQ(Network::counters().bad_icrc, 1U);
    network.inject(write, nic::mapped_gid(htobe32(0xc0000301)));
    EXPECT_EQ(Network::counters().not_allowed, 1U);
    network.inject(write, nic::mapped_gid(htobe32(0xc0000202)));  // Allowed, but not the peer.
    EXPECT_EQ(Network::counters().no_queue, 1U);
    write.psn = 500;
    network.inject(write);
    EXPECT_EQ(Network::counters().out_of_window, 1U);
    EXPECT_EQ(pair.far()[0], std::byte{});

    write.psn = 0;
    network.inject(write);
    EXPECT_EQ(pair.far()[0], std::byte{1});
}

TEST(Wire, AnAcknowledgementOfWhatHasNotBeenSentIsDropped) {
    constexpr std::uint32_t packets = 200;  // More than the first window.
    Network& network = Network::get();
    Pair pair(TransportType::rc);
    network.reset({.loss = 1}, 0);
    fill(pair.near, 1);
    pair.post(IBV_WR_RDMA_WRITE, 0, 0, 0, packets * 1024);
    network.inject({.transport = TransportType::rc,
                    .kind = Kind::acknowledge,
                    .syndrome = syndrome::accepted,
                    .destination = pair.sender->qp_num,
                    .psn = packets - 1});
    EXPECT_EQ(Network::counters().out_of_window, 1U);
    network.reset({}, 0);
    ASSERT_TRUE(pair.await(1));
    EXPECT_TRUE(same(pair.near.data(), pair.far().data(), packets * std::size_t{1024}));
}

TEST(Wire, ADuplicateReadIsHeldToItsKey) {
    Network& network = Network::get();
    Pair pair(TransportType::rc);
    network.reset({}, 0);
    int responses = 0;
    network.set_tap([&](std::span<const std::byte> bytes) {
        responses += parse(bytes)->kind == Kind::read_response ? 1 : 0;
        return false;
    });
    Packet read = pair.request(Kind::read, 0);
    read.total = 100;
    network.inject(read);
    network.inject(read);
    EXPECT_EQ(responses, 2);
    read.remote_address -= 8;
    network.inject(read);
    EXPECT_EQ(responses, 2);
    network.reset({}, 0);
}

TEST(Wire, TheIcrcNoticesAnyChangedBitWhateverTheIpv4Id) {
    const ibv_gid from = Network::far_host();
    Bytes packet(64, std::byte{7});
    write_icrc({from, from, 49152, 0xbeef}, packet);
    EXPECT_TRUE(has_valid_icrc({from, from, 49152, 0}, packet));
    EXPECT_FALSE(has_valid_icrc({from, from, 49153, 0}, packet));
    for (std::size_t bit = 0; bit < 8 * packet.size(); ++bit) {
        Bytes changed = packet;
        changed[bit / 8] ^= static_cast<std::byte>(1 << bit % 8);
        const bool is_congestion_mark = bit / 8 == 4;
        EXPECT_EQ(has_valid_icrc({from, from, 49152, 0}, changed), is_congestion_mark) << bit;
    }
}

// Two CRCs of one length differ by the bare remainder of the bytes that differ, which is easy to work out bit by bit.
TEST(Wire, TheIcrcIsRightForEveryLength) {
    const ibv_gid from = Network::far_host();
    std::minstd_rand random(1);
    for (std::size_t length = 0; length <= longest_payload; length += length < 600 ? 1 : 46) {
        Bytes blank(base_header + length + icrc_size);
        Bytes filled = blank;
        std::uint32_t remainder = 0;
        for (std::byte& byte : std::span(filled).subspan(base_header, length)) {
            byte = static_cast<std::byte>(random());
            remainder ^= std::to_integer<std::uint32_t>(byte);
            for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ ((remainder & 1) != 0 ? 0xedb88320 : 0);
        }
        for (Bytes* packet : {&blank, &filled}) write_icrc({from, from, 49152, 0}, *packet);
        ASSERT_EQ((word_at(&*(blank.end() - 8)) ^ word_at(&*(filled.end() - 8))) >> 32, remainder) << length;
    }
}

TEST(Wire, SurvivesSeededMutations) {
    for (const auto& [target, rounds] :
         {std::pair{&fuzz_packet, 20'000}, {&fuzz_management, 300}, {&fuzz_responder, 600}}) {
        std::minstd_rand random(1);
        const std::vector<Bytes> seeds = seeds_for(target);
        for (int round = 0; round < rounds; ++round) {
            Bytes input = seeds[round % seeds.size()];
            // Mostly where the headers are.
            for (int changes = round < static_cast<int>(seeds.size()) ? 0 : 1 + static_cast<int>(random() % 6);
                 changes > 0; --changes) {
                std::size_t at = random() % input.size();
                for (int tries = 0; tries < 200 && input[at] == std::byte{}; ++tries) at = random() % input.size();
                input[(at + random() % 24) % input.size()] = static_cast<std::byte>(random());
            }
            target(input);
        }
    }
    // The targets abort on a broken promise. What is left to show is that the link still works.
    Pair pair(TransportType::rc);
    pair.post(IBV_WR_RDMA_READ, 0, 0, 0, 5000);
    ASSERT_TRUE(pair.await(1));
    EXPECT_EQ(pair.sent[0].status, IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace anyverbs::simulation
