// Rules of Linux and libibverbs that no specification states, and that hold for every device.
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// While it lives, the `handle` field of a struct is wrong.
class Damage {
public:
    explicit Damage(std::uint32_t& field) : field_(field) { field_ ^= bits; }
    Damage(const Damage&) = delete;
    Damage& operator=(const Damage&) = delete;
    ~Damage() { field_ ^= bits; }

private:
    static constexpr std::uint32_t bits = 0x7ead0000;
    std::uint32_t& field_;
};

int query(ibv_qp* qp, int mask, ibv_qp_attr& attributes) {
    ibv_qp_init_attr creation{};
    return ibv_query_qp(qp, &attributes, mask, &creation);
}

TEST(Kernel, FindsAnObjectByItsHandleField) {
    const Device device;
    const Endpoint end(device);
    ibv_qp_attr attributes{};
    {
        const Damage damage(end.qp->handle);
        EXPECT_EQ(query(end.qp.get(), IBV_QP_STATE, attributes), EINVAL);
        EXPECT_EQ(move_to(end.qp.get(), IBV_QPS_RESET), EINVAL);
        EXPECT_EQ(ibv_destroy_qp(end.qp.get()), ENOENT);
    }
    {
        const Damage damage(device.pd->handle);
        EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), end.memory.data(), 8, 0)), EINVAL);
    }
    const auto cq = device.create_cq(1);
    const Damage of_queue(cq->handle);
    const Damage of_region(end.memory.mr->handle);
    EXPECT_EQ(ibv_destroy_cq(cq.get()), ENOENT);
    EXPECT_EQ(ibv_dereg_mr(end.memory.mr.get()), ENOENT);
    auto description = describe_qp({}, device.pd.get(), cq.get(), cq.get());
    EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &description)), ENOENT);
}

TEST(Kernel, RegistersNoBytesOnlyInsideAPage) {
    const Device device;
    const Mapping page(page_size());
    EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), page.data() + 16, 0, full_access)), 0);
    EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), page.data(), 0, full_access)), EINVAL);
    EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), nullptr, SIZE_MAX, full_access)), EINVAL);
}

TEST(Kernel, PinsAFileOnADiskOnlyForReading) {
    const Device device;
    const Mapping file(page_size(), Memory::shared_file);
    struct statfs system {};
    must(fstatfs(file.file(), &system));
    if (system.f_type == TMPFS_MAGIC) GTEST_SKIP() << "the folder for temporary files is in memory";
    for (const unsigned access : {IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND})
        EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), file.data(), file.size(), access)), EFAULT) << access;
    EXPECT_EQ(refusal(ibv_reg_mr(device.pd.get(), file.data(), file.size(), IBV_ACCESS_REMOTE_READ)), 0);
}

TEST(Kernel, MakesARegionWritableOnlyByPinningItAgain) {
    const Device device;
    const Region region(device.pd.get(), page_size(), IBV_ACCESS_REMOTE_READ);
    EXPECT_EQ(ibv_rereg_mr(region.mr.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, nullptr, 8, 0),
              IBV_REREG_MR_ERR_INPUT);
    EXPECT_EQ(ibv_rereg_mr(region.mr.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, full_access),
              IBV_REREG_MR_ERR_CMD);
    EXPECT_EQ(errno, EACCES);
}

TEST(Kernel, RegionThatHasMovedIsKnownByItsNewKeyAlone) {
    const Loopback pair;
    const Remote before = pair.b.memory.remote();
    must(ibv_rereg_mr(pair.b.memory.mr.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, pair.b.memory.data(), 4096, 0));
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(pair.b.memory.remote()));
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(before), IBV_WC_REM_ACCESS_ERR);
}

