// The responder's fast path, for a whole reliable send, and for a plain write or read. Its steps hand little to each
// other and read the request again, because that takes fewer instructions than keeping it.
#include <cstddef>
#include <cstdint>

#include "nic/transport/arrival.hpp"
#include "nic/transport/responder.hpp"

namespace anyverbs::nic {
namespace {

// The transport is a constant, so that what does not concern it falls away.
template <TransportType transport>
struct ShortArrival {
    const Request& head;
    std::uint64_t access_key;

    [[nodiscard]] Request whole() const noexcept { return whole_message(head, Operation::send, transport, access_key); }
};

void copy_to_two(std::byte* first, std::uint32_t head, std::byte* second, const std::byte* from,
                 std::uint32_t length) noexcept {
    copy_bytes(first, from, head);
    copy_in_order(second, from + head, length - head);
}

std::byte* receive_memory(QpContext& target, const ibv_sge& entry) noexcept {
    return target.worker().keys.find(entry, target.receives().list().pdn, IBV_ACCESS_LOCAL_WRITE);
}

// For a receive of a header and a payload. `first` is the memory of the header.
bool place_in_two(QpContext& target, const std::byte* bytes, std::uint32_t length, std::byte* first,
                  HeldPayload* held) noexcept {
    const ibv_sge* entries = target.receives().next_entry();
    const std::uint32_t head = entries[0].length;
    if (!target.receives().has_second_entry() || head == 0 || length <= head || length - head > entries[1].length)
        return false;
    std::byte* second = receive_memory(target, entries[1]);
    if (second == nullptr) return false;
    if (held == nullptr) return survives<copy_to_two>(first, head, second, bytes, length);
    if (address_of(first) != entries[0].addr || address_of(second) != entries[1].addr) return false;
    held->hold(bytes, length, first);
    held->divert(head, second);
    return true;
}

template <TransportType transport>
[[gnu::flatten]] bool place(Worker& worker, ShortArrival<transport> send, const std::byte* bytes) noexcept {
    QpContext* found = worker.core.queues.find_qp(qpn_of(send.head.destination));
    if (rarely(found == nullptr || &found->worker() != &worker)) return false;
    QpContext& target = *found;
    const ResponderRecord& record = target.record();
    if (rarely(send.head.has(Request::with_invalidate) || check_request(record, send.whole()) != RequestFault::none ||
               !record.established.load(std::memory_order_relaxed) || target.held_receive() != no_receive))
        return false;
    ReceiveQueue& receives = target.receives();
    if (rarely(!receives.has_any())) return false;
    const ibv_sge* entry = receives.next_entry();
    if (rarely(entry == nullptr || !target.receive_completions().has_room())) return false;
    std::byte* memory = receive_memory(target, *entry);
    if (rarely(memory == nullptr)) return false;
    const std::uint32_t length = send.head.length;
    // They must see a receive before its bytes land.
    if (Hooks* hooks = worker.hooks; rarely(hooks != nullptr)) {
        if (hooks->has_faults() || length - 1 >= entry->length) return false;
        hooks->on_receive(target.device(), &target, receives, receives.list().oldest, send.whole());
    }
    HeldPayload* held = fits_completion(send.whole(), target) ? &target.receive_completions().next_payload() : nullptr;
    if (rarely(length - 1 >= entry->length)) {
        if (!place_in_two(target, bytes, length, memory, held)) return false;
    } else if (held != nullptr) {
        held->hold(bytes, length, address_of(memory) == entry->addr ? memory : nullptr);
    } else if (rarely(!try_copy<copy_in_order>(memory, bytes, length))) {
        return false;
    }

    advance(target.record(), send.whole());
    count_arrival(target, send.whole());
    const std::uint32_t index = receives.take_fetched();
    receives.complete(
        index, target.receive_completions(), send.head.has(Request::solicited), [&](ibv_wc& wc, Origin& origin) {
            describe_arrival(send.whole(), target.record(), target.core().first_lid, wc, origin);
            if (held != nullptr) origin.held = static_cast<std::uint8_t>(length);
            if (transport == TransportType::rc && target.receives_plainly() && record.mtu == send.head.mtu)
                target.expected_send() = {
                    kind_of(send.head), send.head.source, send.head.has(Request::solicited), &receives, wc, origin};
        });
    if (target.shared_queue() != nullptr) target.shared_queue()->check_limit();
    return true;
}

}  // namespace

bool Responder::serve_fast(Worker& worker, const Request& head, const std::byte* bytes) noexcept {
    return place<TransportType::rc>(worker, {head, 0}, bytes);
}

[[gnu::flatten]] Responder::Admitted Responder::admit_copy_fast(const Worker& worker, const Request& request) noexcept {
    const QpContext* target = worker.core.queues.find_qp(qpn_of(request.destination));
    if (rarely(target == nullptr || &target->worker() != &worker || worker.hooks != nullptr)) return {};
    const ResponderRecord& record = target->record();
    if (rarely(check_request(record, request) != RequestFault::none ||
               !record.established.load(std::memory_order_relaxed)))
        return {};
    std::byte* memory = worker.keys.find({request.remote_address, request.total, request.key}, record.pdn,
                                         right_needed(request.operation));
    return rarely(memory == nullptr) ? Admitted{} : Admitted{target, memory + request.offset};
}

bool Responder::serve_addressed_fast(Worker& worker, const Request& head, std::uint64_t access_key,
                                     const std::byte* bytes) noexcept {
    return head.transport == TransportType::dc ? place<TransportType::dc>(worker, {head, access_key}, bytes)
                                               : place<TransportType::srd>(worker, {head, access_key}, bytes);
}

}  // namespace anyverbs::nic
