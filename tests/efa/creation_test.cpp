// The device, what it grants and refuses to make, and its place beside the other profiles.
#include <infiniband/mlx5dv.h>

#include <bit>
#include <cstdlib>
#include <deque>
#include <set>

#include "efa/station.hpp"

namespace anyverbs::test {
namespace {

template <class T>
Bytes bytes_of(T& object) {
    return {reinterpret_cast<std::uint8_t*>(&object), sizeof object};
}

SrdBlueprint blueprint(const Station& like) {
    return {{}, like.device.pd.get(), like.send_cq.get(), like.receive_cq()};
}

int refusal_after(const Station& like, const std::function<void(SrdBlueprint&)>& change) {
    SrdBlueprint wanted = blueprint(like);
    change(wanted);
    return refusal(wanted.create());
}

TEST(EfaDevice, HasTheIdentityAndLimitsOfEfa) {
    alone({}, [](Station& station) {
        const Device& device = station.device;
        EXPECT_EQ(limits().vendor_id, 0x1d0fU);
        EXPECT_EQ(limits().vendor_part_id & ~0xfU, 0xefa0U);
        EXPECT_EQ(limits().atomic_cap, IBV_ATOMIC_NONE);
        EXPECT_EQ(limits().max_srq | limits().max_mw | limits().max_mcast_grp, 0);
        EXPECT_EQ(device.port.link_layer, IBV_LINK_LAYER_UNSPECIFIED);
        EXPECT_EQ(device.port.state, IBV_PORT_ACTIVE);
        EXPECT_EQ(device.port.lid, 0);
        EXPECT_EQ(device.port.gid_tbl_len, 1);
        EXPECT_NEAR(device.port.max_msg_sz, 8500, 500);

        const efadv_device_attr found = efa_limits(device);
        EXPECT_EQ(found.max_sq_sge, 2);
        EXPECT_EQ(found.inline_buf_size, 32);
        EXPECT_EQ(found.max_rdma_size, 1U << 30U);
        constexpr std::uint32_t abilities = EFADV_DEVICE_ATTR_CAPS_RDMA_READ | EFADV_DEVICE_ATTR_CAPS_RNR_RETRY |
                                            EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID | newer::can_write |
                                            newer::can_receive_unsolicited;
        EXPECT_EQ(found.device_caps & abilities, abilities);
    });
}

// The query must clear what it does not know, up to the caller's length and no further.
template <class Attributes>
void check_lengths(std::uint32_t least, const std::function<int(Attributes*, std::uint32_t)>& query) {
    std::array<Attributes, 3> room{};
    const Bytes bytes = bytes_of(room);
    EXPECT_EQ(query(room.data(), sizeof room[0].comp_mask), EINVAL);
    for (const std::uint32_t length : {least, std::uint32_t{2 * sizeof(Attributes)}}) {
        fill(bytes, 1);
        EXPECT_EQ(query(room.data(), length), 0);
        EXPECT_EQ(room[0].comp_mask, 0U);
        EXPECT_TRUE(holds(bytes.subspan(length), 1, length));
    }
    EXPECT_TRUE(untouched(bytes_of(room[1])));
}

TEST(EfaDevice, QueriesRespectTheCallersLength) {
    alone({}, [](Station& station) {
        check_lengths<efadv_device_attr>(24, [&](efadv_device_attr* out, std::uint32_t length) {
            return efadv_query_device(station.device.context.get(), out, length);
        });
        check_lengths<efadv_ah_attr>(10, [&](efadv_ah_attr* out, std::uint32_t length) {
            return efadv_query_ah(station.ah.get(), out, length);
        });
        check_lengths<newer::MrAttributes>(16, [&](newer::MrAttributes* out, std::uint32_t length) {
            const int result = newer::call("efadv_query_mr", "EFA_1.3", station.memory.mr.get(), out, length);
            EXPECT_TRUE(result != 0 || out->validity < 8);
            return result;
        });
    });
}

TEST(EfaDevice, RefusesWhatTheHardwareLacks) {
    alone({}, [](Station& station) {
        const Device& device = station.device;
        for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_XRC_SEND, IBV_QPT_RAW_PACKET, IBV_QPT_DRIVER}) {
            ibv_qp_init_attr_ex wanted = blueprint(station).common;
            wanted.qp_type = type;
            wanted.comp_mask = IBV_QP_INIT_ATTR_PD;
            EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &wanted)), EOPNOTSUPP) << type;
        }
        ibv_srq_init_attr shared{.attr = {.max_wr = 1, .max_sge = 1}};
        EXPECT_EQ(refusal(ibv_create_srq(device.pd.get(), &shared)), EOPNOTSUPP);
        EXPECT_EQ(refusal(ibv_alloc_mw(device.pd.get(), IBV_MW_TYPE_1)), EOPNOTSUPP);
        EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), station.memory.data(), 8, full_access)), EOPNOTSUPP);
        ibv_alloc_dm_attr on_device{.length = 64};
        EXPECT_EQ(refusal(ibv_alloc_dm(device.context.get(), &on_device)), EOPNOTSUPP);
        EXPECT_EQ(ibv_req_notify_cq(station.send_cq.get(), 1), EOPNOTSUPP);

        const Station datagrams(device, {.srd = false});
        const ibv_gid group{.raw = {0xff, 0x0e}};
        EXPECT_EQ(ibv_attach_mcast(datagrams.qp.get(), &group, 0xc001), EOPNOTSUPP);
        SrdBlueprint reader({.srd = false}, device.pd.get(), station.send_cq.get(), station.receive_cq());
        reader.common.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ;
        EXPECT_EQ(refusal(ibv_create_qp_ex(reader.context, &reader.common)), EOPNOTSUPP);
    });
}

