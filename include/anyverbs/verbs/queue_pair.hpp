// Queue pairs of every transport, and shared receive queues.
#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstdint>
#include <optional>

#include "anyverbs/verbs/address.hpp"
#include "anyverbs/verbs/completion.hpp"
#include "anyverbs/verbs/mlx5_flags.hpp"
#include "anyverbs/verbs/work.hpp"

namespace anyverbs {

struct SharedReceiveQueueOptions {
    std::uint32_t depth = 256;
    std::uint32_t pieces = 1;
    // An XRC queue needs both.
    const XrcDomain* xrc_domain = nullptr;
    const CompletionQueue* completions = nullptr;
};

class SharedReceiveQueue : public Owner<ibv_srq> {
public:
    SharedReceiveQueue() = default;
    explicit SharedReceiveQueue(const ProtectionDomain& domain, const SharedReceiveQueueOptions& options = {});

    Posted post(Receive receive) noexcept { return post(std::span(&receive, 1)); }
    Posted post(std::span<Receive> batch) noexcept {
        if (raw() == nullptr) [[unlikely]]
            return {0, EBADF};
        if (batch.empty()) return {};
        ibv_recv_wr* refused = nullptr;
        const int error = ibv_post_srq_recv(raw(), Receive::link(batch), &refused);
        return {error == 0 ? batch.size() : Receive::index(batch, refused), error};
    }

    // Asks for one IBV_EVENT_SRQ_LIMIT_REACHED when fewer than `limit` receives are left.
    void arm(std::uint32_t limit);
    [[nodiscard]] ibv_srq_attr attributes() const;
    // Of an XRC queue, for Work::to_shared_queue().
    [[nodiscard]] std::uint32_t number() const;
};

// The values are those of ibv_qp_state.
enum class State {
    reset = IBV_QPS_RESET,
    init = IBV_QPS_INIT,
    ready_to_receive = IBV_QPS_RTR,
    ready_to_send = IBV_QPS_RTS,
    send_drained = IBV_QPS_SQD,
    send_error = IBV_QPS_SQE,
    error = IBV_QPS_ERR,
};

std::string to_string(State state);

struct QueuePairOptions {
    Transport transport = Transport::rc;
    std::uint32_t send_depth = 128;
    std::uint32_t receive_depth = 128;
    std::uint32_t send_pieces = 1;
    std::uint32_t receive_pieces = 1;
    std::uint32_t inline_size = 0;
    const SharedReceiveQueue* shared_receives = nullptr;  // A DC target must have one.

    // What peers may do through it, where a region allows that too. By default all that the device can.
    std::optional<Access> access{};
    // The Q_Key of UD and SRD, which has 31 bits, or the access key of a DC target.
    std::uint64_t key = 0x11111111;
    Path path{};
    std::uint16_t mtu = 0;                // In bytes. By default the port's, or the peer's if that is smaller.
    std::optional<std::uint8_t> reads{};  // Reads and atomics in flight, each way. By default the device's limit.
    std::uint8_t ack_timeout = 14;        // 4.096 microseconds times 2 to this power; 0 is for ever.
    std::uint8_t retries = 7;
    std::uint8_t rnr_retries = 7;  // When the peer has no receive posted; 7 is for ever.
    std::uint8_t rnr_timer = 12;   // The code of ibv_modify_qp(3): 12 is 0.64 ms.

    // Scatter to CQE is off without `allow_scatter_to_cqe`, which is safe only while all buffers are host memory.
    mlx5::CreateFlags mlx5_flags = mlx5::CreateFlags::none;
    mlx5::SendOps mlx5_send_ops = mlx5::SendOps::none;
    bool unsolicited_writes = false;  // SRD: a peer's write with an immediate consumes no receive.

