#include "soak/worker.hpp"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "soak/dice.hpp"
#include "soak/footprint.hpp"
#include "soak/report.hpp"
#include "soak/session.hpp"

namespace anyverbs::soak {
namespace {

using namespace std::chrono_literals;

constexpr unsigned thread_count = 2;
constexpr unsigned stream_steps = 48;  // In a row, while they get somewhere.

std::atomic<bool> is_in_exec{false};

[[noreturn]] void die(const std::string& where, const std::exception& error) {
    // The kernel starts no thread for a process that is in execve, so a call for which the NIC needs one fails.
    const bool lacks_thread = std::string_view(error.what()).ends_with(std::generic_category().message(EAGAIN));
    while (lacks_thread && is_in_exec) pause();
    std::fprintf(stderr, "soak: process %d, %s:\n  %s\n", getpid(), where.c_str(), error.what());
    _exit(1);
}

// This process's end of a lane.
struct Seat {
    Seat(Lane& in, unsigned at) : lane(in), end(at) {}

    // The caller holds `turn`. The plan may be read only while the end is not closed.
    [[nodiscard]] bool is_for(unsigned thread) const {
        if (lane.ends.at(end).stage == Stage::closed) return false;
        return !lane.plan.own_thread || (lane.plan.seed >> (lane.plan.stream ? 0 : end)) % thread_count == thread;
    }

    bool step(const Devices& devices, Tally& tally) {
        std::atomic<Stage>& stage = lane.ends.at(end).stage;
        try {
            if (!session && stage == Stage::invited) session.emplace(devices, lane, end, tally);
            if (!session || !session->step()) return false;
            for (unsigned steps = 1; lane.plan.stream && steps < stream_steps && !session->is_over(); ++steps) {
                if (!session->step()) break;
            }
        } catch (const std::exception& error) {
            die("end " + std::to_string(end) + " of workers " + std::to_string(lane.ends[0].post) + " and " +
                    std::to_string(lane.ends[1].post) + (lane.disturbed ? ", disturbed, " : ", ") +
                    lane.plan.describe(),
                error);
        }
        if (session->is_over()) {
            session.reset();
            stage = Stage::closed;
        }
        return true;
    }

    Lane& lane;
    unsigned end;
    std::mutex turn;
    std::optional<Session> session;
};

// Threads that poll do the NIC's work themselves. While all of them sleep, it falls to the NIC's thread.
void drive(Board& board, const Devices& devices, std::deque<Seat>& seats, const std::atomic<bool>& sleepy,
           unsigned post, unsigned thread) {
    std::vector<pollfd> events;
    long idle_turns = 0;
    while (!board.over.at(post)) {
        bool busy = false;
        for (Seat& seat : seats) {
            const std::unique_lock turn(seat.turn, std::try_to_lock);
            if (turn && seat.is_for(thread)) busy |= seat.step(devices, board.tally);
        }
        idle_turns = busy ? 0 : idle_turns + 1;
        if (busy) continue;
        events.clear();
        for (Seat& seat : seats) {
            const std::unique_lock turn(seat.turn, std::try_to_lock);
            if (turn && seat.session && sleepy && seat.is_for(thread))
                events.push_back({seat.session->arm(), POLLIN, 0});
        }
        // No event announces a change on the board.
        const timespec pause{0, std::min(idle_turns, 4L) * (sleepy ? 2'000'000 : 500'000)};
        ppoll(events.data(), events.size(), &pause, nullptr);
    }
}

// Nobody supervises a child, so it watches for a hang itself.
void hold_session_alone(const Devices& devices, unsigned post, std::uint64_t seed, Tally& tally) {
    Lane lane{.plan = {seed, {Path::one_host}}, .ends = {{{.post = post}, {.post = post}}}};
    for (End& end : lane.ends) end.stage = Stage::invited;
    std::array<Seat, 2> seats{{{lane, 0}, {lane, 1}}};
    std::uint64_t progress = 0;
    auto since = test::Clock::now();
    while (lane.ends[0].stage != Stage::closed || lane.ends[1].stage != Stage::closed) {
        // This is for a call that never returns.
        alarm(2 * std::chrono::ceil<std::chrono::seconds>(test::patience()).count());
        const bool busy = seats[0].step(devices, tally);
        if (!seats[1].step(devices, tally) && !busy) std::this_thread::sleep_for(200us);
        const auto now = test::Clock::now();
        if (std::exchange(progress, progress_of(lane)) != progress_of(lane)) since = now;
        if (now - since > test::patience())
            die("a child of worker " + std::to_string(post), std::runtime_error(describe_hang(lane)));
    }
}

// Half the children hold a session with themselves, on the devices that they inherited.
[[noreturn]] void live_as_child(const Devices& devices, unsigned post, Dice& dice, Tally& tally) {
    std::this_thread::sleep_for(1ms * dice.below(30));
    // The sanitizers' own locks may have been held by a thread that is not in the child.
    if (!sanitized && dice.one_in(2)) hold_session_alone(devices, post, dice.bits(), tally);
    _exit(0);
}

void attend(Board& board, unsigned post, Dice& dice, const Devices& devices, std::atomic<bool>& sleepy) {
    for (pid_t child = 0; !board.over.at(post) || child != 0; std::this_thread::sleep_for(10ms)) {
        if (board.leaving.at(post)) {
            is_in_exec = true;
            exec_successor();
        }
        if (board.measuring.at(post)) {
            board.footprints.at(post) = measure_footprint();
            board.measuring.at(post) = false;
        }
        if (dice.one_in(30)) sleepy = dice.one_in(2);
        if (int status = 0; child != 0 && waitpid(child, &status, WNOHANG) == child) {
            if (status != 0) violation("a forked child ended with wait status " + std::to_string(status));
            child = 0;
        } else if (child == 0 && dice.one_in(100)) {
            child = fork();
            if (child == 0) live_as_child(devices, post, dice, board.tally);
            test::must(child < 0 ? -1 : 0);
            ++board.tally.forks;
        }
    }
}

}  // namespace

void work(Board& board, unsigned post, std::uint64_t seed) {
    const std::string name = "worker " + std::to_string(post);
    try {
        const Devices devices{Adapter(Nic::mlx5), Adapter(Nic::efa), Adapter(Nic::generic)};
        std::deque<Seat> seats;
        for (Lane& lane : board.lanes) {
            for (const unsigned end : {0U, 1U}) {
                if (lane.ends.at(end).post == post) seats.emplace_back(lane, end);
            }
        }
        Dice dice(seed);
        std::atomic<bool> sleepy = dice.one_in(2);
        std::array<std::jthread, thread_count> threads;
        for (unsigned thread = 0; thread < thread_count; ++thread)
            threads.at(thread) = std::jthread([&, thread] { drive(board, devices, seats, sleepy, post, thread); });
        try {
            attend(board, post, dice, devices, sleepy);
        } catch (const std::exception& error) {
            die(name, error);  // Unwinding further would wait for the threads.
        }
    } catch (const std::exception& error) {
        die(name, error);
    }
}

}  // namespace anyverbs::soak
