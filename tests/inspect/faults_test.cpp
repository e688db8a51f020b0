// What a program sees of the faults of calls and of work requests.
#include <algorithm>
#include <anyverbs/base/error.hpp>
#include <anyverbs/fault.hpp>
#include <iostream>

#include "efa/station.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

using Rule = anyverbs::Fault;
using std::chrono::milliseconds;

// Which of so many calls fail, counted from 1.
std::vector<int> failures_among(int calls, const Device& device) {
    std::vector<int> failed;
    for (int call = 1; call <= calls; ++call) {
        if (refusal(ibv_alloc_pd(device.context.get())) != 0) failed.push_back(call);
    }
    return failed;
}

void send_numbers(const Endpoint& from, std::uint32_t count) {
    for (std::uint32_t i = 0; i < count; ++i) from.post(from.work(IBV_WR_SEND_WITH_IMM).immediate(i).id(i));
    for (std::uint32_t i = 0; i < count; ++i) EXPECT_EQ(from.sent().wr_id, i);
}

std::vector<std::uint32_t> receive_numbers(Side& side, std::uint32_t count) {
    for (int i = 0; i < 32; ++i) side.receive(64);
    side.barrier();
    std::vector<std::uint32_t> numbers;
    while (numbers.size() < count) numbers.push_back(be32toh(side.received().imm_data));
    side.barrier();
    EXPECT_TRUE(stays_empty(side.receive_cq.get()));
    return numbers;
}

// Sends 0 to 5 under the rule, and expects the peer to get these.
void expect_arrivals(const Options& options, const char* rule, const std::vector<std::uint32_t>& expected) {
    across(
        options,
        [&](Side& side) {
            side.barrier();
            const Rule fault(rule);
            send_numbers(side, 6);
            side.barrier();
        },
        [&](Side& side) { EXPECT_EQ(receive_numbers(side, expected.size()), expected) << rule; });
}

TEST(FailedCall, IsChosenByCount) {
    in_a_process([] {
        const Device device;
        const auto under = [&](const std::string& counts) {
            const Rule fault("fail=ENOMEM call=ibv_alloc_pd " + counts);
            return failures_among(8, device);
        };
        EXPECT_EQ(under("nth=3"), std::vector({3}));
        EXPECT_EQ(under("every=3"), std::vector({3, 6}));
        EXPECT_EQ(under("after=5"), std::vector({6, 7, 8}));
        EXPECT_EQ(under("after=1 every=2 times=2"), std::vector({3, 5}));
        EXPECT_EQ(under("from=1h"), std::vector<int>());
        EXPECT_EQ(under("until=1ns"), std::vector<int>());
        EXPECT_EQ(under("until=1h nth=1"), std::vector({1}));
    });
}

TEST(FailedCall, KeepsTheConventionOfItsCallAndDoesNothing) {
    in_a_process([] {
        const Loopback pair;
        Rule fault("fail=EIO call=*");
        EXPECT_EQ(refusal(ibv_reg_mr(pair.device.pd.get(), pair.a.memory.data(), 8, 0)), EIO);
        EXPECT_EQ(move_to(pair.a.qp.get(), IBV_QPS_ERR), EIO);
        ibv_gid gid{};
        EXPECT_EQ(ibv_query_gid(pair.device.context.get(), 1, 0, &gid), -1);
        EXPECT_EQ(errno, EIO);
        EXPECT_EQ(ibv_destroy_qp(pair.a.qp.get()), EIO);
        fault.lift();
        EXPECT_EQ(fault.fired(), 4U);
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
    });
}

TEST(FailedCall, IsChosenByDeviceAndQueuePair) {
    const Settings two{{"NIC", "generic,mlx5"}};
    in_a_process([] {
        const Loopback pair;
        const Device other(1);
        const Rule of_device("fail=EPERM call=alloc_pd device=MLX5_0");
        EXPECT_EQ(failures_among(1, pair.device).size(), 0U);
        EXPECT_EQ(failures_among(1, other).size(), 1U);
        const Rule by_order("fail=EBUSY call=ibv_modify_qp qp=2nd");
        EXPECT_EQ(move_to(pair.a.qp.get(), IBV_QPS_RTS), 0);
        EXPECT_EQ(move_to(pair.b.qp.get(), IBV_QPS_RTS), EBUSY);
        const Rule by_number(
            (std::ostringstream() << "fail=EAGAIN call=ibv_modify_qp qp=0x" << std::hex << pair.a.qp->qp_num).str());
        EXPECT_EQ(move_to(pair.a.qp.get(), IBV_QPS_RTS), EAGAIN);
    });
}

