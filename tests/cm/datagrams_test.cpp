// The UDP port space: finding a datagram queue pair, and multicast.
#include <atomic>
#include <optional>
#include <thread>

#include "cm/ids.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

constexpr std::size_t header = sizeof(ibv_grh);
constexpr std::size_t payload = 100;
constexpr std::uint64_t seed = 11;

// Two receives, so that a second copy would show.
class Inbox {
public:
    explicit Inbox(rdma_cm_id* id) : id_(id), memory_(id->pd, header + payload) {
        for (int i = 0; i < 2; ++i) must(post_receive(id->qp, {memory_.piece(0, header + payload)}));
    }
    void expect_one() const {
        EXPECT_EQ(next(id_->recv_cq, IBV_WC_SUCCESS).byte_len, header + payload);
        EXPECT_TRUE(holds(memory_.bytes(header, payload), seed));
        expect_none();
    }
    void expect_none() const { EXPECT_TRUE(stays_empty(id_->recv_cq)); }

private:
    rdma_cm_id* id_;
    Region memory_;
};

void send_to(rdma_cm_id* id, rdma_ud_param destination) {
    EXPECT_EQ(destination.qkey, RDMA_UDP_QKEY);
    const Region memory(id->pd, payload);
    fill(memory.bytes(), seed);
    const auto ah = own(ibv_create_ah(id->pd, &destination.ah_attr));
    must(rdma_post_ud_send(id, nullptr, memory.data(), payload, memory.mr.get(), 0, ah.get(), destination.qp_num));
    next(id->send_cq, IBV_WC_SUCCESS);
}

TEST(Datagrams, ReachTheQueuePairThatAccepted) {
    const Mapping data(256);
    fill(data.bytes(), 4);
    in_two_processes(
        [&](Channel& client) {
            const Events events;
            const Id listener = events.listener(local_host(), RDMA_PS_UDP);
            client.tell(port_of(listener.get()));
            Event request = events.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
            const Id id(request->id);
            EXPECT_TRUE(same(private_data_of(request), data.bytes(0, 180)));
            request.reset();
            create_queue_pair(id.get());
            EXPECT_EQ(attributes_of(id->qp).qp_state, IBV_QPS_RTS);
            const Inbox inbox(id.get());
            rdma_conn_param answer = carrying(data.bytes(0, 136));
            must(rdma_accept(id.get(), &answer));
            inbox.expect_one();
            EXPECT_TRUE(events.stays_quiet());
        },
        [&](Channel& server) {
            const Events events;
            const Id id = events.routed({peer_host(), server.hear<std::uint16_t>()}, RDMA_PS_UDP);
            create_queue_pair(id.get());
            rdma_conn_param wanted = carrying(data.bytes(0, 181));
            EXPECT_EQ(failure(rdma_connect(id.get(), &wanted)), EINVAL);
            wanted.private_data_len = 180;
            must(rdma_connect(id.get(), &wanted));
            const Event established = events.expect(RDMA_CM_EVENT_ESTABLISHED);
            EXPECT_TRUE(same(private_data_of(established), data.bytes(0, 136)));
            send_to(id.get(), established->param.ud);
        });
}

TEST(Datagrams, AreUnreachableIfRejectedOrUnheard) {
    in_a_process([] {
        const Events server;
        const Events client;
        Id listener = server.listener(local_host(), RDMA_PS_UDP);
        const Ip destination(local_host(), port_of(listener.get()));
        const Id rejected = client.routed(destination, RDMA_PS_UDP);
        must(rdma_connect(rejected.get(), nominal_parameters()));
        must(rdma_reject(server.request().get(), nullptr, 0));
        EXPECT_EQ(client.expect(RDMA_CM_EVENT_UNREACHABLE)->status, 2);

        listener.reset();
        const Id unheard = client.routed(destination, RDMA_PS_UDP);
        must(rdma_connect(unheard.get(), nominal_parameters()));
        EXPECT_EQ(client.expect(RDMA_CM_EVENT_UNREACHABLE)->status, 1);
    });
}

struct Member {
    Member(const Ip& local, const Ip& group, std::uint32_t flags) : id(events.bound(local, RDMA_PS_UDP)) {
        create_queue_pair(id.get());
        inbox.emplace(id.get());
        rdma_cm_join_mc_attr_ex wanted{RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, flags,
                                       group.get()};
        must(rdma_join_multicast_ex(id.get(), &wanted, this));
        joined = events.expect(RDMA_CM_EVENT_MULTICAST_JOIN)->param.ud;
        EXPECT_EQ(joined.private_data, this);
        EXPECT_EQ(joined.qp_num, 0xffffff);
    }
    Events events;
    Id id;
    std::optional<Inbox> inbox;
    rdma_ud_param joined{};
};

