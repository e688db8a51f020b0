// Work on one connection takes effect in order, whatever its kind and size.
#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// Both sides start with an arena, where requests overlap. Behind it each step has a place that no other uses.
constexpr std::size_t arena_size = std::size_t{192} * kib;
constexpr std::uint32_t steps = 400;
constexpr std::size_t in_flight = 32;
constexpr std::uint64_t source_seed = 1;
constexpr std::uint64_t target_seed = 2;

struct Step {
    ibv_wr_opcode opcode;
    std::size_t length;
    std::size_t source;  // In the requester's arena.
    std::size_t target;  // In the responder's memory: in its arena, or `place`.
    std::size_t place;
    unsigned flags;

    [[nodiscard]] bool fetches() const { return opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD; }
    [[nodiscard]] bool needs_receive() const { return opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM; }
    [[nodiscard]] bool overlaps(const Step& other) const {
        return target < other.target + other.length && other.target < target + length;
    }
};

std::vector<Step> make_plan(std::uint64_t seed) {
    constexpr std::array opcodes{IBV_WR_SEND,
                                 IBV_WR_SEND,
                                 IBV_WR_RDMA_WRITE,
                                 IBV_WR_RDMA_WRITE,
                                 IBV_WR_RDMA_WRITE,
                                 IBV_WR_RDMA_READ,
                                 IBV_WR_RDMA_WRITE_WITH_IMM,
                                 IBV_WR_RDMA_READ,
                                 IBV_WR_ATOMIC_FETCH_AND_ADD};
    constexpr std::array<std::size_t, 8> ceilings{8, 40, 64, 300, 300, 5000, 40000, 150000};
    std::mt19937_64 random(seed);
    std::vector<Step> plan;
    std::vector<Step> unfenced;  // A later write may overtake these.
    std::size_t place = arena_size;
    for (std::uint32_t count = 0; count < steps; ++count) {
        Step step{.opcode = opcodes.at(random() % opcodes.size()), .place = place};
        const bool atomic = step.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        const std::size_t ceiling = ceilings.at(random() % ceilings.size());
        step.length = atomic ? 8 : 1 + random() % ceiling;
        step.source = random() % (arena_size - step.length);
        // Near the start, so that small requests collide too.
        step.target = atomic ? random() % 32 * 8 : random() % 256;
        if (step.needs_receive() || (!step.fetches() && random() % 3 == 0)) {
            step.target = place;
        }
        step.flags = random() % 4 == 0 || count % 16 == 15 ? IBV_SEND_SIGNALED : 0;
        if (!step.fetches() && step.length <= 64 && random() % 2 == 0) {
            step.flags |= IBV_SEND_INLINE;
        }
        if (step.opcode != IBV_WR_RDMA_READ &&
            std::any_of(unfenced.begin(), unfenced.end(), [&](const Step& other) { return step.overlaps(other); })) {
            step.flags |= IBV_SEND_FENCE;
            unfenced.clear();
        }
        if (step.fetches()) {
            unfenced.push_back(step);
        }
        place += (step.length + 7) / 8 * 8;
        plan.push_back(step);
    }
    return plan;
}

// What the two memories hold if the steps happen one at a time.
struct Model {
    explicit Model(const std::vector<Step>& plan)
        : requester(plan.back().place + plan.back().length), responder(requester.size()) {
        fill(Bytes(requester).first(arena_size), source_seed);
        fill(Bytes(responder).first(arena_size), target_seed);
        for (const Step& step : plan) {
            const Bytes target = Bytes(responder).subspan(step.target, step.length);
            if (!step.fetches()) {
                copy(Bytes(requester).subspan(step.source, step.length), target);
                continue;
            }
            copy(target, Bytes(requester).subspan(step.place, step.length));
            if (step.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
                store_word(target, load_word(target) + step.source);
            }
        }
    }
    std::vector<std::uint8_t> requester;
    std::vector<std::uint8_t> responder;
};

void request(Side& side, const std::vector<Step>& plan, Model& model) {
    side.barrier();
    std::size_t posted = 0;
    for (std::size_t done = 0; done < plan.size(); ++done) {
        for (; posted < plan.size() && posted < done + in_flight; ++posted) {
            const Step& step = plan[posted];
            Work work = side.work(step.opcode, step.length, step.fetches() ? step.place : step.source);
            side.post(work.operands(step.source)
                          .to(side.peer.memory + step.target)
                          .id(posted)
                          .unsignalled()
                          .flag(step.flags));
        }
        if ((plan[done].flags & IBV_SEND_SIGNALED) != 0) {
            ASSERT_EQ(side.sent().wr_id, done);
        }
    }
    side.barrier();
    EXPECT_TRUE(same(side.bytes(), model.requester));
}

// Keeps receives posted for the next `lookahead` steps.
void respond(Side& side, const std::vector<Step>& plan, Model& model, std::size_t lookahead) {
    std::size_t posted = 0;
    std::size_t checked = 0;
    for (std::size_t done = 0; done < plan.size(); ++done) {
        for (; posted < plan.size() && posted < done + lookahead; ++posted) {
            if (plan[posted].needs_receive()) {
                side.receive(plan[posted].length, plan[posted].place, posted);
            }
        }
        if (done == 0) {
            side.barrier();
        }
        if (!plan[done].needs_receive()) {
            continue;
        }
        const ibv_wc got = side.received();
        ASSERT_EQ(got.wr_id, done);
        ASSERT_EQ(got.byte_len, plan[done].length);
        for (; checked <= done; ++checked) {
            const Step& step = plan[checked];
            if (step.target == step.place) {
                ASSERT_TRUE(holds(side.bytes(step.place, step.length), source_seed, step.source)) << "step " << checked;
            }
        }
    }
    side.barrier();
    EXPECT_TRUE(same(side.bytes(), model.responder));
}

