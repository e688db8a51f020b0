#include "nic/inspect/chaos.hpp"

#include <algorithm>

#include "nic/base/dice.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/qp_context.hpp"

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

// A write that is out of bounds must fail whole. The keys of another host cannot be seen.
bool may_be_out_of_bounds(const QpContext& owner, const Work& work) noexcept {
    if ((is_addressed(owner.transport()) ? work.path : owner.path()).destination >= wire_port) return false;
    const std::uint32_t holder =
        owner.transport() == TransportType::rc ? owner.attributes().dest_qp_num : work.remote_queue;
    const auto key = owner.core().fabric->foreign_key(holder, work.key);
    return !key || !key->covers(work.remote_address, work.length);
}

}  // namespace

std::uint64_t Chaos::delay_ns(const QpContext& owner, std::uint32_t position) const noexcept {
    return delay_from(roll(seed_, owner.ordinal(), position));
}

// A program waits for the completion of a write with immediate data, so its order cannot matter.
void Chaos::split(const QpContext& owner, Work& work, std::uint32_t position) const noexcept {
    if (work.operation != Operation::write || (work.flags & Request::with_immediate) != 0 || work.length <= word ||
        work.status != IBV_WC_SUCCESS || !is_reliable(owner.transport()))
        return;
    const std::uint64_t bits = roll(~seed_, owner.ordinal(), position);
    const auto to_boundary = static_cast<std::uint32_t>(word - work.remote_address % word);
    if (bits % 2 == 0 || may_be_out_of_bounds(owner, work)) return;
    const std::uint32_t words = (work.length - to_boundary + word - 1) / word;
    work.front_length = to_boundary + static_cast<std::uint32_t>((bits >> 8) % words) * word;
    work.remote_address += work.front_length;
    work.length -= work.front_length;
    work.marks |= Work::partial;
}

void Chaos::turn_to_front(Work& work) noexcept {
    work.marks &= ~Work::partial;
    work.remote_address -= work.front_length;
    work.length = work.front_length;
}

std::uint32_t Chaos::visible(const CqContext& queue, std::uint32_t head, std::uint32_t ready) {
    Lateness& late = queues_[&queue];
    if (late.disconnections != disconnections_) late = {head + ready, 0, disconnections_};
    if (late.shown_end - head - 1 >= ready) {
        const std::uint64_t bits = roll(seed_, 0, head);
        const std::uint64_t now = now_ns();
        if (late.show_at_ns == 0) late.show_at_ns = now + delay_from(bits);
        if (now < late.show_at_ns) return 0;
        late = {head + std::min(ready, 1 + static_cast<std::uint32_t>(bits >> 59)), 0, disconnections_};
    }
    return late.shown_end - head;
}

}  // namespace anyverbs::nic
