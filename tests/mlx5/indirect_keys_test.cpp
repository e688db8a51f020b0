// Keys that present scattered memory as one buffer.
#include "cm/ids.hpp"
#include "mlx5/rings.hpp"

namespace anyverbs::test {
namespace {

constexpr unsigned inline_signalled = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
constexpr int umr = MLX5DV_WC_UMR;

const Wishes with_keys{
    .operations = MLX5DV_QP_EX_WITH_MR_INTERLEAVED | MLX5DV_QP_EX_WITH_MR_LIST | MLX5DV_QP_EX_WITH_MKEY_CONFIGURE,
    .options = {.inline_bytes = 128}};

class Key {
public:
    explicit Key(const Party& party, std::uint16_t entries = 8, std::uint32_t more_flags = 0) {
        mlx5dv_mkey_init_attr description{party.device.pd.get(), MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | more_flags,
                                          entries};
        key_ = mlx5dv_create_mkey(&description);
        must(key_ == nullptr ? -1 : 0);
        EXPECT_EQ(description.max_entries, (entries + 3) / 4 * 4);
    }
    Key(const Key&) = delete;
    Key& operator=(const Key&) = delete;
    ~Key() { EXPECT_EQ(mlx5dv_destroy_mkey(key_), 0); }

    [[nodiscard]] mlx5dv_mkey* get() const { return key_; }
    [[nodiscard]] ibv_sge piece(std::uint64_t offset, std::uint32_t length) const {
        return {offset, length, key_->lkey};
    }
    [[nodiscard]] Remote remote() const { return {0, key_->rkey}; }

private:
    mlx5dv_mkey* key_;
};

struct Stripe {
    std::uint32_t offset;  // In the party's memory.
    std::uint32_t count;
    std::uint32_t skip = 0;
};

struct Layout {
    std::vector<Stripe> stripes;
    std::uint32_t repeats = 0;  // None for a list.

