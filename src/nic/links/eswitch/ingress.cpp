#include "nic/links/eswitch/ingress.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "nic/base/rendezvous.hpp"
#include "nic/transport/frame_target.hpp"

namespace anyverbs::nic::eswitch {
namespace {

constexpr std::uint32_t frames_in_poll = 32;
constexpr std::uint64_t gpu_retry_ns = 500'000;
constexpr std::uint64_t scarcity_retry_ns = 20'000'000;

}  // namespace

Ingress::Ingress(Worker& worker, const Seat& own, const OwnRules& rules, const Descriptor& door)
    : worker_(worker),
      own_(own),
      rules_(rules),
      door_(door),
      door_retry_(worker.core.control.timers, [this] { watch_door(); }),
      next_look_(worker.timers, [this] { next_look_ns_ = UINT64_MAX; }) {  // The thread's turn ends with progress().
    // What was sent to an earlier owner of the seat is not ours.
    for (RingMarks& marks : own.board.marks[own.number]) {
        if (const RingMark written = marks.written; written.frames != marks.read.load().frames) marks.read = written;
    }
    watch_door();
}

void Ingress::watch_door() {
    door_watch_.emplace(worker_.core.reactor, door_.get(), [this] { accept(); });
}

void Ingress::accept() {
    worker_.record->wants_turn = true;
    try {
        while (Descriptor socket = Rendezvous::accept(door_)) {
            const auto caller = callers_.emplace(callers_.end());
            caller->socket = std::move(socket);
            caller->watch.emplace(worker_.core.reactor, caller->socket.get(), [this, caller] {
                worker_.record->wants_turn = true;
                if (char byte = 0; receive_message(caller->socket, &byte, sizeof byte) == Received::closed)
                    callers_.erase(caller);
            });
        }
    } catch (const std::exception& error) {
        complain(error.what());
        door_watch_.reset();  // The door stays readable, so watching it now would spin.
        door_retry_.start(scarcity_retry_ns);
    }
}

inline void Ingress::find_sources() noexcept {
    const auto& senders = own_.station().senders;
    if (rarely(!std::ranges::equal(senders, opened_, [](const auto& shown, std::uint64_t known) {
            return shown.load(std::memory_order_relaxed) == known;
        })))
        open_sources();
}

void Ingress::open_sources() noexcept {
    try {
        for (std::uint32_t word = 0; word != opened_.size(); ++word) {
            for (std::uint64_t rest = own_.station().senders[word] & ~opened_[word]; rest != 0; rest &= rest - 1) {
                sources_.emplace_back(own_, 64 * word + std::countr_zero(rest));
                opened_[word] |= rest & -rest;
            }
        }
    } catch (const std::exception& error) {
        complain(error.what());
        look_again_at(now_ns() + scarcity_retry_ns);
    }
}

// A frame that fails its queue pair leads back here.
bool Ingress::progress(PollMode mode) noexcept {
    if (std::exchange(is_draining_, true)) return false;
    find_sources();
    const bool is_thorough = mode == PollMode::thorough;
    bool any = false;
    for (Source& source : sources_) {
        const std::uint32_t count = is_thorough || source.ring.known() == 0 ? source.ring.look() : source.ring.known();
        if (count != 0) any |= drain(source, is_thorough ? count : std::min(count, frames_in_poll));
    }
    is_draining_ = false;
    return any;
}

// Reading the senders' marks takes their cache lines, so it is left out where the windows show that all will fit.
void Ingress::judge_arrivals(std::uint32_t receives) noexcept {
    find_sources();
    std::atomic<bool>& is_past_window = own_.station().is_past_window;
    if (receives >= window * sources_.size() && !is_past_window.load(std::memory_order_relaxed)) return;
    if (is_past_window.load(std::memory_order_relaxed)) is_past_window = false;
    std::uint32_t arrived = 0;
    for (Source& source : sources_) arrived += source.ring.look();
    if (arrived > receives) worker_.progress();
    if (arrived >= window &&
        std::ranges::any_of(sources_, [](const Source& left) { return left.ring.known() > window; }))
        is_past_window = true;
}

inline bool Ingress::drain(Source& source, std::uint32_t most) noexcept {
    std::uint32_t count = 0;
    for (; count != most && source.ring.known() != 0; ++count) {
        const std::optional<FrameRecord> record = source.ring.peek();
        if (rarely(!record) || !carry_out(source, *record)) break;
        source.ring.pass(*record);
    }
    source.ring.release();
    return count != 0;
}

// False if the frame must wait.
inline bool Ingress::carry_out(Source& source, const FrameRecord& record) noexcept {
    if (rarely(record.due_ns != 0) && record.due_ns > now_ns()) return look_again_at(record.due_ns), false;
    const OwnRules::Rule* rule = rules_.find(record.slot, record.serial);
    if (rule != nullptr && rule->device->condition() == Condition::active && !rule->device->has_lost_carrier()) {
        const std::span<const std::byte> frame = source.ring.frame_of(record);
        for (; source.actions_done < rule->actions.size(); ++source.actions_done) {
            const OwnRules::Action& action = rule->actions[source.actions_done];
            if (action.target != nullptr && rarely(!action.target->deliver(frame, rule->tag, record.domain)))
                return look_again_at(now_ns() + gpu_retry_ns), false;
            if (action.count == nullptr) continue;
            ++action.count->frames;
            action.count->bytes += frame.size() + ethernet::fcs_length;
        }
        worker_.bytes_copied += frame.size();
    }
    source.actions_done = 0;
    return true;
}

void Ingress::look_again_at(std::uint64_t time_ns) noexcept {
    if (time_ns >= next_look_ns_) return;
    next_look_ns_ = time_ns;
    next_look_.start(time_ns - std::min(time_ns, now_ns()));
}

}  // namespace anyverbs::nic::eswitch
