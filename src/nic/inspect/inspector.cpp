#include "nic/inspect/inspector.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "nic/base/refusal.hpp"
#include "nic/base/supervised.hpp"
#include "nic/inspect/capture.hpp"
#include "nic/inspect/chaos.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/inspector_faults.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/transport/describe.hpp"
#include "nic/transport/diagnosis.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t longest_watch_ns = 16'000'000;
constexpr std::uint64_t longest_overtaking_ns = 20'000'000;
constexpr std::uint64_t pause_in_write_ns = 20'000;

std::atomic<Inspector*> the_inspector{nullptr};

void delay(WorkNotes::Note& note, std::uint64_t delay_ns) noexcept {
    note.due_ns = delay_ns != 0 ? now_ns() + std::min(delay_ns, 3 * settings::longest_fault_delay_ns) : 0;
}

QueuePair& object_of(QpContext& context) noexcept { return static_cast<QueuePair&>(context); }

// A dead device still lets go of things.
bool releases(std::string_view call) noexcept {
    return std::ranges::any_of(std::array{"_destroy", "_dealloc", "_dereg", "_close_", "_free_", "_detach_"},
                               [call](const char* part) { return call.find(part) != std::string_view::npos; });
}

}  // namespace

Inspector* Inspector::if_any() noexcept { return the_inspector; }

Inspector& Inspector::obtain(Registry& registry) {
    const Exclusive all(registry.core);
    if (the_inspector == nullptr) {
        auto* made = new Inspector(registry);
        registry.set_hooks(*made);
        the_inspector = made;
    }
    return *the_inspector;
}

Inspector::Inspector(Registry& registry)
    : registry_(registry),
      core_(registry.core),
      worker_(core_.workers.first()),
      faults_(std::make_unique<Faults>(*this, registry)),
      timer_(worker_.timers, [this] { on_timer(); }) {
    const settings::Settings& settings = core_.settings;
    run_record();
    ::on_exit([](int status, void* self) { static_cast<Inspector*>(self)->on_exit_status(status); }, this);
    if (settings.check) checker_ = std::make_unique<check::Checker>(registry);
    if (settings.chaos != 0) chaos_ = std::make_unique<Chaos>(settings);
    if (!settings.pcap.empty()) capture_ = std::make_unique<Capture>(settings.pcap);
}

Inspector::~Inspector() = default;

bool Inspector::has_faults() const noexcept { return !faults_->rules.all().empty(); }

bool Inspector::interferes() const noexcept { return chaos_ || has_faults() || faults_->late_datagram.is_kept(); }

bool Inspector::sees_each_request() const noexcept { return interferes() || capture_; }

bool Inspector::sees_each_verdict() const noexcept { return capture_ != nullptr; }

bool Inspector::needs_thread() const noexcept {
    return std::ranges::any_of(faults_->rules.all(), &ArmedRule::concerns_device) ||
           (core_.settings.host && !core_.settings.faults.empty());
}

void Inspector::on_start() {
    share_standing_rules();
    wake_at(faults_->settle_at_ns);
}

void Inspector::on_stop() noexcept {
    faults_->late_datagram.forget();
    timer_ns_ = UINT64_MAX;
    watch_is_timed_ = false;
}

void Inspector::wake_at(std::uint64_t time_ns) noexcept {
    if (time_ns >= timer_ns_ || !core_.is_started()) return;
    timer_ns_ = time_ns;
    timer_.start(time_ns - std::min(time_ns, now_ns()));
}

void Inspector::on_timer() noexcept {
    timer_ns_ = UINT64_MAX;
    watch_is_timed_ = false;
    // Each tick takes the lock and the core from a program that is doing well without.
    watch_ns_ = std::exchange(polled_, false) ? std::min(2 * watch_ns_, longest_watch_ns) : shortest_watch_ns;
    if (!watched_.empty()) {
        checker_->regions.catch_up();
        checker_->sends.stop_watching(false);
        worker_.runnable.take(watched_);
    }
    settle_outages();
    if (now_ns() >= faults_->late_until_ns) faults_->late_datagram.run();
    if (faults_->late_datagram.is_kept()) wake_at(std::max(faults_->late_until_ns, now_ns() + shortest_watch_ns));
    progress(PollMode::thorough);
    wake_at(delayed_until_ns_);
}

