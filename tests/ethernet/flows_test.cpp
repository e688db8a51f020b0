// ibv_create_flow: what a rule matches, which rule wins, and what is refused.
#include <arpa/inet.h>

#include <algorithm>

#include "ethernet/station.hpp"

namespace anyverbs::test {
namespace {

constexpr unsigned inner = IBV_FLOW_SPEC_INNER;
constexpr auto dont_trap = IBV_FLOW_ATTR_FLAGS_DONT_TRAP;

struct Case {
    const char* name;
    Rule rule;
    Packet matching;
    std::vector<Packet> others;
};

template <class Spec>
Rule rule_of(unsigned type, const Spec& spec) {
    return Rule().with(type, spec);
}

std::vector<Case> all_cases() {
    const Packet six{.source = "fd00::1", .destination = "fd00::2", .traffic_class = 0x2e, .flow_label = 0x12345};
    const auto but = [&](const std::function<void(Packet&)>& change) {
        Packet changed = six;
        return change(changed), changed;
    };
    ibv_flow_spec_ipv6 network{};
    inet_pton(AF_INET6, "fd00::", network.val.src_ip);
    inet_pton(AF_INET6, "ffff:ffff::", network.mask.src_ip);
    const auto vxlan = ibv_flow_spec_tunnel{.val = {htonl(77)}, .mask = {htonl(0xffffff)}};
    return {
        {"source MAC",
         rule_of(IBV_FLOW_SPEC_ETH, ibv_flow_spec_eth{.val = {.src_mac = {2, 7}}, .mask = {.src_mac = {255, 255}}}),
         {.from = {2, 7, 1, 2, 3, 4}},
         {{}}},
        {"type",
         rule_of(IBV_FLOW_SPEC_ETH,
                 ibv_flow_spec_eth{.val = {.ether_type = htons(0x0800)}, .mask = {.ether_type = 0xffff}}),
         {.vlan = 1},
         {six}},
        {"VLAN",
         rule_of(IBV_FLOW_SPEC_ETH, ibv_flow_spec_eth{.mask = {.vlan_tag = htons(0xfff)}}),
         {.vlan = 0xe000},
         {{}, {.vlan = 6}}},
        {"IPv4",
         rule_of(IBV_FLOW_SPEC_IPV4,
                 ibv_flow_spec_ipv4{.val = {.dst_ip = inet_addr("10.1.0.0")}, .mask = {.dst_ip = htonl(0xffff0000)}}),
         {.destination = "10.1.2.3"},
         {{}, {.source = "::1", .destination = "a01::"}}},
        {"protocol and TOS",
         rule_of(IBV_FLOW_SPEC_IPV4_EXT,
                 ibv_flow_spec_ipv4_ext{.val = {.proto = tcp, .tos = 8}, .mask = {.proto = 255, .tos = 0xfc}}),
         {.traffic_class = 9, .protocol = tcp},
         {{.traffic_class = 8}, {.protocol = tcp}}},
        {"IPv6", rule_of(IBV_FLOW_SPEC_IPV6, network), six, {{}, but([](Packet& it) { it.source = "fd01::1"; })}},
        {"flow label",
         rule_of(IBV_FLOW_SPEC_IPV6, ibv_flow_spec_ipv6{.val = {.flow_label = htonl(0x12345), .traffic_class = 0x2e},
                                                        .mask = {.flow_label = htonl(0xfffff), .traffic_class = 255}}),
         six,
         {but([](Packet& it) { it.flow_label = 1; }), but([](Packet& it) { it.traffic_class = 0; })}},
        {"UDP", Rule().port(2000), six, {{.protocol = tcp}, {.source_port = 2000, .port = 1}}},
        {"TCP", Rule().port(2000, IBV_FLOW_SPEC_TCP), {.protocol = tcp}, {{}}},
        {"VXLAN",
         rule_of(IBV_FLOW_SPEC_VXLAN_TUNNEL, vxlan).port(53, IBV_FLOW_SPEC_UDP | inner),
         in_vxlan({}, 77, {.port = 53}),
         {in_vxlan({}, 78, {.port = 53}), in_vxlan({}, 77, {}), {.port = 53}}},
        {"GRE",
         rule_of(IBV_FLOW_SPEC_GRE, ibv_flow_spec_gre{.val = {.key = htonl(9)}, .mask = {.key = ~0U}})
             .with(IBV_FLOW_SPEC_IPV6 | inner, network),
         in_gre({}, 9, six),
         {in_gre({}, 8, six), in_gre({}, 9, {}), six}},
    };
}

TEST(Flows, MatchEachField) {
    between_stations([](Station& sender, Station& receiver) {
        for (Case& each : all_cases()) {
            SCOPED_TRACE(each.name);
            receiver.steer(each.rule);
            each.others.push_back(each.matching);
            for (Packet& packet : each.others) {
                packet.to = receiver.mac;
                sender.send(packet);
            }
            EXPECT_EQ(receiver.inbox.take(), each.others.back().frame());
            receiver.flows.clear();
            EXPECT_FALSE(passes(sender, receiver, each.others.back()));
        }
    });
}

TEST(Flows, FindNoPortsInAFragmentOrACutHeader) {
    between_stations([](Station& sender, Station& receiver) {
        receiver.steer(Rule().port(2000));
        Frame fragment = Packet{.to = receiver.mac}.frame();
        fragment[21] = 1;
        Frame long_header = Packet{.to = receiver.mac}.frame();
        long_header[14] = 0x4f;
        for (const Frame& frame : {fragment, long_header}) sender.send(frame);
        EXPECT_TRUE(receiver.inbox.stays_empty());
    });
}

TEST(Flows, GoByPriorityUnlessTheyDoNotTrap) {
    between_stations([](Station& sender, Station& low) {
        Station high;
        Station tap;
        Station rest;
        low.steer(Rule(5).to(low.mac));
        high.steer(Rule(2).port(1));
        tap.steer(Rule(1, dont_trap).port(1));
        rest.steer(Rule(0, 0, IBV_FLOW_ATTR_MC_DEFAULT));
        EXPECT_TRUE(passes(sender, high, {.to = low.mac, .port = 1}));
        tap.inbox.take();
        EXPECT_TRUE(low.inbox.stays_empty());
        EXPECT_TRUE(passes(sender, low, {.to = low.mac}));
        EXPECT_TRUE(passes(sender, rest, {.to = group_mac}));
        EXPECT_FALSE(passes(sender, rest, {.to = group_mac, .port = 1}));
        high.flows.clear();
        EXPECT_TRUE(passes(sender, low, {.to = low.mac, .port = 1}));
    });
}

TEST(Flows, GiveACopyToEachQueuePairWithTheSameRule) {
    between_stations([](Station& sender, Station& first) {
        Station second;
        for (Station* each : {&first, &second}) each->steer(Rule().to(group_mac));
        EXPECT_TRUE(passes(sender, first, {.to = group_mac}));
        EXPECT_EQ(second.inbox.take(), Packet{.to = group_mac}.frame());
    });
}

TEST(Flows, DropWhatASnifferStillSees) {
    between_stations([](Station& sender, Station& receiver) {
        Station sniffer;
        sniffer.steer(Rule(0, 0, IBV_FLOW_ATTR_SNIFFER));
        receiver.steer(Rule(1).to(receiver.mac)).steer(Rule().port(9).dropping());
        for (const Packet& packet : {Packet{.to = receiver.mac, .port = 9}, Packet{.to = {2, 9, 9, 9, 9, 9}}}) {
            EXPECT_FALSE(passes(sender, receiver, packet));
            EXPECT_EQ(sniffer.inbox.take(), packet.frame());
        }
        EXPECT_TRUE(sniffer.inbox.stays_empty());
        sender.steer(Rule(0, IBV_FLOW_ATTR_FLAGS_EGRESS).port(8).dropping());
        EXPECT_FALSE(passes(sender, receiver, {.to = receiver.mac, .port = 8}));
        EXPECT_TRUE(passes(sender, receiver, {.to = receiver.mac}));
    });
}

TEST(Flows, CountFramesAndBytes) {
    between_stations([](Station& sender, Station& receiver) {
        ibv_counters_init_attr wanted{};
        const auto counters = own(ibv_create_counters(receiver.device.context.get(), &wanted));
        const auto counting = ibv_flow_spec_counter_action{.counters = counters.get()};
        EXPECT_EQ(receiver.refusal_of(rule_of(IBV_FLOW_SPEC_ACTION_COUNT, counting)), EINVAL);
        for (ibv_counter_attach_attr point : {ibv_counter_attach_attr{IBV_COUNTER_PACKETS, 1}, {IBV_COUNTER_BYTES, 0}})
            must(ibv_attach_counters_point_flow(counters.get(), &point, nullptr));
        receiver.steer(Rule().port(1).dropping().with(IBV_FLOW_SPEC_ACTION_COUNT, counting));
        receiver.steer(Rule().port(2).with(IBV_FLOW_SPEC_ACTION_COUNT, counting));
        for (const std::uint16_t port : {1, 2, 3}) sender.send({.to = receiver.mac, .port = port});
        std::array<std::uint64_t, 2> values{};
        must(ibv_read_counters(counters.get(), values.data(), 2, 0));
        EXPECT_EQ(values, (std::array<std::uint64_t, 2>{std::uint64_t{2} * (74 + 4), 2}));
        EXPECT_EQ(ibv_destroy_counters(counters.get()), EBUSY);
        receiver.flows.clear();
    });
}

TEST(Flows, StayExactAmongThousandsThatComeAndGo) {
    between_stations([](Station& sender, Station& receiver) {
        for (std::uint16_t port = 0; port != 10'000; ++port) receiver.steer(Rule().port(port));
        for (std::size_t port = 1; port < 10'000; port += 2) receiver.flows[port].reset();
        for (std::uint16_t port = 0; port < 10'000; port += 2) {
            sender.send({.to = receiver.mac, .port = static_cast<std::uint16_t>(port + 1)});
            sender.send({.to = receiver.mac, .port = port});
            ASSERT_EQ(receiver.inbox.take(), (Packet{.to = receiver.mac, .port = port}.frame()));
            receiver.post(receiver.inbox.last.wr_id);
        }
    });
}

TEST(Flows, RefuseWhatACardRefuses) {
    between_stations([](Station&, Station& station) {
        EXPECT_EQ(station.refusal_of(Rule(16)), ENOMEM);
        EXPECT_EQ(station.refusal_of(Rule(0, 1U << 9)), EINVAL);
        EXPECT_EQ(station.refusal_of(Rule(0, dont_trap, IBV_FLOW_ATTR_ALL_DEFAULT)), EINVAL);
        EXPECT_EQ(station.refusal_of(rule_of(0x7f, ibv_flow_spec_eth{})), EINVAL);
        EXPECT_EQ(station.refusal_of(rule_of(IBV_FLOW_SPEC_UDP, ibv_flow_spec_tcp_udp{.val = {1}})), EINVAL);
        EXPECT_EQ(station.refusal_of(Rule().port(1).port(1, IBV_FLOW_SPEC_TCP)), EINVAL);
        EXPECT_EQ(station.refusal_of(rule_of(IBV_FLOW_SPEC_ACTION_TAG, ibv_flow_spec_action_tag{.tag_id = 1U << 24})),
                  EINVAL);
        EXPECT_EQ(station.refusal_of(rule_of(IBV_FLOW_SPEC_IPV4_EXT, ibv_flow_spec_ipv4_ext{.mask = {.ttl = 1}})),
                  EOPNOTSUPP);
        EXPECT_EQ(station.refusal_of(rule_of(IBV_FLOW_SPEC_ESP, ibv_flow_spec_esp{})), EOPNOTSUPP);
        Rule elsewhere;
        elsewhere.get()->port = 2;
        EXPECT_EQ(station.refusal_of(elsewhere), EINVAL);

        station.steer(Rule().port(1));
        EXPECT_EQ(station.refusal_of(Rule().port(1).dropping()), EEXIST);
        EXPECT_EQ(ibv_destroy_qp(station.qp.get()), EBUSY);
    });
}

}  // namespace
}  // namespace anyverbs::test