void expect_the_model(Options options, std::size_t lookahead, std::initializer_list<std::uint64_t> seeds) {
    for (const std::uint64_t seed : seeds) {
        SCOPED_TRACE(testing::Message() << "seed " << seed);
        const std::vector<Step> plan = make_plan(seed);
        Model model(plan);
        options.bytes = model.requester.size();
        options.depth = steps;
        options.rnr_timer = 1;
        across(
            options,
            [&](Side& side) {
                fill(side.bytes(0, arena_size), source_seed);
                request(side, plan, model);
            },
            [&](Side& side) {
                fill(side.bytes(0, arena_size), target_seed);
                respond(side, plan, model, lookahead);
            });
    }
}

class Ordering : public testing::TestWithParam<Memory> {};

TEST_P(Ordering, MixedWorkMatchesTheModel) { expect_the_model({.memory = GetParam()}, steps, {1, 2}); }

TEST_P(Ordering, MixedWorkShortOfReceivesMatchesTheModel) { expect_the_model({.memory = GetParam()}, 12, {3, 4}); }

TEST_P(Ordering, MixedWorkThroughBuildersMatchesTheModel) {
    expect_the_model({.builders = true, .memory = GetParam()}, 40, {5});
}

// The specification does not promise this, but ConnectX does it and programs poll on it.
TEST_P(Ordering, LastByteOfAWriteLandsLast) {
    static constexpr std::array<std::size_t, 5> sizes{64, 520, 4104, 100UL * kib, mib};
    static constexpr int rounds = 12;
    across(
        {.bytes = mib, .memory = GetParam()},
        [](Side& side) {
            fill(side.bytes(), 1);
            for (const std::size_t size : sizes) {
                for (int round = 0; round < rounds; ++round) {
                    side.other.hear<char>();
                    side.run(side.work(IBV_WR_RDMA_WRITE, size));
                    side.barrier();
                }
            }
        },
        [](Side& side) {
            for (const std::size_t size : sizes) {
                for (int round = 0; round < rounds; ++round) {
                    clear(side.bytes(0, size));
                    side.other.tell('.');
                    const auto deadline = Clock::now() + patience();
                    for (unsigned spins = 1; be64toh(load_word(side.bytes(size - 8))) % 256 == 0; ++spins) {
                        if (spins % 256 == 0) {
                            ASSERT_LT(Clock::now(), deadline);
                            ibv_wc none{};
                            ibv_poll_cq(side.receive_cq.get(), round % 2, &none);  // A target that polls may help.
                            std::this_thread::yield();
                        }
                    }
                    // Samples first: a full check is slow enough for late bytes to catch up.
                    for (std::size_t part = 0; part < 16; ++part) {
                        const std::size_t at = size - 2 - part * (size - 2) / 15;
                        ASSERT_TRUE(holds(side.bytes(at, 1), 1, at)) << at << " of " << size;
                    }
                    ASSERT_TRUE(holds(side.bytes(0, size), 1));
                    side.barrier();
                }
            }
        });
}

TEST_P(Ordering, NothingLandsAfterDeregistration) {
    for (const std::size_t size : {8UL, 5000UL, 512UL * kib}) {
        across(
            {.bytes = size, .memory = GetParam()},
            [&](Side& side) {
                fill(side.bytes(), 1);
                for (int ahead = 0; ahead < 4; ++ahead) {
                    side.post(side.work(IBV_WR_RDMA_WRITE, size));
                }
                ibv_wc done{};
                while ((done = next(side.send_cq.get())).status == IBV_WC_SUCCESS) {
                    side.post(side.work(IBV_WR_RDMA_WRITE, size));
                }
                EXPECT_EQ(done.status, IBV_WC_REM_ACCESS_ERR);
                side.barrier();
            },
            [&](Side& side) {
                for (int seen = 0; seen < 5; ++seen) {
                    store_word(side.bytes(size - 8), 0);
                    wait_until([&] { return load_word(side.bytes(size - 8)) != 0; });
                }
                side.memory.mr.reset();
                store_word(side.bytes(size - 8), 0);  // A write in progress would get here last.
                clear(side.bytes(0, size - 8));
                side.barrier();
                EXPECT_TRUE(untouched(side.bytes()));
            });
    }
}

TEST_P(Ordering, BothDirectionsAtOnceDoNotBlockEachOther) {
    static constexpr std::size_t size = 300UL * kib;
    const auto role = [](Side& side) {
        fill(side.bytes(0, size), 1);
        side.barrier();
        for (int round = 0; round < 8; ++round) {
            side.receive(size, size);
            side.post(side.work(IBV_WR_RDMA_READ, size, 2 * size).to(side.peer.memory).unsignalled());
            side.post(side.work(IBV_WR_SEND, size).unsignalled());
            side.post(side.work(IBV_WR_RDMA_WRITE, size).to(side.peer.memory + 3 * size));
        }
        for (int round = 0; round < 8; ++round) {
            side.sent();
            side.received();
        }
        side.barrier();
        for (std::size_t part = 1; part < 4; ++part) {
            EXPECT_TRUE(holds(side.bytes(part * size, size), 1)) << part;
        }
    };
    across({.bytes = 4 * size, .memory = GetParam()}, role, role);
}

INSTANTIATE_TEST_SUITE_P(Reliable, Ordering, testing::Values(Memory::ordinary, Memory::dev_shm),
                         [](const auto& memory) { return name_of(memory.param); });

}  // namespace
}  // namespace anyverbs::test
