// Takes over the terminal on standard output, and gives it back as it was, also when a signal ends or stops us.
#pragma once

#include <chrono>
#include <string_view>

#include "cli/top_formats.hpp"

namespace anyverbs::cli {

// There can be only one.
class Terminal {
public:
    enum class Event : std::uint8_t { deadline, redraw, quit };

    Terminal();
    Terminal(const Terminal&) = delete;
    Terminal& operator=(const Terminal&) = delete;
    ~Terminal();

    // False for a file, a pipe, or a terminal that cannot move its cursor.
    static bool is_present();

    [[nodiscard]] Window window() const;
    void draw(std::string_view text) const;
    Event wait_until(std::chrono::steady_clock::time_point deadline);

private:
    int keys_;  // Negative if standard input is not the terminal.
};

}  // namespace anyverbs::cli
