// The buffers of posted receives, until messages take them and the program polls those.
#pragma once

#include <cstdint>
#include <map>
#include <memory_resource>
#include <optional>
#include <unordered_map>
#include <vector>

#include "nic/inspect/check/landings.hpp"
#include "nic/inspect/check/regions.hpp"
#include "nic/protocol/request.hpp"
#include "nic/queues/completion.hpp"

namespace anyverbs::nic {
class ReceiveQueue;
}

namespace anyverbs::nic::check {

class Receives {
public:
    explicit Receives(Checker& checker) noexcept : checker_(checker) {}

    // As queue.post(). The first `scratch` bytes of each are for a routing header, and may well be shared.
    ibv_recv_wr* post(ReceiveQueue& queue, ibv_recv_wr* chain, std::uint32_t scratch) noexcept;
    // Before the bytes of the message land.
    void on_taken(ReceiveQueue& queue, std::uint32_t index, const Request& request);
    void on_polled(const Completion& completion) noexcept;
    // Its receives have been flushed or thrown away.
    void forget(const ReceiveQueue& queue) noexcept;
    void forget_all() noexcept;
    void forget_peer_of(std::uint32_t qpn) noexcept { next_psns_.erase(qpn); }
    void on_loss(const Loss& loss);

private:
    struct Buffer {
        std::uint64_t length;
        std::uint32_t key;
        std::uint32_t receives;
        std::uint64_t wr_id;  // These two are of the first.
        const Stack* posted;
        std::optional<Loss> deregistration;
    };
    using Buffers = std::pmr::map<std::uint64_t, Buffer>;  // By address. No two overlap.
    struct Watched {
        Landings::Claim claim;
        std::uint64_t offset;  // In the receive.
    };
    struct Note {
        const Stack* posted = nullptr;
        std::vector<Buffers::iterator> buffers;
        std::vector<Watched> watched;
    };
    // A claim of a receive that has been taken. Its bytes may land as late as in the poll.
    struct Taken {
        std::uint64_t start;
        std::uint64_t serial;
        bool is_last;
    };
    struct Queue {
        explicit Queue(std::pmr::memory_resource* pool) : taken(pool) {}

        std::vector<Note> notes;
        std::pmr::multimap<std::uint64_t, Taken> taken;  // By wr_id, and then oldest first.
        std::uint64_t ever_taken = 0;
    };
    using QueueId = const std::uint32_t*;  // Its count of released slots, by which a completion names it.

    Queue& queue_of(const ReceiveQueue& queue);
    void note(ReceiveQueue& queue, std::uint32_t index, std::uint32_t scratch, const Stack* posted);
    std::optional<Buffers::iterator> claim(const ibv_sge& entry, std::uint64_t wr_id, const Stack* posted);
    void check_unchanged(const Note& note, std::uint64_t wr_id, const Request& request);
    void release(Note& note) noexcept;
    void release(Queue& queue) noexcept;

    Checker& checker_;
    std::pmr::unsynchronized_pool_resource pool_;
    Buffers buffers_{&pool_};
    std::unordered_map<QueueId, Queue> queues_;
    std::pair<QueueId, Queue*> recent_{};
    std::unordered_map<std::uint32_t, std::uint32_t> next_psns_;  // By queue pair: what follows its last message.
};

}  // namespace anyverbs::nic::check
