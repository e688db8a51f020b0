// Queues that are set up and driven as NVSHMEM's IBGDA does it, with threads in place of a kernel's warps.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <thread>

#include "mlx5/devx.hpp"

namespace anyverbs::test {
namespace {

constexpr unsigned threads = 32;
constexpr unsigned rounds = 40;
constexpr unsigned log_blocks = 5;  // Fewer than the threads want at once.
constexpr std::size_t piece_length = 24;
constexpr std::size_t counters_offset = std::size_t{threads} * rounds * piece_length;
constexpr std::size_t half = std::size_t{32} * kib;  // The first half of the memory is sent to the peer's second.

// Threads reserve blocks, fill them side by side, and hand them over in order. Progress is read from one entry.
class SharedQueue {
public:
    SharedQueue(DevxQp& qp, const DevxCq& cq) : sends_(qp.sends), entry_(cq.memory.bytes(0, 64)) {}

    // Returns the end of what it has posted.
    std::uint32_t post(std::vector<Wqe> wqes) {  // NOLINT(performance-unnecessary-value-param): write() changes them.
        std::uint32_t blocks = 0;
        for (const Wqe& wqe : wqes) blocks += wqe.blocks();
        const std::uint32_t first = reserved_.fetch_add(blocks);
        const std::uint32_t end = first + blocks;
        // The last completion names only the first block of its WQE, which has up to two.
        if (end + 1 > 1U << log_blocks) await(end + 1 - (1U << log_blocks));
        SendRing own = sends_;
        own.produced = first;
        unsigned last = 0;
        for (Wqe& wqe : wqes) last = own.write(wqe);
        wait_until([&] { return ready_ == first; });
        ready_ = end;
        const std::lock_guard guard(ringing_);
        if (end > rung_) own.ring();
        rung_ = std::max(rung_, end);
        return first + static_cast<std::uint16_t>(last - first) + 1;
    }

    void await(std::uint32_t count) const {
        wait_until([&] {
            std::uint64_t word = load_word(entry_.subspan(56));
            const Bytes tail = bytes_at(&word, sizeof word);
            if (tail[7] >> 4U == MLX5_CQE_REQ_ERR) give_up("a request has failed");
            return static_cast<std::int16_t>(big_endian(tail, 4, 2) + 1 - count) >= 0;
        });
    }

private:
    const SendRing sends_;
    Bytes entry_;
    std::atomic<std::uint32_t> reserved_{0};
    std::atomic<std::uint32_t> ready_{0};
    std::mutex ringing_;
    std::uint32_t rung_ = 0;
};

struct Peer {
    Card rc;
    std::uint32_t target;
};

void play(Channel& other) {
    const Device device;
    const Region memory(device.pd.get(), 2 * half);
    // The receive side and the DC target are made by verbs.
    const auto srq = create_srq(device.pd.get(), 16);
    const auto receive_cq = device.create_cq(16);
    const auto target = own(describe_target(device.pd.get(), receive_cq.get(), srq.get()).create());
    bring_up_dc(target.get(), MLX5DV_DCTYPE_DCT, device, {}, IBV_QPS_RTR);
    QpShape shape{.log_send_blocks = log_blocks,
                  .shared_queue = number_of(srq.get()),
                  .receive_cq = CompletionRing(receive_cq.get()).view.cqn};

    constexpr CqShape collapsed{.log_size = log_blocks, .collapsed = true, .ignores_overrun = true};
    const auto uar = allocate_uar(device);
    const DevxCq rc_cq(device, *uar, collapsed);
    const DevxCq dc_cq(device, *uar, collapsed);
    DevxQp rc(device, *uar, rc_cq.created.number(), shape);
    shape.initiator = true;
    DevxQp dc(device, *uar, dc_cq.created.number(), shape);

    fill(memory.bytes(0, counters_offset), 1);
    const Peer peer = other.exchange(Peer{{device.address(rc.number()), memory.remote()}, target->qp_num});
    rc.connect(peer.rc.address);
    dc.connect(peer.rc.address);
    ibv_ah_attr attributes = device.route_to(peer.rc.address);
    const auto route = own(ibv_create_ah(device.pd.get(), &attributes));
    other.barrier();

    SharedQueue rc_queue(rc, rc_cq);
    SharedQueue dc_queue(dc, dc_cq);
    const auto warp = [&](unsigned thread) {
        const bool uses_dc = thread % 2 != 0;
        const auto begin = [&](std::uint8_t opcode) {
            return uses_dc ? dc.wqe(opcode).toward(route.get(), peer.target) : rc.wqe(opcode);
        };
        SharedQueue& queue = uses_dc ? dc_queue : rc_queue;
        const ibv_sge result = memory.piece(counters_offset + std::size_t{thread} * 8, 4);
        std::uint32_t end = 0;
        for (unsigned round = 0; round != rounds; ++round) {
            // A put with a signal.
            const std::size_t offset = (std::size_t{thread} * rounds + round) * piece_length;
            end = queue.post({begin(MLX5_OPCODE_RDMA_WRITE)
                                  .remote(peer.rc.memory + (half + offset))
                                  .pointer(memory.piece(offset, piece_length)),
                              begin(MLX5_OPCODE_ATOMIC_MASKED_FA)
                                  .remote(peer.rc.memory + (half + counters_offset + std::size_t{thread % 2} * 4))
                                  .masked(4, {1, 0})
                                  .pointer(result)});
        }
        queue.await(end);
    };
    std::vector<std::jthread> kernel;
    for (unsigned thread = 0; thread != threads; ++thread) kernel.emplace_back(warp, thread);
    constexpr std::uint64_t signals = threads / 2 * rounds;
    wait_until([&] { return load_word(memory.bytes(half + counters_offset)) == (signals << 32U | signals); });
    EXPECT_TRUE(holds(memory.bytes(half, counters_offset), 1)) << "data comes before its signal";
    kernel.clear();
    EXPECT_EQ(load_word(rc_cq.memory.bytes(64 + 56)), UINT64_MAX) << "only the first entry is written";
    other.barrier();
}

TEST(GpuInitiated, ManyThreadsPutAndSignalThroughSharedQueues) { in_two_processes(play, play); }

}  // namespace
}  // namespace anyverbs::test
