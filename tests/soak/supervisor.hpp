// Starts sessions in the lanes, kills and stops workers, and watches for hangs and growth. It opens no device.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "soak/board.hpp"
#include "soak/crew.hpp"
#include "soak/dice.hpp"

namespace anyverbs::soak {

struct Goal {
    std::chrono::seconds duration{30 * 60};
    // If either is given, the run ends as soon as it has both, and has used every kind of session. It fails if the
    // time is up first.
    std::uint64_t operations = 0;
    std::uint64_t kills = 0;
    std::uint64_t seed = 1;
};

struct Deeds {
    std::uint64_t sessions = 0;
    std::uint64_t execs = 0;
    std::uint64_t kills = 0;
    std::uint64_t stops = 0;
    std::array<std::uint64_t, trait_names.size()> kills_with{};  // Those that cut short a session with that trait.
};

class Supervisor {
public:
    Supervisor(Board& board, Crew& crew, const Goal& goal);

    // Throws at the first violation.
    Deeds run();
    [[nodiscard]] bool reached_counts() const;

private:
    using Time = test::Clock::time_point;

    struct Watch {
        std::uint64_t sessions = 0;
        std::uint64_t progress = 0;
        Time since;
    };

    // Returns whether any session is going on.
    bool tend_lanes(bool inviting);
    [[nodiscard]] bool has_workers(unsigned post) const;
    void invite(std::size_t number);
    void make_trouble();
    void replace(unsigned post);
    void count_kill(unsigned post);
    void resume();
    void rest();
    void leave_veterans_alone();
    Footprint footprint_of(unsigned post);

    Board& board_;
    Crew& crew_;
    const Goal& goal_;
    Dice dice_;
    Deeds deeds_;
    Time start_ = test::Clock::now();
    Time next_trouble_ = start_;
    std::optional<unsigned> stopped_;
    std::array<Watch, lane_count> watches_;
    std::array<Footprint, posts.size()> fresh_footprints_{};  // Before any session.
    std::array<std::optional<Footprint>, posts.size()> first_footprints_;
};

}  // namespace anyverbs::soak
