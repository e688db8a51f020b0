// Sends that pile up while their receiver is stopped, and are then served together. Each must fare as it would alone.
#include <arpa/inet.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <random>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr std::size_t backlog = 48;
constexpr std::size_t stride = 4UL * kib;
constexpr Options roomy{.bytes = backlog * stride};

// The receiver's role has a barrier, after which it is stopped until `post` has returned.
void pile_up(const Role& receiver, const std::function<void(const Endpoint&)>& post,
             const std::function<void(const Endpoint&)>& check) {
    in_a_process([&] {
        Child child(connected(roomy, [&](Side& side) {
            side.receive();
            side.received();
            clear(side.bytes());
            receiver(side);
        }));
        const Device device;
        Endpoint end(device, roomy);
        end.connect(child.channel());
        end.run(end.work(IBV_WR_SEND));
        fill(end.bytes(), 1);
        child.channel().barrier();
        child.stop();
        post(end);
        child.resume();
        check(end);
        child.channel().barrier();
    });
}

void post_words(const Endpoint& end) {
    for (std::size_t i = 0; i < backlog; ++i) {
        Work work = end.work(IBV_WR_SEND, 16, i * stride).id(i);
        end.post(i + 1 == backlog ? work : work.unsignalled());
    }
}

void expect_word(const Side& side, std::size_t index) {
    EXPECT_EQ(side.received().wr_id, index);
    EXPECT_TRUE(holds(side.bytes(index * stride, 16), 1, index * stride));
}

struct Message {
    std::uint32_t length;
    std::size_t at;
    bool immediate;
    bool signalled;
    bool other_key;
    bool two_pieces;
};

std::vector<Message> draw_messages(unsigned seed) {
    constexpr std::array<std::uint32_t, 10> lengths{0, 1, 8, 8, 16, 31, 32, 40, 64, 1000};
    std::mt19937 random(seed);
    std::vector<Message> messages;
    bool immediate = false;
    for (std::size_t i = 0; i < backlog; ++i) {
        immediate ^= random() % 8 == 0;
        messages.push_back({lengths[random() % lengths.size()], i * stride + (random() % 4 == 0 ? 3 : 0), immediate,
                            random() % 4 == 0 || i + 1 == backlog, random() % 4 == 0, random() % 12 == 0});
    }
    return messages;
}

void post_messages(const Endpoint& end, const std::vector<Message>& messages, bool chained) {
    std::vector<Work> works;
    for (const Message& message : messages) {
        Work work = end.work(message.immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND, message.length, message.at);
        work.id(works.size()).immediate(100 + works.size());
        works.push_back(message.signalled ? work : work.unsignalled());
    }
    if (!chained) {
        for (const Work& work : works) end.post(work);
        return;
    }
    ibv_send_wr* chain = nullptr;
    for (auto work = works.rbegin(); work != works.rend(); ++work) {
        ibv_send_wr& request = work->request();
        request.next = std::exchange(chain, &request);
    }
    ibv_send_wr* refused = nullptr;
    must(ibv_post_send(end.qp.get(), chain, &refused));
}

TEST(Backlog, OfMixedSendsKeepsWhatIsEachOnesOwn) {
    for (unsigned seed = 1; seed <= 8; ++seed) {
        SCOPED_TRACE(seed);
        const std::vector<Message> messages = draw_messages(seed);
        const auto receiver = [&](Side& side) {
            const Owned<ibv_mr> other = side.device.enrol(side.bytes());
            for (std::size_t i = 0; i < backlog; ++i) {
                const ibv_mr* mr = messages[i].other_key ? other.get() : side.memory.mr.get();
                const std::size_t at = messages[i].at;
                must(post_receive(side.qp.get(),
                                  messages[i].two_pieces ? Pieces{piece_of(mr, at, 8), piece_of(mr, at + 8, kib)}
                                                         : Pieces{piece_of(mr, at, kib)},
                                  i));
            }
            side.barrier();
            for (std::size_t i = 0; i < backlog; ++i) {
                const Message& message = messages[i];
                const ibv_wc wc = side.received();
                EXPECT_EQ(wc.wr_id, i);
                EXPECT_EQ(wc.opcode, IBV_WC_RECV);
                EXPECT_EQ(wc.qp_num, side.qp->qp_num);
                EXPECT_EQ(wc.byte_len, message.length);
                EXPECT_EQ((wc.wc_flags & IBV_WC_WITH_IMM) != 0, message.immediate);
                EXPECT_TRUE(!message.immediate || ntohl(wc.imm_data) == 100 + i);
                EXPECT_TRUE(holds(side.bytes(message.at, message.length), 1, message.at));
                EXPECT_TRUE(untouched(side.bytes(message.at + message.length, kib)));
            }
        };
        const auto post = [&](const Endpoint& end) { post_messages(end, messages, seed % 2 == 0); };
        pile_up(receiver, post, [&](const Endpoint& end) {
            for (std::size_t i = 0; i < backlog; ++i) EXPECT_TRUE(!messages[i].signalled || end.sent().wr_id == i) << i;
            EXPECT_TRUE(stays_empty(end.send_cq.get()));
        });
    }
}

