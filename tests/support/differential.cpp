#include "support/differential.hpp"

#include <cstring>
#include <random>
#include <sstream>
#include <thread>

#include "support/endpoint.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

constexpr std::size_t area = 320UL * kib;  // Each request of a batch has its own, since their order is not promised.
constexpr std::size_t most_in_batch = 4;
constexpr int batches = 10;

enum class Flaw : std::uint8_t { none, remote_key, remote_range, local_key, short_receive, receive_key, alignment };

struct Step {
    ibv_wr_opcode opcode;
    std::size_t offset;
    std::size_t length;
    std::size_t sges = 1;
    std::size_t receive_sges = 1;
    unsigned flags = 0;
    bool signalled = true;
    Flaw flaw = Flaw::none;

    [[nodiscard]] bool is_atomic() const {
        return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
    }
    [[nodiscard]] bool takes_receive() const {
        return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    }
};

using Batch = std::vector<Step>;

Step draw_step(std::mt19937& random, std::size_t place) {
    constexpr std::array opcodes{IBV_WR_SEND,
                                 IBV_WR_SEND,
                                 IBV_WR_SEND_WITH_IMM,
                                 IBV_WR_RDMA_WRITE,
                                 IBV_WR_RDMA_WRITE_WITH_IMM,
                                 IBV_WR_RDMA_READ,
                                 IBV_WR_ATOMIC_FETCH_AND_ADD,
                                 IBV_WR_ATOMIC_CMP_AND_SWP};
    constexpr std::array<std::size_t, 13> lengths{0, 1, 8, 8, 13, 32, 33, 64, 1000, 4096, 4097, 20'000, 300'000};
    Step step{opcodes.at(random() % opcodes.size()), place * area + 8 * (random() % 64), 8};
    step.signalled = random() % 4 != 0;
    if (step.is_atomic()) return step;
    step.offset += random() % 4 == 0 ? 3 : 0;
    step.length = lengths.at(random() % lengths.size());
    step.sges = std::min<std::size_t>(step.length, random() % 2 == 0 ? 1 : 2 + random() % 2);
    step.receive_sges = 1 + random() % 2;
    if (step.opcode != IBV_WR_RDMA_READ && step.length <= 64 && random() % 2 == 0) step.flags = IBV_SEND_INLINE;
    return step;
}

// It ends with a request that fails, and one that is flushed.
std::vector<Batch> draw_script(unsigned seed) {
    std::mt19937 random(seed);
    std::vector<Batch> script(batches);
    for (Batch& batch : script) {
        for (std::size_t left = 1 + random() % most_in_batch; left != 0; --left)
            batch.push_back(draw_step(random, left - 1));
        batch.back().signalled = true;
    }
    constexpr std::array<std::pair<Flaw, ibv_wr_opcode>, 9> endings{{{Flaw::remote_key, IBV_WR_RDMA_WRITE},
                                                                     {Flaw::remote_key, IBV_WR_RDMA_READ},
                                                                     {Flaw::remote_range, IBV_WR_RDMA_WRITE},
                                                                     {Flaw::remote_range, IBV_WR_ATOMIC_FETCH_AND_ADD},
                                                                     {Flaw::local_key, IBV_WR_SEND},
                                                                     {Flaw::local_key, IBV_WR_RDMA_WRITE},
                                                                     {Flaw::short_receive, IBV_WR_SEND},
                                                                     {Flaw::receive_key, IBV_WR_SEND},
                                                                     {Flaw::alignment, IBV_WR_ATOMIC_CMP_AND_SWP}}};
    const auto [flaw, opcode] = endings.at(seed % endings.size());
    Step failing{.opcode = opcode, .offset = 0, .length = 8, .flaw = flaw};
    if (!failing.is_atomic() && seed / endings.size() % 2 != 0) failing.length = 512;
    script.push_back({failing, {IBV_WR_RDMA_WRITE, area, 8}});
    return script;
}

Pieces split(const Side& side, std::size_t offset, std::size_t length, std::size_t count) {
    Pieces pieces;
    for (; count != 0; --count) {
        pieces.push_back(side.memory.piece(offset, length / count));
        offset += pieces.back().length;
        length -= pieces.back().length;
    }
    return pieces;
}

Work work_for(const Side& side, const Step& step) {
    Pieces pieces = split(side, step.offset, step.length, step.sges);
    if (step.flaw == Flaw::local_key) pieces.front().lkey ^= 0x55;
    Work work = side.work(step.opcode, step.length, step.offset);
    work.from(pieces).id(step.offset).flag(step.flags);
    Remote remote = side.peer.memory + step.offset;
    if (step.flaw == Flaw::remote_key) remote.key ^= 0x55;
    if (step.flaw == Flaw::remote_range) remote.address += side.memory.size();
    if (step.flaw == Flaw::alignment) remote.address += 4;
    if (step.opcode != IBV_WR_SEND && step.opcode != IBV_WR_SEND_WITH_IMM) work.to(remote);
    if (step.is_atomic()) work.operands(step.offset, 7);
    if (step.opcode == IBV_WR_SEND_WITH_IMM || step.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) work.immediate(step.length);
    return step.signalled ? work : work.unsignalled();
}

