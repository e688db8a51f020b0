// Pages that lie scattered over a large region, as those of a KV cache do, moved one-sidedly while their target sleeps.
#include <atomic>
#include <numeric>

#include "verbs_scale.hpp"

namespace anyverbs::bench {
namespace {

constexpr std::size_t window = 128;

struct Board {
    std::array<Card, 2> cards;
    std::atomic<int> arrivals;

    void meet(int time) {
        for (++arrivals; arrivals < 2 * time;) usleep(10'000);
    }
};

// Gives the seconds that one pass takes.
double move_pages(ibv_qp* qp, ibv_wr_opcode opcode, const ibv_mr& local, const ibv_mr& remote, const PageLoad& load) {
    const std::size_t count = load.pieces.size();
    return seconds_of([&] {
        for (std::size_t posted = 0, done = 0; done < count; done += poll_some(qp->send_cq, window)) {
            for (; posted < count && posted - done < window; ++posted)
                post_one(qp, opcode, local, remote, load.pieces[posted].first, load.pieces[posted].second);
        }
    });
}

void take_part(Board& board, const PageLoad& load, std::size_t side) {
    pin(load.cpus.at(side));
    const auto [last_offset, last_length] = std::ranges::max(load.pieces);
    const std::size_t count = (last_offset + last_length) / sizeof(std::uint64_t);
    const Pages<std::uint64_t> memory(count, MAP_PRIVATE);
    const std::span words(memory.data(), count);
    const bool is_source = load.reads == (side == 1);
    if (is_source) std::iota(words.begin(), words.end(), 1);

    const Device device;
    const auto cq = own(ibv_create_cq(device.context.get(), window, nullptr, nullptr, 0), "ibv_create_cq");
    constexpr int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    const auto mr = own(ibv_reg_mr(device.pd.get(), memory.data(), memory.bytes(), access), "ibv_reg_mr");
    const auto qp = own(create_queue_pair(device, cq.get(), window, 1), "ibv_create_qp");
    board.cards.at(side) = {device.address_of(qp.get()), *mr};
    board.meet(1);
    const Card& peer = board.cards.at(1 - side);
    connect(qp.get(), peer.address, device.link);
    board.meet(2);
    if (side == 0) {
        const ibv_wr_opcode opcode = load.reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
        std::vector<double> seconds(load.passes);
        for (double& pass : seconds) pass = move_pages(qp.get(), opcode, *mr, peer.memory, load);
        report("bytes_per_second", static_cast<double>(memory.bytes()) / median(seconds));
    }
    board.meet(3);
    std::uint64_t expected = 0;
    if (!std::ranges::all_of(words, [&](std::uint64_t word) { return word == ++expected; }))
        throw std::runtime_error("a page has the wrong bytes");
}

}  // namespace

void PageLoad::scatter_pages(std::size_t page_bytes, std::size_t region_bytes) {
    if (page_bytes % sizeof(std::uint64_t) != 0 || region_bytes % page_bytes != 0)
        throw std::invalid_argument("a page must be whole words, and the region whole pages");
    const std::size_t count = region_bytes / page_bytes;
    std::size_t step = count * 618 / 1000;
    while (std::gcd(step, count) != 1) ++step;
    for (std::size_t page = 0; page != count; ++page) pieces.emplace_back(page * step % count * page_bytes, page_bytes);
}

void PageLoad::add_piece(std::size_t bytes) {
    if (bytes % sizeof(std::uint64_t) != 0) throw std::invalid_argument("a piece must be whole words");
    pieces.emplace_back(pieces.empty() ? 0 : pieces.back().first + pieces.back().second, bytes);
}

void measure_pages(const PageLoad& load) {
    const Pages<Board> board(1, MAP_SHARED);
    Children sides;
    for (const std::size_t side : {0, 1}) sides.start([&] { take_part(board[0], load, side); });
    sides.join();
}

}  // namespace anyverbs::bench
