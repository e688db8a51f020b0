#include "nic/links/shm/route_choice.hpp"

#include <algorithm>
#include <utility>

namespace anyverbs::nic::shm {

namespace {

constexpr double share_of_trials = 0.02;  // Of the time, for whichever way is the slower.
constexpr double stake_ns = 2e5;          // Enough to wake the peer's thread, and to get going.

constexpr double ring_earns = 0.9;  // It keeps two cores busy, so it has to be clearly better.

}  // namespace

void RouteChoice::take_time() noexcept {
    const double ring = std::exchange(ring_retired_, 0);
    const double direct = std::exchange(direct_retired_, 0);
    if (ring + direct == 0) return;
    const std::uint64_t now = rough_ns();
    const double each_ns = static_cast<double>(now - std::exchange(since_ns_, now)) / (ring + direct);
    if (direct != 0) time_direct(direct, direct * each_ns);
    if (ring != 0) time_ring(ring, ring * each_ns);
}

void RouteChoice::on_copied(std::size_t requests, std::uint64_t bytes, std::uint64_t start_ns) noexcept {
    time_direct(weight_of(requests, bytes), static_cast<double>(rough_ns() - start_ns));
    count_direct(weight_of(requests, bytes));
}

// When they are sent, since a deep queue of them is chosen long before it is timed.
void RouteChoice::count_direct(double weight) noexcept {
    if (ring_is_open_) {
        sample_left_ -= weight;
    } else if (direct_cost_ns_ != 0) {
        credit_ns_ += share_of_trials * weight * direct_cost_ns_;
        ring_is_open_ = credit_ns_ >= stake_ns;
    }
}

void RouteChoice::time_direct(double weight, double time_ns) noexcept {
    sample_ns_ += time_ns;
    if ((sample_weight_ += weight) < whole_sample) return;
    const double cost_ns = std::exchange(sample_ns_, 0) / std::exchange(sample_weight_, 0);
    // One interruption must not flatter the ring for long.
    direct_cost_ns_ = direct_cost_ns_ == 0 ? cost_ns : std::min(cost_ns, direct_cost_ns_ * 1.25);
}

void RouteChoice::time_ring(double weight, double time_ns) noexcept {
    const double earned_ns = ring_earns * weight * direct_cost_ns_;
    credit_ns_ = std::clamp(credit_ns_ + earned_ns - time_ns, -most_debt_ns_, most_credit_ns);
    if (credit_ns_ == most_credit_ns) most_debt_ns_ = 0;
    if (credit_ns_ <= 0 && std::exchange(ring_is_open_, false))
        most_debt_ns_ = std::min(2 * most_debt_ns_ + stake_ns / 4, most_credit_ns);
    if ((ring_ns_since_sample_ += time_ns) * share_of_trials < direct_trial * direct_cost_ns_) return;
    ring_ns_since_sample_ = 0;
    sample_left_ = direct_trial;
}

}  // namespace anyverbs::nic::shm
