// Memory windows, and the invalidation of keys.
#include <functional>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr Options bindable{
    .memory = Memory::dev_shm,
    .mr_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND,
    .more_builders = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV,
};

bool has_type_2() { return offers(IBV_DEVICE_MEM_WINDOW_TYPE_2A) || offers(IBV_DEVICE_MEM_WINDOW_TYPE_2B); }

struct Window {
    Window(const Endpoint& on, ibv_mw_type type)
        : end(on), mw(own(ibv_alloc_mw(on.device.pd.get(), type))), key(mw->rkey) {}

    // Returns what the posting call does.
    int try_bind(std::size_t offset, std::size_t length, unsigned rights = IBV_ACCESS_REMOTE_WRITE) {
        const ibv_mw_bind_info range{end.memory.mr.get(), end.memory.remote().address + offset, length, rights};
        start = (rights & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : range.addr;
        if (mw->type == IBV_MW_TYPE_2) {
            key = ibv_inc_rkey(key);
            const int result = end.try_post(Work(IBV_WR_BIND_MW, {}).binding(mw.get(), key, range));
            mw->rkey = key;  // For this type the program keeps the field up to date.
            return result;
        }
        ibv_mw_bind request{.send_flags = IBV_SEND_SIGNALED, .bind_info = range};
        const int result = ibv_bind_mw(end.qp.get(), mw.get(), &request);
        key = mw->rkey;
        return result;
    }
    Remote bind(std::size_t offset, std::size_t length, unsigned rights = IBV_ACCESS_REMOTE_WRITE) {
        must(try_bind(offset, length, rights));
        EXPECT_EQ(end.sent().opcode, IBV_WC_BIND_MW);
        return {start, key};
    }
    void invalidate() const {
        EXPECT_EQ(end.run(Work(IBV_WR_LOCAL_INV, {}).invalidating(key)).opcode, IBV_WC_LOCAL_INV);
    }

    const Endpoint& end;
    Owned<ibv_mw> mw;
    std::uint32_t key;
    std::uint64_t start = 0;
};

// A write through a window of 100 bytes works. Then the owner does something and names a place, and 100 bytes of
// `opcode` there end with `status`.
void after_a_good_write(ibv_mw_type type, const std::function<Remote(Window&, Remote)>& change, ibv_wc_status status,
                        ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE) {
    for (const bool builders : {false, true}) {
        Options options = bindable;
        options.builders = builders;
        across(
            options,
            [&](Side& side) {
                fill(side.bytes(0, 100), 1);
                side.run(side.work(IBV_WR_RDMA_WRITE, 100).to(side.other.hear<Remote>()));
                side.barrier();
                side.run(side.work(opcode, 100).to(side.other.hear<Remote>()), status);
                side.barrier();
            },
            [&](Side& side) {
                Window window(side, type);
                const Remote first = window.bind(1000, 100);
                side.other.tell(first);
                side.barrier();
                EXPECT_TRUE(holds(side.bytes(1000, 100), 1));
                clear(side.bytes(1000, 100));
                side.other.tell(change(window, first));
                side.barrier();
                EXPECT_TRUE(status == IBV_WC_SUCCESS ? holds(side.bytes(5000, 100), 1) : untouched(side.bytes()));
            });
    }
}

class Windows : public testing::TestWithParam<ibv_mw_type> {
protected:
    void SetUp() override { SKIP_UNLESS(GetParam() == IBV_MW_TYPE_1 ? offers(IBV_DEVICE_MEM_WINDOW) : has_type_2()); }

