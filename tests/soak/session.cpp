#include "soak/session.hpp"

#include <algorithm>
#include <array>

namespace anyverbs::soak {
namespace {

using namespace std::chrono_literals;

// Half the time for which a datagram waits for a receiver that takes nothing.
constexpr auto long_absence = 250ms;
// For what may have been lost.
constexpr auto time_to_give_up = 20ms;
// After a disturbance, the traffic goes on until it has stood still for this long.
constexpr auto time_to_notice = 2ms;

}  // namespace

Session::Session(const Devices& devices, Lane& lane, unsigned end, Tally& tally)
    : lane_(lane),
      plan_(lane.plan),
      end_(end),
      own_(lane.ends.at(end)),
      peer_(lane.ends.at(1 - end)),
      tally_(tally),
      connection_(devices.at(static_cast<std::size_t>(plan_.nic)), lane, end),
      sender_(lane, end, connection_, tally),
      receiver_(lane, end, connection_, tally),
      mishap_due_(plan_.mishap != Mishap::none && plan_.mishap_end == end) {
    std::ranges::copy(Window(plan_).bytes(), connection_.window().begin());
    own_.card = connection_.card();
    own_.stage = Stage::created;
}

bool Session::step() {
    const auto now = test::Clock::now();
    if (plan_.is_datagram() && now - last_step_ > long_absence) receiver_.excuse_loss();
    last_step_ = now;

    bool changed = true;
    if (own_.stage == Stage::created) {
        changed = set_up();
    } else if (own_.stage != Stage::quiet) {
        changed = exchange();
    } else {
        changed = take_leave();
    }
    if (changed) last_change_ = now;
    return changed;
}

bool Session::set_up() {
    if (lane_.disturbed) {
        fall_quiet();
        return true;
    }
    if (peer_.stage < Stage::created || !connection_.connect(peer_.card)) return false;
    if (plan_.managed) ++tally_.connections;
    receiver_.post_all();
    own_.stage = Stage::ready;
    return true;
}

bool Session::exchange() {
    const bool peer_has_sent = peer_.stage >= Stage::sent;  // Before the poll, which then finds all that it sent.
    bool changed = poll();
    peer_was_ready_ |= peer_.stage >= Stage::ready;
    if (!flushing_ && peer_was_ready_) {
        changed |= sender_.post_until(mishap_due_ ? plan_.mishap_after : plan_.operations);
        if (plan_.joins && !connection_.has_joined() && sender_.posted() >= plan_.join_after) {
            connection_.join_hub();
            ++tally_.joins;
        }
        if (remap_due_ && sender_.posted() >= plan_.remap_after) remap();
        if (mishap_due_ && sender_.posted() == plan_.mishap_after) {
            cause_mishap();
            return true;
        }
        if (lane_.hurried && !lane_.disturbed.exchange(true)) flush();
    }
    if (lane_.disturbed) return changed || wind_down();

    const bool gives_up = !plan_.reliable() && !changed && stalled_for(time_to_give_up);
    if (gives_up && plan_.on_wire()) sender_.write_off_credits();
    // A poll by verbs finds every message that has been acknowledged. A CQE may reach a ring later, as on a card, so
    // there a lost message shows as a hang.
    const bool all_are_due = plan_.reliable() && !plan_.devx.at(end_);
    if (own_.stage == Stage::ready && sender_.all_succeeded()) {
        own_.stage = Stage::sent;
    } else if (own_.stage == Stage::sent && peer_has_sent &&
               (receiver_.has_all() || all_are_due || (gives_up && receiver_.may_lose()))) {
        receiver_.expect_until(plan_.operations);
        connection_.expect_connected();
        own_.stage = Stage::finished;
    } else if (own_.stage == Stage::finished && (peer_.stage >= Stage::finished || peer_.stage == Stage::closed)) {
        fall_quiet();
    } else {
        return changed;
    }
    return true;
}

bool Session::poll() {
    connection_.queues().take_event();
    // As many as the queue holds, so all that had come before this call.
    std::array<ibv_wc, 32> completions;
    std::uint32_t total = 0;
    for (std::size_t count = 1; count != 0 && total < plan_.depth + plan_.receives; total += count) {
        count = connection_.queues().poll(completions);
        for (const ibv_wc& completion : std::span(completions).first(count)) {
            if (completion.wr_id < first_receive_id) {
                sender_.complete(completion);
            } else {
                receiver_.complete(completion);
            }
        }
    }
    sender_.publish();
    if (total != 0) receiver_.publish();
    return total != 0;
}

int Session::arm() { return own_.stage == Stage::quiet ? -1 : connection_.queues().arm(); }

void Session::remap() {
    remap_due_ = false;
    connection_.remap(plan_.remaps.at(end_));
    ++tally_.remaps.at(static_cast<std::size_t>(plan_.remaps.at(end_)));
}

void Session::cause_mishap() {
    mishap_due_ = false;
    caused_mishap_ = true;
    lane_.disturbed = true;
    ++tally_.mishaps.at(static_cast<std::size_t>(plan_.mishap));
    if (plan_.mishap == Mishap::deregister) {
        remap_due_ = false;
        connection_.deregister();
        seal(connection_.window());
    } else if (plan_.mishap == Mishap::fail) {
        flush();
    } else {
        if (plan_.mishap == Mishap::reset) connection_.queues().move_to(IBV_QPS_RESET);
        fall_quiet();
    }
}

void Session::flush() {
    flushing_ = true;
    receiver_.stop_posting();
    connection_.queues().move_to(IBV_QPS_ERR);
}

// Work that never completes keeps the session here, where the supervisor reports it.
bool Session::wind_down() {
    if (!flushing_) {
        if (!stalled_for(time_to_notice) || (plan_.patient && !caused_mishap_ && sender_.awaits_completions()))
            return false;
        flush();
        return true;
    }
    if (sender_.awaits_completions() || (!plan_.shared_receives && receiver_.outstanding() != 0)) return false;
    const std::uint32_t acknowledged = peer_.succeeded;
    poll();
    if (plan_.reliable()) receiver_.expect_until(acknowledged);
    fall_quiet();
    return true;
}

void Session::fall_quiet() {
    connection_.queues().destroy_queue_pairs();
    // If the NIC reads these buffers now, the peer finds zeros.
    std::ranges::fill(connection_.all_buffers(), 0);
    if (lane_.disturbed) seal(connection_.memory());
    own_.stage = Stage::quiet;
}

// A patient survivor stays until the connection manager reports that its peer has gone.
bool Session::take_leave() {
    if (!connection_.disconnect(!lane_.disturbed || (plan_.patient && peer_was_ready_), tally_)) return false;
    if (peer_.stage != Stage::quiet && peer_.stage != Stage::closed) return false;
    close();
    return true;
}

void Session::close() {
    for (const Seal& sealed : seals_) {
        if (const std::string wrong = difference(sealed.bytes, sealed.copy); !wrong.empty())
            violation("memory was written after it had been taken from the NIC: " + wrong);
    }
    if (!is_clear(connection_.successor())) violation("memory that was never registered has been written");
    over_ = true;
    if (connection_.has_lost_window()) return;  // The peer's reads and atomics have checked it.
    if (!is_clear(connection_.after_window())) violation("the window was overrun");
    // UC's successes do not say that the bytes arrived. Its last message does, unless some were lost.
    const bool all_landed = receiver_.has_all() && !receiver_.may_lose();
    const std::uint32_t certain = plan_.reliable() ? peer_.succeeded.load() : all_landed ? plan_.operations : 0;
    check_window(connection_.window(), plan_, 1 - end_, certain, peer_.posted);
}

}  // namespace anyverbs::soak
