// Processes connected all-to-all by reliable queue pairs.
#include <pthread.h>
#include <sched.h>

#include <array>
#include <ctime>
#include <thread>

#include "verbs_scale.hpp"

namespace anyverbs::bench {
namespace {

constexpr std::size_t completions_per_queue_pair = std::size_t{2} * queue_depth;
constexpr std::size_t queue_pairs_per_batch = max_mesh_processes;
constexpr int cq_depth = queue_pairs_per_batch * completions_per_queue_pair;

// One end of a connection: the `lane`th queue pair from process `rank` to process `peer`.
struct End {
    std::size_t rank;
    std::size_t peer;
    std::size_t lane;

    [[nodiscard]] End opposite() const { return {.rank = peer, .peer = rank, .lane = lane}; }
};

struct Resident {
    double own_share;  // A page that several processes map is divided among them.
    double mapped;     // It counts in full for each.
};

// Where the processes meet. It is made before they fork.
class Board {
public:
    explicit Board(const MeshShape& mesh)
        : shape(mesh),
          addresses(mesh.processes * mesh.processes * mesh.queue_pairs_per_peer, MAP_SHARED),
          grown_bytes(mesh.processes, MAP_SHARED),
          barrier_(1, MAP_SHARED) {
        pthread_barrierattr_t attr;
        pthread_barrierattr_init(&attr);
        pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
        check(pthread_barrier_init(barrier_.data(), &attr, static_cast<unsigned>(mesh.processes)),
              "pthread_barrier_init");
    }

    void meet() const { pthread_barrier_wait(barrier_.data()); }
    [[nodiscard]] std::size_t index(const End& end) const {
        return (end.rank * shape.processes + end.peer) * shape.queue_pairs_per_peer + end.lane;
    }

    MeshShape shape;
    Pages<Address> addresses;
    Pages<Resident> grown_bytes;

private:
    Pages<pthread_barrier_t> barrier_;
};

// Private and shared pages alike, but not program text.
Resident resident_bytes() {
    const char* rollup = "/proc/self/smaps_rollup";
    return {.own_share = status_bytes("Pss_Anon", rollup) + status_bytes("Pss_Shmem", rollup),
            .mapped = status_bytes("RssAnon") + status_bytes("RssShmem")};
}

// One process of the mesh. Its queue pairs all complete on one CQ.
class Member {
public:
    Member(const Board& board, std::size_t rank)
        : board_(board),
          rank_(rank),
          peers_(board.shape.processes - 1),
          count_(peers_ * board.shape.queue_pairs_per_peer),
          mailboxes_(count_, MAP_PRIVATE),
          mr_(own(ibv_reg_mr(device_.pd.get(), mailboxes_.data(), mailboxes_.bytes(), IBV_ACCESS_LOCAL_WRITE),
                  "ibv_reg_mr")),
          cq_(own(ibv_create_cq(device_.context.get(), cq_depth, nullptr, nullptr, 0), "ibv_create_cq")) {}

    void connect_all() {
        for (std::size_t i = 0; i < count_; ++i) {
            qps_.push_back(own(create_queue_pair(device_, cq_.get(), queue_depth, 1), "ibv_create_qp"));
            board_.addresses[board_.index(end(i))] = device_.address_of(qps_[i].get());
        }
        board_.meet();
        for (std::size_t i = 0; i < count_; ++i) {
            connect(qps_[i].get(), board_.addresses[board_.index(end(i).opposite())], device_.link);
            post_receives(i);
        }
        board_.meet();
    }

    // All processes work on the same whole lanes at a time, so that no CQ can overrun.
    void exchange() {
        const std::size_t batch = queue_pairs_per_batch / peers_ * peers_;
        for (std::size_t first = 0; first < count_; first += batch) {
            const std::size_t last = std::min(first + batch, count_);
            for (std::size_t i = first; i < last; ++i) post_sends(i);
            await((last - first) * completions_per_queue_pair);
            for (std::size_t i = first; i < last; ++i) {
                verify(i);
                post_receives(i);
            }
            board_.meet();
        }
    }

    // Never yields, as a program that was written for a core of its own would not.
    void all_to_all(std::size_t rounds) {
        std::vector<std::size_t> received(count_);
        std::array<std::size_t, 2> completed{};  // By the parity of the round: a peer can be one ahead.
        for (std::size_t round = 0; round < rounds; ++round) {
            for (std::size_t i = 0; i < count_; ++i) post_send(i, 0, round + 1);
            while (completed[round % 2] < 2 * count_) {
                for (const ibv_wc& completion : poll()) {
                    ++completed[(completion.opcode == IBV_WC_SEND ? round : take(completion.wr_id, received)) % 2];
                }
            }
            completed[round % 2] = 0;
        }
    }

    [[nodiscard]] double empty_poll_ns() const {
        constexpr int polls = 20'000;
        std::vector<double> samples(51);
        for (double& sample : samples) {
            sample = 1e9 / polls * seconds_of([&] {
                         ibv_wc completion;
                         for (int i = 0; i < polls; ++i) {
                             if (ibv_poll_cq(cq_.get(), 1, &completion) != 0) {
                                 throw std::runtime_error("an idle CQ was not empty");
                             }
                         }
                     });
        }
        return median(std::move(samples));
    }

private:
    struct Mailbox {
        std::array<std::uint64_t, queue_depth> sent;
        std::array<std::uint64_t, queue_depth> received;
    };

