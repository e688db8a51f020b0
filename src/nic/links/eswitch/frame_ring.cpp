#include "nic/links/eswitch/frame_ring.hpp"

#include <cstring>

namespace anyverbs::nic::eswitch {
namespace {

constexpr std::uint32_t fetched_ahead = 8 * cache_line;

constexpr std::uint32_t size_of(const FrameRecord& record) noexcept {
    return round_up<std::uint32_t>(sizeof record + record.length, cache_line);
}

}  // namespace

RingWriter::RingWriter(const Seat& own, std::uint32_t receiver)
    : bytes_(own.file, ring_bytes, ring_offset(receiver, own.number)),
      marks_(own.board.marks[receiver][own.number]),
      written_(marks_.written),
      read_(marks_.read) {
    own.board.stations[receiver].senders[own.number / 64] |= 1ULL << own.number % 64;
}

bool RingWriter::write(const FrameRecord& record, std::span<const std::byte> frame) noexcept {
    const std::uint32_t size = size_of(record);
    const std::uint32_t rest = ring_bytes - written_.bytes % ring_bytes;
    const std::uint32_t skipped = size > rest ? rest : 0;
    const auto fits = [&] { return written_.bytes - read_.bytes + skipped + size <= ring_bytes; };
    if (rarely(!fits()) && (look(), !fits())) return false;
    if (rarely(skipped != 0)) std::memset(bytes_.as() + written_.bytes % ring_bytes, 0, sizeof record);
    std::byte* place = bytes_.as() + (written_.bytes + skipped) % ring_bytes;
    std::memcpy(place, &record, sizeof record);
    std::memcpy(place + sizeof record, frame.data(), frame.size());
    written_ = {written_.bytes + skipped + size, written_.frames + 1};
    marks_.written.store(written_, std::memory_order_release);  // Pairs with the acquire in RingReader::look().
    for (std::uint32_t line = 0; line != 2; ++line)
        prefetch_to_write(bytes_.as() + (written_.bytes + fetched_ahead + line * cache_line) % ring_bytes);
    return true;
}

RingReader::RingReader(const Seat& own, std::uint32_t sender)
    : bytes_(own.file, ring_bytes, ring_offset(own.number, sender), false),
      marks_(own.board.marks[own.number][sender]),
      read_(marks_.read),
      written_(read_) {}

// An earlier owner of this seat may have emptied the ring under a writer.
std::optional<FrameRecord> RingReader::peek() noexcept {
    FrameRecord record{};
    std::memcpy(&record, bytes_.as() + read_.bytes % ring_bytes, sizeof record);
    if (rarely(record.length == 0)) {
        read_.bytes = round_up(read_.bytes + 1, ring_bytes);
        std::memcpy(&record, bytes_.as(), sizeof record);
    }
    const std::uint32_t unread = written_.bytes - read_.bytes;
    if (record.length >= ethernet::shortest_frame && record.length <= ethernet::longest_frame && unread <= ring_bytes &&
        size_of(record) <= std::min(unread, ring_bytes - read_.bytes % ring_bytes))
        return record;
    read_ = written_;
    return std::nullopt;
}

void RingReader::pass(const FrameRecord& next) noexcept {
    read_ = {read_.bytes + size_of(next), read_.frames + 1};
    if (rarely(known() == 0)) read_ = written_;
}

}  // namespace anyverbs::nic::eswitch