    // For each byte of the key, where it lies.
    [[nodiscard]] std::vector<std::size_t> places() const {
        std::vector<std::size_t> found;
        for (std::uint32_t round = 0; round < std::max(repeats, 1U); ++round) {
            for (const Stripe& stripe : stripes) {
                for (std::uint32_t i = 0; i < stripe.count; ++i) {
                    found.push_back(stripe.offset + round * (stripe.count + stripe.skip) + i);
                }
            }
        }
        return found;
    }
};

const Layout list{{{9000, 100}, {10, 1}, {20'000, 5000}, {500, 899}}};
const Layout interleaved{{{16, 7, 9}, {30'000, 50, 14}, {4000, 3, 0}}, 100};
constexpr std::uint32_t key_length = 6000;  // Of both.

void add_layout(const Party& party, const Key& key, const Layout& layout, bool by_setters = false,
                unsigned access = full_access) {
    Pieces pieces;
    std::vector<mlx5dv_mr_interleaved> entries;
    for (const Stripe& stripe : layout.stripes) {
        const ibv_sge& piece = pieces.emplace_back(party.memory.piece(stripe.offset, stripe.count));
        entries.push_back({piece.addr, stripe.count, stripe.skip, piece.lkey});
    }
    mlx5dv_qp_ex* const qp = party.direct();
    const auto count = static_cast<std::uint16_t>(pieces.size());
    if (!by_setters) {
        if (layout.repeats == 0) return mlx5dv_wr_mr_list(qp, key.get(), access, count, pieces.data());
        return mlx5dv_wr_mr_interleaved(qp, key.get(), access, layout.repeats, count, entries.data());
    }
    mlx5dv_mkey_conf_attr attributes{};
    mlx5dv_wr_mkey_configure(qp, key.get(), 2, &attributes);
    mlx5dv_wr_set_mkey_access_flags(qp, access);
    if (layout.repeats == 0) return mlx5dv_wr_set_mkey_layout_list(qp, count, pieces.data());
    mlx5dv_wr_set_mkey_layout_interleaved(qp, layout.repeats, count, entries.data());
}

int try_layout(const Party& party, const Key& key, const Layout& layout, bool by_setters = false,
               unsigned access = full_access) {
    return party.batch([&] { add_layout(party, key, layout, by_setters, access); }, inline_signalled);
}

void invalidate(const Party& party, const Key& key) {
    EXPECT_EQ(party.run(Work(IBV_WR_LOCAL_INV, {}).invalidating(key.get()->lkey)).opcode, IBV_WC_LOCAL_INV);
}

// What the party's memory holds if only `length` bytes of the key, from `start`, have been filled from a seed.
std::vector<std::uint8_t> image(const Party& party, const Layout& layout, std::size_t start, std::size_t length,
                                std::uint64_t seed) {
    std::vector<std::uint8_t> bytes(party.memory.size());
    const std::vector<std::size_t> places = layout.places();
    for (std::size_t i = 0; i < length; ++i) fill({&bytes[places[start + i]], 1}, seed, i);
    return bytes;
}

testing::AssertionResult shows(const Party& party, std::vector<std::uint8_t> bytes) {
    return same(party.bytes(), bytes);
}

struct Shape {
    const char* name;
    const Layout* layout;
    bool by_setters;
    Memory memory;
};
void PrintTo(const Shape& shape, std::ostream* out) { *out << shape.name; }

class IndirectKey : public testing::TestWithParam<Shape> {
protected:
    static const Layout& layout() { return *GetParam().layout; }

    static void configure(const Party& party, const Key& key, unsigned access = full_access) {
        must(try_layout(party, key, layout(), GetParam().by_setters, access));
        EXPECT_EQ(party.sent().opcode, umr);
    }

    // The user's `peer.memory` is the owner's key.
    static void share(const std::function<void(Party&, const Key&)>& owner, const Play& user,
                      unsigned access = full_access) {
        Wishes wishes = with_keys;
        wishes.options.memory = GetParam().memory;
        between(
            wishes,
            [&](Party& party) {
                const Key key(party, 8, MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE);
                configure(party, key, access);
                party.other->tell(key.remote());
                owner(party, key);
                party.barrier();
            },
            [&](Party& party) {
                party.peer.memory = party.other->hear<Remote>();
                user(party);
                party.barrier();
            });
    }

    // These begin and end in the middle of an entry.
    static constexpr std::uint32_t start = 63;
    static constexpr std::uint32_t length = 5500;
};

INSTANTIATE_TEST_SUITE_P(, IndirectKey,
                         testing::Values(Shape{"List", &list, false, Memory::ordinary},
                                         Shape{"Interleaved", &interleaved, false, Memory::ordinary},
                                         Shape{"ListBySetters", &list, true, Memory::memfd},
                                         Shape{"InterleavedBySetters", &interleaved, true, Memory::memfd}),
                         testing::PrintToStringParamName());

TEST_P(IndirectKey, PeerWritesAndReadsAtOffsetsAndLeavesTheGaps) {
    share(
        [](Party& party, const Key&) {
            party.barrier();
            EXPECT_TRUE(shows(party, image(party, layout(), start, length, 1)));
        },
        [](Party& party) {
            fill(party.bytes(start, length), 1);
            party.run(party.work(IBV_WR_RDMA_WRITE, length, start));
            clear(party.bytes());
            party.run(party.work(IBV_WR_RDMA_READ, key_length));
            EXPECT_TRUE(untouched(party.bytes(0, start)));
            EXPECT_TRUE(holds(party.bytes(start, length), 1));
            EXPECT_TRUE(untouched(party.bytes(start + length)));
            party.barrier();
        });
}

TEST_P(IndirectKey, ScattersAReceiveAndGathersASend) {
    share(
        [](Party& party, const Key& key) {
            must(post_receive(party.qp.get(), {key.piece(start, length)}));
            EXPECT_EQ(party.received().byte_len, length);
            EXPECT_TRUE(shows(party, image(party, layout(), start, length, 1)));
            party.run(Work(IBV_WR_SEND, {key.piece(start, 100), key.piece(start + 100, length - 100)}));
        },
        [](Party& party) {
            party.receive(length, length);
            fill(party.bytes(0, length), 1);
            party.run(party.work(IBV_WR_SEND, length));
            party.received();
            EXPECT_TRUE(holds(party.bytes(length, length), 1));
        });
}

TEST_P(IndirectKey, IsTheLocalSideOfReadsAndWrites) {
    in_loopback(with_keys, [](Party& party, Party& peer) {
        const Key key(party);
        configure(party, key);
        fill(peer.bytes(0, length), 1);
        party.run(party.work(IBV_WR_RDMA_READ).from({key.piece(start, length)}));
        EXPECT_TRUE(shows(party, image(party, layout(), start, length, 1)));
        party.run(party.work(IBV_WR_RDMA_WRITE, 8, length).from({key.piece(start, length)}));
        EXPECT_TRUE(holds(peer.bytes(length, length), 1));
    });
}

TEST_P(IndirectKey, TakesEffectInOrderWithLaterWork) {
    in_loopback(with_keys, [](Party& party, Party& peer) {
        const Key key(party);
        std::vector<std::uint8_t> source = image(party, layout(), 0, key_length, 1);
        copy(source, party.bytes());
        // The send waits for a receive, and so does all that follows it.
        party.post(party.work(IBV_WR_SEND, 0));
        must(party.batch(
            [&] {
                add_layout(party, key, layout(), GetParam().by_setters);
                party.add(party.work(IBV_WR_RDMA_WRITE).from({key.piece(0, key_length)}).id(2));
            },
            IBV_SEND_INLINE));
        EXPECT_TRUE(stays_empty(party.send_cq.get()));
        peer.receive();
        party.sent();
        EXPECT_EQ(party.sent().wr_id, 2U);
        EXPECT_TRUE(holds(peer.bytes(0, key_length), 1));
    });
}

TEST_P(IndirectKey, EndsAtItsLength) {
    share(
        [](Party& party, const Key&) {
            party.barrier();
            EXPECT_TRUE(shows(party, image(party, layout(), key_length - 8, 8, 1)));
        },
        [](Party& party) {
            fill(party.bytes(key_length - 8, 16), 1);
            party.run(party.work(IBV_WR_RDMA_WRITE, 8, key_length - 8));
            party.run(party.work(IBV_WR_RDMA_WRITE, 8, key_length - 7), IBV_WC_REM_ACCESS_ERR);
            party.barrier();
        });
    in_loopback(with_keys, [](Party& party, Party&) {
        const Key key(party);
        configure(party, key);
        party.run(party.work(IBV_WR_RDMA_WRITE).from({key.piece(1, key_length)}), IBV_WC_LOC_PROT_ERR);
    });
}

TEST_P(IndirectKey, HasOnlyTheRightsItWasGiven) {
    share([](Party&, const Key&) {},
          [](Party& party) {
              party.run(party.work(IBV_WR_RDMA_READ));
              party.run(party.work(IBV_WR_RDMA_WRITE), IBV_WC_REM_ACCESS_ERR);
          },
          IBV_ACCESS_REMOTE_READ);
    in_loopback(with_keys, [](Party& party, Party&) {
        const Key key(party);
        configure(party, key, 0);
        party.run(party.work(IBV_WR_RDMA_WRITE).from({key.piece(0, 100)}));
        party.run(party.work(IBV_WR_RDMA_READ).from({key.piece(0, 100)}), IBV_WC_LOC_PROT_ERR);
    });
}

TEST_P(IndirectKey, InvalidationEndsItAndFreesItForAnotherLayout) {
    static const Layout other{{{40'000, 50}, {50'000, 50}}};
    share(
        [](Party& party, const Key& key) {
            party.barrier();
            invalidate(party, key);
            must(try_layout(party, key, other));
            party.sent();
            party.barrier();
            party.barrier();
            invalidate(party, key);
            party.barrier();
            party.barrier();
            EXPECT_TRUE(shows(party, image(party, other, 0, 100, 1)));
        },
        [](Party& party) {
            party.run(party.work(IBV_WR_RDMA_READ, 100));
            party.barrier();
            party.barrier();
            fill(party.bytes(0, 100), 1);
            party.run(party.work(IBV_WR_RDMA_WRITE, 100));
            party.barrier();
            party.barrier();
            fill(party.bytes(0, 100), 2);
            party.run(party.work(IBV_WR_RDMA_WRITE, 100), IBV_WC_REM_ACCESS_ERR);
            party.barrier();
        });
}

TEST_P(IndirectKey, PeerInvalidatesItWithASend) {
    share(
        [](Party& party, const Key& key) {
            party.receive();
            const ibv_wc done = party.received();
            EXPECT_NE(done.wc_flags & IBV_WC_WITH_INV, 0U);
            EXPECT_EQ(done.invalidated_rkey, key.get()->rkey);
        },
        [](Party& party) {
            party.run(party.work(IBV_WR_SEND_WITH_INV).invalidating(party.peer.memory.key));
            party.run(party.work(IBV_WR_RDMA_READ), IBV_WC_REM_ACCESS_ERR);
        });
}

TEST_P(IndirectKey, NeedsTheInlineFlagAndAnErrorCancelsTheBatch) {
    in_loopback(with_keys, [](Party& party, Party& peer) {
        const Key key(party);
        fill(party.bytes(0, 8), 1);
        const auto build = [&] {
            party.add(party.work(IBV_WR_RDMA_WRITE));
            add_layout(party, key, layout(), GetParam().by_setters);
        };
        EXPECT_EQ(party.batch(build), EOPNOTSUPP);
        EXPECT_TRUE(stays_empty(party.send_cq.get()));
        EXPECT_TRUE(untouched(peer.bytes()));
        configure(party, key);
    });
}

TEST_P(IndirectKey, EntriesAreLimitedByTheQueuePairAndByTheKey) {
    for (const std::uint32_t inline_bytes : {0U, 200U}) {
        Wishes wishes = with_keys;
        wishes.options.inline_bytes = inline_bytes;
        in_loopback(wishes, [](Party& party, Party&) {
            const auto attempt = [&](std::uint16_t room, std::size_t entries) {
                const Key key(party, room);
                const Layout wanted{std::vector<Stripe>(entries, {0, 8}), layout().repeats};
                const int result = try_layout(party, key, wanted, GetParam().by_setters);
                if (result == 0) party.sent();
                return result;
            };
            const std::size_t header = layout().repeats == 0 ? 0 : 1;
            const std::size_t limit = (party.capacity.max_inline_data + 4) / 16;
            EXPECT_GE(limit, 4U);
            EXPECT_EQ(attempt(64, limit - header), 0);
            EXPECT_EQ(attempt(64, limit - header + 1), ENOMEM);
            EXPECT_EQ(attempt(3, 4 - header), 0);
            EXPECT_EQ(attempt(3, 5), ENOMEM);
        });
    }
}

TEST(Keys, NewKeyAllowsNothing) {
    in_loopback(with_keys, [](Party& party, Party&) {
        const Key key(party);
        party.run(party.work(IBV_WR_RDMA_WRITE).from({key.piece(0, 1)}), IBV_WC_LOC_PROT_ERR);
    });
}

TEST(Keys, DestroyedKeyOrRegionBehindItAllowsNothing) {
    for (const bool key_goes : {true, false}) {
        in_loopback(with_keys, [&](Party& party, Party& peer) {
            auto key = std::make_unique<Key>(party);
            must(try_layout(party, *key, list));
            party.sent();
            peer.peer.memory = key->remote();
            peer.run(peer.work(IBV_WR_RDMA_READ));
            key_goes ? key.reset() : party.memory.mr.reset();
            fill(peer.bytes(0, 8), 1);
            peer.run(peer.work(IBV_WR_RDMA_WRITE), IBV_WC_REM_ACCESS_ERR);
            EXPECT_TRUE(untouched(party.bytes()));
        });
    }
}

TEST(Keys, StripeThatLeavesItsRegionFails) {
    in_loopback(with_keys, [](Party& party, Party& peer) {
        party.memory.mr = party.device.enrol(party.bytes(0, 1000));
        const Key key(party);
        must(try_layout(party, key, {{{0, 100, 100}}, 10}));
        // Hardware looks at the region only when it is used.
        if (next(party.send_cq.get()).status != IBV_WC_SUCCESS) return;
        fill(peer.bytes(0, 1000), 1);
        peer.run(peer.work(IBV_WR_RDMA_WRITE, 1000).to(key.remote()), IBV_WC_REM_ACCESS_ERR);
        EXPECT_TRUE(untouched(party.bytes(1000)));
    });
}

TEST(Keys, SettersChangeOnlyWhatTheyName) {
    in_loopback(with_keys, [](Party& party, Party& peer) {
        const Key key(party);
        const auto set_access = [&](unsigned access, std::uint8_t times = 1, std::uint32_t flags = 0) {
            mlx5dv_mkey_conf_attr attributes{.conf_flags = flags};
            const auto build = [&] {
                mlx5dv_wr_mkey_configure(party.direct(), key.get(), times, &attributes);
                for (int i = 0; i < times; ++i) mlx5dv_wr_set_mkey_access_flags(party.direct(), access);
            };
            return party.batch(build, inline_signalled);
        };
        must(try_layout(party, key, interleaved, true, IBV_ACCESS_REMOTE_READ));
        party.sent();
        EXPECT_EQ(set_access(IBV_ACCESS_MW_BIND), EINVAL);
        EXPECT_EQ(set_access(full_access, 2), EINVAL);
        EXPECT_EQ(set_access(full_access, 1, 1U << 20U), EOPNOTSUPP);
        must(set_access(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
        EXPECT_EQ(party.sent().opcode, umr);

        peer.peer.memory = key.remote();
        fill(peer.bytes(0, key_length), 1);
        peer.run(peer.work(IBV_WR_RDMA_WRITE, key_length));
        EXPECT_TRUE(shows(party, image(party, interleaved, 0, key_length, 1)));
        peer.run(peer.work(IBV_WR_RDMA_READ), IBV_WC_REM_ACCESS_ERR);
    });
}

// rdma-core cuts both to 16 bits without a word.
TEST(Keys, CountAndStrideMustFitSixteenBits) {
    ONLY_ON_ANYVERBS();
    in_loopback(with_keys, [](Party& party, Party&) {
        const Key key(party);
        EXPECT_EQ(try_layout(party, key, {{{0, 65536, 0}}, 1}), EINVAL);
        EXPECT_EQ(try_layout(party, key, {{{0, 1, 65535}}, 1}), EINVAL);
        EXPECT_EQ(try_layout(party, key, {{{0, 2, ~0U}}, 1}), EINVAL);
        must(try_layout(party, key, {{{0, 1, 65534}}, 2}));
        party.sent();
    });
}

}  // namespace
}  // namespace anyverbs::test
