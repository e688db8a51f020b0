#include "api/connection/transfers.hpp"

namespace anyverbs::detail {
namespace {

using Kind = Job::Kind;

// These are for each rail. The rest of its send queue is for packets and probes.
constexpr std::uint32_t most_chunks = 128;
constexpr std::uint32_t fullest_queue = Rail::send_depth - protocol::window - 16;
// With several rails. Less in flight leaves less to a slow one, and to repeat after a loss.
constexpr std::uint64_t stripe = 512 << 10;
constexpr std::uint64_t most_bytes = 8 << 20;

constexpr std::size_t look_ahead = 4096;  // In moves, for keys to ask about.
constexpr std::size_t largest_idle_ring = 1024;

bool is_atomic(Kind kind) { return kind == Kind::fetch_add || kind == Kind::compare_swap; }

bool overlap(std::uint64_t one, std::uint64_t its_length, std::uint64_t other, std::uint64_t other_length) {
    return one - other < other_length || other - one < its_length;
}

Work work_for(const Job& job, const Slice& local, const RemoteBuffer& remote) {
    switch (job.kind) {
        case Kind::write: return Work::write(local, remote);
        case Kind::read: return Work::read(local, remote);
        case Kind::fetch_add: return Work::fetch_add(local, remote, job.operands[0]);
        default: return Work::compare_swap(local, remote, job.operands[0], job.operands[1]);
    }
}

}  // namespace

Ticket Transfers::add(Lane lane, Job job) {
    Queue& own = queue(lane);
    if (own.started - own.succeeded == own.jobs.size()) {
        std::vector<Job> larger(std::max<std::size_t>(2 * own.jobs.size(), 4));
        for (Ticket ticket = own.succeeded + 1; ticket <= own.started; ++ticket)
            larger[ticket & (larger.size() - 1)] = std::move(own.at(ticket));
        own.jobs = std::move(larger);
    }
    own.at(++own.started) = std::move(job);
    return own.started;
}

void Transfers::release(Ticket ticket) {
    queue(Lane::program).at(ticket).unfinished = 0;
    retire(queue(Lane::program));
}

void Transfers::post_backlog() {
    if (repost_stranded()) {
        for (const Lane lane : {Lane::mail, Lane::program}) {
            Queue& own = queue(lane);
            while (own.posted != own.started && cut(lane, own.posted + 1)) ++own.posted;
            retire(own);
        }
    }
    rails_.for_each_live([&](unsigned index, Rail& rail) {
        if (std::exchange(loads_[index].needs_probe, false)) rail.stage_probe();
        rail.ring();
    });
}

// False if new chunks must leave it the room.
bool Transfers::repost_stranded() {
    for (std::uint32_t place = 0; stranded_ != 0 && rails_.is_loss_agreed(); ++place) {
        Chunk& chunk = chunks_[place];
        if (chunk.state != Chunk::State::stranded) continue;
        const std::optional<unsigned> rail = choose_rail(chunk.kind);
        if (!rail) return false;
        chunk.rail = *rail;
        if (!stage(chunk, place)) return false;
        chunk.state = Chunk::State::posted;
        --stranded_;
    }
    return true;
}

// Posts as much of a job as can go now. True if that is all of it.
bool Transfers::cut(Lane lane, Ticket ticket) {
    Queue& own = queue(lane);
    Job& job = own.at(ticket);
    const bool is_guarded = lane == Lane::program && !rails_.keep_order();
    if (is_guarded && (job.is_fenced || is_atomic(job.kind)) && job.next == 0 && job.offset == 0 && own.chunks != 0)
        return false;
    for (const std::span moves = job.moves(); job.next != moves.size();) {
        const std::optional<unsigned> rail = choose_rail(job.kind);
        if (!rail) return false;
        Chunk chunk{moves[job.next], ticket, lane, job.kind, Chunk::State::posted, static_cast<std::uint8_t>(*rail)};
        const std::uint64_t left = chunk.move.length - job.offset;
        chunk.move.local += job.offset;
        chunk.move.remote += job.offset;
        chunk.move.length =
            std::min<std::uint64_t>({left, rails_[*rail].longest_operation(), rails_.are_several() ? stripe : rest});
        if (free_.empty()) {
            chunks_.push_back({.state = Chunk::State::free});
            free_.reserve(chunks_.capacity());
            free_.push_back(chunks_.size() - 1);
        }
        if ((is_guarded && collides(chunk)) || !stage(chunk, free_.back())) return false;
        chunks_[free_.back()] = chunk;
        free_.pop_back();
        ++job.unfinished;
        ++own.chunks;
        job.offset = chunk.move.length == left ? 0 : job.offset + chunk.move.length;
        if (job.offset == 0) ++job.next;
    }
    return true;
}

// Two devices' atomics do not exclude each other, so those keep to one rail.
std::optional<unsigned> Transfers::choose_rail(Kind kind) const {
    std::optional<unsigned> best;
    rails_.for_each_live([&](unsigned index, const Rail& rail) {
        const Load& load = loads_[index];
        const bool is_full = load.chunks >= most_chunks || rail.in_flight() >= fullest_queue ||
                             (rails_.are_several() && load.bytes >= most_bytes);
        if (is_full || (is_atomic(kind) && index != rails_.first_live())) return;
        if (!best || load.bytes < loads_[*best].bytes) best = index;
    });
    return best;
}

bool Transfers::collides(const Chunk& chunk) const {
    if (queue(Lane::program).chunks == 0) return false;
    const Move& move = chunk.move;
    return std::ranges::any_of(chunks_, [&](const Chunk& other) {
        if (other.state == Chunk::State::free || other.lane != Lane::program) return false;
        return ((chunk.kind != Kind::read || other.kind != Kind::read) &&
                overlap(move.remote, move.length, other.move.remote, other.move.length)) ||
               ((chunk.kind != Kind::write || other.kind != Kind::write) &&
                overlap(move.local, move.length, other.move.local, other.move.length));
    });
}

// False if it has failed, or must wait for the peer's keys.
bool Transfers::stage(const Chunk& chunk, std::uint32_t place) {
    const Move& move = chunk.move;
    RemoteBuffer remote{move.remote, move.length, move.remote_key};
    if (rails_.peer_spans()) {
        const std::optional<RailKeys>* keys = keys_.find(move.remote_key);
        if (keys == nullptr) return ask_about_keys(chunk), false;
        if (!*keys) {
            fail(chunk, Status::remote_access_error,
                 fmt::format("the peer has no open region with the key {:#x} in the domain of this connection",
                             move.remote_key));
            return false;
        }
        remote.key = (**keys)[chunk.rail];
    }
    const std::optional<RailKeys> local_keys = rails_.local_keys(move.local_key);
    if (!local_keys) return fail(chunk, Status::local_protection_error, "its local region has been closed"), false;

    Rail& rail = rails_[chunk.rail];
    const Job& job = queue(chunk.lane).at(chunk.ticket);
    const Slice local{move.local, static_cast<std::uint32_t>(move.length), (*local_keys)[chunk.rail]};
    rail.stage(
        work_for(job, local, remote).id(tag(Purpose::chunk, place)).fenced(job.is_fenced && rails_.keep_order()));
    Load& load = loads_[chunk.rail];
    ++load.chunks;
    load.bytes += move.length;
    load.needs_probe |= chunk.kind == Kind::write && rails_.are_several() && rail.keeps_order();
    return true;
}

void Transfers::ask_about_keys(const Chunk& chunk) {
    if (keys_.is_asking()) return;
    keys_.want(chunk.move.remote_key);
    Queue& own = queue(chunk.lane);
    std::size_t seen = 0;
    for (Ticket ticket = own.posted + 1; ticket <= own.started; ++ticket) {
        for (const Move& move : own.at(ticket).moves().subspan(own.at(ticket).next)) {
            if (!keys_.want(move.remote_key) || ++seen == look_ahead) return;
        }
    }
}

// A card acknowledges a write before the bytes are in memory, and work on another rail could overtake them.
void Transfers::complete(unsigned rail, const Completion& completion) {
    if (purpose_of(completion) == Purpose::probe) {
        for (Chunk& chunk : chunks_) {
            if (chunk.state == Chunk::State::landing && chunk.rail == rail) finish(chunk);
        }
        return;
    }
    Chunk& chunk = chunks_[value_of(completion)];
    if (chunk.kind == Kind::write && rails_.are_several() && rails_[rail].keeps_order()) {
        chunk.state = Chunk::State::landing;
    } else {
        finish(chunk);
    }
}

void Transfers::finish(Chunk& chunk) {
    Queue& own = queue(chunk.lane);
    chunk.state = Chunk::State::free;
    free_.push_back(&chunk - chunks_.data());
    --loads_[chunk.rail].chunks;
    loads_[chunk.rail].bytes -= chunk.move.length;
    --own.chunks;
    if (--own.at(chunk.ticket).unfinished == 0) retire(own);
}

void Transfers::retire(Queue& own) {
    while (own.succeeded != own.posted && own.at(own.succeeded + 1).unfinished == 0) {
        if (Job& job = own.at(++own.succeeded); job.batch.pieces != 0) job.batch = {};
    }
    if (own.succeeded == own.started && own.jobs.size() > largest_idle_ring) own.jobs = std::vector<Job>();
}

void Transfers::refuse(const Completion& completion) {
    fail(chunks_[value_of(completion)], completion.status(),
         cause_of_work(completion.status(), completion.queue_pair(), completion.id()));
}

void Transfers::strand(unsigned rail) {
    for (Chunk& chunk : chunks_) {
        if (chunk.state == Chunk::State::free || chunk.state == Chunk::State::stranded || chunk.rail != rail) continue;
        chunk.state = Chunk::State::stranded;
        ++stranded_;
        if (!is_atomic(chunk.kind)) continue;
        fail(chunk, Status::retries_exceeded,
             fmt::format("the rail of {} was lost under an atomic, which may or may not have taken effect",
                         rails_[rail].device().name));
    }
}

void Transfers::fail(const Chunk& chunk, Status status, const std::string& cause) {
    if (std::exchange(has_failed_, true)) return;
    const Ticket ticket = chunk.lane == Lane::program                ? chunk.ticket
                          : status == Status::local_protection_error ? queue(chunk.lane).at(chunk.ticket).placeholder
                                                                     : 0;
    if (ticket == 0) return;
    const Job& job = queue(Lane::program).at(ticket);
    const bool has_parts = job.batch.pieces > 1 || !job.batch.tensors.empty();
    failure_ =
        std::make_exception_ptr(Error(fmt::format("operation {} of the connection", ticket), EIO,
                                      fmt::format("{}{}. This ended the connection",
                                                  has_parts ? job.batch.name_of(chunk.move.piece) + ": " : "", cause),
                                      status, job.id));
}

}  // namespace anyverbs::detail