    // These three are for raw packets.
    bool strips_vlan = false;       // Takes the VLAN tag out of each frame, and gives it as Completion::vlan().
    bool scatters_fcs = false;      // Leaves the frame check sequence at the end of each frame.
    std::uint16_t header_size = 0;  // The longest header of Work::segmented().
};

// A connected transport starts in `init`, where it takes receives, and needs connect(). All others start ready.
// Once close() returns, the device has finished with the memory of all its work, and no more completions come.
class QueuePair : public Owner<ibv_qp> {
public:
    QueuePair() = default;
    QueuePair(const ProtectionDomain& domain, const CompletionQueue& completions, const QueuePairOptions& options = {})
        : QueuePair(domain, completions, completions, options) {}
    QueuePair(const ProtectionDomain& domain, const CompletionQueue& sends, const CompletionQueue& receives,
              const QueuePairOptions& options = {});
    // An XRC target, whatever options.transport says.
    explicit QueuePair(const XrcDomain& domain, const QueuePairOptions& options = {});

    [[nodiscard]] std::uint32_t number() const;
    [[nodiscard]] Address address() const;
    // With the depths and sizes that the device granted, and no pointer.
    [[nodiscard]] const QueuePairOptions& options() const;
    [[nodiscard]] State state() const;
    [[nodiscard]] ibv_qp_attr attributes() const;

    // Makes an RC, UC or XRC queue pair ready. The peer must do the same before anything is sent to it.
    void connect(const Address& peer);
    // Goes to a state by way of those between, through `reset` if it must, with the attributes that each step needs.
    // `error` completes all outstanding work as flushed; `reset` forgets it.
    void move_to(State state);
    // ibv_modify_qp, for all else.
    void modify(const ibv_qp_attr& attributes, int mask);

    // UD multicast. Closing the queue pair detaches it.
    void attach(const Gid& group, std::uint16_t lid = 0);
    void detach(const Gid& group, std::uint16_t lid = 0);

    Posted post(const Work& work) noexcept {
        if (raw() == nullptr || work.extra_.kind != direct_) [[unlikely]]
            return post_translated({&work, 1});
        ibv_send_wr* refused;
        const int error = ibv_post_send(raw(), const_cast<ibv_send_wr*>(&work.request_), &refused);
        return {error == 0 ? 1U : 0U, error};
    }

    // One doorbell for the batch, which is linked in place during the call.
    Posted post(std::span<Work> batch) noexcept {
        if (raw() == nullptr || batch.empty()) [[unlikely]]
            return post_translated(batch);
        bool direct = batch.back().extra_.kind == direct_;
        for (std::size_t i = 1; i < batch.size(); ++i) {
            batch[i - 1].request_.next = &batch[i].request_;
            direct &= batch[i - 1].extra_.kind == direct_;
        }
        ibv_send_wr* refused = &batch.front().request_;
        const int error = direct ? ibv_post_send(raw(), refused, &refused) : 0;
        for (Work& work : batch) work.request_.next = nullptr;
        if (!direct) [[unlikely]]
            return post_translated(batch);
        if (error == 0 || refused == nullptr) [[likely]]
            return {error == 0 ? batch.size() : 0, error};
        return {static_cast<std::size_t>(reinterpret_cast<Work*>(refused) - batch.data()), error};
    }

    Posted post(Receive receive) noexcept { return post(std::span(&receive, 1)); }
    Posted post(std::span<Receive> batch) noexcept {
        if (raw() == nullptr || !takes_receives_) [[unlikely]]
            return refuse_receives();
        if (batch.empty()) return {};
        ibv_recv_wr* refused = nullptr;
        const int error = ibv_post_recv(raw(), Receive::link(batch), &refused);
        return {error == 0 ? batch.size() : Receive::index(batch, refused), error};
    }

private:
    friend detail::Inside;

    // Posts through the ibv_wr_* builders, or says why the work cannot be posted.
    Posted post_translated(std::span<const Work> batch) noexcept;
    Posted refuse_receives() const noexcept;

    Work::Kind direct_ = Work::Kind::none;  // The work that goes straight to ibv_post_send.
    bool takes_receives_ = false;
};

}  // namespace anyverbs
