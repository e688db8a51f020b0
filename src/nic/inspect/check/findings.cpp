#include "nic/inspect/check/findings.hpp"

#include "nic/base/dice.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic::check {

void Findings::add_formatted(Severity severity, FindingKind kind, std::initializer_list<Place> places,
                             fmt::string_view text, fmt::format_args arguments, std::string_view brief) noexcept {
    if (!wants(kind)) return;
    std::uint64_t identity = address_of(text.data()) + static_cast<std::uint64_t>(severity);
    for (const Place& place : places) identity = roll(identity, address_of(place.stack), 0);
    despite_memory([&] {
        const auto [known, is_new] = known_.try_emplace(identity);
        if (!is_new) {
            ++known->second.repeats;
            return;
        }
        printer.queue(
            {severity, kind, fmt::vformat(text, arguments), places, std::string(brief), &known->second.was_printed});
    });
}

void Findings::sum_up() noexcept {
    printer.sum_up();
    std::uint64_t repeats = 0;
    for (auto& [identity, known] : known_) repeats += known.was_printed ? std::exchange(known.repeats, 0) : 0;
    if (repeats != 0) warn("findings that repeated those above, from the same places: {}", repeats);
}

void Findings::after_fork_child() noexcept {
    for (auto& [identity, known] : known_) known.repeats = 0;
}

}  // namespace anyverbs::nic::check