[[gnu::noinline]] void Inspector::progress(PollMode mode) noexcept {
    if (checker_) {
        checker_->regions.catch_up();
        if (mode == PollMode::quick) {
            polled_ = true;
            start_watched();
        }
    }
    if (delayed_until_ns_ != UINT64_MAX && now_ns() >= delayed_until_ns_) {
        delayed_until_ns_ = UINT64_MAX;
        worker_.runnable.take(delayed_);
    }
}

void Inspector::let_go() noexcept {
    faults_->late_datagram.run();
    if (checker_) checker_->regions.catch_up();
    if (checker_) start_watched();
}

inline void Inspector::start_watched() noexcept {
    if (watched_.empty()) return;
    checker_->sends.stop_watching(true);
    while (Sender* sender = watched_.pop_front()) sender->run();
}

void Inspector::settle_outages() noexcept {
    faults_->settle_at_ns = faults_->outages.settle();
    wake_at(faults_->settle_at_ns);
}

// Without the lock.
void Inspector::on_exit_status(int status) noexcept {
    if (checker_) checker_->is_failing = status != 0;
    if (!chaos_ || status == 0 || run_record() != nullptr) return;  // A supervisor speaks for the whole run.
    check::despite_memory(
        [&] { warn("{}", settings::after_failed_chaos(liberties_taken(), core_.settings.seed).c_str()); });
}

void Inspector::on_exit() noexcept {
    lift_given_rules();
    check::despite_memory([&] {
        if (checker_) checker_->on_exit();
        faults_->rules.report_unfired();
    });
}

void Inspector::after_fork_child() noexcept {
    faults_->rules.after_fork_child();
    faults_->given.clear();
    if (checker_) checker_->after_fork_child();
    if (capture_) capture_->after_fork_child();
}

void Inspector::on_call(std::string_view name, const Device* device, const QpContext* queue_pair) {
    // A region that goes must still find the work that the program has only just posted.
    if (device == nullptr && name.find("reg_mr") == std::string_view::npos) let_go();
    const ArmedRule* failing = nullptr;
    faults_->rules.offer(
        {settings::canonical_call(name), 0, device, queue_pair},
        [&](const ArmedRule& rule) {
            const bool needs_subject = !rule.device.empty() || rule.qp_number != 0 || rule.qp_ordinal != 0;
            return (rule.action == FaultAction::fail || rule.concerns_device()) && needs_subject == (device != nullptr);
        },
        [&](ArmedRule& rule) {
            if (rule.concerns_device()) return faults_->outages.apply(rule, device);
            if (failing == nullptr) failing = &rule;
        });
    settle_outages();
    if (failing != nullptr) refuse(static_cast<int>(failing->value), "the fault rule '{}' says so", failing->text);
    if (device != nullptr && device->condition() == Condition::dead && !releases(name))
        refuse(EIO, "a fault rule has killed the device. Its objects can only be destroyed");
}

const settings::FaultRule* Inspector::on_connection(std::string_view call, const Device& device) noexcept {
    const Occasion occasion{call, 0, &device, nullptr};
    const ArmedRule* rejecting = faults_->rules.fire(occasion, FaultAction::reject);
    const ArmedRule* timing_out = faults_->rules.fire(occasion, FaultAction::timeout);
    return rejecting != nullptr ? rejecting : timing_out;
}

void Inspector::on_disconnected() noexcept {
    if (chaos_) chaos_->on_disconnected();
}

void Inspector::on_destroyed(Object& object) noexcept {
    if (chaos_ && object.kind() == ObjectKind::completion_queue) chaos_->forget(static_cast<CompletionQueue&>(object));
    if (checker_) checker_->on_destroyed(object);
}

