// The worker processes: starts them with their settings, signals them, and notices one that ends by itself.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>

#include "soak/board.hpp"
#include "soak/network.hpp"

namespace anyverbs::soak {

class Crew {
public:
    // An island whose hosts cannot be had is on one host.
    Crew(Board& board, const Network* network, bool simulates_hosts);
    Crew(const Crew&) = delete;
    Crew& operator=(const Crew&) = delete;
    ~Crew();

    void start(unsigned post, std::uint64_t seed);
    void signal(unsigned post, int number) const;
    void kill(unsigned post);
    // Has it exec a program that watches its old addresses, and waits for that to end.
    void exec(unsigned post, const std::function<void()>& meanwhile);
    // Throws if a worker has ended, or a killed worker's child has failed.
    void check();
    // Waits for them to exit cleanly.
    void dismiss_all_but_veterans();
    // Ends the run, and waits for all to exit cleanly. Returns the lines that their NICs wrote for --counters.
    std::string dismiss();

    [[nodiscard]] bool offers(Path path) const {
        return path == Path::one_host || (path == Path::roce ? network_ != nullptr : simulates_hosts_);
    }

private:
    void settle(const Post& post, std::uint64_t seed) const;

    Board& board_;
    const Network* network_;
    bool simulates_hosts_;
    test::Descriptor counters_;
    std::array<pid_t, posts.size()> pids_{};
};

}  // namespace anyverbs::soak