TEST(FailedCall, ShareRepeatsWithTheSeed) {
    const auto with = [](const char* seed) {
        const Settings settings{{"SEED", seed}, {"FAULT", "fail=ENOMEM call=ibv_alloc_pd share=25% after=1"}};
        return stderr_of([] {
            const std::vector<int> failed = failures_among(1000, Device());
            EXPECT_NEAR(failed.size(), 250, 60);
            for (const int call : failed) std::cerr << call << ' ';
        });
    };
    EXPECT_EQ(with("7"), with("7"));
    EXPECT_NE(with("7"), with("8"));
}

TEST(Rule, MistakeIsRefusedWithItsPlace) {
    in_a_process([] {
        try {
            const Rule fault("drop evry=2");
            ADD_FAILURE();
        } catch (const Error& error) {
            EXPECT_EQ(error.code().value(), EINVAL);
            EXPECT_TRUE(says(error.cause(), "Did you mean 'every'?\n    drop evry=2\n         ^^^^"));
        }
        EXPECT_THROW(Rule("kill device=mlx5_7"), Error);
        EXPECT_THROW(Rule("drop; kill"), Error);
    });
}

TEST(Status, FailsTheChosenRequestAndFlushesTheRest) {
    for (const char* nic : {"generic", "mlx5"}) {
        const Settings settings{{"NIC", nic}};
        across(
            {.builders = true},
            [](Side& side) {
                fill(side.bytes(0, 24), 1);
                side.run(side.work(IBV_WR_RDMA_WRITE));
                const Rule fault("status=RETRY_EXC_ERR op=write nth=2");
                side.post(side.work(IBV_WR_RDMA_WRITE, 8, 8));
                side.post(side.work(IBV_WR_RDMA_READ));
                side.post(side.work(IBV_WR_RDMA_WRITE, 8, 16).id(9));
                side.post(side.work(IBV_WR_RDMA_READ));
                side.sent();
                side.sent();
                EXPECT_EQ(side.sent(IBV_WC_RETRY_EXC_ERR).wr_id, 9U);
                side.sent(IBV_WC_WR_FLUSH_ERR);
                EXPECT_EQ(side.state(), IBV_QPS_ERR);
                side.barrier();
            },
            [](Side& side) {
                side.barrier();
                EXPECT_TRUE(holds(side.bytes(0, 16), 1));
                EXPECT_TRUE(untouched(side.bytes(16, 8)));
            });
    }
}

TEST(Status, OfAReceiveFailsItsSenderToo) {
    across(
        {},
        [](Side& side) {
            side.barrier();
            side.run(side.work(IBV_WR_SEND));
            side.run(side.work(IBV_WR_SEND), IBV_WC_REM_OP_ERR);
        },
        [](Side& side) {
            const Rule fault("status=IBV_WC_LOC_PROT_ERR op=recv nth=2");
            for (std::uint64_t id = 1; id <= 3; ++id) side.receive(8, 0, id);
            side.barrier();
            side.received();
            EXPECT_EQ(side.received(IBV_WC_LOC_PROT_ERR).wr_id, 2U);
            side.received(IBV_WC_WR_FLUSH_ERR);
        });
}

TEST(Status, OnSrdFailsOneRequestAlone) {
    const Settings efa{{"NIC", "efa"}};
    alone({}, [](Station& station) {
        const Rule fault("status=REM_ACCESS_ERR nth=1");
        EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_RDMA_WRITE)), Fault::bad_remote_memory));
        station.run(station.work(IBV_WR_RDMA_WRITE));
    });
}

TEST(Drop, LosesDatagramsAndUnreliableMessages) {
    expect_arrivals({.type = IBV_QPT_UD}, "drop every=3", {0, 1, 3, 4});
    expect_arrivals({.type = IBV_QPT_UC}, "drop every=3", {0, 1, 3, 4});
}

TEST(Drop, IsHiddenByRetriesUntilTheyRunOut) {
    expect_arrivals({.timeout = 10}, "drop every=2", {0, 1, 2, 3, 4, 5});
    in_a_process([] {
        const Loopback pair({.timeout = 10, .retries = 3});
        const Rule fault("drop");
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
        EXPECT_EQ(fault.fired(), 4U);
    });
}

TEST(Duplicate, ShowsOnlyOnUd) {
    expect_arrivals({.type = IBV_QPT_UD}, "duplicate nth=2", {0, 1, 1, 2, 3, 4, 5});
    expect_arrivals({}, "duplicate", {0, 1, 2, 3, 4, 5});
}

