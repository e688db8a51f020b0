// The requester's fast path, from the link's side.
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "nic/links/shm/outbound.hpp"

namespace anyverbs::nic {

using shm::Outbound;
using shm::Slot;

namespace {

// A few words are known to fit.
template <ShortForm form>
constexpr std::uint32_t room_needed(std::uint32_t length) noexcept {
    return form == ShortForm::words ? 0 : length;
}

}  // namespace

template <ShortForm form>
[[gnu::flatten]] LocalRoute::Staged LocalRoute::stage(const std::byte* bytes, std::uint32_t length,
                                                      std::uint32_t key) noexcept {
    auto& outbound = static_cast<Outbound&>(*this);
    // A write only joins others that have been chosen for the ring.
    if (form == ShortForm::write &&
        !(outbound.choice_.is_timing() && outbound.choice_.prefers_ring() && outbound.may_choose_ring(key)))
        return {};
    const std::uint32_t index = outbound.produced_;
    const std::uint32_t outstanding = index - outbound.retired_;
    const std::uint32_t needed = room_needed<form>(length);
    constexpr std::uint32_t place = Slot::place_for(form);
    if (rarely(!outbound.has_room(place, needed))) return {};
    Slot& slot = outbound.channel_.slot(index);
    prefetch_to_write(&slot);
    std::byte* room = outbound.room_for(slot, place, needed);
    if (rarely(!(form == ShortForm::words ? try_copy_words(room, bytes, length)
                                          : try_copy<copy_bytes>(room, bytes, length))))
        return {};
    outbound.take_room(slot, place, needed);
    return {&slot, index, outstanding};
}

template <ShortForm form>
[[gnu::flatten]] void LocalRoute::send(Staged staged, const Request& pattern, const ShortWork& work,
                                       const Holder& holder) noexcept {
    auto& outbound = static_cast<Outbound&>(*this);
    Slot& slot = *static_cast<Slot*>(staged.slot);
    const std::uint32_t needed = room_needed<form>(work.length);
    constexpr std::uint32_t place = Slot::place_for(form);
    const shm::Carriage carriage = Slot::carriage_for(place, needed);
    if (form == ShortForm::addressed_send) slot.set_after_head(pattern.access_key);
    if (form == ShortForm::write) slot.set_after_head(Slot::WriteTarget{work.remote_address, work.key});
    static_assert(std::endian::native == std::endian::little);
    const std::uint64_t kind = kind_of(pattern) | static_cast<std::uint16_t>(work.head);
    std::memcpy(&slot.request, &kind, sizeof kind);
    slot.request.source = pattern.source;
    slot.request.psn = holder.psn;
    slot.request.length = work.length;
    slot.request.immediate = work.immediate;

    outbound.publish(slot, staged.index, staged.outstanding, true, carriage,
                     carriage == shm::Carriage::in_slot && place + work.length > cache_line);
    shm::Pending& pending = outbound.pending_[staged.index];
    pending.cookie.qpn = holder.qpn;
    pending.cookie.epoch = holder.epoch;
    pending.cookie.index = holder.index;
    pending.awaits_verdict = true;
    pending.is_short = form != ShortForm::addressed_send || pattern.transport != TransportType::srd;
    pending.carriage = carriage;
    pending.is_timed = form == ShortForm::write;
    outbound.worker_.counters.ring_bytes += work.length;
    if (form == ShortForm::words) return;  // See Outbound::whole_cookie().
    pending.cookie.psn = holder.psn;
    pending.cookie.offset = 0;
    pending.cookie.length = work.length;
    pending.data_end = outbound.data_.end();
    if (carriage == shm::Carriage::in_data && staged.outstanding >= Outbound::prefetch_distance)
        outbound.data_.prefetch(needed);
    if (form == ShortForm::write) outbound.choice_.on_sent(true, work.length);
}

template LocalRoute::Staged LocalRoute::stage<ShortForm::words>(const std::byte*, std::uint32_t,
                                                                std::uint32_t) noexcept;
template LocalRoute::Staged LocalRoute::stage<ShortForm::send>(const std::byte*, std::uint32_t, std::uint32_t) noexcept;
template LocalRoute::Staged LocalRoute::stage<ShortForm::addressed_send>(const std::byte*, std::uint32_t,
                                                                         std::uint32_t) noexcept;
template LocalRoute::Staged LocalRoute::stage<ShortForm::write>(const std::byte*, std::uint32_t,
                                                                std::uint32_t) noexcept;
template void LocalRoute::send<ShortForm::words>(Staged, const Request&, const ShortWork&, const Holder&) noexcept;
template void LocalRoute::send<ShortForm::send>(Staged, const Request&, const ShortWork&, const Holder&) noexcept;
template void LocalRoute::send<ShortForm::addressed_send>(Staged, const Request&, const ShortWork&,
                                                          const Holder&) noexcept;
template void LocalRoute::send<ShortForm::write>(Staged, const Request&, const ShortWork&, const Holder&) noexcept;

void LocalRoute::notify(ShortForm form) noexcept {
    auto& outbound = static_cast<Outbound&>(*this);
    form == ShortForm::write ? outbound.notify_of_chosen() : outbound.notify();
}

[[gnu::flatten]] bool LocalRoute::write_fast(const Request& request, const std::byte* bytes) noexcept {
    auto& outbound = static_cast<Outbound&>(*this);
    return outbound.shortcut_.write_fast(request, bytes);
}

bool LocalRoute::wants_batch(std::uint32_t key, bool has_company) noexcept {
    auto& outbound = static_cast<Outbound&>(*this);
    return outbound.can_take_shortcut() && outbound.shortcut_.needs_system_call(key) &&
           !(has_company && outbound.choice_.prefers_ring() && outbound.may_choose_ring(key));
}

std::size_t LocalRoute::copy_batch(Request& request, std::span<const BatchEntry> batch) noexcept {
    return static_cast<Outbound&>(*this).copy_batch(request, batch);
}

}  // namespace anyverbs::nic
