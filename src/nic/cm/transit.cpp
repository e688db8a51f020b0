// Messages between simulated hosts take a socket that loses nothing. Linux would send one again until it got through.
#include "nic/cm/id.hpp"
#include "nic/cm/manager.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr std::uint64_t look_interval_ns = 50'000'000;
constexpr std::uint64_t setup_timeout_ns = 5'000'000'000;

}  // namespace

settings::Crossing Id::crossing() const noexcept {
    const HostId own = manager_.core.settings.host;
    const auto far = own && route_.device != nullptr ? place_of(route_.destination_gid) : std::nullopt;
    if (!own || !far || far->host == *own) return {};
    return manager_.core.topology.cross({*own, position_of(route_.device->port())}, *far);
}

void Id::received(const Message& message) {
    if (!hold(&message)) take(message);
}

void Id::peer_lost() {
    if (!hold(nullptr)) take_loss();
}

bool Id::hold(const Message* message) {
    const settings::Crossing way = crossing();
    if (in_transit_.empty() && way.stopped_by == nullptr && way.latency_ns == 0) return false;
    Timer& timer = transit_timer_ ? *transit_timer_
                                  : transit_timer_.emplace(manager_.core.control.timers, [this] { deliver_held(); });
    in_transit_.push_back({message != nullptr ? std::optional(*message) : std::nullopt, now_ns() + way.latency_ns});
    if (in_transit_.size() == 1) timer.start(way.latency_ns);
    return true;
}

void Id::deliver_held() {
    while (!in_transit_.empty() && transit_timer_) {
        const std::uint64_t now = now_ns();
        const InTransit next = in_transit_.front();
        if (next.due_ns > now) return transit_timer_->start(next.due_ns - now);
        if (crossing().stopped_by != nullptr) {
            const bool awaits_it = state_ == State::request_sent || state_ == State::reply_sent;
            if (awaits_it && now - next.due_ns > setup_timeout_ns) return time_out();
            return transit_timer_->start(look_interval_ns);
        }
        in_transit_.pop_front();
        next.message ? take(*next.message) : take_loss();
    }
}

}  // namespace anyverbs::nic::cm
