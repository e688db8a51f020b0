#include "nic/links/shm/shortcut.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <new>
#include <span>

#include "nic/base/explain.hpp"

namespace anyverbs::nic::shm {
namespace {

// Behind other requests, up to this much is quicker through the ring than a round trip and a system call.
constexpr std::uint32_t longest_queued_behind = 4096;

// Each is a mapping, and a process may have 65,530 in all. Further regions take the routes of ordinary memory.
constexpr std::size_t most_shares = 1024;

void write_to_mapping(const Cancellable* memory, std::byte* to, const std::byte* from, std::size_t length,
                      bool* done) noexcept {
    *done = memory->copy_in_order(to, from, length);
}

void use_mapping(const Cancellable* memory, const Transfer* transfer, std::byte* target, std::byte* before,
                 bool* done) noexcept {
    const Request& request = transfer->request;
    *done = !is_atomic(request.operation) || memory->apply(request, target, before);
    for (const IoSegment& piece : is_atomic(request.operation) ? std::span<const IoSegment>() : transfer->local) {
        if (request.operation == Operation::read) {
            *done = *done && memory->copy(piece.address, target, piece.length);
        } else {
            *done = *done &&
                    (&piece + 1 == transfer->local.end() ? memory->copy_in_order(target, piece.address, piece.length)
                                                         : memory->copy(target, piece.address, piece.length));
        }
        target += piece.length;
    }
}

// False if either side's memory has gone, or needs the ring.
bool through_mapping(const Hazard& hazard, bool is_own, const Transfer& transfer, std::byte* target) noexcept {
    const Request& request = transfer.request;
    const IoVector& local = transfer.local;
    std::array<std::byte, sizeof(std::uint64_t)> before{};
    const Cancellable memory = hazard.memory();
    bool done = false;
    if (local.any_indirect()) return false;  // It may be a GPU's, whose bytes land later.
    if (is_atomic(request.operation)) {
        // The result's place is tried first, since an atomic that has been carried out cannot be sent again.
        return local.gather(before.data(), before.size()) && local.scatter(before.data(), before.size()) &&
               survives<use_mapping>(&memory, &transfer, target, before.data(), &done) && done &&
               local.scatter(before.data(), before.size());
    }
    if (is_own)
        return fetches(request.operation) ? local.scatter(target, request.length)
                                          : local.gather_in_order(target, request.length);
    // A last word that lies in two parts could not be stored at once.
    const bool has_whole_tail =
        fetches(request.operation) || (local.end() - 1)->length >= tail_length(address_of(target), request.length);
    return local.is_plain() && has_whole_tail &&
           survives<use_mapping>(&memory, &transfer, target, before.data(), &done) && done;
}

}  // namespace

// Under a Hazard. The responder's record if it accepts the request, with the key for any bytes; otherwise null.
inline ResponderRecord* Shortcut::authorise(const Request& request, KeyRecord& key) const noexcept {
    Directory& directory = *peer_.directory();
    ResponderRecord& record = records_->queue_pairs[index_of(request.destination)];
    if (rarely(!peer_.alive() || check_request(record, request) != RequestFault::none ||
               record.worker.load(std::memory_order_relaxed) != lane_ ||
               !record.established.load(std::memory_order_relaxed) || (record.access & counts_requests) != 0))
        return nullptr;
    std::uint32_t pdn = record.pdn;
    if (request.transport == TransportType::xrc) {
        const SharedQueueRecord& queue = directory.shared_queues[index_of(request.srq_number)];
        if (rarely(check_request(record, queue, request) != RequestFault::none)) return nullptr;
        pdn = queue.pdn;
    }
    const bool allowed = request.total == 0 || check_key(key, remote_use(request, pdn)) == KeyFault::none;
    return allowed ? &record : nullptr;
}

[[gnu::flatten]] bool Shortcut::write_fast(const Request& pattern, const std::byte* bytes) noexcept {
    // Fetching the target's cache line takes as long as the checks do, and a wrong guess does no harm.
    if (pattern.key == last_key_) prefetch_to_write(to_pointer(pattern.remote_address + last_shift_));
    if (rarely(!is_open())) return false;
    KeyRecord& key = peer_.directory()->keys[slot_of(pattern.key)];
    if (rarely(key.share == 0 && !peer_.is_self())) return false;  // Only a guess, so it needs no Hazard.

    const Request request = whole_message(pattern, Operation::write);
    const Hazard hazard(end_.ours(), request, !Cancellable::is_restartable());
    ResponderRecord* record = authorise(request, key);
    std::byte* target = record != nullptr ? mapped(key, key.translate(request.remote_address)) : nullptr;
    if (rarely(target == nullptr)) return false;
    const Cancellable memory = hazard.memory();
    bool done = false;
    if (peer_.is_self()) {
        done = try_copy<copy_in_order>(target, bytes, request.length);
    } else {
        survives<write_to_mapping>(&memory, target, bytes, std::size_t{request.length}, &done);
    }
    if (rarely(!done)) return false;
    hazard.record().store(&record->position, position_after(request));
    last_key_ = request.key;
    last_shift_ = address_of(target) - request.remote_address;
    counters_.mapped_bytes += request.length;
    visits_.count(*peer_.directory(), *records_, request);
    return true;
}

Shortcut::Result Shortcut::attempt(Transfer& transfer, bool prefers_alone) noexcept {
    const Request& request = transfer.request;
    if (!is_open() || request.has(Request::masked)) return Result::not_possible;
    const bool plain_copy = request.operation == Operation::write || request.operation == Operation::read;
    KeyRecord& key = peer_.directory()->keys[slot_of(request.key)];
    if (!transfer.alone) {
        // Only a guess, so it needs no Hazard.
        const bool better = prefers_alone ||
                            (plain_copy && peer_.can_copy() && request.total > longest_queued_behind) ||
                            (key.open_key() == request.key && mapped(key, key.address) != nullptr);
        return better ? Result::possible_when_alone : Result::not_possible;
    }

    // Only a guess too.
    const bool through_map = request.total != 0 && key.open_key() == request.key && mapped(key, key.address) != nullptr;
    const Hazard hazard(end_.ours(), request, through_map && !Cancellable::is_restartable());
    ResponderRecord* record = authorise(request, key);
    if (record == nullptr) return Result::not_possible;
    if (request.total != 0) {
        const std::uint64_t address = key.translate(request.remote_address) + request.offset;
        // A proxy reads and writes a word of private memory apart, and only a responder keeps out of its way.
        if (!plain_copy && (address % 8 != 0 || (is_atomic(request.operation) && key.share == 0)))
            return Result::not_possible;
        if (std::byte* target = through_map ? mapped(key, address) : nullptr) {
            if (!through_mapping(hazard, peer_.is_self(), transfer, target)) return Result::not_possible;
            counters_.mapped_bytes += request.length;
        } else if (!plain_copy || !peer_.can_copy()) {
            return Result::not_possible;
        } else if (const Result result = cross_memory(hazard, transfer, address); result != Result::done) {
            return result;
        }
    }
    // If we have been stopped meanwhile, the record may by now be of another connection.
    const bool counts = !is_addressed(request.transport);
    if (counts ? !hazard.record().store(&record->position, position_after(request)) : hazard.has_lost_queue_pair())
        return Result::not_possible;
    if (counts_as_served(request)) visits_.count(*peer_.directory(), *records_, request);
    return Result::done;
}

Shortcut::Result Shortcut::cross_memory(const Hazard& hazard, Transfer& transfer, std::uint64_t address) noexcept {
    Request& request = transfer.request;
    std::array<iovec, max_sge_count + 1> own;
    std::size_t count = 0;
    for (const IoSegment& piece : transfer.local) {
        if (piece.address == nullptr) return Result::not_possible;
        own[count++] = {piece.address, piece.length};
    }
    const bool writing = request.operation == Operation::write;
    const Direction direction = writing ? Direction::to_peer : Direction::from_peer;
    const IoSegment& first = *transfer.local.begin();
    const bool shared = shared_copy_.worth_asking(first.length);
    const std::uint32_t length = shared ? first.length : request.length;
    const auto tail = static_cast<std::uint32_t>(writing ? tail_length(address, length) : 0);
    const std::uint32_t body = length - tail;

    int error = 0;
    if (shared) {
        error = shared_copy_.drive(hazard, qpn_of(request.source), direction, first.address, address, body);
        if (error == 0 && tail != 0) error = end_.copy(direction, first.address + body, address + body, tail);
    } else {
        // Of a tail that begins in an earlier piece, that piece has the rest.
        if (const iovec last = own[count - 1]; last.iov_len > tail && writing)
            std::ranges::copy(tail_last(static_cast<std::byte*>(last.iov_base), last.iov_len, tail), &own[count++ - 1]);
        error = end_.copy(direction, {own.data(), count}, address, length);
    }
    if (error == EINPROGRESS) return Result::helper_late;
    if (error != 0) return Result::not_possible;
    request.length = length;
    counters_.cross_memory_bytes += length;
    return Result::done;
}

std::size_t Shortcut::copy_batch(Request& request, std::span<const BatchEntry> batch) noexcept {
    const bool writing = request.operation == Operation::write;
    KeyRecord& key = peer_.directory()->keys[slot_of(request.key)];
    const Hazard hazard(end_.ours(), request, false);
    std::array<iovec, 2 * most_in_batch> own;
    std::array<iovec, most_in_batch> remote;
    iovec* own_end = own.data();
    std::size_t ranges = 0;
    ResponderRecord* record = nullptr;
    std::uint64_t next_address = 0;
    for (const BatchEntry& entry : batch) {
        // Each is checked as if it were the first, since the record moves only at the end.
        request.total = request.length = entry.length;
        request.remote_address = entry.remote_address;
        ResponderRecord* accepting = authorise(request, key);
        if (accepting == nullptr) break;
        record = accepting;
        const std::uint64_t address = key.translate(entry.remote_address);
        if (ranges == 0 || address != next_address) remote[ranges++] = {to_pointer(address), 0};
        remote[ranges - 1].iov_len += entry.length;
        next_address = address + entry.length;
        own_end = std::ranges::copy(
                      tail_last(entry.local, entry.length, writing ? tail_length(address, entry.length) : 0), own_end)
                      .out;
    }
    if (record == nullptr) return 0;
    const std::size_t bytes = end_.copy_batch(writing ? Direction::to_peer : Direction::from_peer,
                                              {own.data(), own_end}, {remote.data(), ranges});
    Request last = request;
    std::size_t finished = 0;
    std::size_t counted = 0;
    for (; finished != batch.size() && counted + batch[finished].length <= bytes; counted += last.total) {
        last.total = batch[finished++].length;
        last.psn = last.next_psn();
    }
    if (finished == 0 || !hazard.record().store(&record->position, position_at(last.psn, 0))) return 0;
    request.psn = last.psn;
    counters_.cross_memory_bytes += counted;
    for (const BatchEntry& entry : batch.first(finished)) {
        last.total = entry.length;
        visits_.count(*peer_.directory(), *records_, last);
    }
    return finished;
}

// Null unless the address, which is within the key, can be reached by plain loads and stores.
inline std::byte* Shortcut::mapped(const KeyRecord& key, std::uint64_t address) noexcept {
    if (peer_.is_self()) return key.paged ? nullptr : to_pointer(address);
    const std::uint32_t serial = key.share;
    if (serial == 0) return nullptr;
    const MappedShare* share = serial == recent_serial_ ? recent_ : find_share(serial, slot_of(key.open_key()));
    return share != nullptr ? share->mapping.as() + (address - share->address) : nullptr;
}

const Shortcut::MappedShare* Shortcut::find_share(std::uint32_t serial, std::uint32_t key_slot) noexcept {
    if (shares_.size() >= most_shares && !shares_.contains(serial)) return nullptr;
    try {
        const auto [entry, is_new] = shares_.try_emplace(serial, MappedShare{.key_slot = key_slot});
        if (is_new) peer_.send({.kind = Message::Kind::want_share, .number = serial, .channel = channel_});
        if (entry->second.mapping.as() == nullptr) return nullptr;
        recent_serial_ = serial;
        return recent_ = &entry->second;
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

void Shortcut::add_share(const Message& share, const Descriptor& file) noexcept {
    const auto entry = shares_.find(share.number);
    if (entry == shares_.end() || !file) return;
    const std::uint64_t slack = share.offset % page_size();
    try {
        entry->second.mapping = map_by_path(file, share.length + slack, share.offset - slack, share.writable != 0);
        entry->second.address = share.address - slack;
    } catch (const std::exception& error) {
        explain("a peer's shared region will be reached by a slower route: {}", error.what());
    }
}

void Shortcut::forget_share(std::uint32_t serial) noexcept {
    // Also any whose message was lost to a full socket.
    std::erase_if(shares_, [&](const auto& entry) {
        const KeyRecord& key = peer_.directory()->keys[entry.second.key_slot];
        return entry.first == serial || key.open_key() == 0 || key.share != entry.first;
    });
    recent_serial_ = 0;
}

}  // namespace anyverbs::nic::shm
