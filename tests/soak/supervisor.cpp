#include "soak/supervisor.hpp"

#include <algorithm>
#include <csignal>
#include <iostream>
#include <thread>
#include <utility>

#include "soak/footprint.hpp"
#include "soak/model.hpp"
#include "soak/report.hpp"

namespace anyverbs::soak {
namespace {

using namespace std::chrono_literals;

constexpr auto tick = 2ms;
constexpr test::Clock::duration first_rest = 3s;  // Each later one comes when the run is twice as old.

bool is_idle(const Lane& lane) { return lane.ends[0].stage == Stage::closed && lane.ends[1].stage == Stage::closed; }

}  // namespace

Supervisor::Supervisor(Board& board, Crew& crew, const Goal& goal)
    : board_(board), crew_(crew), goal_(goal), dice_(goal.seed) {
    auto* lane = board.lanes.begin();
    for_each_pair([&](unsigned first, unsigned second) {
        lane->ends[0].post = first;
        lane->ends[1].post = second;
        ++lane;
    });
}

Deeds Supervisor::run() {
    for (unsigned post = 0; post < posts.size(); ++post) crew_.start(post, dice_.bits());
    for (unsigned post = 0; post < posts.size(); ++post) {
        if (posts.at(post).veteran) fresh_footprints_.at(post) = footprint_of(post);
    }
    const bool counts = goal_.operations != 0 || goal_.kills != 0;
    for (auto next_rest = first_rest; !(counts && reached_counts() && unused_kind(board_.tally, crew_).empty());
         std::this_thread::sleep_for(tick)) {
        const auto now = test::Clock::now();
        if (now - start_ >= goal_.duration) break;
        if (now - start_ >= next_rest) {
            rest();
            next_rest = 2 * (test::Clock::now() - start_);
        }
        tend_lanes(true);
        if (now >= next_trouble_) make_trouble();
    }
    rest();
    leave_veterans_alone();
    return deeds_;
}

bool Supervisor::reached_counts() const {
    return total_operations(board_.tally) >= goal_.operations && deeds_.kills >= goal_.kills;
}

bool Supervisor::tend_lanes(bool inviting) {
    crew_.check();
    const auto now = test::Clock::now();
    bool any = false;
    for (std::size_t number = 0; number < watches_.size(); ++number) {
        const Lane& lane = board_.lanes.at(number);
        Watch& watch = watches_.at(number);
        if (is_idle(lane)) {
            if (inviting) invite(number);
            watch.since = now;
            continue;
        }
        any = true;
        if (const std::uint64_t progress = progress_of(lane); std::exchange(watch.progress, progress) != progress)
            watch.since = now;
        if (now - watch.since > test::patience()) violation(describe_hang(lane));
    }
    return any;
}

// The queue pairs of a device that exchanges packets all use the NIC's first worker.
bool Supervisor::has_workers(unsigned post) const {
    return posts.at(post).island == Path::one_host || !crew_.offers(posts.at(post).island);
}

void Supervisor::invite(std::size_t number) {
    Lane& lane = board_.lanes.at(number);
    const Post& first = posts.at(lane.ends[0].post);
    const Path island = crew_.offers(first.island) ? first.island : Path::one_host;
    const bool is_one_worker = lane.ends[0].post == lane.ends[1].post;
    // On a busy machine only a worker that talks to itself can keep a stream going without waiting for a core.
    const std::uint32_t stream_odds = is_one_worker ? 2 : 8;
    const Path path = first.host == posts.at(lane.ends[1].post).host ? Path::one_host : island;
    const Setting setting{.path = path,
                          .has_workers = has_workers(lane.ends[0].post),
                          .has_frames = island == Path::roce && path == Path::one_host && !is_one_worker,
                          .stream_odds = goal_.operations != 0 ? stream_odds : 0};
    lane.plan = {Dice(goal_.seed, ++watches_.at(number).sessions * watches_.size() + number).bits(), setting};
    lane.disturbed = lane.hurried = false;
    for (End& end : lane.ends) end.posted = end.succeeded = end.heard = 0;
    for (End& end : lane.ends) end.stage = Stage::invited;
    ++deeds_.sessions;
}

// A stop lasts until the next trouble, which may be the stopped worker's death.
void Supervisor::make_trouble() {
    const unsigned post = dice_.below(posts.size());
    if (!posts.at(post).veteran && !dice_.one_in(4)) replace(post);
    resume();
    if (dice_.one_in(4)) {
        stopped_ = dice_.below(posts.size());
        crew_.signal(*stopped_, SIGSTOP);
        ++deeds_.stops;
    }
    // On a busy machine a kill takes long, and that time counts towards the pause.
    next_trouble_ = std::max(next_trouble_, test::Clock::now() - 1s) + 1ms * dice_.below(140);
}

void Supervisor::replace(unsigned post) {
    const auto for_each_end = [&](auto act) {
        for (Lane& lane : board_.lanes) {
            for (End& end : lane.ends) {
                if (end.post == post) act(lane, end);
            }
        }
    };
    for_each_end([](Lane& lane, End&) { lane.disturbed = true; });
    if (dice_.one_in(6)) {
        if (stopped_ == post) resume();
        crew_.exec(post, [this] { resume(); });  // A writer that was stopped in mid-copy goes on.
        ++deeds_.execs;
    } else {
        if (stopped_ == post) stopped_.reset();
        count_kill(post);
        crew_.kill(post);
    }
    for_each_end([](Lane&, End& end) { end.stage = Stage::closed; });
    crew_.start(post, dice_.bits());
}

void Supervisor::count_kill(unsigned post) {
    ++deeds_.kills;
    for (std::size_t trait = 0; trait < trait_names.size(); ++trait) {
        const auto is_cut_short = [&](const Lane& lane) {
            return lane.plan.has(Trait(trait)) && std::ranges::any_of(lane.ends, [&](const End& end) {
                       return end.post == post && end.stage >= Stage::created;
                   });
        };
        if (std::ranges::any_of(board_.lanes, is_cut_short)) ++deeds_.kills_with.at(trait);
    }
}

void Supervisor::resume() {
    if (stopped_) crew_.signal(*stopped_, SIGCONT);
    stopped_.reset();
}

// Lets all sessions end, so that what the veterans then hold is the NIC's alone.
void Supervisor::rest() {
    resume();
    for (Lane& lane : board_.lanes) lane.hurried = lane.plan.stream;
    while (tend_lanes(false)) std::this_thread::sleep_for(tick);
    std::cout << std::chrono::round<std::chrono::seconds>(test::Clock::now() - start_).count()
              << " s: " << total_operations(board_.tally) << " operations, " << deeds_.kills << " kills\n";
    for (unsigned post = 0; post < posts.size(); ++post) {
        if (!posts.at(post).veteran) continue;
        const Footprint now = footprint_of(post);
        std::cout << "  worker " << post << ": " << describe(now) << std::endl;
        std::optional<Footprint>& first = first_footprints_.at(post);
        if (!first) first = now;
        if (!is_flat(*first, now, has_workers(post), posts.at(post).island == Path::roce))
            violation("worker " + std::to_string(post) + " has grown from " + describe(*first));
    }
}

// With no peer left there is little to allow for, so even a short run shows what each death has left behind.
void Supervisor::leave_veterans_alone() {
    crew_.dismiss_all_but_veterans();
    std::cout << "With no peer left:\n";
    for (unsigned post = 0; post < posts.size(); ++post) {
        if (!posts.at(post).veteran) continue;
        const Footprint& fresh = fresh_footprints_.at(post);
        Footprint now{};
        const bool is_rid =
            test::happens_within(test::patience(), [&] { return is_rid_of_peers(fresh, now = footprint_of(post)); });
        std::cout << "  worker " << post << ": " << describe(now) << std::endl;
        if (!is_rid)
            violation("worker " + std::to_string(post) + " holds on to its peers. It began with " + describe(fresh));
    }
}

Footprint Supervisor::footprint_of(unsigned post) {
    board_.measuring.at(post) = true;
    if (!test::happens_within(test::patience(), [&] { return crew_.check(), !board_.measuring.at(post); }))
        violation("worker " + std::to_string(post) + " hangs");
    return board_.footprints.at(post);
}

}  // namespace anyverbs::soak
