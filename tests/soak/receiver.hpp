// Keeps receives posted, and holds each message to the peer's script.
#pragma once

#include <cstdint>
#include <vector>

#include "soak/board.hpp"
#include "soak/connection.hpp"

namespace anyverbs::soak {

class Receiver {
public:
    Receiver(Lane& lane, unsigned end, Connection& connection, Tally& tally);

    void post_all();
    void complete(const ibv_wc& completion);
    void publish() { lane_.ends.at(end_).heard = heard_; }
    void stop_posting() { posting_ = false; }
    void excuse_loss() { loss_excused_ = true; }
    // The peer's messages before that operation must have come.
    void expect_until(std::uint32_t index);

    [[nodiscard]] bool may_lose() const { return loss_excused_; }
    [[nodiscard]] bool has_all() const { return next_ == plan_.operations; }
    [[nodiscard]] std::uint32_t outstanding() const { return outstanding_; }

private:
    [[nodiscard]] Operation scripted(std::uint32_t index) const { return plan_.operation(1 - end_, index); }
    void post(std::uint32_t slot);
    void skip_to_missing_message();
    Operation identify(const ibv_wc& completion);

    Lane& lane_;
    const Plan& plan_;
    unsigned end_;
    Connection& connection_;
    Tally& tally_;
    std::vector<bool> is_posted_;
    std::vector<bool> arrived_;
    std::uint32_t outstanding_ = 0;
    std::uint32_t completed_ = 0;
    std::uint32_t next_ = 0;  // The first message that has not come.
    std::uint32_t heard_ = 0;
    bool posting_ = true;
    bool loss_excused_;
};

}  // namespace anyverbs::soak
