// An AddressTable's places, and how senders are found in it.
#include <map>
#include <random>
#include <vector>

#include "side.hpp"

namespace anyverbs::test {
namespace {

// With many endpoints behind one port, and one that the table lacks.
void tell_senders_apart(EndpointType type) {
    static constexpr std::uint32_t count = 8;
    between(
        [](Side& side, Peer peer, Channel& channel) {
            std::vector<Endpoint> senders;
            for (std::uint32_t i = 0; i < count; ++i) channel.tell(senders.emplace_back(side.table).address());
            channel.barrier();
            for (std::uint32_t i = 0; i < count; ++i) ASSERT_TRUE(senders[i].inject(peer, "hello", i));
            channel.barrier();
        },
        [](Side& side, Peer, Channel& channel) {
            std::vector<Peer> peers;
            for (std::uint32_t i = 0; i < count; ++i)
                peers.push_back(side.table.insert(channel.hear<EndpointAddress>()));
            side.table.remove(std::exchange(peers[3], unknown_peer));
            side.expect(count);
            channel.barrier();
            for (std::uint32_t i = 0; i < count; ++i) {
                const EndpointEvent event = side.next();
                EXPECT_EQ(event.peer, peers.at(event.immediate.value_or(count)));
            }
            channel.barrier();
        },
        {}, type);
}

TEST(Datagram, TellsSendersApart) { tell_senders_apart(EndpointType::datagram); }
TEST(Reliable, TellsSendersApart) { tell_senders_apart(EndpointType::reliable); }

TEST(Datagram, TableKeepsPlaces) {
    in_a_process([] {
        Side side({}, EndpointType::datagram);
        std::array<EndpointAddress, 4> addresses{};
        for (Peer i = 0; i < addresses.size(); ++i) {
            addresses[i] = side.endpoint.address();
            addresses[i].number += i;
            EXPECT_EQ(side.table.insert(addresses[i]), i);
            EXPECT_EQ(EndpointAddress::parse(addresses[i].serialize()), side.table.address(i));
        }
        EXPECT_EQ(side.table.insert(addresses[2]), 2U);
        side.table.remove(2);
        side.table.remove(1);
        EXPECT_EQ(side.table.size(), 2U);
        EXPECT_REFUSED(EINVAL, side.table.address(1), "no peer 1");
        EXPECT_EQ(side.table.insert(addresses[2]), 1U);

        EXPECT_TRUE(to_string(addresses[0]).starts_with("ud://["));
        addresses[0].transport = Transport::srd;
        EXPECT_REFUSED(EINVAL, side.table.insert(addresses[0]), "cannot reach srd://");
        EXPECT_REFUSED(EBADMSG, EndpointAddress::parse("short"), "not 5");
        EXPECT_REFUSED(EBADMSG, EndpointAddress::parse(std::string(32, 'x')), "not the address");
        EXPECT_REFUSED(EBADMSG, EndpointAddress::parse(std::string(32, '\0')), "no endpoint has");
    });
}

TEST(Datagram, TableAgreesWithAModel) {
    in_a_process([] {
        Side side({}, EndpointType::datagram);
        EndpointAddress address = side.endpoint.address();
        std::map<std::uint32_t, Peer> model;
        std::mt19937 random(1);
        for (int step = 0; step < 5000; ++step) {
            address.number = random() % 400;
            const Peer peer = side.table.insert(address);
            const auto [known, is_new] = model.emplace(address.number, peer);
            ASSERT_EQ(known->second, peer);
            if (!is_new && random() % 2 == 0) {
                side.table.remove(peer);
                model.erase(known);
            }
            ASSERT_EQ(side.table.size(), model.size());
        }
    });
}

// SRD takes a write only while the target has a handle for the writer's host, which shows how long that lasts.
TEST(Reliable, ARemovedPeersHandleOutlastsItsWork) {
    between(
        [](Side& side, Peer peer, Channel& channel) {
            const EndpointAddress address = side.table.address(peer);
            ASSERT_TRUE(side.endpoint.send(peer, side.region.slice(0, 8), {.context = side.fresh()}));
            side.table.remove(peer);
            channel.barrier();
            const EndpointEvent event = side.next();
            EXPECT_TRUE(event.ok() && event.peer == peer) << side.endpoint.describe(event);
            side.table.remove(side.table.insert(address));
            channel.barrier();
        },
        [](Side& side, Peer peer, Channel& channel) {
            const auto writes = [&] {
                return side.endpoint.write(peer, side.region.slice(0, 8), side.remote, {.context = side.fresh()}) &&
                       side.next().ok();
            };
            channel.barrier();
            EXPECT_TRUE(writes());
            side.expect();
            EXPECT_EQ(side.next().length, 8U);
            channel.barrier();
            EXPECT_EQ(writes(), side.is_dc());
        });
}

// A key tells an endpoint from an earlier one with the same queue pair number.
TEST(Reliable, AddressesWithOneNumberKeepTheirPlaces) {
    in_a_process([] {
        Side side;
        std::array<EndpointAddress, 3> addresses{};
        for (Peer i = 0; i < addresses.size(); ++i) {
            addresses[i] = side.endpoint.address();
            addresses[i].key ^= i;
            EXPECT_EQ(side.table.insert(addresses[i]), i);
        }
        for (Peer i = 0; i < addresses.size(); ++i) EXPECT_EQ(side.table.insert(addresses[i]), i);
        for (const Peer gone : {1, 2}) {
            side.table.remove(gone);
            EXPECT_EQ(side.table.insert(addresses[0]), 0U);
        }
        EXPECT_EQ(side.table.size(), 1U);
        side.expect();
        ASSERT_TRUE(side.endpoint.inject(0, "who"));
        EXPECT_EQ(side.next().peer, 0U);
    });
}

}  // namespace
}  // namespace anyverbs::test
