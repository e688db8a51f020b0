// Checked traffic over a network that loses packets or is cut, and among processes that share an address.
#include <arpa/inet.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "support/endpoint.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

using std::chrono::milliseconds;

std::string setting(const char* name) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    if (value == nullptr) give_up(std::string(name) + " is not set; tests/interop/roce runs these tests");
    return value;
}

std::uint8_t small_setting(const char* name) { return static_cast<std::uint8_t>(std::stoi(setting(name))); }

void run_command_in(const char* name) { administer(setting(name)); }

// Rounds of reads, writes, sends and atomics, with fresh data in each. A lost, doubled or misplaced one shows.
class Stream {
public:
    static constexpr std::size_t lanes = 4;
    static constexpr std::size_t length = mib - 3;  // The last packet is short, and padded.
    static constexpr std::size_t bytes_per_round = 3 * lanes * length;

    static Options options() { return {.bytes = word(lanes), .timeout = small_setting("TEST_QP_TIMEOUT")}; }

    // `halfway` runs with half of the round's work posted, and `posted` with all of it.
    static void request(
        Side& side, std::uint64_t round, const std::function<void()>& halfway = [] {},
        const std::function<void()>& posted = [] {}) {
        for (std::size_t lane = 0; lane < lanes; ++lane) {
            fill(side.bytes(place(lane, written), length), seed(round, lane, written));
            fill(side.bytes(place(lane, sent), length), seed(round, lane, sent));
        }
        side.barrier();
        for (std::size_t lane = 0; lane < lanes; ++lane) {
            if (lane == lanes / 2) halfway();
            const auto ticket = static_cast<std::uint32_t>(round * lanes + lane);
            side.post(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, word(lane)).to(side.peer.memory + word(0)).operands(1));
            side.post(side.work(IBV_WR_RDMA_READ, length, place(lane, read)));
            side.post(side.work(IBV_WR_RDMA_WRITE, length, place(lane, written)));
            side.post(side.work(IBV_WR_SEND_WITH_IMM, length, place(lane, sent)).immediate(ticket));
        }
        posted();
        for (std::size_t lane = 0; lane < lanes; ++lane) {
            for (const auto opcode : {IBV_WC_FETCH_ADD, IBV_WC_RDMA_READ, IBV_WC_RDMA_WRITE, IBV_WC_SEND}) {
                ASSERT_EQ(side.sent().opcode, opcode);
            }
            ASSERT_EQ(load_word(side.bytes(word(lane))), round * lanes + lane);
            ASSERT_TRUE(holds(side.bytes(place(lane, read), length), seed(round, lane, read)));
        }
        side.barrier();
    }

    static void respond(Side& side, std::uint64_t round) {
        for (std::size_t lane = 0; lane < lanes; ++lane) {
            fill(side.bytes(place(lane, read), length), seed(round, lane, read));
            side.receive(length, place(lane, sent));
        }
        side.barrier();
        for (std::size_t lane = 0; lane < lanes; ++lane) {
            const ibv_wc got = side.received();
            ASSERT_EQ(ntohl(got.imm_data), round * lanes + lane);
            ASSERT_EQ(got.byte_len, length);
            ASSERT_TRUE(holds(side.bytes(place(lane, written), length), seed(round, lane, written)));
            ASSERT_TRUE(holds(side.bytes(place(lane, sent), length), seed(round, lane, sent)));
        }
        side.barrier();
        ASSERT_EQ(load_word(side.bytes(word(0))), (round + 1) * lanes);
    }

    static Role responder(std::uint64_t rounds) {
        return [=](Side& side) {
            for (std::uint64_t round = 0; round < rounds && !testing::Test::HasFailure(); ++round) respond(side, round);
            side.receive();
            EXPECT_TRUE(stays_empty(side.receive_cq.get()));
        };
    }

private:
    enum Use : std::uint8_t { read, written, sent, uses };
    static std::size_t place(std::size_t lane, Use use) { return (lane * uses + use) * mib; }
    static std::size_t word(std::size_t lane) { return lanes * uses * mib + 8 * lane; }
    static std::uint64_t seed(std::uint64_t round, std::size_t lane, Use use) {
        return (round * lanes + lane) * uses + use;
    }
};

TEST(Traffic, ArrivesIntact) {
    const std::uint64_t rounds = (std::stoull(setting("TEST_BYTES")) - 1) / Stream::bytes_per_round + 1;
    const auto requester = [&](Side& side) {
        for (std::uint64_t round = 0; round < rounds && !HasFailure(); ++round) {
            Stream::request(side, round);
        }
    };
    // Each step has a time limit, but the whole has none: no alarm, and no waiting for a child that is still at work.
    alarm(0);
    Child responder(connected(Stream::options(), Stream::responder(rounds)));
    connected(Stream::options(), requester)(responder.channel());
}

TEST(Partition, ShortOneHeals) {
    const auto requester = [](Side& side) {
        const auto heal = [] {
            std::this_thread::sleep_for(milliseconds(300));
            run_command_in("TEST_HEAL");
        };
        Stream::request(
            side, 0, [] { run_command_in("TEST_CUT"); }, heal);
        Stream::request(side, 1);
    };
    across(Stream::options(), requester, Stream::responder(2));
}

