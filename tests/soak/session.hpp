// The life of one end of a session: set-up, traffic, an orderly or a sudden end, and the last look at its memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "soak/board.hpp"
#include "soak/connection.hpp"
#include "soak/receiver.hpp"
#include "soak/sender.hpp"

namespace anyverbs::soak {

// In the order of Nic.
using Devices = std::array<Adapter, 3>;

class Session {
public:
    Session(const Devices& devices, Lane& lane, unsigned end, Tally& tally);

    // Never waits. Returns whether anything happened.
    bool step();
    // The owner then destroys it, and marks the end as closed.
    [[nodiscard]] bool is_over() const { return over_; }
    // Asks for an event, and returns the descriptor that will announce it.
    int arm();

private:
    // A copy of memory that the NIC may no longer write.
    struct Seal {
        View bytes;
        std::vector<std::uint8_t> copy;
    };

    bool set_up();
    bool exchange();
    bool wind_down();
    bool poll();
    bool take_leave();
    void remap();
    void cause_mishap();
    void flush();
    void fall_quiet();
    void seal(View bytes) { seals_.push_back({bytes, {bytes.begin(), bytes.end()}}); }
    void close();
    [[nodiscard]] bool stalled_for(std::chrono::microseconds time) const { return last_step_ - last_change_ > time; }

    Lane& lane_;
    const Plan& plan_;
    unsigned end_;
    End& own_;
    End& peer_;
    Tally& tally_;
    Connection connection_;
    Sender sender_;
    Receiver receiver_;
    std::vector<Seal> seals_;
    test::Clock::time_point last_step_ = test::Clock::now();
    test::Clock::time_point last_change_ = last_step_;
    bool mishap_due_;
    bool remap_due_ = true;
    bool peer_was_ready_ = false;
    bool caused_mishap_ = false;
    bool flushing_ = false;
    bool over_ = false;
};

}  // namespace anyverbs::soak