TEST(EfaCq, ChecksItsAttributes) {
    alone({}, [](Station& station) {
        const auto attempt = [&](std::array<std::uint64_t, 10> direct, std::uint32_t length, std::uint64_t fields = 0) {
            ibv_cq_init_attr_ex common{.cqe = 8, .wc_flags = fields};
            return refusal(efadv_create_cq(station.device.context.get(), &common,
                                           reinterpret_cast<efadv_cq_init_attr*>(direct.data()), length));
        };
        for (const std::uint32_t length : {16U, 56U, 80U}) EXPECT_EQ(attempt({}, length), 0);
        EXPECT_EQ(attempt({}, 15), EINVAL);
        EXPECT_EQ(attempt({1}, 16), EINVAL);
        EXPECT_EQ(attempt({0, 0, 0, 0, 0, 0, 0, 0, 0, 1}, 80), EINVAL);
        EXPECT_EQ(attempt({0, 1U << 20U}, 16), EOPNOTSUPP);
        EXPECT_EQ(attempt({}, 16, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP), EOPNOTSUPP);
    });
}

TEST(SrdCreation, TakesEveryLengthOfItsAttributes) {
    alone({}, [](Station& station) {
        for (const std::uint32_t length : {12U, 16U, 24U, 32U}) {
            EXPECT_EQ(refusal_after(station, [&](SrdBlueprint& it) { it.length = length; }), 0) << length;
        }
        EXPECT_EQ(refusal_after(station, [](SrdBlueprint& it) { it.length = 16, it.direct.wr_flags = ~0U; }), 0);
        EXPECT_EQ(refusal_after(station, [](SrdBlueprint& it) { it.length = 11; }), EINVAL);
        EXPECT_EQ(refusal_after(station, [](SrdBlueprint& it) { it.length = 32, it.direct.unknown = 1; }), EINVAL);
    });
}

