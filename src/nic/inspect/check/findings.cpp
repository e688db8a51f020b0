#include "nic/inspect/check/findings.hpp"

#include "nic/base/dice.hpp"
#include "nic/base/supervised.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic::check {

void Findings::add_formatted(Severity severity, FindingKind kind, std::initializer_list<Place> places,
                             fmt::string_view text, fmt::format_args arguments) noexcept {
    if (!wants(kind)) return;
    std::uint64_t identity = address_of(text.data()) + static_cast<std::uint64_t>(severity);
    for (const Place& place : places) identity = roll(identity, address_of(place.stack), 0);
    if (known_.contains(identity)) {
        ++repeats_;
        return;
    }
    if (settings::RunRecord* record = run_record()) ++(severity == Severity::error ? record->errors : record->advice);
    despite_memory([&] {
        known_.insert(identity);
        printer.queue({severity == Severity::error ? "error" : "advice",
                       settings::finding_names[static_cast<std::size_t>(kind)], fmt::vformat(text, arguments), places});
    });
}

void Findings::sum_up() noexcept {
    printer.catch_up();
    if (repeats_ != 0) warn("findings that repeated those above, from the same places: {}", std::exchange(repeats_, 0));
}

}  // namespace anyverbs::nic::check
