// The reads and atomics of one send queue that have not started, and the later work that needs a fence behind them.
//
// A card starts a request without waiting for the answer to an earlier read, and its responder may fetch the bytes of a
// read after it has carried out later requests. Only IBV_SEND_FENCE makes it wait. A read that has started is left
// out: the program may have seen its bytes arrive.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "nic/inspect/check/stacks.hpp"
#include "nic/protocol/work.hpp"

namespace anyverbs::nic {
class QueuePair;
}

namespace anyverbs::nic::check {

class Findings;

class Fences {
public:
    struct Fetch {
        std::uint64_t wr_id;
        const Stack* posted;
        std::uint32_t position;
        Operation operation;
    };

    // Gives the fetch whose buffer the work sends from, if any. Whether that does harm shows only later.
    std::optional<Fetch> on_posted(Findings& findings, const QueuePair& owner, Work& work, std::uint32_t position,
                                   const Stack* posted) {
        if (uses_.empty() && !fetches(work.operation)) return std::nullopt;
        return follow(findings, owner, work, position, posted);
    }
    void on_started(std::uint32_t position) noexcept {
        if (uses_.empty() || has_started(position)) return;
        first_waiting_ = position + 1;
        if (has_started(newest_)) uses_.clear();
    }

private:
    // Addresses can be compared only within one of these.
    enum class Space : std::uint8_t { local_bytes, remote_bytes, local_key, remote_key };
    struct Range {
        Space space;
        std::uint64_t key;  // For the remote ones on DC, the target's number too.
        std::uint64_t start;
        std::uint64_t length = 1;
    };
    struct Use {
        std::uint64_t end;
        Fetch by;
    };
    using Uses = std::map<std::pair<std::pair<Space, std::uint64_t>, std::uint64_t>, Use>;

    std::optional<Fetch> follow(Findings& findings, const QueuePair& owner, Work& work, std::uint32_t position,
                                const Stack* posted);
    void remember(const QueuePair& owner, Work& work, const Fetch& fetch);
    void add(const Range& range, const Fetch& fetch);
    Uses::iterator last_overlap(const Range& range) noexcept;
    std::optional<Fetch> user_of(const Range& range) noexcept;
    [[nodiscard]] bool has_started(std::uint32_t position) const noexcept {
        return static_cast<std::int32_t>(position - first_waiting_) < 0;
    }

    Uses uses_;  // By space and start. No two overlap.
    std::size_t prune_at_ = 0;
    std::uint32_t first_waiting_ = 0;
    std::uint32_t newest_ = 0;
};

}  // namespace anyverbs::nic::check
