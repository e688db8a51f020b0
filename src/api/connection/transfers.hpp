// The writes, reads and atomics of a connection. It cuts them into chunks, spreads those over the rails, and repeats
// the chunks of a rail that is lost.
//
// One RC queue pair carries work out in order. On SRD, or on several rails, a chunk instead waits for those in flight
// that touch the same bytes.
#pragma once

#include <exception>
#include <vector>

#include "api/connection/peer_keys.hpp"
#include "api/connection/rails.hpp"

namespace anyverbs::detail {

struct Job {
    // The last moves nothing, and holds its ticket until it is released.
    enum class Kind : std::uint8_t { write, read, fetch_add, compare_swap, placeholder };

    [[nodiscard]] std::span<const Move> moves() const {
        return only.length != 0 ? std::span(&only, 1) : std::span(batch.moves);
    }

    Kind kind = Kind::placeholder;
    bool is_fenced = false;
    Move only{};  // It spares a lone move an allocation.
    Inside::BatchContents batch{};
    std::array<std::uint64_t, 2> operands{};
    std::uint64_t id = 0;
    Ticket placeholder = 0;  // Of the write for an offer.

    std::size_t next = 0;  // The first move that is not wholly posted, and how much of it is.
    std::uint64_t offset = 0;
    std::uint32_t unfinished = 0;  // Chunks.
};

class Transfers {
public:
    // Each has its own tickets, so that neither waits for the other.
    enum class Lane : std::uint8_t { mail, program };

    Transfers(Rails& rails, PeerKeys& keys) : rails_(rails), keys_(keys) {}

    Ticket add(Lane lane, Job job);
    // Ends a placeholder that has `unfinished` set.
    void release(Ticket ticket);
    [[nodiscard]] Ticket started(Lane lane) const { return queue(lane).started; }
    [[nodiscard]] Ticket posted(Lane lane) const { return queue(lane).posted; }
    [[nodiscard]] Ticket succeeded(Lane lane) const { return queue(lane).succeeded; }
    // Whether there is work that only a later call can post.
    [[nodiscard]] bool has_backlog() const {
        return stranded_ != 0 ||
               std::ranges::any_of(queues_, [](const Queue& own) { return own.posted != own.started; });
    }

    void post() {
        if (has_backlog()) post_backlog();
    }
    // Of a chunk or a probe that has succeeded.
    void complete(unsigned rail, const Completion& completion);
    // Of a chunk that the device or the peer has refused.
    void refuse(const Completion& completion);
    // For a rail that has been closed while others go on.
    void strand(unsigned rail);

    // Something cannot be carried out, so the connection must end. There is an error if that is the program's work.
    [[nodiscard]] bool has_failed() const { return has_failed_; }
    [[nodiscard]] const std::exception_ptr& failure() const { return failure_; }

private:
    struct Queue {
        Job& at(Ticket ticket) { return jobs[ticket & (jobs.size() - 1)]; }

        std::vector<Job> jobs;  // A ring, by ticket.
        Ticket started = 0;
        Ticket posted = 0;
        Ticket succeeded = 0;
        std::uint32_t chunks = 0;
    };
    struct Chunk {
        // A write that is `landing` has been acknowledged, and may not be in the peer's memory yet.
        enum class State : std::uint8_t { free, posted, landing, stranded };

        Move move;
        Ticket ticket;
        Lane lane;
        Job::Kind kind;
        State state;
        std::uint8_t rail;
    };
    struct Load {
        std::uint32_t chunks = 0;
        std::uint64_t bytes = 0;
        bool needs_probe = false;
    };

    Queue& queue(Lane lane) { return queues_[static_cast<std::size_t>(lane)]; }
    [[nodiscard]] const Queue& queue(Lane lane) const { return queues_[static_cast<std::size_t>(lane)]; }

    void post_backlog();
    bool repost_stranded();
    bool cut(Lane lane, Ticket ticket);
    [[nodiscard]] std::optional<unsigned> choose_rail(Job::Kind kind) const;
    [[nodiscard]] bool collides(const Chunk& chunk) const;
    bool stage(const Chunk& chunk, std::uint32_t place);
    void ask_about_keys(const Chunk& chunk);
    void finish(Chunk& chunk);
    static void retire(Queue& own);
    void fail(const Chunk& chunk, Status status, const std::string& cause);

    Rails& rails_;
    PeerKeys& keys_;
    std::array<Queue, 2> queues_;
    std::vector<Chunk> chunks_;
    std::vector<std::uint32_t> free_;
    std::array<Load, most_rails> loads_;
    std::uint32_t stranded_ = 0;
    bool has_failed_ = false;
    std::exception_ptr failure_;
};

}  // namespace anyverbs::detail
