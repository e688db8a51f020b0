#include "api/connection/peer_keys.hpp"

namespace anyverbs::detail {
namespace {

constexpr std::size_t key_size = sizeof(std::uint32_t);
constexpr std::size_t entry_size = (2 + most_rails) * key_size;
constexpr std::size_t most_in_question = protocol::longest_body / entry_size;
constexpr std::size_t most_known = 65536;  // We never learn that a region has been closed.

}  // namespace

const std::optional<RailKeys>* PeerKeys::find(std::uint32_t key) const {
    const auto found = known_.find(key);
    return found != known_.end() ? &found->second : nullptr;
}

bool PeerKeys::want(std::uint32_t key) {
    if (!known_.contains(key) && std::ranges::find(wanted_, key) == wanted_.end()) wanted_.push_back(key);
    return wanted_.size() < most_in_question;
}

std::vector<std::byte> PeerKeys::question() {
    std::vector<std::byte> body(wanted_.size() * key_size);
    for (std::size_t i = 0; i != wanted_.size(); ++i) store(&body[i * key_size], wanted_[i]);
    has_asked_ = true;
    return body;
}

// A repeated question may overtake the next one, so none replaces another.
void PeerKeys::take_question(Bytes body) {
    const std::size_t count = std::min(body.size() / key_size, most_in_question);
    for (std::size_t i = 0; i != count && asked_of_us_.size() < 2 * most_rails * most_in_question; ++i)
        asked_of_us_.push_back(load<std::uint32_t>(&body[i * key_size]));
}

std::vector<std::byte> PeerKeys::answer(RailDomains* ours) {
    std::vector<std::byte> body(std::min(asked_of_us_.size(), most_in_question) * entry_size);
    for (std::size_t at = 0; at != body.size(); at += entry_size, asked_of_us_.pop_back()) {
        store(&body[at], asked_of_us_.back());
        const auto keys = ours != nullptr ? ours->find(asked_of_us_.back()) : std::nullopt;
        if (!keys) continue;
        body[at + key_size] = std::byte{1};
        for (std::size_t rail = 0; rail != most_rails; ++rail)
            store(&body[at + (2 + rail) * key_size], keys->remote.at(rail));
    }
    return body;
}

void PeerKeys::take_answer(Bytes body) {
    if (known_.size() >= most_known) known_.clear();
    for (std::size_t at = 0; at + entry_size <= body.size(); at += entry_size) {
        const auto key = load<std::uint32_t>(&body[at]);
        if (std::erase(wanted_, key) == 0) continue;
        std::optional<RailKeys>& keys = known_[key];
        if (body[at + key_size] == std::byte{}) continue;
        keys.emplace();
        for (std::size_t rail = 0; rail != most_rails; ++rail)
            keys->at(rail) = load<std::uint32_t>(&body[at + (2 + rail) * key_size]);
    }
    if (wanted_.empty()) has_asked_ = false;
}

}  // namespace anyverbs::detail
