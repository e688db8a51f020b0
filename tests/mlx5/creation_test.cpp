// The device, and what it grants and refuses to make.
#include <array>
#include <cstring>
#include <set>

#include "cm/ids.hpp"
#include "mlx5/rings.hpp"

namespace anyverbs::test {
namespace {

constexpr std::array all_kinds{Kind::rc, Kind::uc, Kind::ud, Kind::dc};

struct Workshop {
    [[nodiscard]] Blueprint sender(const Wishes& wishes = {}) const {
        return describe_sender(wishes, device.pd.get(), cq.get(), cq.get());
    }
    [[nodiscard]] Blueprint target() const { return describe_target(device.pd.get(), cq.get(), srq.get()); }
    [[nodiscard]] ibv_context* context() const { return device.context.get(); }

    Device device;
    Owned<ibv_cq> cq = device.create_cq(16);
    Owned<ibv_srq> srq = create_srq(device.pd.get(), 16);
};

void in_a_workshop(const std::function<void(const Workshop&)>& play) {
    in_a_process([&] { play(Workshop()); });
}

int refusal_after(Blueprint plan, const std::function<void(Blueprint&)>& change) {
    change(plan);
    return refusal(plan.create());
}

// For calls whose result cannot be owned, because they never succeed.
int errno_of(const void* created) { return created == nullptr ? errno : 0; }

TEST(Mlx5Device, IsAConnectX) {
    in_a_workshop([](const Workshop& shop) {
        EXPECT_EQ(limits().vendor_id, 0x02c9U);
        EXPECT_STREQ(ibv_get_device_name(shop.context()->device), "mlx5_0");
        EXPECT_TRUE(mlx5dv_is_supported(shop.context()->device));

        mlx5dv_context_attr attributes{};
        const auto context = own(mlx5dv_open_device(shop.context()->device, &attributes));
        EXPECT_EQ(refusal(ibv_alloc_pd(context.get())), 0);
        attributes.comp_mask = 1;
        EXPECT_EQ(refusal(mlx5dv_open_device(shop.context()->device, &attributes)), EINVAL);
    });
}

// The struct has grown and the call takes no length.
TEST(Mlx5Device, QueryWritesOnlyWhatTheMaskAsksFor) {
    in_a_workshop([](const Workshop& shop) {
        std::array<mlx5dv_context, 2> room{};
        const Bytes bytes = bytes_at(room.data(), sizeof room);
        fill(bytes, 1);
        room[0].comp_mask = 0;
        must(mlx5dv_query_device(shop.context(), room.data()));
        EXPECT_EQ(room[0].comp_mask, 0U);
        EXPECT_NE(room[0].flags & MLX5DV_CONTEXT_FLAGS_CQE_V1, 0U);
        constexpr std::size_t optional = offsetof(mlx5dv_context, cqe_comp_caps);
        EXPECT_TRUE(holds(bytes.subspan(optional), 1, optional));

        constexpr std::uint64_t wanted = MLX5DV_CONTEXT_MASK_DCI_STREAMS | MLX5DV_CONTEXT_MASK_WR_MEMCPY_LENGTH;
        room[0].comp_mask = wanted | std::uint64_t{1} << 60U;
        must(mlx5dv_query_device(shop.context(), room.data()));
        EXPECT_EQ(room[0].comp_mask, wanted);
        EXPECT_TRUE(holds(bytes.subspan(sizeof room[0]), 1, sizeof room[0]));
    });
}

TEST(Mlx5Device, AdvertisesNoOffloadThatItLacks) {
    ONLY_ON_ANYVERBS();
    in_a_workshop([](const Workshop& shop) {
        mlx5dv_context found{.comp_mask = (MLX5DV_CONTEXT_MASK_CRYPTO_OFFLOAD << 1U) - 1};
        must(mlx5dv_query_device(shop.context(), &found));
        EXPECT_EQ(found.cqe_comp_caps.max_num, 0U);
        EXPECT_EQ(found.sig_caps.block_prot, 0U);
        EXPECT_EQ(found.crypto_caps.flags, 0U);
        EXPECT_EQ(found.tunnel_offloads_caps != 0, shop.device.ethernet());
        EXPECT_EQ(found.striding_rq_caps.supported_qpts != 0, shop.device.ethernet());
    });
}

TEST(Mlx5Device, RefusesItsOwnSteeringCryptoAndVfio) {
    ONLY_ON_ANYVERBS();
    in_a_workshop([](const Workshop& shop) {
        ibv_context* const context = shop.context();
        mlx5dv_flow_matcher_attr matcher{};
        EXPECT_EQ(errno_of(mlx5dv_create_flow_matcher(context, &matcher)), EOPNOTSUPP);
        EXPECT_EQ(errno_of(mlx5dv_dr_domain_create(context, MLX5DV_DR_DOMAIN_TYPE_NIC_RX)), EOPNOTSUPP);
        Blueprint raw = shop.sender({.kind = Kind::ud});
        raw.common.qp_type = IBV_QPT_RAW_PACKET;
        raw.common.comp_mask = IBV_QP_INIT_ATTR_PD;
        EXPECT_EQ(refusal(raw.create()), shop.device.ethernet() ? 0 : EOPNOTSUPP);

        mlx5dv_dek_init_attr secret{.pd = shop.device.pd.get()};
        EXPECT_EQ(errno_of(mlx5dv_dek_create(context, &secret)), EOPNOTSUPP);
        for (const std::uint32_t flag :
             {MLX5DV_MKEY_INIT_ATTR_FLAGS_CRYPTO, MLX5DV_MKEY_INIT_ATTR_FLAGS_BLOCK_SIGNATURE}) {
            mlx5dv_mkey_init_attr key{shop.device.pd.get(), MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | flag, 4};
            EXPECT_EQ(errno_of(mlx5dv_create_mkey(&key)), EOPNOTSUPP);
        }
        mlx5dv_vfio_context_attr vfio{.pci_name = "none"};
        EXPECT_EQ(errno_of(mlx5dv_get_vfio_device_list(&vfio)), EOPNOTSUPP);
    });
}

TEST(DirectCq, ChecksItsAttributes) {
    in_a_workshop([](const Workshop& shop) {
        const auto attempt = [&](mlx5dv_cq_init_attr direct) {
            ibv_cq_init_attr_ex common{.cqe = 8};
            return refusal(mlx5dv_create_cq(shop.context(), &common, &direct));
        };
        EXPECT_EQ(attempt({.flags = ~0U, .cqe_size = 96}), 0) << "fields count only with their mask bits";
        EXPECT_EQ(attempt({.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = 96}), EINVAL);
        EXPECT_EQ(attempt({.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_FLAGS, .flags = 1U << 20U}), EINVAL);
        EXPECT_EQ(attempt({.comp_mask = 1U << 20U}), EINVAL);
        if (on_anyverbs()) {
            EXPECT_EQ(attempt({MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE, MLX5DV_CQE_RES_FORMAT_HASH}), EOPNOTSUPP);
        }
    });
}

TEST(DirectQp, FieldsCountOnlyWithTheirMaskBits) {
    in_a_workshop([](const Workshop& shop) {
        Blueprint plan = shop.sender();
        fill(bytes_at(&plan.direct, sizeof plan.direct), 1);
        plan.direct.comp_mask = 0;
        EXPECT_EQ(refusal(plan.create()), 0);
        EXPECT_EQ(refusal(mlx5dv_create_qp(shop.context(), &plan.common, nullptr)), 0);
        plan.direct.comp_mask = 1U << 20U;
        EXPECT_EQ(refusal(plan.create()), EINVAL);
    });
}

TEST(DirectQp, DcNeedsTheDriverTypeAndTheReverse) {
    in_a_workshop([](const Workshop& shop) {
        const Blueprint initiator = shop.sender({.kind = Kind::dc});
        for (const Blueprint& plan : {initiator, shop.target()}) {
            EXPECT_EQ(refusal_after(plan, [](Blueprint&) {}), 0);
            EXPECT_EQ(refusal_after(plan, [](Blueprint& it) { it.common.qp_type = IBV_QPT_RC; }), EINVAL);
            EXPECT_EQ(refusal_after(plan, [](Blueprint& it) { it.direct.comp_mask = 0; }), EINVAL);
            for (const unsigned type : {0U, 3U}) {
                const auto retype = [&](Blueprint& it) { std::memcpy(&it.direct.dc_init_attr, &type, sizeof type); };
                EXPECT_EQ(refusal_after(plan, retype), EINVAL);
            }
        }
    });
}

TEST(DirectQp, TargetOnlyReceivesAndOnlyThroughASharedQueue) {
    in_a_workshop([](const Workshop& shop) {
        const auto builders = [](Blueprint& it) {
            it.common.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            it.common.send_ops_flags = IBV_QP_EX_WITH_SEND;
        };
        const auto direct_builders = [](Blueprint& it) {
            it.direct.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
            it.direct.send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE;
        };
        EXPECT_EQ(refusal_after(shop.target(), builders), EINVAL);
        EXPECT_EQ(refusal_after(shop.target(), direct_builders), EINVAL);
        EXPECT_EQ(refusal_after(shop.target(), [](Blueprint& it) { it.common.srq = nullptr; }), EINVAL);
    });
}

TEST(DirectQp, CreateFlags) {
    struct Row {
        std::uint32_t flags;
        std::array<int, 4> results;  // For each kind.
    };
    constexpr std::array never{EINVAL, EINVAL, EINVAL, EINVAL};
    const std::array rows{
        Row{MLX5DV_QP_CREATE_TUNNEL_OFFLOADS, never},
        Row{MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_UC, never},
        Row{MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_MC, never},
        Row{MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, {}},
        Row{MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE, {}},
        Row{MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE, never},
        Row{MLX5DV_QP_CREATE_PACKET_BASED_CREDIT_MODE, {0, EINVAL, EINVAL, EINVAL}},
        Row{1U << 20U, never},
    };
    in_a_workshop([&](const Workshop& shop) {
        for (const Row& row : rows) {
            for (std::size_t i = 0; i < all_kinds.size(); ++i) {
                EXPECT_EQ(refusal(shop.sender({.kind = all_kinds.at(i), .flags = row.flags}).create()),
                          row.results.at(i))
                    << "flags " << row.flags << " on " << testing::PrintToString(all_kinds.at(i));
            }
        }
        if (!on_anyverbs()) return;
        constexpr std::uint32_t out_of_order_placement = 128;  // Newer than rdma-core 44.
        EXPECT_EQ(refusal(shop.sender({.flags = MLX5DV_QP_CREATE_SIG_PIPELINING}).create()), EOPNOTSUPP);
        EXPECT_EQ(refusal(shop.sender({.flags = out_of_order_placement}).create()), EOPNOTSUPP);
    });
}

TEST(DirectQp, PacketBasedCreditsCarryLongMessages) {
    constexpr std::size_t length = 20'000;
    between(
        {.flags = MLX5DV_QP_CREATE_PACKET_BASED_CREDIT_MODE},
        [](Party& party) {
            mlx5dv_context found{};
            must(mlx5dv_query_device(party.device.context.get(), &found));
            EXPECT_NE(found.flags & MLX5DV_CONTEXT_FLAGS_PACKET_BASED_CREDIT_MODE, 0U);
            fill(party.bytes(0, length), 1);
            party.run(party.work(IBV_WR_SEND, length));
        },
        [](Party& party) {
            party.receive(length);
            party.received();
            EXPECT_TRUE(holds(party.bytes(0, length), 1));
        });
}

TEST(DirectQp, SendOperationFlags) {
    constexpr int no = EOPNOTSUPP;
    const std::array<std::pair<std::uint64_t, std::array<int, 4>>, 6> rows{{
        {MLX5DV_QP_EX_WITH_MR_INTERLEAVED, {0, no, no, no}},
        {MLX5DV_QP_EX_WITH_MR_LIST, {0, no, no, no}},
        {MLX5DV_QP_EX_WITH_MKEY_CONFIGURE, {0, no, no, no}},
        {MLX5DV_QP_EX_WITH_RAW_WQE, {0, 0, 0, 0}},
        {MLX5DV_QP_EX_WITH_MEMCPY, {0, no, no, 0}},
        {1U << 20U, {no, no, no, no}},
    }};
    in_a_workshop([&](const Workshop& shop) {
        for (const auto& [operation, results] : rows) {
            for (std::size_t i = 0; i < all_kinds.size(); ++i) {
                EXPECT_EQ(refusal(shop.sender({.kind = all_kinds.at(i), .operations = operation}).create()),
                          results.at(i))
                    << "operation " << operation << " on " << testing::PrintToString(all_kinds.at(i));
            }
        }
    });
}

// A request takes whole blocks, with room for the longest header of any operation that the queue pair has.
TEST(DirectQp, CapacitiesAreRoundedUpToWhatTheRingsHold) {
    in_a_workshop([](const Workshop& shop) {
        const auto check = [&](ibv_qp_type type, std::uint64_t operations, std::uint32_t inline_bytes,
                               std::array<std::uint32_t, 3> sends_blocks_inline) {
            ibv_qp_init_attr_ex wanted =
                describe_qp({.type = type}, shop.device.pd.get(), shop.cq.get(), shop.cq.get());
            wanted.cap = {10, 10, 1, 3, inline_bytes};
            wanted.send_ops_flags = operations;
            if (operations != 0) wanted.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            const auto qp = own(ibv_create_qp_ex(shop.context(), &wanted));
            const mlx5dv_qp view = view_of(qp.get());
            EXPECT_EQ((std::array{wanted.cap.max_send_wr, view.sq.wqe_cnt, wanted.cap.max_inline_data}),
                      sends_blocks_inline);
            EXPECT_EQ((std::array{wanted.cap.max_recv_wr, wanted.cap.max_recv_sge, view.rq.wqe_cnt, view.rq.stride}),
                      (std::array{16U, 4U, 16U, 64U}));
        };
        check(IBV_QPT_RC, 0, 0, {16, 64, 60});
        check(IBV_QPT_RC, 0, 100, {12, 64, 124});
        check(IBV_QPT_RC, IBV_QP_EX_WITH_SEND, 0, {16, 16, 44});
        check(IBV_QPT_UD, 0, 0, {16, 32, 60});
    });
}

TEST(DirectQp, StreamsAreLimited) {
    in_a_workshop([](const Workshop& shop) {
        mlx5dv_context found{.comp_mask = MLX5DV_CONTEXT_MASK_DCI_STREAMS};
        must(mlx5dv_query_device(shop.context(), &found));
        const auto attempt = [&](int more_concurrent, int more_errored) {
            const mlx5dv_dci_streams streams{
                static_cast<std::uint8_t>(found.dci_streams_caps.max_log_num_concurent + more_concurrent),
                static_cast<std::uint8_t>(found.dci_streams_caps.max_log_num_errored + more_errored)};
            return refusal(shop.sender({.kind = Kind::dc, .streams = streams}).create());
        };
        EXPECT_EQ(attempt(0, 0), 0);
        EXPECT_EQ(attempt(1, 0), EINVAL);
        EXPECT_EQ(attempt(0, 1), EINVAL);
    });
}

TEST(ReservedNumbers, BelongToNoQueuePairAndAreReturnedOnce) {
    in_a_workshop([](const Workshop& shop) {
        std::array<std::uint32_t, 100> reserved{};
        std::set<std::uint32_t> seen;
        std::vector<Owned<ibv_qp>> made;
        for (std::uint32_t& number : reserved) {
            must(mlx5dv_reserved_qpn_alloc(shop.context(), &number));
            EXPECT_LT(number, 1U << 24U);
            EXPECT_TRUE(seen.insert(number).second);
            EXPECT_TRUE(seen.insert(made.emplace_back(own(shop.sender().create()))->qp_num).second);
        }
        EXPECT_EQ(mlx5dv_reserved_qpn_dealloc(shop.context(), made[0]->qp_num), EINVAL);
        for (const std::uint32_t number : reserved) EXPECT_EQ(mlx5dv_reserved_qpn_dealloc(shop.context(), number), 0);
        EXPECT_EQ(mlx5dv_reserved_qpn_dealloc(shop.context(), reserved[0]), EINVAL);
    });
}

TEST(ReservedNumbers, DifferBetweenProcesses) {
    const Part reserve = [](Channel& other) {
        const Device device;
        std::uint32_t number = 0;
        must(mlx5dv_reserved_qpn_alloc(device.context.get(), &number));
        EXPECT_NE(other.exchange(number), number);
        must(mlx5dv_reserved_qpn_dealloc(device.context.get(), number));
    };
    in_two_processes(reserve, reserve);
}

// Each returns the errno of making an object in the lender's domain, and destroys the object.
std::array<std::function<int()>, 3> makers(const Workshop& shop, const Lender& lender) {
    return {
        [&] { return refusal(describe_sender({}, lender.pd(), shop.cq.get(), shop.cq.get()).create()); },
        [&] {
            ibv_srq_init_attr description{.attr = {.max_wr = 8, .max_sge = 1}};
            return refusal(ibv_create_srq(lender.pd(), &description));
        },
        [&] {
            ibv_cq_init_attr_ex description{
                .cqe = 8, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = lender.pd()};
            return refusal(ibv_create_cq_ex(shop.context(), &description));
        },
    };
}

TEST(ParentDomain, LoansAreRepaidAlsoWhenCreationFailsHalfway) {
    in_a_workshop([](const Workshop& shop) {
        Lender lender(shop.device);
        for (const auto& make : makers(shop, lender)) {
            for (const int failing : {-1, 0, 1}) {
                lender.requests = 0;
                lender.failing_request = failing;
                errno = ENOMEM;  // An allocator that fails sets it.
                EXPECT_EQ(make() == 0, failing == -1);
                EXPECT_EQ(lender.requests, failing == 0 ? 1 : 2) << "a ring and a record";
                EXPECT_EQ(lender.loans().size(), 0U);
            }
        }
    });
}

TEST(ParentDomain, DecliningFallsBackAndFreesNothing) {
    in_a_workshop([](const Workshop& shop) {
        Lender lender(shop.device);
        lender.declines = true;
        for (const auto& make : makers(shop, lender)) EXPECT_EQ(make(), 0);
        EXPECT_EQ(lender.requests, 6);
    });
}

TEST(ParentDomain, HoldsTheRingsAndRecords) {
    in_a_process([] {
        const Device device;
        const Lender lender(device);
        const auto outside = device.create_cq(8);
        EXPECT_EQ(lender.requests, 0) << "only a CQ made with the parent domain uses it";

        for (const bool shared : {false, true}) {
            const Party party(device, {.options = {.shared_receives = shared}}, &lender);
            const Rings rings(party);
            const mlx5dv_qp& qp = rings.sends.view;
            const mlx5dv_cq& cq = rings.sent.view;
            EXPECT_TRUE(lender.lent(qp.sq.buf, qp.sq.wqe_cnt * block_size, MLX5DV_RES_TYPE_QP));
            EXPECT_TRUE(lender.lent(cq.buf, cq.cqe_cnt * cq.cqe_size, MLX5DV_RES_TYPE_CQ));
            EXPECT_TRUE(lender.lent(rings.receives.start, party.options.depth * rings.receives.stride,
                                    shared ? MLX5DV_RES_TYPE_SRQ : MLX5DV_RES_TYPE_QP));
            for (const __be32* const record : {qp.dbrec, cq.dbrec, rings.receives.record}) {
                EXPECT_TRUE(lender.lent(record, 8, MLX5DV_RES_TYPE_DBR));
            }
            for (const Lender::Loan& loan : lender.loans()) {
                if (loan.type != MLX5DV_RES_TYPE_DBR) continue;
                EXPECT_EQ(loan.size, 8U);
                EXPECT_EQ(loan.alignment, 8U);
            }
        }
    });
}

}  // namespace
}  // namespace anyverbs::test
