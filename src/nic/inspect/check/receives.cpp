#include "nic/inspect/check/receives.hpp"

#include <algorithm>

#include "nic/inspect/check/checker.hpp"
#include "nic/objects/memory_objects.hpp"
#include "nic/queues/receive_queue.hpp"
#include "nic/transport/diagnosis.hpp"

namespace anyverbs::nic::check {

ibv_recv_wr* Receives::post(ReceiveQueue& queue, ibv_recv_wr* chain, std::uint32_t scratch) noexcept {
    if (queue.has_ring()) return queue.post(chain);
    checker_.regions.catch_up();
    const Stack* posted = nullptr;
    despite_memory([&] { posted = checker_.stacks.here(); });
    return queue.post_each(chain,
                           [&](std::uint32_t index) { despite_memory([&] { note(queue, index, scratch, posted); }); });
}

inline std::vector<Receives::Note>& Receives::notes_of(const ReceiveQueue& queue) {
    if (recent_.first != &queue) recent_ = {&queue, &queues_[&queue]};
    return *recent_.second;
}

void Receives::note(ReceiveQueue& queue, std::uint32_t index, std::uint32_t scratch, const Stack* posted) {
    std::vector<Note>& notes = notes_of(queue);
    if (notes.size() <= index) notes.resize(index + 1);
    Note& note = notes[index];
    release(note);
    note.posted = posted;
    Receive& receive = queue.at(index);
    note.buffers.reserve(receive.num_sge);
    for (ibv_sge entry : receive.sges()) {
        checker_.regions.check_sge(entry, "a receive", posted);
        const std::uint32_t skipped = std::min(scratch, entry.length);
        scratch -= skipped;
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
}

void Receives::on_taken(ReceiveQueue& queue, std::uint32_t index, const Request& request) {
    checker_.sends.on_arrival();
    std::vector<Note>& notes = notes_of(queue);
    if (notes.size() <= index) return;
    Note& note = notes[index];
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
    release(note);
}

void Receives::forget(const ReceiveQueue& queue) noexcept {
    recent_ = {};
    auto gone = queues_.extract(&queue);
    if (!gone) return;
    for (Note& note : gone.mapped()) release(note);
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
