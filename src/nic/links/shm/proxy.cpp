#include "nic/links/shm/proxy.hpp"

#include <algorithm>
#include <array>
#include <new>
#include <span>
#include <utility>

#include "nic/base/threads.hpp"

namespace anyverbs::nic::shm {

namespace {

// Then the receive that an unfinished message holds is known only to the responder that gave it out.
bool is_held_by_sender(const Request& request) noexcept {
    return is_one_of<TransportType::dc, TransportType::xrc>(request.transport);
}

void apply_cancellably(const Cancellable* memory, const Request* request, std::byte* address, std::byte* before,
                       bool* done) noexcept {
    *done = memory->apply(*request, address, before);
}

}  // namespace

bool Proxy::serve(std::uint32_t lane, std::uint32_t produced) noexcept {
    if (peer_.directory() == nullptr || !peer_.can_copy() || !peer_.alive()) return false;
    const std::lock_guard one_at_a_time(turns_.mutex);
    record_ = &peer_.directory()->proxies[own_node_];
    token_ = ProxyRecord::token_for(own_node_, ++turns_.count);
    record_->thread = own_thread_id();
    record_->can_be_cancelled = Cancellable::is_restartable();
    record_->token = token_;

    std::uint32_t served = 0;
    if (hold(Workers().set(lane)) && guard().store(&channel_.has_proxy, true)) {
        served = skip_served(produced);
        std::uint32_t bytes = 0;
        for (std::uint32_t index = channel_.consumed; index != produced && bytes < max_segment && !is_cancelled();
             ++served) {
            Slot& slot = channel_.slot(index);
            const Request request = slot.whole_request();
            const Answer verdict = channel_.initiators.keep(request, [&] { return serve_slot(slot, request); });
            if (!verdict) break;
            if (!verdict->is_ack()) channel_.verdicts[index % Channel::slot_count] = *verdict;
            channel_.consumed = ++index;
            bytes += request.length;
        }
        channel_.has_proxy = false;
    }

    release(lane);
    return served != 0;
}

// Cancels the copy that the responder is held up in, and makes its count exact.
bool Proxy::take_over(WorkerRecord& worker) noexcept {
    if (!end_.cancel_copy()) return false;
    Side& responder = channel_.responder;
    // Unless the thread goes on meanwhile, and counts by itself.
    std::uint32_t count = responder.served.count;
    const std::optional<ThreadPlace> place = place_of_thread(responder.copier);
    if (!place) return false;
    if (place->instruction != 0 && place->instruction == responder.served.between)
        responder.served.count.compare_exchange_strong(count, count + 1);
    std::uint32_t state = tag_ | WorkerRecord::only_copying;
    return worker.delivering.compare_exchange_strong(state, WorkerRecord::idle);
}

// The responder may have served part of a round of copies, and not have told us. Gives how many.
std::uint32_t Proxy::skip_served(std::uint32_t produced) noexcept {
    const std::uint32_t count = channel_.served_untold(produced);
    if (count == 0) return 0;
    const Request last = channel_.slot(channel_.consumed + count - 1).whole_request();
    const std::uint32_t qpn = qpn_of(last.destination);
    std::uint64_t position = position_at(last.psn, last.offset);
    if (NodeRecords* records = peer_.directory()->records_of(node_of(qpn));
        records != nullptr && !is_addressed(last.transport))
        records->queue_pairs[index_of(qpn)].position.compare_exchange_strong(position, position_after(last));
    channel_.consumed += count;
    return count;
}

bool Proxy::hold(Workers wanted) noexcept {
    auto& workers = peer_.directory()->workers;
    bool is_unseen = false;
    for (std::size_t index = 0; index != workers.size(); ++index) {
        if (!wanted[index] || held_[index]) continue;
        std::uint32_t state = workers[index].proxy;
        // Only the peer can clear up after a proxy that has not finished its turn.
        if (state > WorkerRecord::log_waits || !workers[index].proxy.compare_exchange_strong(state, token_))
            return false;
        held_.set(index);
        workers[index].news |= WorkerRecord::proxy_news;
        is_unseen |= state == WorkerRecord::no_proxy;
    }
    // Either a worker sees that, or we see that it is delivering. Our pause stands in for its fence.
    for (const std::uint64_t start = now_ns(); is_unseen && now_ns() - start < longest_buffered_store_ns;) spin_pause();
    for (std::size_t index = 0; index != workers.size(); ++index) {
        if (!wanted[index]) continue;
        const std::uint32_t state = workers[index].delivering;
        if (state != WorkerRecord::idle && !(state == (tag_ | WorkerRecord::only_copying) && take_over(workers[index])))
            return false;
    }
    return true;
}

void Proxy::release(std::uint32_t lane) noexcept {
    auto& workers = peer_.directory()->workers;
    bool must_wake = false;
    if (held_[lane]) workers[lane].announce_arrival(own_node_);
    for (std::size_t index = 0; index != workers.size(); ++index) {
        if (!held_[index]) continue;
        guard().store(&workers[index].proxy, std::uint32_t{WorkerRecord::log_waits});
        workers[index].news |= WorkerRecord::proxy_news;
        must_wake |= !workers[index].wants_turn.exchange(true);
    }
    held_.reset();
    if (is_cancelled()) begun_.clear();
    record_->token = 0;
    if (must_wake) peer_.send({.kind = Message::Kind::wake});
}

Proxy::Answer Proxy::serve_slot(Slot& slot, const Request& request) noexcept {
    if (slot.is_recalled()) return Verdict{Syndrome::resend};
    Directory& directory = *peer_.directory();
    const std::uint32_t qpn = qpn_of(request.destination);
    NodeRecords* records = directory.records_of(node_of(qpn));
    if (records == nullptr) return std::nullopt;  // A multicast, or an XRC target of a third process.
    ResponderRecord& record = records->queue_pairs[index_of(qpn)];
    const std::uint32_t worker = record.worker % max_workers;
    // No other worker may carry out an atomic between our read and our write.
    if (!hold(is_atomic(request.operation) ? Workers().set() : Workers().set(worker)) || record.worker != worker ||
        directory.workers[worker].logged == WorkerRecord::log_capacity)
        return std::nullopt;

    if ((record.access & counts_requests) != 0) return std::nullopt;
    RequestFault fault = check_request(record, request);
    ReceiveRecord& receives = records->receives[index_of(qpn)];
    Target target{record, receives, directory.workers[worker], record.pdn, receives.receives};
    if (fault == RequestFault::none && request.transport == TransportType::xrc) {
        const SharedQueueRecord& queue = directory.shared_queues[index_of(request.srq_number)];
        fault = check_request(record, queue, request);
        target.pdn = queue.pdn;
        target.list_address = queue.receives;
    }
    if (fault != RequestFault::none) {
        if (is_fatal(fault) && !log(target, request, {}, false)) return std::nullopt;
        return verdict_on(request, fault);
    }
    const bool by_reference = slot.form.carriage == Carriage::by_reference;
    const Answer answer =
        carry_out(target, request, by_reference ? to_pointer(slot.reference.address) : channel_.payload_of(slot));
    if (answer && answer->is_ack() && counts_as_served(request)) visits_.count(directory, *records, request);
    // Sent again by value, it shows whose memory is at fault.
    return by_reference ? answer.value_or(Verdict{Syndrome::resend}) : answer;
}

// In the order of Responder::admit().
Proxy::Answer Proxy::carry_out(Target& target, const Request& request, std::byte* bytes) noexcept {
    auto& keys = peer_.directory()->keys;
    Found found{};
    std::uint64_t position = target.record.position;
    const auto refuse_with = [&](Verdict verdict) {
        return log(target, request, found, false) ? Answer(verdict) : std::nullopt;
    };
    const bool is_one_sided = request.operation != Operation::send && request.total != 0;
    const KeyRecord& key = keys[slot_of(request.key)];
    if (is_one_sided) {
        const KeyFault fault = check_key(key, remote_use(request, target.pdn));
        if (key.opaque) return std::nullopt;
        if (fault != KeyFault::none) return refuse_with(nak(request, Syndrome::nak_remote_access, cause_code(fault)));
        if (is_atomic(request.operation) && !is_aligned(key.translate(request.remote_address), request))
            return refuse_with(verdict_on(request, RequestFault::misaligned));
    }
    const bool unsolicited = is_unsolicited(target.record, request);
    if (request.has(Request::unsolicited) && !unsolicited) return Verdict{Syndrome::feature_mismatch};
    // The peer can tell of other keys whether they may be invalidated.
    KeyRecord* window =
        request.has(Request::with_invalidate) && request.is_last() ? &keys[slot_of(request.immediate)] : nullptr;
    if (window != nullptr &&
        (window->open_key() != request.immediate || window->bound_qpn != qpn_of(request.destination)))
        return std::nullopt;

    const bool takes_receive = request.needs_receive() && !unsolicited;
    if (takes_receive) {
        if (!find_receive(target, request, found)) return std::nullopt;
        if (found.index == no_receive) return Verdict{Syndrome::rnr_nak, {target.record.rnr_timer}};
    }
    if (request.operation == Operation::send) {
        const Answer verdict = scatter(request, found, bytes);
        if (!verdict) return verdict;
        if (!verdict->is_ack()) return use_receive(target, request, found, true) ? refuse_with(*verdict) : std::nullopt;
    } else if (is_one_sided && !touch_memory(request, key, bytes)) {
        return std::nullopt;
    }
    if (takes_receive && !use_receive(target, request, found, request.is_last())) return std::nullopt;
    const bool must_be_recorded =
        found.is_new || (request.needs_receive() && request.is_last()) || !target.record.established;
    // An atomic must not be carried out again, and the next request can establish the connection as well.
    if (must_be_recorded && !log(target, request, found, true) && !is_atomic(request.operation)) return std::nullopt;
    if (window != nullptr) guard().store(&window->key, std::uint32_t{0});
    // Even if the turn has been cancelled, unless the record is by now of another connection.
    if (!is_addressed(request.transport))
        target.record.position.compare_exchange_strong(position, position_after(request));
    return Verdict{};
}

std::optional<std::uint32_t> Proxy::held_receive(const Target& target, const Request& request) noexcept {
    if (!is_held_by_sender(request)) {
        std::uint32_t held = no_receive;
        if (const std::uint64_t claim = target.receives.held_by_proxy; claim != 0)
            return static_cast<std::uint32_t>(claim);
        return read(held, target.receives.held) ? std::optional(held) : std::nullopt;
    }
    if (request.operation != Operation::send || request.offset == 0) return no_receive;
    const auto begun = begun_.find(request.source);
    return begun != begun_.end() && begun->second.psn == request.psn ? std::optional(begun->second.receive)
                                                                     : std::nullopt;
}

// Leaves the index at no_receive if none is posted. False if only the peer can tell.
bool Proxy::find_receive(const Target& target, const Request& request, Found& found) noexcept {
    const std::optional<std::uint32_t> held = held_receive(target, request);
    const ReceiveList& list = found.list;
    if (!held || !read(found.list, target.list_address)) return false;
    const auto place_of = [&](std::uint32_t index) { return address_of(list.entries) + index * list.stride; };
    Receive receive{};
    found.index = *held;
    if (found.index == no_receive) {
        if (list.claims.count == list.waiting) return list.ring == nullptr;
        if (list.claims.count != 0 && !read(receive, place_of(list.claims.last))) return false;
        found.index = list.claims.count == 0 ? list.oldest : receive.next;
        found.is_new = true;
    }
    if (!read(receive, place_of(found.index))) return false;
    found.count = std::min<std::uint32_t>(receive.num_sge, max_sge_count);
    return copy(Direction::from_peer, found.sges.data(), place_of(found.index) + sizeof receive,
                found.count * sizeof(ibv_sge));
}

bool Proxy::use_receive(Target& target, const Request& request, Found& found, bool is_over) noexcept {
    if (!is_held_by_sender(request)) {
        // Only together with an entry in the log, whose replay clears it.
        if ((found.is_new || is_over) && !guard().store(&target.receives.held_by_proxy,
                                                        ReceiveRecord::claimed | (is_over ? no_receive : found.index)))
            return false;
    } else if (is_over) {
        begun_.erase(request.source);
    } else {
        try {
            begun_[request.source] = {request.psn, found.index};
        } catch (const std::bad_alloc&) {  // The rest of the message then waits for the peer.
        }
    }
    return !found.is_new || write(ReceiveList::Claims{found.list.claims.count + 1, found.index},
                                  target.list_address + offsetof(ReceiveList, claims));
}

Proxy::Answer Proxy::scatter(const Request& request, Found& found, std::byte* bytes) noexcept {
    const std::span sges(found.sges.data(), found.count);
    if (!match_receive(request, sges)) return receive_is_too_short;
    const auto& keys = peer_.directory()->keys;
    const std::uint32_t offset = request.offset + header_room(request);
    bool is_opaque = false;
    const bool allowed =
        for_each_sge(sges, offset, request.length, [&](const ibv_sge& sge, std::uint32_t, std::uint32_t) {
            const KeyRecord& key = keys[slot_of(sge.lkey)];
            const KeyFault fault =
                check_key(key, {sge.lkey, found.list.pdn, 0, IBV_ACCESS_LOCAL_WRITE, sge.addr, sge.length});
            is_opaque |= key.opaque;
            return fault == KeyFault::none;
        });
    if (is_opaque) return std::nullopt;
    if (!allowed) return receive_is_unusable;
    const bool placed =
        for_each_sge(sges, offset, request.length, [&](const ibv_sge& sge, std::uint32_t from, std::uint32_t part) {
            return write_in_order(std::exchange(bytes, bytes + part),
                                  keys[slot_of(sge.lkey)].translate(sge.addr) + from, part);
        });
    return placed ? Answer(Verdict{}) : std::nullopt;
}

bool Proxy::touch_memory(const Request& request, const KeyRecord& key, std::byte* bytes) noexcept {
    const std::uint64_t address = key.translate(request.remote_address) + request.offset;
    if (request.operation == Operation::read) return copy(Direction::from_peer, bytes, address, request.length);
    if (!is_atomic(request.operation)) return write_in_order(bytes, address, request.length);
    // A masked one on shared memory is a loop, which a cancelled turn could not stop.
    if (key.share != 0) return !request.has(Request::masked) && apply_to_shared(request, address, bytes);
    alignas(std::uint64_t) std::array<std::byte, sizeof(std::uint64_t)> word{};
    if (!copy(Direction::from_peer, word.data(), address, request.total)) return false;
    apply_atomic(&request, word.data(), bytes);
    return copy(Direction::to_peer, word.data(), address, request.total);
}

// Other processes may be using real atomics on it, through mappings of their own.
bool Proxy::apply_to_shared(const Request& request, std::uint64_t address, std::byte* before) noexcept {
    try {
        const std::optional<FileRange> range = file_mapped_by(peer_.pid(), address);
        const Descriptor file = range ? find_file(*range, std::to_string(peer_.pid())) : Descriptor();
        if (!file) return false;
        const std::uint64_t slack = range->offset % page_size();
        const Mapping page = map_by_path(file, page_size(), range->offset - slack, true);
        const Cancellable memory = guard();
        bool done = false;
        return survives<apply_cancellably>(&memory, &request, page.as() + slack, before, &done) && done;
    } catch (const std::exception&) {
        return false;
    }
}

bool Proxy::copy(Direction direction, std::span<const iovec> own, iovec remote) noexcept {
    record_->remote = remote;
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with the store to `cancelled` in has_active_proxy().
    return !is_cancelled() && peer_.copy(direction, own, {&record_->remote, 1}).error == 0;
}

bool Proxy::log(Target& target, const Request& request, const Found& found, bool placed) noexcept {
    const ProxyEntry entry{request, found.is_new ? found.index : no_receive, placed,
                           placed && !target.record.established};
    if (!write(entry, target.worker.log_address + target.worker.logged * sizeof entry)) return false;
    if (!guard().store(&target.worker.logged, target.worker.logged + 1)) return false;
    if (entry.establishes) guard().store(&target.record.established, true);
    return true;
}

}  // namespace anyverbs::nic::shm