// What one side has seen.
class Story {
public:
    explicit Story(const Side& side) : side_(side) {}

    void note(const ibv_wc& wc) {
        text_ << "wr_id " << wc.wr_id << ": " << ibv_wc_status_str(wc.status);
        if (wc.status == IBV_WC_SUCCESS) {
            text_ << ", opcode " << wc.opcode << ", flags " << wc.wc_flags;
            if ((wc.opcode & IBV_WC_RECV) != 0 || wc.opcode == IBV_WC_RDMA_READ) text_ << ", length " << wc.byte_len;
            if ((wc.wc_flags & IBV_WC_WITH_IMM) != 0) text_ << ", immediate " << wc.imm_data;
        }
        text_ << '\n';
    }
    void note_the_rest() {
        text_ << "state " << side_.state() << '\n';
        for (ibv_cq* cq : {side_.send_cq.get(), side_.receive_cq.get()}) {
            for (ibv_wc wc{}; ibv_poll_cq(cq, 1, &wc) == 1;) note(wc);
        }
        while (readable_within({}, side_.device.context->async_fd))
            text_ << ibv_event_type_str(side_.device.next_event().event_type) << '\n';
        std::string bytes(side_.memory.size(), 0);
        copy(side_.bytes(), {reinterpret_cast<std::uint8_t*>(bytes.data()), bytes.size()});
        text_ << "bytes " << std::hash<std::string>()(bytes) << '\n';
    }
    void write_to(Bytes page) const { text_.str().copy(reinterpret_cast<char*>(page.data()), page.size() - 1); }

private:
    const Side& side_;
    std::ostringstream text_;
};

void respond(Side& side, unsigned seed, Bytes page) {
    Story story(side);
    fill(side.bytes(), seed);
    for (const Batch& batch : draw_script(seed)) {
        for (const Step& step : batch) {
            Pieces pieces =
                split(side, step.offset, step.flaw == Flaw::short_receive ? step.length - 1 : step.length + 8,
                      step.receive_sges);
            if (step.flaw == Flaw::receive_key) pieces.front().lkey ^= 0x55;
            if (step.takes_receive()) must(post_receive(side.qp.get(), pieces, step.offset));
        }
        side.barrier();
        side.barrier();
        story.note_the_rest();
    }
    story.write_to(page);
}

void request(Side& side, unsigned seed, Bytes page, const Child* to_stop) {
    Story story(side);
    fill(side.bytes(), seed + 1);
    for (const Batch& batch : draw_script(seed)) {
        side.barrier();
        if (to_stop != nullptr) to_stop->stop();
        for (const Step& step : batch) side.post(work_for(side, step));
        for (const Step& step : batch) {
            if (step.signalled) story.note(next(side.send_cq.get()));
        }
        if (to_stop != nullptr) to_stop->resume();
        side.barrier();
        story.note_the_rest();
    }
    story.write_to(page);
}

std::string story_of(const Variant& variant, unsigned seed) {
    constexpr std::size_t page = 32UL * kib;
    const Mapping pages(2 * page, Memory::shared_anonymous);
    const Options options{.builders = variant.builders, .bytes = most_in_batch * area, .memory = variant.memory};
    const Part responder = connected(options, [&](Side& side) { respond(side, seed, pages.bytes(0, page)); });
    const auto requester = [&](const Child* to_stop) {
        return connected(options, [&, to_stop](Side& side) { request(side, seed, pages.bytes(page), to_stop); });
    };
    Child(Host::same, [&](Channel&) {
        if (variant.setting.first != nullptr) must(setenv(variant.setting.first, variant.setting.second, 1));
        if (variant.responder == Variant::Responder::same_process) {
            auto ends = Channel::pair();
            const std::jthread other([&] { responder(ends.second); });
            return requester(nullptr)(ends.first);
        }
        Child other(variant.responder == Variant::Responder::other_host ? Host::other : Host::same, responder);
        requester(variant.responder == Variant::Responder::stopped ? &other : nullptr)(other.channel());
    }).join();
    const auto* text = reinterpret_cast<const char*>(pages.data());
    return std::string("responder:\n") + text + "requester:\n" + (text + page);
}

}  // namespace

void expect_the_same(const std::vector<Variant>& variants) {
    for (unsigned seed = 0; seed < 18 && !testing::Test::HasFailure(); ++seed) {
        const std::string usual = story_of({"the fast path"}, seed);
        ASSERT_NE(usual.find(ibv_wc_status_str(IBV_WC_WR_FLUSH_ERR)), std::string::npos) << usual;
        for (const Variant& variant : variants)
            EXPECT_EQ(story_of(variant, seed), usual) << variant.name << ", seed " << seed;
    }
}

}  // namespace anyverbs::test
