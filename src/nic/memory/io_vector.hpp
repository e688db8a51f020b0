// Checked memory of this process, and copies to and from it.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "nic/base/fault_guard.hpp"
#include "nic/base/system.hpp"
#include "nic/memory/layout.hpp"
#include "nic/memory/pages.hpp"
#include "nic/protocol/caps.hpp"

namespace anyverbs::nic {

// Programs watch the end of a buffer to learn that all of it has arrived, often as a whole word. So the bytes in the
// last aligned word are always stored last, and together.
inline std::size_t tail_length(std::uint64_t address, std::size_t length) noexcept {
    const std::size_t in_last_word = (address + length - 1) % 8 + 1;
    return in_last_word < length ? in_last_word : length;
}

// memmove, but not one that a sanitizer has put in its place.
inline void* (*move_bytes)(void*, const void*, std::size_t) = std::memmove;

// From this length libc copies with `rep movsb`, which fetches lines from a far core twice as fast as a loop does.
inline constexpr std::size_t shortest_string_copy = 2048;

// AMD's `rep movsb` is twenty times as slow if the target lies just after the source within its page, as one from
// malloc does after an aligned source.
inline bool is_aliased(const std::byte* to, const std::byte* from) noexcept {
    return (address_of(to) - address_of(from)) % 4096 - 1 < 31;
}

[[gnu::noinline]] inline void copy_in_parts(std::byte* to, const std::byte* from, std::size_t length) noexcept {
    constexpr std::size_t part = shortest_string_copy / 2;
    for (std::size_t done = 0; done < length; done += part)
        move_bytes(to + done, from + done, std::min(part, length - done));
}

// memmove, without the call for the sizes where the call is most of the cost. The two ends of a request to the same
// process may overlap: what then lands is not defined, but it must not be an overlapping memcpy.
[[gnu::always_inline]] inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t length) noexcept {
    if (length > 16) {
        if (length >= shortest_string_copy && rarely(is_aliased(to, from))) return copy_in_parts(to, from, length);
        move_bytes(to, from, length);
    } else if (length >= 8) {
        std::memmove(to, from, 8);
        if (length > 8) std::memmove(to + length - 8, from + length - 8, 8);
    } else if (length >= 4) {
        std::memmove(to, from, 4);
        if (length > 4) std::memmove(to + length - 4, from + length - 4, 4);
    } else if (length >= 2) {
        if (length == 3) *to = *from;
        std::memmove(to + length - 2, from + length - 2, 2);
    } else if (length == 1) {
        *to = *from;
    }
}

// Never stores a byte of the tail twice: the program may already have answered the first store.
[[gnu::always_inline]] inline void copy_in_order(std::byte* to, const std::byte* from, std::size_t length) noexcept {
    const std::size_t tail = tail_length(address_of(to), length);
    std::size_t done = length - tail;
    if (length > tail) copy_bytes(to, from, done);
    std::atomic_thread_fence(std::memory_order_release);  // Pairs with the program's acquire of the last byte.
    if (tail == 8) {
        std::memmove(to + done, from + done, 8);
    } else if (tail == 4) {
        std::memmove(to + done, from + done, 4);
    } else if (tail == 2) {
        std::memmove(to + done, from + done, 2);
    } else {
        for (; done < length; ++done) {
            std::atomic_thread_fence(std::memory_order_release);
            to[done] = from[done];
        }
    }
}

// As try_copy(), for whole words. The last is stored last.
[[nodiscard, gnu::always_inline]] inline bool try_copy_words(std::byte* to, const std::byte* from,
                                                             std::size_t length) noexcept {
    return length <= 32 ? survives_word_copy(to, from, length) : survives_block_copy(to, from, length);
}

// For registered memory, which may have gone: false if it has.
template <auto copy>
[[nodiscard]] bool try_copy(std::byte* to, const std::byte* from, std::size_t length) noexcept {
    constexpr std::size_t longest_without_call = 256;
    if (length - 1 < longest_without_call && (address_of(to) | length) % 8 == 0) [[likely]] {
        return try_copy_words(to, from, length);
    }
    return survives<copy>(to, from, length);
}

// Field by field: the program has often just stored one of them, and a wider load would have to wait for that.
[[gnu::always_inline]] inline void copy_sges(ibv_sge* to, const ibv_sge* from, std::uint32_t count) noexcept {
    const auto copy = [=](std::uint32_t i) {
        to[i].addr = from[i].addr;
        std::atomic_signal_fence(std::memory_order_seq_cst);  // Keeps the compiler from merging them again.
        to[i].length = from[i].length;
        to[i].lkey = from[i].lkey;
    };
    if (!rarely(count != 1)) return copy(0);
    for (std::uint32_t i = 0; i < count; ++i) copy(i);
}

struct IoSegment {
    std::byte* address;  // Null if it is indirect, and for the null region, which reads as zeros and ignores writes.
    std::uint32_t length;
    bool indirect;  // It spans parts of a Layout: there can be thousands, so they are found while copying.
};

