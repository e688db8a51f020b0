// What the keys of a peer with several rails stand for. The peer is asked once about each. See rail_domains.hpp.
#pragma once

#include <unordered_map>
#include <vector>

#include "api/connection/protocol.hpp"
#include "api/rail_domains.hpp"

namespace anyverbs::detail {

class PeerKeys {
public:
    // Null until the peer has answered. Empty if it has no such region.
    [[nodiscard]] const std::optional<RailKeys>* find(std::uint32_t key) const;
    [[nodiscard]] bool is_asking() const { return !wanted_.empty(); }
    // Adds a key that is not known to the next question. False once that is full.
    bool want(std::uint32_t key);

    // These two give the body of a packet, and take it to be sent.
    [[nodiscard]] bool owes_question() const { return is_asking() && !has_asked_; }
    std::vector<std::byte> question();
    [[nodiscard]] bool owes_answer() const { return !asked_of_us_.empty(); }
    std::vector<std::byte> answer(RailDomains* ours);

    void take_question(Bytes body);
    void take_answer(Bytes body);
    // After the loss of a rail, which the question or its answer may have been on.
    void ask_again() { has_asked_ = false; }

private:
    std::unordered_map<std::uint32_t, std::optional<RailKeys>> known_;
    std::vector<std::uint32_t> wanted_;
    bool has_asked_ = false;
    std::vector<std::uint32_t> asked_of_us_;
};

}  // namespace anyverbs::detail
