// What the requester's end does about a peer that is not answering, or that must let go.
#include <bitset>
#include <cstdint>
#include <utility>

#include "nic/base/threads.hpp"
#include "nic/links/shm/node.hpp"
#include "nic/links/shm/outbound.hpp"
#include "nic/links/shm/shm_link.hpp"

namespace anyverbs::nic::shm {

namespace {

constexpr std::uint64_t grace_ns = 20'000'000;
constexpr std::uint64_t first_look_ns = 1'000'000;
constexpr std::uint64_t longest_between_looks_ns = 1'000'000'000;
// A peer that is frozen, or that our real-time thread keeps off its core, does not show as stopped.
constexpr std::uint64_t longest_silence_ns = 100'000'000;

// One that only waits for a core is left alone: acting for it would cost the machine more still. So is one that has
// read our hello, and only waits for its turn to answer.
bool is_away(const PeerProcess& peer, std::uint64_t silence_ns) noexcept {
    if (silence_ns < longest_silence_ns || (!peer.met() && !peer.has_unread_messages())) return peer.is_stopped();
    return real_time_priority() != 0 || !has_runnable_thread(peer.pid());
}

}  // namespace

void Outbound::watch() noexcept {
    if (!is_idle() && !attend()) suspect_stop(now_ns());
    if (std::exchange(produced_at_last_watch_, produced_) == produced_ && is_idle()) deactivate();
}

void Outbound::suspect_stop(std::uint64_t now) noexcept {
    if (retired_ == produced_) return;
    if (stall_.at != retired_ || stall_.since_ns == 0) stall_ = {retired_, now, now + first_look_ns};
    if (now < stall_.next_look_ns) return;
    stall_.next_look_ns = now + std::clamp((now - stall_.since_ns) / 2, first_look_ns, longest_between_looks_ns);
    if (!is_away(end_.peer(), now - stall_.since_ns)) return;
    link_.node().hurry(connection_, true);
    if (end_.peer().is_self()) return;
    if (!proxy_.serve(lane_, produced_)) return withdraw_copies();
    is_proxy_ = true;
    activate();
    worker_.wake_thread();
}

// No proxy can act while the peer is stopped inside its own work. Writes and reads need none: they come back at once,
// with whatever their queue pairs sent after them, and take a shortcut instead.
void Outbound::withdraw_copies() noexcept {
    const std::uint32_t first = channel_.consumed;
    if (first != retired_ || has_withdrawn_ || !shortcut_.is_open() || !end_.peer().can_copy() || channel_.has_proxy)
        return;
    std::bitset<Channel::slot_count> withdrawn;
    for (std::uint32_t index = first; index != produced_; ++index) {
        const Pending& sent = pending_[index];
        std::uint32_t oldest = first;
        while (oldest != index && !(pending_[oldest].awaits_verdict && pending_[oldest].cookie.qpn == sent.cookie.qpn))
            ++oldest;
        const Request& head = channel_.slot(index).request;
        const bool follows = oldest != index && head.transport != TransportType::srd;
        withdrawn[index - first] = sent.awaits_verdict && (follows ? withdrawn[oldest - first] : head.is_plain_copy());
        if (withdrawn[index - first]) channel_.slot(index).recalled = true;
    }
    // Those stores pair with the fence in Hazard(): either the peer sees the marks, or we see that it has begun. Then
    // the marks bring the same verdicts, in their turn.
    const Side& responder = channel_.responder;
    const std::uint64_t hazard = responder.hazard;
    const bool is_taken_over = responder.cancelled == hazard && end_.their_worker()->delivering == WorkerRecord::idle;
    const bool is_in_round = hazard % 2 != 0 && channel_.slot(first).request.is_plain_copy() && !is_taken_over;
    if (withdrawn.none() || is_in_round || responder.begun == first + 1 || channel_.served_untold(produced_) != 0 ||
        channel_.consumed != first)
        return;
    has_withdrawn_ = true;
    for (std::uint32_t index = first, end = produced_; index != end; ++index) {
        if (!withdrawn[index - first]) continue;
        const Cookie cookie = whole_cookie(index);
        Pending& sent = pending_[index];
        if (sent.is_timed) choice_.on_retired(sent.carriage != Carriage::by_reference, cookie.length);
        sent.awaits_verdict = sent.is_short = sent.is_timed = false;
        Requester::settle(worker_, cookie, {Syndrome::resend}, nullptr);
    }
    choice_.take_time();
    worker_.runnable.take(waiting_);
    worker_.wake_thread();
}

bool Outbound::act_as_proxy() noexcept {
    is_proxy_ = proxy_.is_still_away(lane_) && proxy_.serve(lane_, produced_);
    end_.report_each_notice(is_proxy_);
    return is_proxy_;
}

// Requests that refer to the memory come back, to be sent again.
bool Outbound::revoke(const Revoked& revoked) noexcept {
    if (!shared_copy_.has_let_go(revoked)) return false;
    bool recalled = false;
    // Pairs with the release in Inbound::acknowledge().
    for (std::uint32_t index = channel_.consumed.load(std::memory_order_acquire);
         references_ != 0 && index != produced_; ++index) {
        const Pending& sent = pending_[index];
        if (sent.carriage != Carriage::by_reference || !revoked.covers(sent.cookie.qpn, address_of(sent.bytes)))
            continue;
        if (!channel_.slot(index).recalled.exchange(true)) recalled_ns_ = now_ns();
        recalled = true;
    }
    // That exchange pairs with the fence in Hazard(): either the peer sees the mark, or we see its hazard.
    return !recalled || end_.has_let_go({.since_ns = recalled_ns_}, [](std::uint64_t) { return true; });
}

bool Outbound::recall(std::uint32_t qpn, std::uint64_t since_ns) noexcept {
    const auto is_ours = [&](std::uint32_t index) {
        return pending_[index].awaits_verdict && pending_[index].cookie.qpn == qpn;
    };
    // Pairs with the release in Inbound::acknowledge().
    const std::uint32_t consumed = channel_.consumed.load(std::memory_order_acquire);
    std::uint32_t end = produced_;
    while (end != consumed && !is_ours(end - 1)) --end;
    if (end == consumed) return true;

    if (owes_wake_) notify_slowly();
    PeerProcess& peer = end_.peer();
    link_.node().hurry(connection_, false);
    const bool is_out_of_reach = peer.is_self() && worker_.core.workers[lane_].is_held_by_caller();
    const std::uint64_t now = now_ns();
    // A card would have sent them at once, and programs count on that when they post a last message and disconnect.
    if (!is_out_of_reach && stuck_at_ != consumed && !channel_.slot(end - 1).is_recalled()) {
        end_.prod();
        if (now - since_ns < first_look_ns) return false;
        if (peer.is_stopped()) {
            link_.node().hurry(connection_, true);
            if (proxy_.serve(lane_, end)) return false;
        } else if (now - since_ns < grace_ns && !peer.has_ended(since_ns)) {
            return false;
        }
        stuck_at_ = consumed;
    }
    for (std::uint32_t index = consumed; index != end; ++index) {
        if (is_ours(index) && !channel_.slot(index).recalled.exchange(true)) recalled_ns_ = now_ns();
    }
    const WorkerRecord* responder = end_.their_worker();
    if (is_out_of_reach || responder == nullptr) return true;
    // Either the peer sees the marks, or we see that it is delivering. Our pause stands in for its fence.
    if (now_ns() - recalled_ns_ < longest_buffered_store_ns) return false;
    // What a stopped peer is in the middle of lands before its program can run again.
    return (responder->delivering & ~WorkerRecord::only_copying) !=
               Channel::tag(link_.node().number(), worker_.index) ||
           peer.is_stopped() || peer.has_ended(since_ns);
}

}  // namespace anyverbs::nic::shm