    static Remote move(Window& window) {
        if (GetParam() == IBV_MW_TYPE_2) {
            window.invalidate();
        }
        return window.bind(5000, 100);
    }
    // Either the call or the completion may report it.
    static void expect_bind_error(const Options& options, std::size_t offset) {
        const Loopback pair(options);
        Window window(pair.b, GetParam());
        if (window.try_bind(offset, 100) == 0) {
            pair.b.sent(IBV_WC_MW_BIND_ERR);
            EXPECT_EQ(pair.b.state(), IBV_QPS_ERR);
        }
    }
};

TEST_P(Windows, HaveBounds) {
    after_a_good_write(
        GetParam(), [](Window&, Remote at) { return at + 1; }, IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, HaveRights) {
    after_a_good_write(
        GetParam(), [](Window&, Remote at) { return at; }, IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_READ);
}

TEST_P(Windows, CanMove) {
    after_a_good_write(
        GetParam(), [](Window& window, Remote) { return move(window); }, IBV_WC_SUCCESS);
}

TEST_P(Windows, MovingRevokesTheOldKey) {
    const auto old_key = [](Window& window, Remote at) { return Remote{move(window).address, at.key}; };
    after_a_good_write(GetParam(), old_key, IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, UnbindingRevokesTheKey) {
    const auto unbind = [](Window& window, Remote at) {
        if (GetParam() == IBV_MW_TYPE_2) {
            window.invalidate();
        } else {
            window.bind(0, 0);
        }
        return at;
    };
    after_a_good_write(GetParam(), unbind, IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, FreeingRevokesTheKey) {
    const auto free = [](Window& window, Remote at) {
        window.mw.reset();
        return at;
    };
    after_a_good_write(GetParam(), free, IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, MustLieInARegionThatAllowsThem) {
    expect_bind_error(bindable, bindable.bytes - 99);
    expect_bind_error({.mr_access = full_access}, 0);
    expect_bind_error({.mr_access = IBV_ACCESS_MW_BIND}, 0);  // Remote writes need local write.
}

TEST_P(Windows, OnlyType1ServesOtherQueuePairs) {
    const Loopback pair(bindable);
    Endpoint c(pair.device);
    Endpoint d(pair.device);
    c.connect(d.card());
    d.connect(c.card());
    Window window(pair.b, GetParam());
    c.run(c.work(IBV_WR_RDMA_WRITE).to(window.bind(0, 8)),
          GetParam() == IBV_MW_TYPE_1 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, KeysAreNotLocalKeys) {
    const Loopback pair(bindable);
    Window window(pair.a, GetParam());
    const Remote at = window.bind(0, 8, IBV_ACCESS_REMOTE_READ);
    pair.b.receive();
    pair.a.run(Work(IBV_WR_SEND, {{at.address, 8, at.key}}), IBV_WC_LOC_PROT_ERR);
}

TEST_P(Windows, NeverOutliveTheirRegion) {
    Loopback pair(bindable);
    Window window(pair.b, GetParam());
    const Remote at = window.bind(0, 8);
    ibv_mr* const mr = pair.b.memory.mr.release();
    const bool gone = ibv_dereg_mr(mr) == 0;  // The specification allows both.
    pair.b.memory.mr.reset(gone ? nullptr : mr);
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(at), gone ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
}

INSTANTIATE_TEST_SUITE_P(Both, Windows, testing::Values(IBV_MW_TYPE_1, IBV_MW_TYPE_2),
                         [](const auto& type) { return type.param == IBV_MW_TYPE_1 ? "Type1" : "Type2"; });

TEST(Type2Windows, CanBeZeroBased) {
    SKIP_UNLESS(has_type_2());
    const auto rebind = [](Window& window, Remote) {
        window.invalidate();
        return window.bind(4000, 2000, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED) + 1000;
    };
    after_a_good_write(IBV_MW_TYPE_2, rebind, IBV_WC_SUCCESS);
}

TEST(Type2Windows, CannotBeBoundTwice) {
    SKIP_UNLESS(has_type_2());
    const Loopback pair(bindable);
    Window window(pair.b, IBV_MW_TYPE_2);
    window.bind(0, 8);
    must(window.try_bind(8, 8));
    pair.b.sent(IBV_WC_MW_BIND_ERR);
}

TEST(Invalidation, BySendIsReportedAndRevokesTheKey) {
    SKIP_UNLESS(has_type_2());
    for (const bool builders : {false, true}) {
        Options options = bindable;
        options.builders = builders;
        across(
            options,
            [](Side& side) {
                const auto at = side.other.hear<Remote>();
                side.run(side.work(IBV_WR_RDMA_WRITE).to(at));
                EXPECT_EQ(side.run(side.work(IBV_WR_SEND_WITH_INV).invalidating(at.key)).opcode, IBV_WC_SEND);
                side.barrier();
                side.run(side.work(IBV_WR_RDMA_WRITE).to(at), IBV_WC_REM_ACCESS_ERR);
                side.barrier();
            },
            [](Side& side) {
                Window window(side, IBV_MW_TYPE_2);
                side.receive();
                side.other.tell(window.bind(100, 8));
                const ibv_wc got = side.received();
                EXPECT_EQ(got.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
                EXPECT_EQ(got.invalidated_rkey, window.key);
                side.barrier();
                side.barrier();
            });
    }
}

TEST(Invalidation, OfAnOrdinaryRegionFails) {
    SKIP_UNLESS(has_type_2());
    for (const ibv_wr_opcode opcode : {IBV_WR_LOCAL_INV, IBV_WR_SEND_WITH_INV}) {
        const Loopback pair;
        pair.b.receive();
        pair.a.post(Work(opcode, {}).invalidating(pair.b.memory.mr->rkey));
        EXPECT_NE(next(pair.a.send_cq.get()).status, IBV_WC_SUCCESS) << opcode;
    }
}

TEST(BoundWindow, CannotBeInvalidatedOverAnotherConnection) {
    SKIP_UNLESS(has_type_2());
    in_a_process([] {
        const Loopback owners(bindable);
        Window window(owners.b, IBV_MW_TYPE_2);
        const Remote range = window.bind(0, kib);
        Endpoint stranger(owners.device, bindable);
        stranger.connect(stranger.card());
        stranger.receive();
        stranger.post(stranger.work(IBV_WR_SEND_WITH_INV).invalidating(range.key));
        EXPECT_NE(next(stranger.send_cq.get()).status, IBV_WC_SUCCESS);
        owners.a.run(owners.a.work(IBV_WR_RDMA_WRITE).to(range));
    });
}

}  // namespace
}  // namespace anyverbs::test
