// The requester's account of a channel's data area, which holds the payloads that do not fit in a slot.
//
// A ring is narrow at first, and starts again at the front whenever it is empty, which keeps its footprint small. But
// storing to lines that the responder still has in its own cache can be four times as slow as storing to others. So a
// busy ring widens to the whole area, which is more than that cache holds. Only a few in each process may.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "nic/base/system.hpp"
#include "nic/links/shm/channel_mapping.hpp"
#include "nic/links/shm/layout.hpp"
#include "nic/memory/pins.hpp"

namespace anyverbs::nic::shm {

class DataRing {
public:
    // Short enough that both processes copy at once, and that several fit in a narrow ring.
    static constexpr std::uint32_t longest_payload = 32 * 1024;

    // `wide_rings` counts those of the process.
    DataRing(const ChannelMapping& mapping, std::atomic<unsigned>& wide_rings) noexcept
        : area_(mapping.channel().data.data()), mapping_(mapping), wide_rings_(wide_rings) {}
    DataRing(const DataRing&) = delete;
    DataRing& operator=(const DataRing&) = delete;
    ~DataRing();

    [[nodiscard]] bool has_room(std::uint32_t length) const noexcept {
        return is_empty() || start_for(length) + length - retired_ <= Channel::data_size;
    }
    [[nodiscard]] std::byte* room_for(std::uint32_t length) const noexcept { return at(start_for(length)); }
    // Gives its offset in the area.
    std::uint32_t take(std::uint32_t length) noexcept {
        const std::uint32_t start = start_for(length);
        if (!is_wide() && !prefers_front(length) && rarely((bytes_taken_ += length) >= busy)) widen();
        if (is_empty()) retired_ = start;
        produced_ = start + round_up<std::uint32_t>(length, cache_line);
        return start % Channel::data_size;
    }
    // For a stream, after take().
    void prefetch(std::uint32_t length) const noexcept {
        if (length > longest_small) return;
        for (std::uint32_t done = 0; done < length; done += cache_line)
            prefetch_to_write(at(produced_ + longest_small + done));
    }

    // A position, for retire_to(). It counts what is skipped too.
    [[nodiscard]] std::uint32_t end() const noexcept { return produced_; }
    void retire_to(std::uint32_t position) noexcept { retired_ = position; }

private:
    static constexpr std::uint32_t narrow = Channel::narrow_size;
    static constexpr std::uint32_t busy = 4 * narrow;
    // Beyond this the hardware's prefetch does better than ours, and fresh lines do better than the front.
    static constexpr std::uint32_t longest_small = 2048;

    [[nodiscard]] std::byte* at(std::uint32_t position) const noexcept { return area_ + position % Channel::data_size; }
    [[nodiscard]] bool is_empty() const noexcept { return produced_ == retired_; }
    [[nodiscard]] bool is_wide() const noexcept { return width_ != narrow; }
    [[nodiscard]] bool prefers_front(std::uint32_t length) const noexcept {
        return is_empty() && length <= longest_small;
    }
    // A payload never wraps.
    [[nodiscard]] std::uint32_t start_for(std::uint32_t length) const noexcept {
        const bool restarts =
            produced_ % Channel::data_size + length > width_ || (is_wide() ? prefers_front(length) : is_empty());
        return restarts ? round_up(produced_, Channel::data_size) : produced_;
    }
    [[gnu::cold, gnu::noinline]] void widen() noexcept;

    std::byte* area_;
    std::uint32_t produced_ = 0;
    std::uint32_t retired_ = 0;
    std::uint32_t width_ = narrow;
    std::uint32_t bytes_taken_ = 0;  // Since it last tried to widen.
    const ChannelMapping& mapping_;
    std::atomic<unsigned>& wide_rings_;
};

}  // namespace anyverbs::nic::shm
