#include "efa/rings.hpp"

#include <atomic>
#include <cstring>

namespace anyverbs::test {
namespace {

Bytes place_of(const newer::Ring& ring, std::uint32_t index) {
    return {ring.buffer + std::size_t{index % ring.num_entries} * ring.entry_size, ring.entry_size};
}

void store(std::uint32_t* doorbell, std::uint32_t value) {
    std::atomic_ref(*doorbell).store(value, std::memory_order_release);
}

}  // namespace

RingEntry& RingEntry::set(std::size_t offset, std::size_t width, std::uint64_t value) {
    std::memcpy(&bytes.at(offset), &value, width);
    return *this;
}

std::uint64_t RingEntry::get(std::size_t offset, std::size_t width) const {
    std::uint64_t value = 0;
    std::memcpy(&value, &bytes.at(offset), width);
    return value;
}

RingEntry& RingEntry::buffer(const ibv_sge& piece) {
    const std::size_t place = ((bytes[2] & 15U) == 0 ? 32 : 48) + 16 * get(6, 2);
    return set(place, 4, piece.length)
        .set(place + 4, 3, piece.lkey)
        .set(place + 8, 8, piece.addr)
        .set(6, 2, get(6, 2) + 1);
}

RingEntry& RingEntry::inline_data(Bytes data) {
    copy(data, Bytes(bytes).subspan((bytes[2] & 15U) == 0 ? 32 : 48, data.size()));
    return set(2, 1, bytes[2] | 0x20U).set(6, 2, data.size());
}

RingEntry& RingEntry::remote(Remote place, std::uint32_t length) {
    return set(32, 4, length).set(36, 4, place.key).set(40, 8, place.address);
}

RingEntry& RingEntry::immediate(std::uint32_t value) { return set(2, 1, bytes[2] | 0x10U).set(8, 4, value); }

DirectCq::DirectCq(ibv_cq* cq) { must(newer::call("efadv_query_cq", "EFA_1.4", cq, &view, std::uint32_t{32})); }

bool DirectCq::ready() const {
    return (load_word(place_of(view, consumed)) >> 24U & 1U) != consumed / view.num_entries % 2;
}

RingEntry DirectCq::take(Here here) {
    wait_until([this] { return ready(); }, here);
    RingEntry entry;
    copy(place_of(view, consumed++), Bytes(entry.bytes).first(view.entry_size));
    return entry;
}

void DirectCq::ring(bool arm) const {
    store(view.doorbell, (consumed & 0xffffU) | (events & 3U) << 29U | (arm ? 1U << 31U : 0));
}

DirectPath::DirectPath(const Station& of) : station(of), sent(of.send_cq.get()), received(of.receive_cq()) {
    must(newer::call("efadv_query_qp_wqs", "EFA_1.4", of.qp.get(), &sends, &receives, std::uint32_t{sizeof sends}));
}

RingEntry DirectPath::entry(RingOperation operation, std::uint16_t id) const {
    return RingEntry()
        .set(0, 2, id)
        .set(2, 1, 0x80U | static_cast<unsigned>(operation))
        .set(3, 1, 0x1c)
        .set(4, 2, station.peer.address.qp_number)
        .set(12, 2, number_of(station.ah.get()))
        .set(16, 4, test_qkey);
}

void DirectPath::write(RingEntry entry) {
    entry.bytes[3] ^= sends_posted / sends.num_entries % 2;
    copy(Bytes(entry.bytes).first(sends.entry_size), place_of(sends, sends_posted++));
}

void DirectPath::ring() const { store(sends.doorbell, sends_posted & 0xffffU); }

RingEntry DirectPath::run(const RingEntry& entry, Here here) {
    write(entry);
    ring();
    return sent.take(here);
}

void DirectPath::receive(const Pieces& pieces, std::uint16_t id) {
    for (const ibv_sge& piece : pieces) {
        RingEntry entry;
        entry.set(0, 8, piece.addr)
            .set(8, 2, id)
            .set(10, 2, piece.length)
            .set(12, 3, piece.lkey)
            .set(15, 1, &piece == &pieces.back() ? 0xc0 : 0x40);
        copy(Bytes(entry.bytes).first(16), place_of(receives, receives_posted++));
    }
    store(receives.doorbell, receives_posted & 0xffffU);
}

}  // namespace anyverbs::test