TEST(Partition, LongOneExceedsTheRetries) {
    const auto requester = [](Side& side) {
        side.run(side.work(IBV_WR_RDMA_WRITE));
        run_command_in("TEST_CUT");
        const auto start = Clock::now();
        side.post(side.work(IBV_WR_RDMA_WRITE).id(1));
        side.post(side.work(IBV_WR_RDMA_READ).id(2));
        EXPECT_EQ(side.sent(IBV_WC_RETRY_EXC_ERR).wr_id, 1U);
        std::cout << "gave up after " << std::chrono::duration<double>(Clock::now() - start).count() << " s\n";
        EXPECT_EQ(side.sent(IBV_WC_WR_FLUSH_ERR).wr_id, 2U);
        EXPECT_EQ(side.state(), IBV_QPS_ERR);
    };
    across({.timeout = small_setting("TEST_QP_TIMEOUT"), .retries = small_setting("TEST_QP_RETRIES")}, requester,
           [](Side&) {});
}

// The kernel keeps their packets for seconds, while it asks for their addresses.
TEST(Partition, HostsThatAreNotThereHoldUpNoOther) {
    const auto requester = [](Side& side) {
        for (std::uint8_t host = 100; host < 200; ++host) {
            Card absent = side.peer;
            absent.address.gid.raw[15] = host;
            Endpoint sender(side.device, {.type = IBV_QPT_UC, .bytes = 256 * kib});
            {
                const FormerNeighbour known(absent.address.gid);
                sender.connect(absent);
            }
            sender.run(sender.work(IBV_WR_RDMA_WRITE, 256 * kib));
        }
        side.run(side.work(IBV_WR_RDMA_WRITE));
    };
    across({.timeout = 15}, requester, [](Side&) {});
}

// The hosts must not allow each other.
TEST(Stranger, GetsNoAnswerAndTouchesNothing) {
    across(
        {.timeout = 14, .retries = 1},
        [](Side& side) {
            fill(side.bytes(0, 8), 1);
            side.run(side.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
            side.barrier();
        },
        [](Side& side) {
            side.barrier();
            EXPECT_TRUE(untouched(side.bytes()));
        });
}

constexpr std::size_t echo_length = std::size_t{10} * kib;

void echo(Channel& parent) {
    parent.hear<char>();
    const Device device;
    Endpoint end(device);
    end.connect(parent);
    end.receive(echo_length);
    while (parent.hear<bool>()) {
        end.received();
        end.receive(echo_length);
        end.run(end.work(IBV_WR_SEND, echo_length));
    }
}

// A process on the other host. It leaves the NIC alone until it is admitted, so all can be forked at the start.
struct Member {
    void admit() {
        process.channel().tell('.');
        end = std::make_unique<Endpoint>(device.emplace());
        end->connect(process.channel());
    }
    void expect_echo(std::uint64_t seed) {
        process.channel().tell(true);
        fill(end->bytes(0, echo_length), seed);
        end->receive(echo_length, echo_length);
        end->run(end->work(IBV_WR_SEND, echo_length));
        end->received();
        EXPECT_TRUE(holds(end->bytes(echo_length, echo_length), seed));
    }
    void leave() {
        process.channel().tell(false);
        process.join();
        end.reset();
    }
    void die() {
        process.kill();
        end.reset();
    }
    Child process{echo};
    std::optional<Device> device;
    std::unique_ptr<Endpoint> end;
};

void expect_echoes(std::span<Member> members) {
    static std::uint64_t seed = 0;
    for (Member& member : members) {
        if (member.end) member.expect_echo(++seed);
    }
}

void dismiss(std::span<Member> members) {
    for (Member& member : members) {
        if (member.end) member.leave();
    }
}

TEST(SharedAddress, OutlivesAnyOfItsProcesses) {
    std::array<Member, 12> members;
    std::size_t admitted = 0;
    while (admitted < 6) members.at(admitted++).admit();
    expect_echoes(members);
    // The first, the newest, some between, and at last all who were there at the start.
    for (const std::size_t victim : {0U, 6U, 3U, 5U, 1U, 2U}) {
        if (victim == 5) {
            members.at(victim).leave();
        } else {
            members.at(victim).die();
        }
        expect_echoes(members);
        members.at(admitted++).admit();
        expect_echoes(members);
    }
    members.at(4).die();
    expect_echoes(members);
    dismiss(members);
}

TEST(SharedAddress, IsNotHeldUpByAStoppedProcess) {
    std::array<Member, 3> members;
    members[0].admit();
    members[1].admit();
    members[0].process.stop();
    expect_echoes(std::span(members).subspan(1));
    members[0].process.resume();
    members[2].admit();
    expect_echoes(members);
    dismiss(members);
}

TEST(SharedAddress, TakesItsLimitOfProcessesAndRefusesOneMore) {
    constexpr std::size_t limit = 127;
    Child surplus([](Channel& parent) {
        parent.hear<char>();
        const Device device;
        const auto cq = device.create_cq(1);
        ibv_qp_init_attr_ex description = describe_qp({}, device.pd.get(), cq.get(), cq.get());
        EXPECT_NE(refusal(ibv_create_qp_ex(device.context.get(), &description)), 0);
    });
    Member successor;
    std::array<Member, limit> members;
    for (Member& member : members) member.admit();
    surplus.channel().tell('.');
    surplus.join();
    members[0].die();
    successor.admit();
    successor.expect_echo(0);
    expect_echoes(members);
    successor.leave();
    dismiss(members);
}

}  // namespace
}  // namespace anyverbs::test