TEST(SrdCreation, MistakesAreInvalid) {
    alone({}, [](Station& station) {
        const efadv_device_attr most = efa_limits(station.device);
        ibv_srq impossible{.context = station.device.context.get()};
        const std::vector<std::function<void(SrdBlueprint&)>> mistakes{
            [](SrdBlueprint& it) { it.common.qp_type = IBV_QPT_UD; },
            [](SrdBlueprint& it) { it.common.comp_mask &= ~IBV_QP_INIT_ATTR_PD; },
            [](SrdBlueprint& it) { it.common.send_cq = nullptr; },
            [](SrdBlueprint& it) { it.common.recv_cq = nullptr; },
            [&](SrdBlueprint& it) { it.common.srq = &impossible; },
            [](SrdBlueprint& it) { it.direct.comp_mask = 1; },
            [](SrdBlueprint& it) { it.direct.reserved = 1; },
            [&](SrdBlueprint& it) { it.common.cap.max_send_wr = most.max_sq_wr + 1; },
            [&](SrdBlueprint& it) { it.common.cap.max_recv_wr = most.max_rq_wr + 1; },
            [&](SrdBlueprint& it) { it.common.cap.max_send_sge = most.max_sq_sge + 1; },
            [&](SrdBlueprint& it) { it.common.cap.max_recv_sge = most.max_rq_sge + 1; },
            [](SrdBlueprint& it) { it.common.cap.max_inline_data = 1000; },
        };
        for (std::size_t i = 0; i < mistakes.size(); ++i) {
            EXPECT_EQ(refusal_after(station, mistakes[i]), EINVAL) << "mistake " << i;
        }
        const ibv_qp_cap deepest{most.max_sq_wr, most.max_rq_wr, most.max_sq_sge, 1, most.inline_buf_size};
        EXPECT_EQ(refusal_after(station, [&](SrdBlueprint& it) { it.common.cap = deepest; }), 0);
    });
}

TEST(SrdCreation, UnknownTypesFlagsAndOperationsAreUnsupported) {
    alone({}, [](Station& station) {
        EXPECT_EQ(refusal_after(station, [](SrdBlueprint& it) { it.direct.driver_qp_type = 1; }), EOPNOTSUPP);
        EXPECT_EQ(refusal_after(station, [](SrdBlueprint& it) { it.direct.flags = 1U << 15U; }), EOPNOTSUPP);
        EXPECT_EQ(refusal_after(station, [](SrdBlueprint& it) { it.direct.wr_flags = 1U << 20U; }), EOPNOTSUPP);
        for (const std::uint64_t operation :
             {IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, IBV_QP_EX_WITH_LOCAL_INV,
              IBV_QP_EX_WITH_BIND_MW, IBV_QP_EX_WITH_SEND_WITH_INV, IBV_QP_EX_WITH_TSO}) {
            EXPECT_EQ(refusal_after(station, [&](SrdBlueprint& it) { it.common.send_ops_flags |= operation; }),
                      EOPNOTSUPP);
        }
    });
}

TEST(SrdCreation, OlderCallMakesAQueuePairThatSends) {
    alone({}, [](Station& station) {
        ibv_qp_init_attr wanted{.send_cq = station.send_cq.get(),
                                .recv_cq = station.receive_cq(),
                                .cap = {100, 100, 1, 1, 0},
                                .qp_type = IBV_QPT_UD};
        ibv_pd* const pd = station.device.pd.get();
        EXPECT_EQ(refusal(efadv_create_driver_qp(pd, &wanted, EFADV_QP_DRIVER_TYPE_SRD)), EINVAL);
        wanted.qp_type = IBV_QPT_DRIVER;
        EXPECT_EQ(refusal(efadv_create_driver_qp(pd, &wanted, 1)), EOPNOTSUPP);
        station.qp = own(efadv_create_driver_qp(pd, &wanted, EFADV_QP_DRIVER_TYPE_SRD));
        EXPECT_EQ(wanted.cap.max_send_wr, 128U);
        EXPECT_EQ(wanted.cap.max_recv_wr, 128U);
        station.bring_up();
        station.receive(8, 8);
        fill(station.bytes(0, 8), 1);
        must(station.work(IBV_WR_SEND).to(station.ah.get(), station.qp->qp_num, test_qkey).post(station.qp.get()));
        station.sent();
        station.received();
        EXPECT_TRUE(holds(station.bytes(8, 8), 1));
    });
}