TEST(Kernel, KeepsControlledQkeysForThePrivileged) {
    if (geteuid() == 0) GTEST_SKIP() << "root may have CAP_NET_RAW";
    const Device device;
    const Endpoint end(device, {.type = IBV_QPT_UD});
    Transition step = transition_to(IBV_QPS_INIT, device, end.options, {});
    step.attributes.qkey = 0xdeadbeef;
    EXPECT_EQ(step.apply(end.qp.get()), EPERM);
    EXPECT_EQ(end.state(), IBV_QPS_RESET);
}

TEST(Kernel, RefusesMasksWithUnknownBits) {
    const Loopback pair;
    ibv_qp_attr attributes{};
    EXPECT_EQ(query(pair.a.qp.get(), -1, attributes), EOPNOTSUPP);
    EXPECT_EQ(query(pair.a.qp.get(), IBV_QP_RATE_LIMIT, attributes), EOPNOTSUPP);
    EXPECT_EQ(ibv_modify_qp(pair.a.qp.get(), &attributes, 1 << 22), EOPNOTSUPP);
}

TEST(Kernel, ShowsAStateInTheStructOnlyOnceItIsAskedFor) {
    const Loopback pair;
    pair.a.run(pair.a.work(IBV_WR_SEND).from({{0, 8, 1}}), IBV_WC_LOC_PROT_ERR);
    ibv_qp_attr attributes{};
    must(query(pair.a.qp.get(), IBV_QP_CAP, attributes));
    EXPECT_EQ(pair.a.qp->state, IBV_QPS_RTS);
    must(query(pair.a.qp.get(), IBV_QP_STATE, attributes));
    EXPECT_EQ(pair.a.qp->state, IBV_QPS_ERR);
}

TEST(Kernel, RefusesQueuePairsThatCannotExist) {
    const Device device;
    const auto cq = device.create_cq(1);
    auto forgotten_type = describe_qp({}, device.pd.get(), cq.get(), cq.get());
    auto flagged = forgotten_type;
    forgotten_type.qp_type = {};
    flagged.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
    flagged.create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB;
    EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &forgotten_type)), EINVAL);
    EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &flagged)), EINVAL);
}

TEST(Kernel, DetachesOnlyTheGroupAndLidThatWereAttached) {
    const Device device;
    const Endpoint end(device, {.type = IBV_QPT_UD});
    const ibv_gid group{.raw = {0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7}};
    must(ibv_attach_mcast(end.qp.get(), &group, 0xc001));
    must(ibv_attach_mcast(end.qp.get(), &group, 0xc002));
    EXPECT_EQ(ibv_detach_mcast(end.qp.get(), &group, 0), EINVAL);
    EXPECT_EQ(ibv_detach_mcast(end.qp.get(), &group, 0xc001), 0);
    ASSERT_EQ(ibv_destroy_qp(end.qp.get()), EBUSY);
    EXPECT_EQ(ibv_detach_mcast(end.qp.get(), &group, 0xc002), 0);
}

TEST(Kernel, TellsAnEmptyGidFromOneOutsideTheTable) {
    const Device device;
    Endpoint end(device);
    end.connect(end.card(), IBV_QPS_INIT);
    Transition step = transition_to(IBV_QPS_RTR, device, end.options, end.card().address);
    step.attributes.ah_attr = device.route_to(end.card().address, true);
    step.attributes.ah_attr.grh.sgid_index = static_cast<std::uint8_t>(device.port.gid_tbl_len - 1);
    EXPECT_EQ(step.apply(end.qp.get()), ENODATA);
    __be16 pkey = 0;
    EXPECT_EQ(ibv_query_pkey(device.context.get(), port_number, device.port.pkey_tbl_len, &pkey), -1);
    EXPECT_EQ(errno, ENOENT);
}

TEST(Kernel, CountsAcknowledgementsInTheStruct) {
    const Loopback pair;
    must(ibv_req_notify_cq(pair.a.send_cq.get(), 0));
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
    EXPECT_EQ(next_notified(pair.a.channel.get())->comp_events_completed, 1U);
}

}  // namespace
}  // namespace anyverbs::test
