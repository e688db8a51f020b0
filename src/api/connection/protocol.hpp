// What the two ends of a Connection say to each other. docs/connection.md describes it too.
//
// Each packet is a send that begins with a Header. Packets may overtake each other, and a rail may fail with some on
// it. So messages are numbered, and sent again if their rail is lost; and all other news is a count that only grows,
// or is repeated after a loss.
//
// A short message travels in its packet. A long one is copied in parts, which stay with the sender until the
// receiver has read them. Registered memory that is sent without a copy may not be readable, so it is only offered: the
// receiver grants room, and the sender writes it there.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "anyverbs/base/types.hpp"
#include "api/wire.hpp"

namespace anyverbs::detail::protocol {

// The first bytes of a request and of its reply. The last is the version.
inline constexpr std::array greeting{std::byte{'a'}, std::byte{'n'}, std::byte{'y'}, std::byte{2}};

inline bool is_greeting(Bytes bytes) {
    return bytes.size() > greeting.size() && std::ranges::equal(bytes.first(greeting.size()), greeting);
}

inline constexpr std::size_t longest_body = 8192;
inline constexpr std::size_t slot_size = longest_body + 64;
// Messages that the receiver has not released. It keeps more receives than this posted on each rail, so that a send
// does not hold up the one-sided work behind it.
inline constexpr std::uint32_t window = 32;
inline constexpr std::uint32_t receive_slots = window + 16;

enum class Kind : std::uint8_t {
    short_message,
    part,      // Its RemoteBuffer, and the length of its message.
    offer,     // A RemoteBuffer that has only its length.
    notice,    // Nothing, or a grant: the number of an offer, and a RemoteBuffer.
    question,  // Keys of a domain that spans rails.
    answer,    // For each of those, whether it is known, and the key on each rail.
    goodbye,
};

struct Header {
    static constexpr std::size_t size = 16;

    Kind kind = Kind::notice;
    std::uint8_t lost = 0;  // A bit for each rail whose queue pair its sender has closed.
    // Of a message, its place, from 0. Of a notice, the last offer that has been written. Of a goodbye, the count of
    // messages.
    std::uint32_t number = 0;
    std::uint32_t released = 0;  // Messages that have left their receives. Each part counts as one.
    std::uint32_t fetched = 0;   // Parts and offers that have arrived whole.

    void put(std::byte* at) const noexcept {
        store(at, static_cast<std::uint32_t>(kind) | std::uint32_t{lost} << 8U);
        store(at + 4, number);
        store(at + 8, released);
        store(at + 12, fetched);
    }
    static Header at(const std::byte* from) noexcept {
        return {static_cast<Kind>(from[0]), load<std::uint8_t>(from + 1), load<std::uint32_t>(from + 4),
                load<std::uint32_t>(from + 8), load<std::uint32_t>(from + 12)};
    }
};

// The count with these low bits that is nearest to `known`.
inline std::int64_t widen(std::uint64_t known, std::uint32_t low_bits) noexcept {
    return static_cast<std::int64_t>(known) + static_cast<std::int32_t>(low_bits - static_cast<std::uint32_t>(known));
}

}  // namespace anyverbs::detail::protocol