// libfabric keeps its queue pairs in a table of max_qp entries, rounded up, and their numbers in 16 bits.
TEST(SrdCreation, NumbersAreShortAndDistinctInLibfabricsTable) {
    const Part crowd = [](Channel& other) {
        const Device device;
        const Station first(device);
        const auto table = std::bit_ceil(static_cast<unsigned>(limits().max_qp));
        std::set<std::uint32_t> places{first.qp->qp_num % table};
        std::vector<Owned<ibv_qp>> made;
        for (int i = 1; i < std::min(limits().max_qp, 200); ++i) {
            const std::uint32_t number = made.emplace_back(own(blueprint(first).create()))->qp_num;
            EXPECT_LE(number, 0xffffU);
            EXPECT_TRUE(places.insert(number % table).second);
        }
        EXPECT_NE(other.exchange(first.qp->qp_num), first.qp->qp_num);
    };
    in_two_processes(crowd, crowd);
}

TEST(SrdStates, AreThoseOfUd) {
    in_a_process([] {
        const Device device;
        const Station station(device, {}, IBV_QPS_RESET);
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
            Transition right = transition_to(state, device, {.type = IBV_QPT_UD}, device.address(0));
            for (const int bit : {IBV_QP_PORT, IBV_QP_SQ_PSN, IBV_QP_ACCESS_FLAGS, IBV_QP_AV, IBV_QP_DEST_QPN,
                                  IBV_QP_PATH_MTU, IBV_QP_TIMEOUT, IBV_QP_RETRY_CNT, IBV_QP_MIN_RNR_TIMER}) {
                EXPECT_NE((Transition{right.attributes, right.mask ^ bit}.apply(station.qp.get())), 0) << bit;
            }
            if (state == IBV_QPS_INIT) {
                for (const int bit : {IBV_QP_QKEY, IBV_QP_PKEY_INDEX}) {
                    EXPECT_EQ((Transition{right.attributes, right.mask ^ bit}.apply(station.qp.get())), EINVAL);
                }
            }
            EXPECT_EQ(right.apply(station.qp.get()), 0);
            EXPECT_EQ(state_of(station.qp.get()), state);
        }
    });
}

TEST(SrdStates, OnlySrdTakesAnRnrRetryCountAndItsDefaultIsForEver) {
    in_a_process([] {
        const Device device;
        const auto retries_of = [&](const Plan& plan) {
            ibv_qp_attr attributes{};
            ibv_qp_init_attr description{};
            must(ibv_query_qp(Station(device, plan).qp.get(), &attributes, IBV_QP_RNR_RETRY, &description));
            return attributes.rnr_retry;
        };
        EXPECT_EQ(retries_of({}), 7);
        EXPECT_EQ(retries_of({.rnr_retries = 3}), 3);

        const Station datagrams(device, {.srd = false}, IBV_QPS_RTR);
        Transition step = transition_to(IBV_QPS_RTS, device, {.type = IBV_QPT_UD}, {});
        step.mask |= IBV_QP_RNR_RETRY;
        EXPECT_EQ(step.apply(datagrams.qp.get()), EINVAL);
    });
}

TEST(EfaAddresses, OneGidHasOneNumber) {
    alone({}, [](Station& station) {
        Address elsewhere = station.peer.address;
        elsewhere.gid.raw[15] ^= 0x02U;  // That of a third device.
        const std::uint16_t number = number_of(station.ah.get());
        EXPECT_NE(number, unknown_sender);
        EXPECT_EQ(number_of(address_handle(station.device, station.peer.address).get()), number);
        EXPECT_NE(number_of(address_handle(station.device, elsewhere).get()), number);
    });
}

enum Position : std::uint8_t { at_efa, at_mlx5, at_generic };

