// Programs for the Python tests to look at. They run one at a time, and know what each does.
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "mlx5/devx.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr Options roomy{.bytes = mib};
constexpr std::size_t word_at = mib - 8;

// Pieces that end in the middle of a packet, as segments of the local link then do.
Pieces uneven(const Side& side, std::size_t length) {
    constexpr std::size_t first = 70'001;
    return {side.memory.piece(0, first), side.memory.piece(first, length - first)};
}

void request_of_each_kind(Side& side) {
    fill(side.bytes(), 1);
    side.barrier();
    side.run(side.work(IBV_WR_SEND, 0));
    side.run(side.work(IBV_WR_SEND_WITH_IMM, 5).immediate(0x01020304).flag(IBV_SEND_INLINE | IBV_SEND_SOLICITED));
    side.run(side.work(IBV_WR_SEND).from(uneven(side, 100'002)));
    side.run(side.work(IBV_WR_RDMA_WRITE).from(uneven(side, 150'003)));
    side.run(side.work(IBV_WR_RDMA_READ).from(uneven(side, 120'001)).to(side.peer.memory + mib / 2));
    side.run(side.work(IBV_WR_RDMA_READ, 7, mib / 2));
    side.run(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, word_at).operands(2));
    side.run(side.work(IBV_WR_ATOMIC_CMP_AND_SWP, 8, word_at).operands(42, 7));
}

void answer_each_kind(Side& side) {
    fill(side.bytes(mib / 2), 2);
    store_word(side.bytes(word_at), 40);
    for (int i = 0; i < 3; ++i) side.receive(mib / 2);
    side.barrier();
}

TEST(Scene, EachRequest) { across(roomy, request_of_each_kind, answer_each_kind); }

TEST(Scene, EachRequestOnSharedMemory) {
    across({.bytes = mib, .memory = Memory::memfd}, request_of_each_kind, answer_each_kind);
}

TEST(Scene, EachRequestRecordedByTheResponderAlone) {
    in_two_processes(
        [](Channel& other) {
            unsetenv("ANYVERBS_PCAP");
            connected(roomy, request_of_each_kind)(other);
        },
        connected(roomy, answer_each_kind));
}

TEST(Scene, NotReady) {
    across(
        {.rnr_retries = 2}, [](Side& side) { side.run(side.work(IBV_WR_SEND), IBV_WC_RNR_RETRY_EXC_ERR); },
        [](Side&) {});
}

TEST(Scene, Devx) {
    with_devx([](DevxSide& side) {
        fill(side.memory.bytes(0, 100), 1);
        side.run(side.qp.wqe(MLX5_OPCODE_RDMA_WRITE)
                     .remote(side.peer.memory + 1024)
                     .inline_data(side.memory.bytes(0, 12))
                     .pointer(side.memory.piece(12, 88)));
        side.run(side.qp.wqe(MLX5_OPCODE_ATOMIC_MASKED_CS)
                     .remote(side.peer.memory + 4)
                     .masked(4, {1, 2, 3, 4})
                     .pointer(side.memory.piece(512, 4)));
    });
}

TEST(Scene, WrongKey) {
    across(
        {},
        [](Side& side) {
            side.run(side.work(IBV_WR_RDMA_WRITE).to({0x1000, 0xbad}), IBV_WC_REM_ACCESS_ERR);
        },
        [](Side&) {});
}

void send_one(ibv_qp_type type, std::size_t length) {
    across(
        {.type = type},
        [&](Side& side) {
            fill(side.bytes(), 1);
            side.barrier();
            side.run(side.work(IBV_WR_SEND_WITH_IMM, length).immediate(9));
        },
        [](Side& side) {
            side.receive(side.memory.size());
            side.barrier();
            side.received();
        });
}

TEST(Scene, UnreliableConnection) { send_one(IBV_QPT_UC, 50'000); }
TEST(Scene, Datagram) { send_one(IBV_QPT_UD, 4096); }

// The messages count from zero, whoever sends them.
Role rally(std::uint64_t first) {
    return [first](Side& side) {
        side.receive(8, 8);
        side.barrier();
        for (std::uint64_t count = 0; count < 200; ++count) {
            if (count % 2 == first) {
                store_word(side.bytes(), count);
                side.run(side.work(IBV_WR_SEND));
            } else {
                side.received();
                side.receive(8, 8);
            }
        }
    };
}

TEST(Scene, PingPong) { across({}, rally(0), rally(1)); }

TEST(Scene, Killed) {
    const Loopback ends;
    for (int i = 0; i < 10; ++i) ends.a.run(ends.a.work(IBV_WR_RDMA_WRITE));
    raise(SIGKILL);
}

TEST(Scene, FileBecomesAFolder) {
    const char* path = std::getenv("ANYVERBS_PCAP");
    ASSERT_NE(path, nullptr);
    must(unlink(path));
    must(mkdir(path, 0700));
    const Loopback ends;
    ends.a.run(ends.a.work(IBV_WR_RDMA_WRITE));
}

void announce_number(std::uint32_t qp_number) {
    std::printf("ready %d %u\n", getpid(), qp_number);
    std::fflush(stdout);
}

bool input_has_ended(std::chrono::milliseconds wait) { return readable_within(wait, STDIN_FILENO); }

void announce(const Endpoint& end) { announce_number(end.qp->qp_num); }

void stand_still_as(std::uint32_t qp_number) {
    announce_number(qp_number);
    while (!input_has_ended(std::chrono::seconds(1))) {
    }
}

void stand_still(const Endpoint& end) { stand_still_as(end.qp->qp_num); }

// The sender polls one of three completions, and the receiver has two of five receives left.
TEST(Scene, DevxStill) {
    in_two_processes(
        [](Channel& other) {
            DevxSide side;
            side.connect(other);
            side.run(side.qp.wqe(MLX5_OPCODE_RDMA_WRITE).remote(side.peer.memory).pointer(side.memory.piece(0, 100)));
            for (int i = 0; i < 2; ++i) side.qp.sends.post(side.qp.wqe(MLX5_OPCODE_SEND));
            must(side.qp.created.query(0x50b).error);
            stand_still_as(side.qp.number());
        },
        [](Channel& other) {
            DevxSide side;
            side.connect(other);
            stand_still_as(side.qp.number());
        });
}

TEST(Scene, Still) {
    across(
        {},
        [](Side& side) {
            side.barrier();
            for (int i = 0; i < 3; ++i) side.post(side.work(IBV_WR_SEND, 100));
            side.sent();
            stand_still(side);
        },
        [](Side& side) {
            for (int i = 0; i < 5; ++i) side.receive(100);
            side.barrier();
            stand_still(side);
        });
}

TEST(Scene, SteadyWrites) {
    across(
        {},
        [](Side& side) {
            announce(side);
            while (!input_has_ended(std::chrono::milliseconds(1))) side.run(side.work(IBV_WR_RDMA_WRITE, 1000));
        },
        stand_still);
}

TEST(Scene, StillOnTwoHosts) {
    const auto on_host = [](const char* host) -> Part {
        return [host](Channel& other) {
            setenv("ANYVERBS_HOST", host, 1);
            connected({}, stand_still)(other);
        };
    };
    in_two_processes(on_host("0"), on_host("1"));
}

TEST(Scene, Failed) {
    const Loopback ends({.rnr_retries = 2});
    ends.a.run(ends.a.work(IBV_WR_SEND), IBV_WC_RNR_RETRY_EXC_ERR);
    stand_still(ends.a);
}

// The responder differs from the requester in one attribute.
void disagree(void (*change)(ibv_qp_attr&), std::size_t length, ibv_wc_status status) {
    const auto request = [=](Side& side) {
        side.connect(side.peer);
        side.barrier();
        side.run(side.work(IBV_WR_RDMA_WRITE, length), status);
    };
    const auto respond = [=](Side& side) {
        side.connect(side.peer, IBV_QPS_INIT);
        Transition ready = transition_to(IBV_QPS_RTR, side.device, side.options, side.peer.address);
        change(ready.attributes);
        must(ready.apply(side.qp.get()));
        side.barrier();
    };
    across_unconnected({.timeout = 15}, request, respond);
}

void shrink_mtu(ibv_qp_attr& attributes) { attributes.path_mtu = IBV_MTU_1024; }

TEST(Scene, SmallerMtu) { disagree(shrink_mtu, 10'000, IBV_WC_REM_INV_REQ_ERR); }
TEST(Scene, SmallerMtuOnePacket) { disagree(shrink_mtu, 1500, IBV_WC_REM_INV_REQ_ERR); }
TEST(Scene, EarlierPsn) {
    disagree([](ibv_qp_attr& attributes) { attributes.rq_psn = 0xffff00; }, 8, IBV_WC_RETRY_EXC_ERR);
}
TEST(Scene, LaterPsn) {
    disagree([](ibv_qp_attr& attributes) { attributes.rq_psn = 0x100; }, 8, IBV_WC_RETRY_EXC_ERR);
}

// One queue pair among thousands is busy.
TEST(Scene, Crowd) {
    const Loopback ends;
    const ibv_qp_init_attr_ex idle =
        describe_qp({.depth = 1}, ends.device.pd.get(), ends.b.send_cq.get(), ends.b.receive_cq.get());
    std::vector<Owned<ibv_qp>> crowd(3000);
    for (Owned<ibv_qp>& qp : crowd) qp = create_qp(ends.device.context.get(), idle);
    const Endpoint& busy = ends.a;
    announce(busy);
    while (!input_has_ended(std::chrono::milliseconds(1))) busy.run(busy.work(IBV_WR_RDMA_WRITE, 1000));
}

}  // namespace
}  // namespace anyverbs::test
