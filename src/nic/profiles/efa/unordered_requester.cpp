#include "nic/profiles/efa/unordered_requester.hpp"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "nic/base/dice.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/held.hpp"
#include "nic/base/supervised.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/efa/ring_format.hpp"
#include "nic/transport/describe.hpp"

namespace anyverbs::nic::efa {
namespace {

constexpr std::uint64_t first_retry_delay_ns = 100'000;
constexpr std::uint32_t most_delay_doublings = 4;
constexpr std::uint32_t waits_worth_telling = 600;  // About a second.
constexpr std::uint32_t most_losses = 3000;         // About five.

// Work that is held back goes when later work has overtaken it, or when none comes.
constexpr std::uint64_t release_tick_ns = 1'000'000;
constexpr std::uint32_t ticks_for_waiting_program = 2;
constexpr std::uint32_t ticks_for_busy_program = 100;

// One for each route.
std::uint64_t backlog_of(const Work& work) noexcept {
    if (work.path.destination != wire_port) return node_of(work.remote_queue);
    return std::uint64_t{digest_of(work.path.destination_gid)} << 32 | 1U << 31 | work.remote_queue;
}

const char* cause_of(VendorError status) noexcept {
    switch (status) {
        case VendorError::no_such_queue: return "it is gone, on another fabric, not in RTR, or has another qkey";
        case VendorError::not_ready: return "it had no receive posted. Post receives sooner, or set rnr_retry to 7";
        case VendorError::receive_too_short: return "its receive is too short";
        case VendorError::stopped_answering: return "it has stopped answering";
        case VendorError::unknown_sender:
            return "reads and writes need the target's domain to have an address handle for us";
        case VendorError::never_answered: return "nothing answers at the GID in the address handle";
        case VendorError::feature_mismatch: return "only our side has EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV";
        case VendorError::flushed:
            return "the address handle has been destroyed, or a ring entry has a number that efadv_query_ah never gave";
        default: return "its receive or completion queue is at fault";
    }
}

}  // namespace

UnorderedRequester::UnorderedRequester(QpContext& owner)
    : owner_(owner),
      queue_(owner.send_queue()),
      worker_(owner.worker()),
      entries_(nullptr, QueueMemory::Purpose::queue_pair, (2 * queue_.capacity() + 1) * sizeof(Entry)),
      retry_timer_(worker_.timers, [this] { on_timer(); }),
      reorders_((owner.core().settings.reorder || owner.core().settings.allows(settings::Liberty::srd_order)) &&
                owner.transport() == TransportType::srd),
      random_(owner.core().settings.seed),
      release_timer_(worker_.timers, [this] {
          const bool waiting = worker_.program_waits;
          if (++quiet_ticks_ < (waiting ? ticks_for_waiting_program : ticks_for_busy_program))
              return release_timer_.start(release_tick_ns);
          release_held_back(true);
      }) {}

void UnorderedRequester::configure() noexcept {
    pattern_.transport = owner_.transport();
    pattern_.mtu = IBV_MTU_4096;
    pattern_.source = queue_address(owner_.device().port(), owner_.number());
}

// There is always one: each holds a slot of the send queue or of its ring, or has overfilled that ring.
inline UnorderedRequester::Entry& UnorderedRequester::take_entry() noexcept {
    Entry* entry = free_.pop_front();
    if (rarely(entry == nullptr)) {
        entry = new (&entry_at(entries_made_)) Entry;
        entry->index = entries_made_++;
    }
    entry->offset = entry->waits = entry->losses = 0;
    entry->serial = ++serial_;
    entry->in_use = true;
    ++unfinished_;
    entry->position = taken_++;
    return *entry;
}

[[gnu::flatten]] bool UnorderedRequester::post_addressed_fast(const ibv_send_wr& wr,
                                                              const Destination& destination) noexcept {
    if (rarely(!is_plain_send(wr) || pattern_.transport != TransportType::srd || reorders_ || held_ ||
               wr.num_sge != 1 || !queue_.has_plain_flags(wr)))
        return false;
    constexpr ShortForm form = ShortForm::addressed_send;
    const std::byte* bytes = queue_.short_payload<form>(wr);
    const auto [path, route] = aim_short_send(owner_, destination, pattern_);
    if (rarely(bytes == nullptr || route == nullptr || free_.empty())) return false;
    const LocalRoute::Staged staged = route->stage<form>(bytes, wr.sg_list->length, 0);
    if (rarely(staged.slot == nullptr)) return false;
    const ShortWork send = queue_.describe_short(wr, wr.sg_list->length);
    route->send<form>(staged, pattern_, send, {owner_.number(), owner_.epoch(), free_.first()->index, 0});
    route->notify(form);
    Work& work = take_entry().work;
    queue_.describe_sent<form>(work, wr, send);
    queue_.count_sent();
    record_destination(destination, *path, work);
    return true;
}

inline bool UnorderedRequester::has_more() noexcept {
    return taken_ != queue_.posted() || (rarely(owner_.rings() != nullptr) && owner_.rings()->fetch(unfinished_));
}

void UnorderedRequester::run() noexcept {
    if (!owner_.can_send()) return flush();
    while (owner_.state() == IBV_QPS_RTS && has_more()) {
        Work& posted = queue_.at(taken_);
        Entry& entry = take_entry();
        entry.work = posted;
        std::memcpy(entry.work.data(), posted.data(), posted.is_inline ? posted.length : posted.sges().size_bytes());
        admit(entry);
    }
    flush_wire();
}

void UnorderedRequester::flush_wire() const noexcept {
    if (rarely(worker_.wire != nullptr)) worker_.wire->flush();
}

bool UnorderedRequester::Backlog::find_memory(const Cookie& cookie, std::uint32_t offset, std::uint32_t length,
                                              IoVector& iov) noexcept {
    return resolve_work(requester.entry_at(cookie.index).work, requester.owner_, cookie.offset + offset, length, iov);
}

// With --reorder, one request in four lets one to seven later ones go first.
inline void UnorderedRequester::admit(Entry& entry) noexcept {
    Hooks* hooks = worker_.hooks;
    const bool by_rule =
        rarely(hooks != nullptr) && pattern_.transport == TransportType::srd && hooks->reorders(owner_, entry.work);
    if (!reorders_ && !by_rule && held_back_.empty()) return make_ready(entry);
    if (const std::uint64_t random = next_random(random_); by_rule || (reorders_ && random % 4 == 0)) {
        if (!by_rule && owner_.core().settings.allows(settings::Liberty::srd_order))
            note_taken(settings::Liberty::srd_order);
        entry.due = entry.serial + 1 + static_cast<std::uint32_t>((random >> 8) % 7);
        held_back_.push_back(entry);
    } else {
        make_ready(entry);
    }
    release_held_back(false);
    quiet_ticks_ = 0;
    if (!held_back_.empty() && !release_timer_.running()) release_timer_.start(release_tick_ns);
}

void UnorderedRequester::release_held_back(bool all) noexcept {
    const std::uint32_t epoch = owner_.epoch();
    for (Entry* entry = held_back_.first(); entry != nullptr && owner_.epoch() == epoch;) {
        Entry* next = held_back_.after(*entry);
        if (all || entry->due == serial_) make_ready(*entry);
        entry = next;
    }
}

// Starts it, unless earlier work for the same process is waiting.
void UnorderedRequester::make_ready(Entry& entry) noexcept {
    Backlog* backlog = nullptr;
    try {
        backlog = &backlogs_.try_emplace(backlog_of(entry.work), *this).first->second;
    } catch (const std::bad_alloc&) {
        entry.due = 0;
        delayed_.push_back(entry);
        return retry_timer_.start(first_retry_delay_ns);
    }
    backlog->ready.push_back(entry);
    if (!backlog->linked()) run_backlog(*backlog);
}

void UnorderedRequester::run_backlog(Backlog& backlog) noexcept {
    if (held_) return;
    std::uint32_t budget = max_segment;
    while (Entry* entry = backlog.ready.first()) {
        if (budget == 0) return worker_.run_later(backlog);
        if (!step(*entry, backlog, budget)) return;
    }
}

inline std::uint8_t UnorderedRequester::flags_of(const Work& work) const noexcept {
    const bool writes_data = work.operation == Operation::write && (work.flags & Request::with_immediate) != 0;
    return work.flags | (writes_data && owner_.options().unsolicited_writes ? Request::unsolicited : 0);
}

// False if the backlog must wait.
bool UnorderedRequester::step(Entry& entry, Backlog& backlog, std::uint32_t& budget) noexcept {
    Work& work = entry.work;
    if (rarely(worker_.hooks != nullptr) && entry.offset == 0 &&
        !worker_.hooks->admits(owner_, work, entry.position, backlog, true))
        return false;
    Transfer transfer(pattern_, backlog, owner_.epoch(), entry.index, true);
    Request& request = transfer.request;
    describe_segment(work, entry.offset, request);
    describe_destination(work, request);
    request.flags = flags_of(work);
    if (work.status == IBV_WC_SUCCESS && !resolve_work(work, owner_, entry.offset, request.length, transfer.local))
        work.status = IBV_WC_LOC_PROT_ERR;
    if (rarely(work.status != IBV_WC_SUCCESS)) {
        fail_as_posted(entry);
        return true;
    }
    const bool has_port = work.path.destination != no_port;
    const bool has_handle = work.path.destination == wire_port ? owner_.knows_host(work.path.destination_gid)
                                                               : knows(owner_.record(), work.path.destination);
    if (rarely(has_port && !has_handle)) {
        fail_remotely(entry, VendorError::flushed);
        return true;
    }

    if (rarely(worker_.core.gpu.is_in_use()) && transfer.local.any_indirect()) {
        if (transfer.request.offset == 0) worker_.core.gpu.begin_message(transfer.request.total);
        if (worker_.core.gpu.is_late()) {
            retry_after(entry, 1);
            return true;
        }
    }

    Route* route = has_port ? worker_.route_to(owner_, work.path, work.remote_queue) : nullptr;
    switch (route != nullptr ? transmit(owner_, work, entry.position, *route, transfer) : SendStatus::unreachable) {
        case SendStatus::when_alone:
        case SendStatus::when_roomy: return false;
        case SendStatus::in_flight: entry.unlink(); break;
        case SendStatus::finished:
            if ((entry.offset += request.length) == work.length) finish(entry, VendorError::ok);
            break;
        case SendStatus::faulted:
            GpuCopier::take_lateness()
                ? retry_after(entry, 1)
                : fail_locally(entry, explained(IBV_WC_LOC_PROT_ERR, memory_gone_cause, owner_.number()));
            break;
        case SendStatus::lost:
            request.transport == TransportType::ud ? finish(entry, VendorError::ok) : on_loss(entry);
            break;
        case SendStatus::unreachable:
            if (request.transport == TransportType::ud) {
                finish(entry, VendorError::ok);
            } else if (entry.losses != 0) {
                fail_remotely(entry, VendorError::stopped_answering);
            } else {
                fail_remotely(entry, has_port ? VendorError::no_such_queue : VendorError::never_answered);
            }
    }
    budget -= std::min(budget, request.length);
    return true;
}

void UnorderedRequester::on_verdict(const Cookie& cookie, Verdict verdict, const std::byte* response) noexcept {
    Entry& entry = entry_at(cookie.index);
    if (rarely(worker_.hooks != nullptr))
        worker_.hooks->on_verdict(owner_, entry.work, entry.position, cookie, verdict, response);
    if (rarely(!verdict.is_ack())) return on_nak(entry, verdict);
    if (fetches(entry.work.operation) && !place_fetched(entry.work, owner_, cookie, response))
        return fail_locally(entry, IBV_WC_LOC_PROT_ERR);
    const bool is_last = entry.offset + cookie.length == entry.work.length;
    if (rarely(worker_.core.gpu.is_in_use()) && is_last && fetches(entry.work.operation) && !see_read_land(entry))
        return;
    if ((entry.offset += cookie.length) == entry.work.length) return finish(entry, VendorError::ok);
    continue_later(entry);
}

// If the GpuCopier is late, the last segment is read again. False unless the entry is to finish now.
bool UnorderedRequester::see_read_land(Entry& entry) noexcept {
    GpuCopier& gpu = worker_.core.gpu;
    if (entry.work.num_sge == 0 || worker_.core.keys.foreign_of(entry.work.sges()[0].lkey) == nullptr) return true;
    if (!gpu.await(gpu.newest())) {
        retry_after(entry, 1);
        return false;
    }
    if (has_landed(entry.work, owner_)) return true;
    fail_locally(entry, IBV_WC_LOC_PROT_ERR);
    return false;
}

// A route that is delivering verdicts is not to be given more work from inside.
void UnorderedRequester::continue_later(Entry& entry) noexcept {
    Backlog& backlog = backlogs_.find(backlog_of(entry.work))->second;
    backlog.ready.insert_after(nullptr, entry);
    if (!backlog.linked()) worker_.runnable.push_back(backlog);
}

void UnorderedRequester::on_nak(Entry& entry, Verdict verdict) noexcept {
    switch (verdict.syndrome) {
        case Syndrome::resend: return continue_later(entry);
        case Syndrome::busy: return retry_after(entry, 1);
        case Syndrome::rnr_nak: break;
        case Syndrome::dropped:
            return entry.work.path.destination != wire_port ? on_loss(entry)
                                                            : on_silence(entry, VendorError::stopped_answering);
        case Syndrome::timed_out: return on_silence(entry, VendorError::never_answered);
        case Syndrome::local_fault: return fail_locally(entry, IBV_WC_LOC_PROT_ERR);
        case Syndrome::no_such_queue: return fail_remotely(entry, VendorError::no_such_queue);
        case Syndrome::nak_invalid_request: return fail_remotely(entry, VendorError::receive_too_short);
        case Syndrome::nak_remote_access: return fail_remotely(entry, VendorError::bad_remote_address, verdict);
        case Syndrome::unknown_sender: return fail_remotely(entry, VendorError::unknown_sender);
        case Syndrome::feature_mismatch: return fail_remotely(entry, VendorError::feature_mismatch);
        default: return fail_remotely(entry, VendorError::bad_response);
    }
    const std::uint8_t allowed = owner_.attributes().rnr_retry;
    if (allowed != retry_for_ever && entry.waits >= allowed) {
        // The queue pair goes on, so a program may ask for few retries and send again by itself.
        const Routine routine({Setback::Recovery::request, owner_.number(), owner_.traffic().requests});
        return fail_remotely(entry, VendorError::not_ready);
    }
    if (entry.waits == waits_worth_telling && !std::exchange(told_of_waiting_, true)) {
        explain("qp {:#x}: qp {:#x} has had no receive posted for a second, and an rnr_retry of 7 waits for ever",
                owner_.number(), entry.work.remote_queue);
    }
    retry_after(entry, entry.waits++);
}

// Work that still waits for room in the same connection has met the same silence, and must not start the wait again.
void UnorderedRequester::on_silence(Entry& entry, VendorError status) noexcept {
    Backlog& backlog = backlogs_.find(backlog_of(entry.work))->second;
    fail_remotely(entry, status);
    while (!backlog.ready.empty() && backlog.ready.first()->work.status == IBV_WC_SUCCESS)
        fail_remotely(*backlog.ready.first(), status);
}

void UnorderedRequester::on_loss(Entry& entry) noexcept {
    if (entry.losses == most_losses) return fail_remotely(entry, VendorError::stopped_answering);
    retry_after(entry, entry.losses++);
}

void UnorderedRequester::retry_after(Entry& entry, std::uint32_t tries) noexcept {
    ++owner_.traffic().retries;
    entry.due = now_ns() + (first_retry_delay_ns << std::min(tries, most_delay_doublings));
    delayed_.push_back(entry);
    if (!retry_timer_.running() || tries == 0) retry_timer_.start(first_retry_delay_ns);
}

void UnorderedRequester::on_timer() noexcept {
    const std::uint64_t now = now_ns();
    std::uint64_t soonest = UINT64_MAX;
    IntrusiveList<Entry> due;
    for (Entry* entry = delayed_.first(); entry != nullptr;) {
        Entry* next = delayed_.after(*entry);
        if (entry->due <= now) {
            due.push_back(*entry);
        } else {
            soonest = std::min(soonest, entry->due);
        }
        entry = next;
    }
    if (!delayed_.empty()) retry_timer_.start(std::max(soonest - now, first_retry_delay_ns));
    while (Entry* entry = due.pop_front()) make_ready(*entry);
}

void UnorderedRequester::fail_remotely(Entry& entry, VendorError status, Verdict verdict) noexcept {
    Request request = pattern_;
    describe_segment(entry.work, entry.offset, request);
    describe_destination(entry.work, request);
    explain("qp {:#x}: a request to {} failed with status {}: {}", owner_.number(),
            describe_peer(owner_, entry.work).view(), static_cast<int>(status),
            verdict.is_ack() ? cause_of(status) : why_refused(owner_, request, verdict).view());
    count_error(owner_, entry.work, verbs_status(status));
    finish(entry, status);
}

// A status that no fault in the request can have is a fault rule's, and passes for the peer's.
void UnorderedRequester::fail_as_posted(Entry& entry) noexcept {
    const auto wanted = static_cast<ibv_wc_status>(entry.work.status);
    if (local_status(wanted) != VendorError::flushed) return fail_locally(entry, wanted);
    count_error(owner_, entry.work, wanted);
    finish(entry, nearest_status(wanted));
}

// Unlike a peer's refusal, a fault in the request itself stops the send queue.
void UnorderedRequester::fail_locally(Entry& entry, ibv_wc_status status) noexcept {
    count_error(owner_, entry.work, status);
    finish(entry, entry.work.operation == Operation::nop ? VendorError::malformed : local_status(status));
    if (owner_.can_send()) owner_.fail_sending();
}

inline void UnorderedRequester::finish(Entry& entry, VendorError status) noexcept {
    if (rarely(entry.work.is(Work::partial)) && status == VendorError::ok) {
        worker_.hooks->on_part_done(owner_, entry.work, entry.position);
        entry.offset = 0;
        return continue_later(entry);
    }
    entry.in_use = false;
    --unfinished_;
    free_.insert_after(nullptr, entry);
    if (status == VendorError::ok) count_request(owner_, entry.work);
    const auto as_posted = static_cast<ibv_wc_status>(entry.work.status);
    if (rarely(!report(entry.work, status, as_posted != IBV_WC_SUCCESS ? as_posted : verbs_status(status)))) {
        owner_.fail(IBV_EVENT_QP_FATAL);
    } else if (rarely(owner_.state() == IBV_QPS_SQD)) {
        owner_.announce_if_drained();
    }
}

// The device gives no length, and the library does not tell a read from a send.
inline bool UnorderedRequester::report(const Work& work, VendorError status, ibv_wc_status as_verbs) noexcept {
    const bool writes = work.operation == Operation::write;
    const bool reads = work.operation == Operation::read;
    const bool pushed = (rarely(!work.signalled) && status == VendorError::ok) ||
                        owner_.send_completions().push(queue_.released(), work.is(Work::from_ring) ? 0 : 1, false,
                                                       [&](ibv_wc& wc, Origin& origin) {
                                                           wc.wr_id = work.wr_id;
                                                           wc.status = as_verbs;
                                                           wc.vendor_err = static_cast<std::uint32_t>(status);
                                                           wc.opcode = writes ? IBV_WC_RDMA_WRITE : IBV_WC_SEND;
                                                           wc.qp_num = owner_.number();
                                                           origin.ring_opcode =
                                                               static_cast<std::uint8_t>(writes  ? RingOperation::write
                                                                                         : reads ? RingOperation::read
                                                                                                 : RingOperation::send);
                                                       });
    owner_.count(writes ? Counted::write : reads ? Counted::read : Counted::send, status == VendorError::ok);
    return pushed;
}

void UnorderedRequester::for_each_unfinished(const std::function<void(Work&, std::uint32_t)>& action) const {
    for (std::uint32_t index = 0; index != entries_made_; ++index) {
        if (Entry& entry = entry_at(index); entry.in_use) action(entry.work, entry.position);
    }
    for (std::uint32_t position = taken_; position != queue_.posted(); ++position)
        action(queue_.at(position), position);
}

void UnorderedRequester::stop(bool report_flushes) noexcept {
    if (report_flushes && (unfinished_ != 0 || taken_ != queue_.posted())) owner_.note_flush();
    if (unfinished_ != 0 || worker_.wire) worker_.recall(owner_.number());
    owner_.begin_epoch();
    held_ = false;
    retry_timer_.cancel();
    release_timer_.cancel();
    for (auto& [node, backlog] : backlogs_) backlog.unlink();
    for (std::uint32_t index = 0; unfinished_ != 0; ++index) {
        Entry& entry = entry_at(index);
        if (!std::exchange(entry.in_use, false)) continue;
        --unfinished_;
        free_.push_back(entry);
        if (report_flushes) report(entry.work, VendorError::flushed, IBV_WC_WR_FLUSH_ERR);
    }
    for (; report_flushes ? has_more() : taken_ != queue_.posted(); ++taken_) {
        if (report_flushes) report(queue_.at(taken_), VendorError::flushed, IBV_WC_WR_FLUSH_ERR);
    }
}

void UnorderedRequester::flush() noexcept { stop(true); }
void UnorderedRequester::abandon() noexcept { stop(false); }

}  // namespace anyverbs::nic::efa
