#include "nic/inspect/chaos.hpp"

#include <algorithm>

#include "nic/inspect/dice.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t usual_delay_ns = 30'000;
constexpr std::uint64_t long_delay_ns = 1'000'000;
constexpr std::uint32_t word = 8;

// A quarter are prompt, and one in 128 is long.
std::uint64_t delay_from(std::uint64_t bits) noexcept {
    if (bits % 4 == 0) return 0;
    return 1000 + (bits >> 16) % (bits % 128 == 1 ? long_delay_ns : usual_delay_ns);
}

}  // namespace

std::uint64_t Chaos::delay_ns(const QueuePair& owner, std::uint32_t position) const noexcept {
    return delay_from(roll(seed_, owner.ordinal(), position));
}

// A program waits for the completion of a write with immediate data, so its order cannot matter.
void Chaos::split(const QueuePair& owner, Work& work, std::uint32_t position) const noexcept {
    if (work.operation != Operation::write || (work.flags & Request::with_immediate) != 0 || work.length <= word ||
        work.status != IBV_WC_SUCCESS || !is_reliable(owner.transport()))
        return;
    const std::uint64_t bits = roll(~seed_, owner.ordinal(), position);
    const auto to_boundary = static_cast<std::uint32_t>(word - work.remote_address % word);
    if (bits % 2 == 0) return;
    const std::uint32_t words = (work.length - to_boundary + word - 1) / word;
    work.front_length = to_boundary + static_cast<std::uint32_t>((bits >> 8) % words) * word;
    work.remote_address += work.front_length;
    work.length -= work.front_length;
    work.marks |= Work::end_first;
}

void Chaos::turn_to_front(Work& work) noexcept {
    work.marks &= ~Work::end_first;
    work.remote_address -= work.front_length;
    work.length = work.front_length;
}

std::uint32_t Chaos::visible(const Object& queue, std::uint32_t head, std::uint32_t ready) {
    Lateness& late = queues_[&queue];
    constexpr std::uint32_t most_at_a_time = 32;
    if (late.shown_end - head - 1 >= most_at_a_time) {
        const std::uint64_t bits = roll(seed_, 0, head);
        const std::uint64_t now = now_ns();
        if (late.show_at_ns == 0) late.show_at_ns = now + delay_from(bits);
        if (now < late.show_at_ns) return 0;
        late = {head + std::min(ready, 1 + static_cast<std::uint32_t>(bits >> 59)), 0};
    }
    return std::min(ready, late.shown_end - head);
}

}  // namespace anyverbs::nic
