// Posts an end's script, and holds each completion and each fetched byte to the model.
#pragma once

#include <cstdint>
#include <vector>

#include "soak/board.hpp"
#include "soak/connection.hpp"
#include "soak/model.hpp"

namespace anyverbs::soak {

class Sender {
public:
    Sender(Lane& lane, unsigned end, Connection& connection, Tally& tally);

    // Posts as many as there is room for, up to that index. Returns whether there were any.
    bool post_until(std::uint32_t limit);
    void complete(const ibv_wc& completion);
    // For a peer that has lost the messages which would have returned our credits.
    void write_off_credits() { written_off_ = messages_; }
    void publish();

    [[nodiscard]] std::uint32_t posted() const { return posted_; }
    [[nodiscard]] bool all_succeeded() const { return succeeded_ == plan_.operations; }
    [[nodiscard]] bool awaits_completions() const { return failed_ ? retired_ != posted_ : retired_ < signalled_; }

private:
    struct Flight {
        Operation operation;
        bool completed;
        bool successful;
    };

    Flight& flight(std::uint32_t index) { return flights_[index % plan_.depth]; }
    [[nodiscard]] Route route_of(const Operation& operation) const;
    void retire(const Flight& oldest);

    Lane& lane_;
    const Plan& plan_;
    unsigned end_;
    Connection& connection_;
    Tally& tally_;
    Window peers_window_;
    std::vector<Flight> flights_;
    std::vector<std::uint32_t> busy_until_;  // For each cell: one more than the last operation that could be overtaken.
    std::uint32_t posted_ = 0;
    std::uint32_t signalled_ = 0;  // One more than the last signalled operation.
    std::uint32_t retired_ = 0;
    std::uint32_t succeeded_ = 0;
    std::uint32_t messages_ = 0;
    std::uint32_t written_off_ = 0;
    bool failed_ = false;
    std::array<std::uint32_t, route_names.size()> untallied_{};
    std::uint64_t untallied_bytes_ = 0;
};

}  // namespace anyverbs::soak