struct IndirectRange {
    const Layout* layout;
    std::uint64_t offset;
    std::uint32_t for_qpn;
};

inline constexpr const char* memory_gone_cause =
    "qp {:#x}: registered memory has gone: its file was truncated, its pages could not be kept when they were "
    "unmapped, a GPU's memory was freed, or a key behind an indirect one failed";

// Not cleared: the data path makes one of these for each request, and reads only what it has added.
class IoVector {
public:
    void add(std::byte* address, std::uint32_t length) noexcept {
        if (length != 0) items_[count_++] = {address, length, false};
    }
    void add(const IndirectRange& range, std::uint32_t length) noexcept {
        ranges_[count_] = range;
        items_[count_++] = {nullptr, length, true};
    }
    void clear() noexcept { count_ = displaced_ = 0; }
    // Some of it may no longer be at the address that the program knows it by.
    void mark_displaced() noexcept { displaced_ = 1; }
    [[nodiscard]] bool is_displaced() const noexcept { return displaced_ != 0; }
    [[nodiscard]] std::uint32_t size() const noexcept { return count_; }
    // Where the first byte is, even if it is protected. May be null.
    [[nodiscard]] std::byte* locate() const noexcept {
        return items_[0].indirect ? ranges_[0].layout->locate(ranges_[0].offset) : items_[0].address;
    }
    // What tells whether the first byte is aligned. Nothing if the bytes after it may be anywhere.
    [[nodiscard]] std::optional<std::uint64_t> first_address() const noexcept {
        if (!items_[0].indirect) return address_of(items_[0].address);
        return ranges_[0].layout->has_own_addresses() ? std::optional(ranges_[0].offset) : std::nullopt;
    }
    [[nodiscard]] bool any_lost() const noexcept {
        return std::any_of(begin(), end(), [this](const IoSegment& piece) {
            return piece.indirect && ranges_[&piece - begin()].layout->is_lost();
        });
    }
    // Whether each part can be reached at its address.
    [[nodiscard]] bool is_plain() const noexcept {
        return std::all_of(begin(), end(), [](const IoSegment& piece) { return piece.address != nullptr; });
    }
    [[nodiscard]] bool any_indirect() const noexcept {
        return std::any_of(begin(), end(), [](const IoSegment& piece) { return piece.indirect; });
    }
    [[nodiscard]] const IoSegment* begin() const noexcept { return items_.data(); }
    [[nodiscard]] const IoSegment* end() const noexcept { return items_.data() + count_; }

    // Each of these covers the first `length` bytes of the pieces, and is false if some memory was not there.
    [[nodiscard]] bool gather(std::byte* to, std::uint32_t length) const noexcept {
        return gather_with<copy_bytes>(to, length);
    }
    [[nodiscard]] bool gather_in_order(std::byte* to, std::uint32_t length) const noexcept {
        return gather_with<copy_in_order>(to, length);
    }
    [[nodiscard]] bool scatter(const std::byte* from, std::uint32_t length) const noexcept {
        for (const IoSegment* piece = begin(); length != 0; ++piece) {
            const std::uint32_t part = piece->length < length ? piece->length : length;
            if (rarely(piece->address == nullptr || !try_copy<copy_in_order>(piece->address, from, part)) &&
                !scatter_unusual(*piece, from, part))
                return false;
            from += part;
            length -= part;
        }
        return true;
    }

private:
    static void store_zeros(std::byte* to, std::uint32_t length) noexcept { std::memset(to, 0, length); }

    // These two are for a piece without an address, and for one whose copy has faulted.
    [[gnu::noinline]] bool gather_unusual(const IoSegment& piece, std::byte* to, std::uint32_t length) const noexcept {
        if (piece.address != nullptr) return force_read(address_of(piece.address), to, length);
        if (!piece.indirect) return survives<store_zeros>(to, length);
        const IndirectRange& range = ranges_[&piece - begin()];
        return range.layout->gather(range.offset, to, length, range.for_qpn);
    }
    [[gnu::noinline]] bool scatter_unusual(const IoSegment& piece, const std::byte* from,
                                           std::uint32_t length) const noexcept {
        if (piece.address != nullptr) return force_write(address_of(piece.address), from, length);
        if (!piece.indirect) return true;
        const IndirectRange& range = ranges_[&piece - begin()];
        return range.layout->scatter(range.offset, from, length, range.for_qpn);
    }

    template <auto copy>
    bool gather_with(std::byte* to, std::uint32_t length) const noexcept {
        for (const IoSegment* piece = begin(); length != 0; ++piece) {
            const std::uint32_t part = piece->length < length ? piece->length : length;
            if (rarely(piece->address == nullptr || !try_copy<copy>(to, piece->address, part)) &&
                !gather_unusual(*piece, to, part))
                return false;
            to += part;
            length -= part;
        }
        return true;
    }

    std::uint32_t count_ = 0;
    std::uint32_t displaced_ = 0;
    std::array<IoSegment, max_sge_count> items_;
    std::array<IndirectRange, max_sge_count> ranges_;
};

}  // namespace anyverbs::nic