void with_every_profile(const std::function<void()>& part) {
    in_a_process([&] {
        must(setenv("ANYVERBS_NIC", "efa,mlx5,generic", 1));
        part();
    });
}

TEST(Profiles, EachRefusesTheCallsOfTheOthers) {
    with_every_profile([] {
        for (const Position position : {at_efa, at_mlx5, at_generic}) {
            SCOPED_TRACE(int{position});
            const Device device(position);
            ibv_context* const context = device.context.get();
            const auto cq = device.create_cq(8);
            ibv_cq_init_attr_ex cq_wanted{.cqe = 8};
            SrdBlueprint srd({}, device.pd.get(), cq.get(), cq.get());

            const int efa = position == at_efa ? 0 : EOPNOTSUPP;
            efadv_device_attr efa_found{};
            efadv_cq_init_attr efa_cq{};
            efadv_ah_attr ah_found{};
            newer::MrAttributes mr_found{};
            const Region region(device.pd.get(), 8, 0);
            EXPECT_EQ(efadv_query_device(context, &efa_found, sizeof efa_found), efa);
            EXPECT_EQ(refusal(efadv_create_cq(context, &cq_wanted, &efa_cq, sizeof efa_cq)), efa);
            EXPECT_EQ(refusal(SrdBlueprint(srd).create()), efa);
            EXPECT_EQ(efadv_query_ah(address_handle(device, device.address(0)).get(), &ah_found, sizeof ah_found), efa);
            EXPECT_EQ(newer::call("efadv_query_mr", "EFA_1.3", region.mr.get(), &mr_found, 16U), efa);

            const int mlx5 = position == at_mlx5 ? 0 : EOPNOTSUPP;
            mlx5dv_context mlx5_found{};
            mlx5dv_context_attr opening{};
            mlx5dv_cq ring{};
            mlx5dv_obj object{.cq = {cq.get(), &ring}};
            mlx5dv_qp_init_attr dci{.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr = {MLX5DV_DCTYPE_DCI}};
            srd.common.cap.max_recv_wr = srd.common.cap.max_recv_sge = 0;
            EXPECT_EQ(mlx5dv_is_supported(context->device), position == at_mlx5);
            EXPECT_EQ(mlx5dv_query_device(context, &mlx5_found), mlx5);
            EXPECT_EQ(refusal(mlx5dv_open_device(context->device, &opening)), mlx5);
            EXPECT_EQ(refusal(mlx5dv_create_cq(context, &cq_wanted, nullptr)), mlx5);
            EXPECT_EQ(refusal(mlx5dv_create_qp(context, &srd.common, &dci)), mlx5);
            EXPECT_EQ(mlx5dv_init_obj(&object, MLX5DV_OBJ_CQ), mlx5);
        }
    });
}

TEST(Profiles, AllCarryTrafficInOneProcess) {
    const Part part = [](Channel& other) {
        must(setenv("ANYVERBS_NIC", "efa,mlx5,generic", 1));
        const std::array<Device, 3> devices{Device(at_efa), Device(at_mlx5), Device(at_generic)};
        Station station(devices[at_efa]);
        station.learn(other.exchange(station.card()));
        std::deque<Endpoint> connected;
        for (const Position position : {at_mlx5, at_generic})
            connected.emplace_back(devices.at(position)).connect(other);

        const auto start = [](const auto& from, std::uint64_t seed) {
            from.receive(100, 100);
            fill(from.bytes(0, 100), seed);
            from.post(from.work(IBV_WR_SEND, 100));
        };
        const auto finish = [](const auto& at, std::uint64_t seed) {
            at.sent();
            at.received();
            EXPECT_TRUE(holds(at.bytes(100, 100), seed));
        };
        start(station, 2);
        for (std::size_t i = 0; i < 2; ++i) start(connected[i], i);
        finish(station, 2);
        for (std::size_t i = 0; i < 2; ++i) finish(connected[i], i);
        other.barrier();
    };
    in_two_processes(part, part);
}

}  // namespace
}  // namespace anyverbs::test