bool Inspector::accepts_address(const ibv_ah* address) noexcept {
    return !checker_ || checker_->handles.was_just_accepted(address) ||
           checker_->handles.accepts(address, "a send request", "its address handle");
}

[[gnu::noinline]] void Inspector::on_posted(QpContext& owner, std::uint32_t first) noexcept {
    SendQueue& queue = owner.send_queue();
    if (checker_) check::despite_memory([&] { checker_->sends.on_posted(object_of(owner), first); });
    if (!owner.can_send() || (!chaos_ && faults_->rules.all().empty())) return;
    for (std::uint32_t position = first; position != queue.posted(); ++position) {
        Work& work = queue.at(position);
        delay(notes_.of(owner, position) = {position},
              inject(owner, work) + (chaos_ ? chaos_->delay_ns(owner, position) : 0));
    }
}

// Gives the time for which the work must wait.
std::uint64_t Inspector::inject(QpContext& owner, Work& work) noexcept {
    std::uint64_t wait_ns = 0;
    faults_->rules.offer(
        Occasion::of(owner, work),
        [](const ArmedRule& rule) {
            using enum FaultAction;
            return rule.action == status || rule.action == FaultAction::delay || rule.action == bandwidth ||
                   rule.concerns_device();
        },
        [&](ArmedRule& rule) {
            if (rule.concerns_device()) {
                faults_->outages.apply(rule, &owner.device());
                wake_at(faults_->settle_at_ns = 0);
            } else if (rule.action == FaultAction::delay) {
                wait_ns += rule.value;
            } else if (rule.action == FaultAction::bandwidth) {
                const std::uint64_t start_ns = faults_->rules.spend_bandwidth(rule, work.length);
                wait_ns += start_ns - std::min(start_ns, now_ns());
            } else if (work.status == IBV_WC_SUCCESS) {
                work.status =
                    explained(static_cast<std::uint8_t>(rule.value), "qp {:#x}: the fault rule '{}' fails this {}",
                              owner.number(), rule.text.c_str(), name_of(work.operation));
            }
        });
    return wait_ns;
}

[[gnu::noinline]] bool Inspector::admits(QpContext& owner, Work& work, std::uint32_t position, Sender& sender,
                                         bool alone) noexcept {
    if (owner.device().condition() == Condition::dead) return false;  // It is about to be flushed.
    WorkNotes::Note blank;
    WorkNotes::Note& note = notes_.empty() ? blank : notes_.of(owner, position);
    if (note.due_ns != 0 && now_ns() < note.due_ns) {
        delayed_.push_back(sender);
        wake_at(delayed_until_ns_ = std::min(delayed_until_ns_, note.due_ns));
        return false;
    }
    if (checker_ && !checker_->sends.may_start(object_of(owner), work, position, alone)) {
        watched_.push_back(sender);
        if (!std::exchange(watch_is_timed_, true)) wake_at(now_ns() + watch_ns_);
        return false;
    }
    if (chaos_ && alone && !note.tried && !work.is(Work::partial)) {
        chaos_->split(owner, work, position);
        // A rule may be about to hold the write back, or to lose it.
        const std::uint32_t next = position + 1;
        if (!has_faults() && chaos_->is_to_be_overtaken(owner, work, position) &&
            (!checker_ || checker_->sends.may_start(object_of(owner), owner.send_queue().at(next), next, false)))
            check::despite_memory([&] { chaos_->let_overtake(owner, work, position); });
    }
    return true;
}

void Inspector::on_part_done(const QpContext& owner, Work& work, std::uint32_t position) noexcept {
    count_bytes(owner, work);
    chaos_->turn_to_rest(owner, work, position);
    delay(notes_.of(owner, position), pause_in_write_ns);
}

bool Inspector::reorders(const QpContext& owner, const Work& work) noexcept {
    return faults_->rules.fire(Occasion::of(owner, work), FaultAction::reorder) != nullptr;
}

