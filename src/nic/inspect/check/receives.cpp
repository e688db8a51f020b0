#include "nic/inspect/check/receives.hpp"

#include <algorithm>
#include <utility>

#include "nic/inspect/check/checker.hpp"
#include "nic/objects/memory_objects.hpp"
#include "nic/queues/receive_queue.hpp"
#include "nic/transport/diagnosis.hpp"

namespace anyverbs::nic::check {
namespace {

// A receive may be far longer than any message that comes.
constexpr std::uint32_t longest_watched_head = 1024;

// While this process is stopped, its peers place their messages by themselves, and we hear of them afterwards.
bool has_landed_by_proxy(Core& core) noexcept {
    bool replays = false;
    core.workers.for_each([&](const Worker& worker) { replays |= worker.record->proxy == WorkerRecord::replaying; });
    return replays;
}

}  // namespace

ibv_recv_wr* Receives::post(ReceiveQueue& queue, ibv_recv_wr* chain, std::uint32_t scratch) noexcept {
    if (queue.has_ring()) return queue.post(chain);
    checker_.regions.catch_up();
    const Stack* posted = nullptr;
    despite_memory([&] { posted = checker_.stacks.here(); });
    return queue.post_each(chain,
                           [&](std::uint32_t index) { despite_memory([&] { note(queue, index, scratch, posted); }); });
}

inline Receives::Queue& Receives::queue_of(const ReceiveQueue& queue) {
    const QueueId id = &queue.released();
    if (recent_.first != id) recent_ = {id, &queues_.try_emplace(id, &pool_).first->second};
    return *recent_.second;
}

void Receives::note(ReceiveQueue& queue, std::uint32_t index, std::uint32_t scratch, const Stack* posted) {
    std::vector<Note>& notes = queue_of(queue).notes;
    if (notes.size() <= index) notes.resize(index + 1);
    Note& note = notes[index];
    release(note);
    note.posted = posted;
    Receive& receive = queue.at(index);
    note.buffers.reserve(receive.num_sge);
    note.watched.reserve(receive.num_sge);
    std::uint64_t offset = 0;
    for (ibv_sge entry : receive.sges()) {
        checker_.regions.check_sge(entry, "a receive", posted);
        const std::uint32_t skipped = std::min(scratch, entry.length);
        scratch -= skipped;
        if (const auto made = checker_.landings.claim(entry, skipped, longest_watched_head))
            note.watched.push_back({*made, offset});
        offset += entry.length;
        entry = {entry.addr + skipped, entry.length - skipped, entry.lkey};
        if (const auto buffer = claim(entry, receive.wr_id, posted)) note.buffers.push_back(*buffer);
    }
}

std::optional<Receives::Buffers::iterator> Receives::claim(const ibv_sge& entry, std::uint64_t wr_id,
                                                           const Stack* posted) {
    const KeyRecord& key = checker_.core.keys.record(entry.lkey);
    if (entry.length == 0 || key.key != entry.lkey || key.kind != KeyKind::region) return std::nullopt;
    const std::uint64_t start = key.translate(entry.addr);
    const auto next = buffers_.lower_bound(start + entry.length);
    const auto previous = next != buffers_.begin() ? std::prev(next) : buffers_.end();
    if (previous == buffers_.end() || previous->first + previous->second.length <= start)
        return buffers_.emplace_hint(next, start, Buffer{entry.length, entry.lkey, 1, wr_id, posted});

    Buffer& other = previous->second;
    if (other.deregistration) return std::nullopt;  // That receive can no longer write there.
    const std::initializer_list<Place> places{
        {"posted", posted}, {"the other was posted", other.posted != posted ? other.posted : nullptr}};
    if (previous->first != start || other.length != entry.length) {
        const std::uint64_t common =
            std::min(start + entry.length, previous->first + other.length) - std::max(start, previous->first);
        checker_.findings.add(
            Severity::error, FindingKind::overlapping_receives, places,
            "the receive with wr_id {}, of {} bytes at {:#x}, shares {} bytes with that of wr_id {}, of {} bytes at "
            "{:#x}, which is still posted. One message can overwrite the other. Give each its own memory",
            wr_id_text(wr_id).view(), entry.length, start, common, wr_id_text(other.wr_id).view(), other.length,
            previous->first);
        return std::nullopt;
    }
    // Benchmarks do this on purpose, and at every post.
    if (other.receives++ == 1) {
        checker_.findings.add(
            Severity::advice, FindingKind::overlapping_receives, places,
            "the receives with wr_id {} and {} are both posted to the {} bytes at {:#x}. The second message can "
            "overwrite the first before it is read. Give each its own memory, unless the data does not matter",
            wr_id_text(other.wr_id).view(), wr_id_text(wr_id).view(), entry.length, start);
    }
    return previous;
}

void Receives::release(Note& note) noexcept {
    for (const auto buffer : note.buffers) {
        if (--buffer->second.receives == 0) buffers_.erase(buffer);
    }
    note.buffers.clear();
    for (const Watched& watched : note.watched) checker_.landings.release(watched.claim.start);
    note.watched.clear();
}

void Receives::release(Queue& queue) noexcept {
    for (Note& note : queue.notes) release(note);
    for (const auto& [wr_id, taken] : queue.taken) checker_.landings.release(taken.start);
}

// It is only advice: the program may know that no message can come yet.
void Receives::check_unchanged(const Note& note, std::uint64_t wr_id, const Request& request) {
    const QpContext* target = checker_.core.queues.find_qp(qpn_of(request.destination));
    const bool has_sequence = target != nullptr && is_point_to_point(request.transport);
    if (has_sequence) {
        // A peer that writes to our memory by itself leaves a gap in the sequence numbers.
        std::uint32_t& expected =
            next_psns_.try_emplace(target->number(), target->attributes().rq_psn & low_24_bits).first->second;
        if (std::exchange(expected, request.next_psn()) != request.psn) checker_.landings.on_peer_write();
    }
    if (request.operation != Operation::send) return checker_.landings.on_peer_write();
    const std::uint64_t reach = std::uint64_t{request.total} + header_room(request);
    const bool sees_writes = has_sequence || is_one_of<TransportType::ud, TransportType::raw>(request.transport);
    for (const auto& [claim, offset] : note.watched) {
        const Change change = checker_.landings.change_in(claim, reach - std::min(reach, offset));
        if (change == Change::none || (change == Change::by_program_or_peer && !sees_writes)) continue;
        if (has_landed_by_proxy(checker_.core)) return;
        checker_.findings.add(
            Severity::advice, FindingKind::buffer_changed, {{"posted", note.posted}},
            "qp {:#x}: the buffer at {:#x} of the receive with wr_id {} changed while it was posted. A message can "
            "land "
            "there at any moment. Leave it alone until its completion, unless no message can come yet",
            qpn_of(request.destination), claim.entry.addr, wr_id_text(wr_id).view());
    }
}

void Receives::on_taken(ReceiveQueue& queue, std::uint32_t index, const Request& request) {
    checker_.sends.on_arrival();
    if (queue.has_ring()) {
        checker_.landings.lose_track();
        checker_.regions.catch_up();
        for (const ibv_sge& entry : queue.at(index).sges()) {
            if (request.operation == Operation::send) checker_.regions.check_sge(entry, "a receive", nullptr);
        }
    }
    auto& [notes, taken, ever_taken] = queue_of(queue);
    if (notes.size() <= index) return;
    Note& note = notes[index];
    check_unchanged(note, queue.at(index).wr_id, request);
    if (request.operation == Operation::send && request.total != 0) {
        checker_.regions.catch_up();
        for (const ibv_sge& entry : queue.at(index).sges()) checker_.regions.check_sge(entry, "a receive", note.posted);
        for (const auto buffer : note.buffers) {
            const std::optional<Loss>& loss = buffer->second.deregistration;
            if (!loss || checker_.core.keys.record(loss->key).key == loss->key) continue;
            checker_.findings.add(Severity::error, FindingKind::region_in_use, {{"posted", note.posted}, loss->place()},
                                  "qp {:#x}: a message has come for the receive with wr_id {}, and lkey {:#x} was "
                                  "deregistered while that was posted. Destroy or flush the queue pair first",
                                  qpn_of(request.destination), wr_id_text(queue.at(index).wr_id).view(), loss->key);
        }
    }
    // The completions of a queue pair that is destroyed are never polled.
    if (const std::size_t kept = 2 * std::size_t{queue.depth()} * queue.max_sge(); taken.size() > 2 * kept) {
        std::erase_if(taken, [this, oldest = ever_taken - kept](const auto& entry) {
            if (entry.second.serial < oldest) checker_.landings.release(entry.second.start);
            return entry.second.serial < oldest;
        });
    }
    for (; !note.watched.empty(); note.watched.pop_back())
        taken.insert(
            {queue.at(index).wr_id, {note.watched.back().claim.start, ever_taken++, note.watched.size() == 1}});
    release(note);
}

void Receives::on_polled(const Completion& completion) noexcept {
    if (!completion.is_receive() && completion.wc.status == IBV_WC_SUCCESS) return;
    const auto queue = queues_.find(completion.origin.released);
    if (queue == queues_.end() || completion.origin.slots == 0) return;
    auto& taken = queue->second.taken;
    for (auto next = taken.lower_bound(completion.wc.wr_id);
         next != taken.end() && next->first == completion.wc.wr_id;) {
        const Taken claim = taken.extract(next++).mapped();
        checker_.landings.release(claim.start);
        if (claim.is_last) break;
    }
}

void Receives::forget(const ReceiveQueue& queue) noexcept {
    recent_ = {};
    if (auto gone = queues_.extract(&queue.released())) release(gone.mapped());
}

void Receives::forget_all() noexcept {
    recent_ = {};
    for (auto& [id, queue] : queues_) release(queue);
    queues_.clear();
    next_psns_.clear();
}

// Many programs tear down in this order, and no message comes any more.
void Receives::on_loss(const Loss& loss) {
    auto buffer = buffers_.lower_bound(loss.address);
    if (buffer != buffers_.begin() && std::prev(buffer)->first + std::prev(buffer)->second.length > loss.address)
        --buffer;
    std::uint64_t count = 0;
    const Stack* posted = nullptr;
    for (; buffer != buffers_.end() && (buffer->first < loss.address || buffer->first - loss.address < loss.length);
         ++buffer) {
        if (buffer->second.key != loss.key) continue;
        if (loss.is_deregistration) buffer->second.deregistration = loss;
        count += buffer->second.receives;
        posted = buffer->second.posted;
    }
    if (count == 0) return;
    checker_.findings.add(Severity::advice, FindingKind::region_in_use, {{"posted", posted}, loss.place()},
                          "{} takes away memory of lkey {:#x} while {} posted receive{} it. That is harmless only if "
                          "no message comes. Destroy or flush the queue pair first",
                          loss.call, loss.key, count, count == 1 ? " uses" : "s use");
}

}  // namespace anyverbs::nic::check