    [[nodiscard]] End end(std::size_t i) const {
        return {.rank = rank_, .peer = (rank_ + 1 + i % peers_) % board_.shape.processes, .lane = i / peers_};
    }
    // Different for every message of the mesh, and never zero.
    [[nodiscard]] std::uint64_t message(const End& sender, std::size_t slot) const {
        return board_.index(sender) * queue_depth + slot + 1;
    }
    [[nodiscard]] ibv_sge sge_of(const std::uint64_t& word) const {
        return {.addr = reinterpret_cast<std::uintptr_t>(&word), .length = sizeof word, .lkey = mr_->lkey};
    }

    void post_receive(std::size_t i, std::size_t slot) {
        ibv_sge sge = sge_of(mailboxes_[i].received[slot]);
        ibv_recv_wr request{.wr_id = i, .next = nullptr, .sg_list = &sge, .num_sge = 1};
        ibv_recv_wr* refused = nullptr;
        check(ibv_post_recv(qps_[i].get(), &request, &refused), "ibv_post_recv");
    }

    void post_send(std::size_t i, std::size_t slot, std::uint64_t value) {
        mailboxes_[i].sent[slot] = value;
        ibv_sge sge = sge_of(mailboxes_[i].sent[slot]);
        ibv_send_wr request{};
        request.wr_id = i;
        request.sg_list = &sge;
        request.num_sge = 1;
        request.opcode = IBV_WR_SEND;
        ibv_send_wr* refused = nullptr;
        check(ibv_post_send(qps_[i].get(), &request, &refused), "ibv_post_send");
    }

    void post_receives(std::size_t i) {
        for (std::size_t slot = 0; slot < queue_depth; ++slot) post_receive(i, slot);
    }

    void post_sends(std::size_t i) {
        for (std::size_t slot = 0; slot < queue_depth; ++slot) post_send(i, slot, message(end(i), slot));
    }

    // Valid until the next poll.
    std::span<const ibv_wc> poll() {
        const int found = ibv_poll_cq(cq_.get(), static_cast<int>(polled_.size()), polled_.data());
        if (found < 0) throw std::runtime_error("ibv_poll_cq failed");
        const std::span completions(polled_.data(), static_cast<std::size_t>(found));
        for (const ibv_wc& completion : completions) {
            if (completion.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(completion.status));
        }
        return completions;
    }

    void await(std::size_t completions) {
        while (completions > 0) {
            const std::size_t found = poll().size();
            if (found == 0) sched_yield();  // There may be more processes than cores.
            completions -= found;
        }
    }

    // Checks the next message of an all-to-all from one peer, and returns its round.
    std::size_t take(std::size_t i, std::vector<std::size_t>& received) {
        const std::size_t round = received[i]++;
        if (mailboxes_[i].received[round % queue_depth] != round + 1) {
            throw std::runtime_error("wrong data in round " + std::to_string(round));
        }
        post_receive(i, round % queue_depth);
        return round;
    }

    void verify(std::size_t i) const {
        for (std::size_t slot = 0; slot < queue_depth; ++slot) {
            if (mailboxes_[i].received[slot] != message(end(i).opposite(), slot)) {
                throw std::runtime_error("wrong data in message " + std::to_string(slot) + " of queue pair " +
                                         std::to_string(i));
            }
        }
    }

    const Board& board_;
    std::size_t rank_;
    std::size_t peers_;
    std::size_t count_;
    Device device_;
    Pages<Mailbox> mailboxes_;
    Owned<ibv_mr> mr_;
    Owned<ibv_cq> cq_;
    std::vector<Owned<ibv_qp>> qps_;
    std::array<ibv_wc, queue_depth> polled_{};
};

// The processor time of all threads, as a share of one core.
double idle_share(std::chrono::milliseconds time) {
    const std::clock_t before = std::clock();
    const double seconds = seconds_of([&] { std::this_thread::sleep_for(time); });
    return static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / seconds;
}

void take_part(const Board& board, std::size_t rank) {
    Member member(board, rank);
    board.meet();
    const Resident before = resident_bytes();
    const double seconds = seconds_of([&] {
        member.connect_all();
        member.exchange();
    });
    const Resident after = resident_bytes();
    board.grown_bytes[rank] = {after.own_share - before.own_share, after.mapped - before.mapped};
    board.meet();
    if (rank == 0) {
        const MeshShape& shape = board.shape;
        const auto most_per_queue_pair = [&](double Resident::*kind) {
            double most = 0;
            for (std::size_t i = 0; i < shape.processes; ++i) most = std::max(most, board.grown_bytes[i].*kind);
            return most / static_cast<double>((shape.processes - 1) * shape.queue_pairs_per_peer);
        };
        report("seconds", seconds);
        report("bytes_per_queue_pair", most_per_queue_pair(&Resident::own_share));
        report("mapped_bytes_per_queue_pair", most_per_queue_pair(&Resident::mapped));
        report("empty_poll_ns", member.empty_poll_ns());
        if (shape.idle_time.count() > 0) report("idle_share", idle_share(shape.idle_time));
    }
    board.meet();
}

}  // namespace

void measure_mesh(const MeshShape& shape) {
    const Board board(shape);
    Children members;
    for (std::size_t rank = 0; rank < shape.processes; ++rank) members.start([&] { take_part(board, rank); });
    members.join();
}

void measure_all_to_all(std::size_t processes, std::size_t rounds) {
    const Board board({.processes = processes, .queue_pairs_per_peer = 1, .idle_time = {}});
    Children members;
    for (std::size_t rank = 0; rank < processes; ++rank) {
        members.start([&] {
            Member member(board, rank);
            member.connect_all();
            member.exchange();  // The first message to a peer sets up the way there.
            const double seconds = seconds_of([&] {
                member.all_to_all(rounds);
                board.meet();
            });
            const auto messages = static_cast<double>(rounds * processes * (processes - 1));
            if (rank == 0) report("messages_per_second", messages / seconds);
        });
    }
    members.join();
}

}  // namespace anyverbs::bench