SendStatus Inspector::transmit(QpContext& owner, Work& work, std::uint32_t position, Route& route,
                               Transfer& transfer) noexcept {
    if (!interferes() && notes_.empty()) return pass_on(owner, work, route, transfer);
    WorkNotes::Note& note = notes_.of(owner, position);
    const bool first_try = !std::exchange(note.tried, true);
    note.lost |= owner.device().condition() != Condition::active ||
                 (first_try && faults_->rules.fire(Occasion::of(owner, work), FaultAction::drop) != nullptr);
    if (note.lost) {
        if (!transfer.alone) return SendStatus::when_alone;
        note.tried = note.lost = false;
        return SendStatus::lost;
    }
    return is_one_of<TransportType::ud, TransportType::raw>(owner.transport())
               ? transmit_datagram(owner, work, route, transfer, first_try)
               : pass_on(owner, work, route, transfer);
}

SendStatus Inspector::transmit_datagram(QpContext& owner, Work& work, Route& route, Transfer& transfer,
                                        bool first_try) noexcept {
    LateDatagram& late = faults_->late_datagram;
    if (first_try && !late.is_kept() && LateDatagram::can_keep(work, transfer.request) && reorders(owner, work)) {
        wake_at(faults_->late_until_ns = now_ns() + longest_overtaking_ns);
        return late.keep(work, transfer) ? SendStatus::finished : SendStatus::faulted;
    }
    const SendStatus status = pass_on(owner, work, route, transfer);
    if (status != SendStatus::finished) return status;
    if (faults_->rules.fire(Occasion::of(owner, work), FaultAction::duplicate) != nullptr) {
        transfer.is_duplicate = true;
        pass_on(owner, work, route, transfer);
    }
    late.run();
    return status;
}

SendStatus Inspector::pass_on(QpContext& owner, const Work& work, Route& route, Transfer& transfer) noexcept {
    if (!capture_) return route.transmit(transfer);
    const auto turn = capture_->take_turn();
    const SendStatus status = route.transmit(transfer);
    if (status <= SendStatus::in_flight) capture_->on_request(owner, work, transfer, status);
    return status;
}

void Inspector::on_frame(std::span<const std::byte> frame) noexcept {
    if (capture_) capture_->on_frame(frame);
}

void Inspector::on_verdict(const QpContext& owner, const Work& work, std::uint32_t position, const Cookie& cookie,
                           Verdict verdict, const std::byte* response) noexcept {
    if (capture_) capture_->on_verdict(owner, work, cookie, verdict, response);
    if (checker_) checker_->sends.on_verdict(static_cast<const QueuePair&>(owner), work, position, verdict);
}

[[gnu::noinline]] ibv_recv_wr* Inspector::post_receives(ReceiveQueue& queue, ibv_recv_wr* chain,
                                                        std::uint32_t scratch) noexcept {
    return checker_ ? checker_->receives.post(queue, chain, scratch) : queue.post(chain);
}

[[gnu::noinline]] ibv_wc_status Inspector::on_receive(const Device& device, const QpContext* target,
                                                      ReceiveQueue& receives, std::uint32_t index,
                                                      const Request& request) noexcept {
    if (checker_) check::despite_memory([&] { checker_->receives.on_taken(receives, index, request); });
    const ArmedRule* rule =
        faults_->rules.fire({{}, settings::fault_op::receive, &device, target}, FaultAction::status);
    if (rule == nullptr) return IBV_WC_SUCCESS;
    return explained(static_cast<ibv_wc_status>(rule->value), "qp {:#x}: the fault rule '{}' fails this receive",
                     qpn_of(request.destination), rule->text.c_str());
}

std::uint32_t Inspector::visible(const CqContext& queue, std::uint32_t head, std::uint32_t ready) noexcept {
    if (chaos_) check::despite_memory([&] { ready = chaos_->visible(queue, head, ready); });
    return ready;
}

void Inspector::on_failure_polled(ibv_wc& failure) noexcept {
    if (chaos_) chaos_->garble(failure);
}

void Inspector::on_emptied(QpContext& owner) noexcept {
    notes_.forget(owner);
    if (chaos_) chaos_->forget(owner);
    if (checker_) checker_->on_emptied(object_of(owner));
}

}  // namespace anyverbs::nic
