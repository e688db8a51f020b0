// Which devices exist, what they advertise, and who can reach whom. The suite runs with two devices.
#include <array>
#include <cstdlib>
#include <string>
#include <vector>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr Options impatient{.timeout = 10, .retries = 1};

TEST(Fabrics, DoNotReachEachOther) {
    const auto in_fabric = [](const char* suffix) {
        return [=](Channel& other) {
            must(setenv("ANYVERBS_FABRIC", (std::string(std::getenv("ANYVERBS_FABRIC")) + suffix).c_str(), 1));
            const Device device;
            Endpoint end(device, impatient);
            Card peer = other.exchange(end.card());
            if (peer.address.qp_number == end.qp->qp_num) {  // Fabrics number independently; do not talk to ourselves.
                end.qp = create_qp(device.context.get(),
                                   describe_qp(impatient, device.pd.get(), end.send_cq.get(), end.receive_cq.get()));
            }
            end.connect(peer);
            end.receive(8, 8);
            fill(end.bytes(0, 8), 1);
            other.barrier();
            end.run(end.work(IBV_WR_SEND), IBV_WC_RETRY_EXC_ERR);
            other.barrier();
            EXPECT_TRUE(untouched(end.bytes(8)));
        };
    };
    in_two_processes(in_fabric("-a"), in_fabric("-b"));
}

TEST(TwoDevices, HaveTheirOwnIdentities) {
    in_a_process([] {
        const Device first(0);
        const Device second(1);
        EXPECT_STREQ(first.context->device->name, "any_0");
        EXPECT_STREQ(second.context->device->name, "any_1");
        EXPECT_EQ(first.port.lid, 1);
        EXPECT_EQ(second.port.lid, 2);
        EXPECT_NE(first.gid.global.interface_id, second.gid.global.interface_id);
        EXPECT_NE(ibv_get_device_guid(first.context->device), ibv_get_device_guid(second.context->device));
        EXPECT_NE(ibv_get_device_index(first.context->device), ibv_get_device_index(second.context->device));
    });
}

TEST(TwoDevices, ReachEachOtherOnBothLinks) {
    for (const char* link : {"infiniband", "ethernet"}) {
        for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UD}) {
            const auto on = [&](int index) {
                return [=](Channel& other) {
                    must(setenv("ANYVERBS_LINK", link, 1));
                    const Device device(index);
                    Endpoint end(device, {.type = type});
                    end.connect(other);
                    fill(end.bytes(0, 100), index);
                    end.receive(kib, kib);
                    other.barrier();
                    end.run(end.work(IBV_WR_SEND, 100));
                    EXPECT_TRUE(holds(end.bytes(kib + end.received().byte_len - 100, 100), 1 - index));
                    other.barrier();
                };
            };
            in_two_processes(on(0), on(1));
        }
    }
}

TEST(TwoDevices, AddressMustNameTheDeviceOfTheQueuePair) {
    in_a_process([] {
        const Device first(0);
        const Device second(1);
        Endpoint a(first, impatient);
        Endpoint b(second, impatient);
        a.connect({first.address(b.qp->qp_num), b.memory.remote()});
        b.connect(a.card());
        a.run(a.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
    });
}

TEST(TwoDevices, DoNotShareObjects) {
    in_a_process([] {
        const Device first(0);
        const Device second(1);
        const auto cq = second.create_cq(1);
        auto description = describe_qp({}, first.pd.get(), cq.get(), cq.get());
        EXPECT_EQ(refusal(ibv_create_qp_ex(first.context.get(), &description)), EINVAL);
    });
}

TEST(Profile, EthernetHasLinkLocalAndIpv4GidsOfBothVersions) {
    in_a_process([] {
        must(setenv("ANYVERBS_LINK", "ethernet", 1));
        const Device device;
        std::array<ibv_gid_entry, 4> table{};
        ASSERT_EQ(ibv_query_gid_table(device.context.get(), table.data(), table.size(), 0), 4);
        for (const ibv_gid_entry& entry : table) {
            EXPECT_EQ(entry.gid_type, entry.gid_index % 2 == 0 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2);
            EXPECT_EQ(entry.gid.raw[0], entry.gid_index < 2 ? 0xfe : 0);
        }
        EXPECT_EQ(device.gid_index, 3);
    });
}

// The portable tests skip what a device does not advertise, which must not hide a loss here.
TEST(Profile, AdvertisesWhatThePortableTestsNeed) {
    in_a_process([] {
        EXPECT_TRUE(offers(IBV_DEVICE_XRC));
        EXPECT_TRUE(offers(IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B));
        EXPECT_EQ(advertised().odp_caps.general_caps & 3U, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
        EXPECT_NE(advertised().completion_timestamp_mask, 0U);
        EXPECT_GT(advertised().max_dm_size, 0U);
        EXPECT_GT(limits().max_mcast_grp, 0);
        EXPECT_NE(limits().atomic_cap, IBV_ATOMIC_NONE);
    });
}

TEST(Profile, GrantsExactlyWhatWasAskedFor) {
    in_a_process([] {
        const Device device;
        const Endpoint end(device, {.depth = 5, .pieces = 3, .inline_bytes = 1024});
        EXPECT_EQ(end.capacity.max_send_wr, 5U);
        EXPECT_EQ(end.capacity.max_recv_wr, 5U);
        EXPECT_EQ(end.capacity.max_recv_sge, 3U);
        EXPECT_EQ(end.capacity.max_inline_data, 1024U);
        auto description = describe_qp({.inline_bytes = 1025}, device.pd.get(), end.send_cq.get(), end.send_cq.get());
        EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &description)), EINVAL);
    });
}

template <class Create>
void expect_limit(int limit, Create create) {
    std::vector<decltype(own(create()))> objects;
    objects.reserve(static_cast<std::size_t>(limit));
    for (int made = 0; made < limit; ++made) {
        objects.push_back(own(create()));
    }
    EXPECT_EQ(refusal(create()), ENOMEM);
    objects.pop_back();
    EXPECT_EQ(refusal(create()), 0);
}

TEST(Profile, CreationFailsCleanlyAtEachLimit) {
    in_a_process([] {
        const ibv_device_attr most = limits();
        const Device device;
        ibv_context* const context = device.context.get();
        ibv_pd* const pd = device.pd.get();
        expect_limit(most.max_pd - 1, [&] { return ibv_alloc_pd(context); });
        expect_limit(most.max_cq, [&] { return ibv_create_cq(context, 1, nullptr, nullptr, 0); });
        expect_limit(most.max_srq, [&] {
            ibv_srq_init_attr description{.attr = {1, 1}};
            return ibv_create_srq(pd, &description);
        });
        const auto cq = device.create_cq(1);
        expect_limit(most.max_qp, [&] {
            auto description = describe_qp({.depth = 1, .pieces = 1, .inline_bytes = 0}, pd, cq.get(), cq.get());
            return ibv_create_qp_ex(context, &description);
        });
    });
}

}  // namespace
}  // namespace anyverbs::test
