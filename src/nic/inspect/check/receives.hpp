// The buffers of posted receives, until messages take them.
#pragma once

#include <cstdint>
#include <map>
#include <memory_resource>
#include <optional>
#include <unordered_map>
#include <vector>

#include "nic/inspect/check/regions.hpp"
#include "nic/protocol/request.hpp"

namespace anyverbs::nic {
class ReceiveQueue;
}

namespace anyverbs::nic::check {

class Receives {
public:
    explicit Receives(Checker& checker) noexcept : checker_(checker) {}

    // As queue.post(). The first `scratch` bytes of each are for a routing header, and may well be shared.
    ibv_recv_wr* post(ReceiveQueue& queue, ibv_recv_wr* chain, std::uint32_t scratch) noexcept;
    void on_taken(ReceiveQueue& queue, std::uint32_t index, const Request& request);
    // Its receives have been flushed or thrown away.
    void forget(const ReceiveQueue& queue) noexcept;
    void forget_all() noexcept {
        recent_ = {};
        queues_.clear();
        buffers_.clear();
    }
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
    struct Note {
        const Stack* posted = nullptr;
        std::vector<Buffers::iterator> buffers;
    };

    std::vector<Note>& notes_of(const ReceiveQueue& queue);
    void note(ReceiveQueue& queue, std::uint32_t index, std::uint32_t scratch, const Stack* posted);
    std::optional<Buffers::iterator> claim(const ibv_sge& entry, std::uint64_t wr_id, const Stack* posted);
    void release(Note& note) noexcept;

    Checker& checker_;
    std::pmr::unsynchronized_pool_resource pool_;
    Buffers buffers_{&pool_};
    std::unordered_map<const ReceiveQueue*, std::vector<Note>> queues_;
    std::pair<const ReceiveQueue*, std::vector<Note>*> recent_{};
};

}  // namespace anyverbs::nic::check
