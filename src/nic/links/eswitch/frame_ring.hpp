// Carries frames from one seat to another, each with the rule that it has matched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "nic/links/eswitch/layout.hpp"

namespace anyverbs::nic::eswitch {

// The frame follows it.
struct FrameRecord {
    std::uint32_t length;  // Zero says that the next record is at the start of the ring.
    std::uint32_t slot;    // These two name the rule.
    std::uint32_t serial;
    std::uint64_t due_ns;  // Zero unless a fault rule delays it.
    const void* domain;    // The sender's transport domain, if the frame comes back to its own process.
};

class RingWriter {
public:
    RingWriter(const Seat& own, std::uint32_t receiver);

    // Whether less than half the ring is unread, and fewer frames than that.
    [[nodiscard]] bool is_within(std::uint32_t frames) noexcept {
        return has_fewer_than(frames) || (look(), has_fewer_than(frames));
    }
    // As last seen.
    [[nodiscard]] std::uint32_t frames_read() const noexcept { return read_.frames; }
    // False if the ring is full.
    bool write(const FrameRecord& record, std::span<const std::byte> frame) noexcept;

private:
    [[nodiscard]] bool has_fewer_than(std::uint32_t frames) const noexcept {
        return written_.frames - read_.frames < frames && written_.bytes - read_.bytes < ring_bytes / 2;
    }
    void look() noexcept { read_ = marks_.read.load(std::memory_order_acquire); }  // Pairs with RingReader::release().

    Mapping bytes_;
    RingMarks& marks_;
    RingMark written_;
    RingMark read_;
};

class RingReader {
public:
    RingReader(const Seat& own, std::uint32_t sender);

    // The frames that have been written, and not passed.
    std::uint32_t look() noexcept {
        written_ = marks_.written.load(std::memory_order_acquire);  // Pairs with the release in write().
        return known();
    }
    [[nodiscard]] std::uint32_t known() const noexcept { return written_.frames - read_.frames; }
    // The next that is known. Nothing if the ring has been damaged, and then all that are known are passed.
    std::optional<FrameRecord> peek() noexcept;
    [[nodiscard]] std::span<const std::byte> frame_of(const FrameRecord& next) const noexcept {
        return {bytes_.as() + read_.bytes % ring_bytes + sizeof next, next.length};
    }
    void pass(const FrameRecord& next) noexcept;
    // Gives the writer the room of those that have been passed.
    void release() noexcept { marks_.read.store(read_, std::memory_order_release); }

private:
    Mapping bytes_;
    RingMarks& marks_;
    RingMark read_;
    RingMark written_;
};

}  // namespace anyverbs::nic::eswitch