constexpr std::size_t spoilt = 9;

// That page of the region becomes part of a file, which is then cut short.
void take_away_spoilt_page(const Endpoint& end) {
    const Mapping file(stride, Memory::memfd);
    void* page = end.bytes(spoilt * stride).data();
    must(mmap(page, stride, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.file(), 0) == MAP_FAILED);
    must(ibv_rereg_mr(end.memory.mr.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, end.memory.data(),
                      end.memory.size(), 0));
    must(ftruncate(file.file(), 0));
}

void stops_at_a_bad_receive(ibv_wc_status received, ibv_wc_status sent,
                            const std::function<void(Side&, ibv_sge&)>& spoil) {
    const auto receiver = [&](Side& side) {
        ibv_sge bad = side.memory.piece(spoilt * stride, 16);
        spoil(side, bad);
        for (std::size_t i = 0; i < backlog; ++i)
            must(post_receive(side.qp.get(), {i == spoilt ? bad : side.memory.piece(i * stride, 16)}, i));
        side.barrier();
        for (std::size_t i = 0; i < spoilt; ++i) expect_word(side, i);
        EXPECT_EQ(side.received(received).wr_id, spoilt);
        for (std::size_t i = spoilt + 1; i < backlog; ++i) EXPECT_EQ(side.received(IBV_WC_WR_FLUSH_ERR).wr_id, i);
        EXPECT_TRUE(untouched(side.bytes((spoilt + 1) * stride)));
    };
    pile_up(receiver, post_words, [&](const Endpoint& end) {
        EXPECT_EQ(end.sent(sent).wr_id, spoilt);
        for (std::size_t i = spoilt + 1; i < backlog; ++i) EXPECT_EQ(end.sent(IBV_WC_WR_FLUSH_ERR).wr_id, i);
    });
}

TEST(Backlog, StopsAtAReceiveThatIsTooShort) {
    stops_at_a_bad_receive(IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR, [](Side&, ibv_sge& piece) { --piece.length; });
}

TEST(Backlog, StopsAtAReceiveWithAnUnknownKey) {
    stops_at_a_bad_receive(IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR, [](Side&, ibv_sge& piece) { ++piece.lkey; });
}

TEST(Backlog, StopsAtAReceiveBeyondItsRegion) {
    stops_at_a_bad_receive(IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR,
                           [](Side& side, ibv_sge& piece) { piece = side.memory.piece(side.bytes().size() - 8, 16); });
}

TEST(Backlog, StopsAtAReceiveWhoseMemoryHasGone) {
    if (page_size() != stride) GTEST_SKIP() << "this needs pages of 4 KiB";
    stops_at_a_bad_receive(IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR, [](Side& side, ibv_sge& piece) {
        take_away_spoilt_page(side);
        piece.lkey = side.memory.mr->lkey;
    });
}

TEST(Backlog, WaitsInOrderWhenReceivesRunOut) {
    const auto receiver = [](Side& side) {
        for (std::size_t i = 0; i < spoilt; ++i) side.receive(16, i * stride, i);
        side.barrier();
        for (std::size_t i = 0; i < spoilt; ++i) expect_word(side, i);
        EXPECT_TRUE(stays_empty(side.receive_cq.get()));
        for (std::size_t i = spoilt; i < backlog; ++i) side.receive(16, i * stride, i);
        for (std::size_t i = spoilt; i < backlog; ++i) expect_word(side, i);
    };
    pile_up(receiver, post_words, [](const Endpoint& end) { EXPECT_EQ(end.sent().wr_id, backlog - 1); });
}

TEST(Backlog, StopsAtASendWhoseMemoryHasGone) {
    if (page_size() != stride) GTEST_SKIP() << "this needs pages of 4 KiB";
    const auto receiver = [](Side& side) {
        for (std::size_t i = 0; i < backlog; ++i) side.receive(16, i * stride, i);
        side.barrier();
        for (std::size_t i = 0; i < spoilt; ++i) expect_word(side, i);
        EXPECT_TRUE(stays_empty(side.receive_cq.get()));
    };
    const auto post = [](const Endpoint& end) {
        take_away_spoilt_page(end);
        post_words(end);
    };
    pile_up(receiver, post, [](const Endpoint& end) { EXPECT_EQ(end.sent(IBV_WC_LOC_PROT_ERR).wr_id, spoilt); });
}

}  // namespace
}  // namespace anyverbs::test
