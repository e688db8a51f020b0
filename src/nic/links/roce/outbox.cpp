#include "nic/links/roce/outbox.hpp"

#include <cstring>
#include <span>

#include "nic/base/valgrind.hpp"
#include "nic/links/roce/icrc.hpp"
#include "nic/links/roce/steering.hpp"

namespace anyverbs::nic::roce {

// A burst reaches one socket whole, so all its packets must be for one process.
bool Outbox::extends_last(const Addresses& addresses, std::uint32_t seat, std::size_t size) const noexcept {
    if (count_ == 0) return false;
    const Burst& last = bursts_[count_ - 1];
    return seat == last_seat_ && size <= last.packet_size && last.bytes.size() % last.packet_size == 0 &&
           last.bytes.size() + size <= longest_burst &&
           last.bytes.size() / last.packet_size < medium_.most_in_burst() && addresses == last.addresses;
}

bool Outbox::add(const Addresses& addresses, const Packet& packet, const IoVector* memory) noexcept {
    if (count_ == bursts_.size() || room - used_ < longest_headers + longest_payload + icrc_size) send();
    std::byte* start = &bytes_[used_];
    std::byte* payload = write_headers(packet, start);
    if (memory != nullptr) {
        if (!memory->gather(payload, packet.length)) return false;
    } else if (packet.length != 0) {
        std::memcpy(payload, packet.payload, packet.length);
    }
    std::memset(payload + packet.length, 0, 3);
    valgrind::mark_initialised(payload, packet.length);  // A program may send bytes that it has never set.
    const std::span bytes(start, payload + round_up(packet.length, 4U) + icrc_size);

    const std::uint32_t seat = seat_for(bytes);
    if (!extends_last(addresses, seat, bytes.size())) {
        bursts_[count_++] = {
            addresses, medium_.source_port(addresses), static_cast<std::uint32_t>(bytes.size()), {start, 0}};
        last_seat_ = seat;
    }
    Burst& burst = bursts_[count_ - 1];
    if (needs_icrc_) {
        write_icrc({addresses.local, addresses.remote, burst.source_port,
                    static_cast<std::uint16_t>(burst.bytes.size() / burst.packet_size)},
                   bytes);
    }
    burst.bytes = {burst.bytes.data(), burst.bytes.size() + bytes.size()};
    used_ += bytes.size();
    ++counters_.wire.sent;
    // A full burst leaves at once, so that the peer works on it while the next is built.
    if (burst.bytes.size() + burst.packet_size > longest_burst) send();
    return true;
}

void Outbox::send() noexcept {
    if (count_ != 0) medium_.send({bursts_.data(), count_});
    count_ = used_ = 0;
}

}  // namespace anyverbs::nic::roce