TEST(Reorder, LetsTheNextDatagramOvertakeAndLosesNone) {
    in_a_process([] {
        const Loopback pair({.type = IBV_QPT_UD});
        for (int i = 0; i < 3; ++i) pair.b.receive(64);
        const Rule fault("reorder");
        // One chain, so that no timer can come between the two.
        Work first = pair.a.work(IBV_WR_SEND, 1);
        Work second = pair.a.work(IBV_WR_SEND, 2);
        ibv_send_wr& chain = first.request();
        chain.next = &second.request();
        ibv_send_wr* refused = nullptr;
        must(ibv_post_send(pair.a.qp.get(), &chain, &refused));
        pair.a.post(pair.a.work(IBV_WR_SEND, 3));
        for (const std::uint32_t length : {2, 1, 3}) EXPECT_EQ(pair.b.received().byte_len, 40 + length);
    });
}

TEST(Srd, DeliversEachOnceThroughDropsAndReordering) {
    const Settings efa{{"NIC", "efa"}};
    for (const char* rule : {"drop every=3", "reorder nth=1"}) {
        alone({}, [&](Station& station) {
            std::vector<Work> batch;
            for (std::uint32_t i = 0; i < 16; ++i) {
                station.receive();
                batch.push_back(station.work(IBV_WR_SEND_WITH_IMM, 8, 64).immediate(i));
            }
            const Rule fault(rule);
            must(station.try_post(batch));
            std::vector<std::uint32_t> numbers;
            while (numbers.size() < batch.size()) numbers.push_back(station.received().imm_data);
            EXPECT_FALSE(std::ranges::is_sorted(numbers)) << rule;
            std::ranges::sort(numbers);
            for (std::uint32_t i = 0; i < 16; ++i) EXPECT_EQ(numbers[i], i) << rule;
        });
    }
}

TEST(Delay, HoldsRequestsInOrderEvenIfTheProgramNeverPolls) {
    across(
        {},
        [](Side& side) {
            const Rule fault("delay=30ms nth=1");
            fill(side.bytes(0, 16), 1);
            side.other.tell(Clock::now());
            side.post(side.work(IBV_WR_RDMA_WRITE));
            side.post(side.work(IBV_WR_RDMA_WRITE, 8, 8));
            side.barrier();
        },
        [](Side& side) {
            const auto start = side.other.hear<Clock::time_point>();
            wait_until([&] { return holds(side.bytes(8, 8), 1, 8); });
            EXPECT_GE(Clock::now() - start, milliseconds(30));
            EXPECT_TRUE(holds(side.bytes(0, 8), 1));
            side.barrier();
        });
}

TEST(Delay, EndsWhenItIsLifted) {
    in_a_process([] {
        const Loopback pair;
        Rule fault("delay=10min");
        pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE));
        EXPECT_TRUE(stays_empty(pair.a.send_cq.get()));
        fault.lift();
        pair.a.sent();
    });
}

TEST(Rule, CountsAnewInAChild) {
    in_a_process([] {
        const Device device;
        const Rule fault("fail=ENOMEM call=ibv_alloc_pd nth=2");
        EXPECT_EQ(failures_among(3, device), std::vector({2}));
        in_a_process([&] { EXPECT_EQ(failures_among(3, device), std::vector({2})); });
    });
}

TEST(Bandwidth, IsSharedByAllThatTheRuleSelects) {
    in_a_process([] {
        const Loopback pair;
        const Rule fault("bandwidth=80Mb/s");
        const auto start = Clock::now();
        for (int i = 0; i < 5; ++i) {
            for (const Endpoint* end : {&pair.a, &pair.b}) end->post(end->work(IBV_WR_RDMA_WRITE, 50'000));
        }
        for (int i = 0; i < 5; ++i) {
            for (const Endpoint* end : {&pair.a, &pair.b}) end->sent();
        }
        EXPECT_GE(Clock::now() - start, milliseconds(50));
    });
}

TEST(Memlock, CountsEachRegistrationInWholePages) {
    const Settings limited{{"MEMLOCK", std::to_string(4 * page_size())}};
    in_a_process([] {
        const Device device;
        const Mapping memory(64 * page_size());
        const auto result = [&](std::size_t offset, std::size_t length, unsigned access = 0) {
            return refusal(ibv_reg_mr(device.pd.get(), memory.data() + offset, length, access));
        };
        auto first = device.enrol(memory.bytes(0, 3 * page_size()));
        EXPECT_EQ(result(0, page_size()), 0);
        EXPECT_EQ(result(page_size() - 1, 2), ENOMEM);
        EXPECT_EQ(result(0, memory.size(), IBV_ACCESS_ON_DEMAND), 0);
        EXPECT_EQ(refusal(ibv_create_cq(device.context.get(), 4096, nullptr, nullptr, 0)), ENOMEM);
        EXPECT_NE(
            ibv_rereg_mr(first.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, memory.data(), 5 * page_size(), 0), 0);
        first.reset();
        EXPECT_EQ(result(0, 4 * page_size()), 0);
    });
}

}  // namespace
}  // namespace anyverbs::test