void multicast(const std::string& loopback, const Ip& group, const Ip& other_group) {
    const auto host = [&] { return has_two_hosts() ? own_address() : loopback; };
    in_two_processes(
        [&](Channel& sender) {
            const Member staying(host(), group, RDMA_MC_JOIN_FLAG_FULLMEMBER);
            const Member departed(host(), group, RDMA_MC_JOIN_FLAG_FULLMEMBER);
            const Member stranger(host(), other_group, RDMA_MC_JOIN_FLAG_FULLMEMBER);
            must(rdma_leave_multicast(departed.id.get(), group.get()));
            EXPECT_EQ(failure(rdma_leave_multicast(departed.id.get(), group.get())), EADDRNOTAVAIL);
            sender.barrier();
            staying.inbox->expect_one();
            departed.inbox->expect_none();
            stranger.inbox->expect_none();
            must(rdma_leave_multicast(staying.id.get(), group.get()));
            must(rdma_leave_multicast(stranger.id.get(), other_group.get()));
        },
        [&](Channel& receivers) {
            const Member neighbour(host(), group, RDMA_MC_JOIN_FLAG_FULLMEMBER);
            const Member sender(host(), group, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
            receivers.barrier();
            send_to(sender.id.get(), sender.joined);
            neighbour.inbox->expect_one();
            sender.inbox->expect_none();
            must(rdma_leave_multicast(neighbour.id.get(), group.get()));
        });
}

// On a real port these would join groups on its network.
TEST(Multicast, GivesEachFullMemberOneCopy) {
    ONLY_ON_ANYVERBS();
    if (local_host().find(':') == std::string::npos) multicast("127.0.0.1", {"239.1.2.3"}, {"239.1.2.4"});
}

TEST(Multicast, JoinsIpv6GroupsOnlyOnInfiniBand) {
    ONLY_ON_ANYVERBS();
    if (has_simulated_hosts()) GTEST_SKIP() << "simulated hosts have no IPv6 address";
    auto ends = Channel::pair();
    in_a_process([&] {
        const Events events;
        const Id id = events.bound({"::1"}, RDMA_PS_UDP);
        const bool ethernet = Device().ethernet();
        EXPECT_EQ(failure(rdma_join_multicast(id.get(), Ip("ff05::123").get(), nullptr)), ethernet ? 524 : 0);
        ends.second.tell(ethernet);
    });
    if (!ends.first.hear<bool>()) multicast("::1", {"ff05::123"}, {"ff05::124"});
}

TEST(Multicast, LeavingWaitsForTheJoinToBeAcknowledged) {
    ONLY_ON_ANYVERBS();
    in_a_process([] {
        const Events events;
        const Ip group("239.1.2.3");
        const Id id = events.bound(local_host(), RDMA_PS_UDP);
        must(rdma_join_multicast(id.get(), group.get(), nullptr));
        Event joined = events.expect(RDMA_CM_EVENT_MULTICAST_JOIN);
        EXPECT_EQ(failure(rdma_leave_multicast(id.get(), Ip("239.1.2.3", 1).get())), EADDRNOTAVAIL);
        std::atomic<bool> left = false;
        std::thread leaver([&] { left = rdma_leave_multicast(id.get(), group.get()) == 0; });
        EXPECT_FALSE(happens_within(a_while, [&] { return left.load(); }));
        joined.reset();
        leaver.join();
        EXPECT_TRUE(left);

        must(rdma_migrate_id(id.get(), nullptr));
        must(rdma_join_multicast(id.get(), group.get(), nullptr));
        EXPECT_EQ(failure(rdma_leave_multicast(id.get(), group.get())), EINVAL);
    });
}

TEST(Multicast, NeedsABoundDatagramIdAndAGroup) {
    ONLY_ON_ANYVERBS();
    in_a_process([] {
        const Events events;
        const Ip group("239.1.2.3");
        EXPECT_EQ(failure(rdma_join_multicast(events.create(RDMA_PS_UDP).get(), group.get(), nullptr)), EINVAL);
        EXPECT_EQ(failure(rdma_join_multicast(events.bound(local_host()).get(), group.get(), nullptr)), EINVAL);
        const Id id = events.create(RDMA_PS_UDP);
        must(rdma_resolve_addr(id.get(), nullptr, group.get(), 2000));
        events.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        EXPECT_EQ(failure(rdma_join_multicast(id.get(), Ip("127.0.0.1").get(), nullptr)), EINVAL);

        must(rdma_join_multicast(id.get(), group.get(), nullptr));
        must(rdma_leave_multicast(id.get(), group.get()));
        EXPECT_TRUE(events.stays_quiet());
    });
}

}  // namespace
}  // namespace anyverbs::test
