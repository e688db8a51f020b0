// What the two ends of a Connection say to each other. docs/cpp.md describes it too.
//
// Everything is a send with an immediate. A short message travels in the send. A long one stays with its sender, who
// sends its RemoteBuffer; the receiver reads it and says so. Each message costs a credit, which comes back when its
// receive has been posted again, so the peer's receive queue is never empty and never holds up one-sided work.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace anyverbs::detail::protocol {

// The private data of the request and of the reply. The last byte is the version.
inline constexpr std::array greeting{std::byte{'a'}, std::byte{'n'}, std::byte{'y'}, std::byte{1}};

inline constexpr std::size_t slot_size = 8192;  // The longest short message.
inline constexpr std::uint32_t window = 32;     // Credits.
inline constexpr std::uint32_t most_long = 8;   // Long messages that have not been read yet.

// Notices cost no credit. Each returns half a window, reports a long message or says goodbye, which bounds them.
inline constexpr std::uint32_t most_notices = 2 + most_long + 1;
inline constexpr std::uint32_t receive_slots = window + most_notices;

enum class Kind : std::uint8_t { short_message, long_message, notice, goodbye };

// The immediate.
struct Header {
    Kind kind = Kind::notice;
    std::uint8_t credits = 0;  // Given back.
    std::uint8_t fetched = 0;  // Long messages read since the last header.

    [[nodiscard]] std::uint32_t pack() const noexcept {
        return static_cast<std::uint32_t>(kind) | std::uint32_t{credits} << 8U | std::uint32_t{fetched} << 16U;
    }
    static Header unpack(std::uint32_t bits) noexcept {
        return {static_cast<Kind>(bits & 0xffU), static_cast<std::uint8_t>(bits >> 8U),
                static_cast<std::uint8_t>(bits >> 16U)};
    }
};

}  // namespace anyverbs::detail::protocol
