// What every part of the API shares: owners, flags, timeouts and views of bytes.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

namespace anyverbs {

namespace detail {

struct Node;
struct Inside;

template <class Enum>
inline constexpr bool is_flags = false;

template <class Enum>
concept Flags = is_flags<Enum>;

template <class Range>
using ElementOf = typename decltype(std::span(std::declval<Range&>()))::element_type;

template <class Range>
concept Readable = std::is_trivially_copyable_v<ElementOf<const Range>>;

template <class Range>
concept Writable = Readable<Range> && !std::is_const_v<ElementOf<Range>> && std::ranges::borrowed_range<Range>;

}  // namespace detail

// The base of every object. Owners can be moved, and closed or destroyed in any order: an object that another needs
// lives on, out of sight, until that one is gone. An owner that is new, moved from or closed is empty, and using it is
// the error EBADF. Do not close or move an owner while another thread uses it.
template <class Raw>
class Owner {
public:
    Owner() = default;
    Owner(Owner&& other) noexcept : raw_(std::exchange(other.raw_, nullptr)), node_(std::move(other.node_)) {}
    Owner& operator=(Owner&& other) noexcept {
        raw_ = std::exchange(other.raw_, nullptr);
        node_ = std::exchange(other.node_, nullptr);
        return *this;
    }

    // The C handle, or null if empty. verbs_function() gives the functions that take it.
    [[nodiscard]] Raw* raw() const noexcept { return raw_; }
    explicit operator bool() const noexcept { return raw_ != nullptr; }

    void close() noexcept {
        raw_ = nullptr;
        node_.reset();
    }

protected:
    ~Owner() = default;

private:
    friend detail::Inside;

    Raw* raw_ = nullptr;
    std::shared_ptr<detail::Node> node_;
};

template <detail::Flags Enum>
constexpr Enum operator|(Enum left, Enum right) noexcept {
    using Bits = std::underlying_type_t<Enum>;
    return static_cast<Enum>(static_cast<Bits>(left) | static_cast<Bits>(right));
}

template <detail::Flags Enum>
constexpr Enum operator&(Enum left, Enum right) noexcept {
    using Bits = std::underlying_type_t<Enum>;
    return static_cast<Enum>(static_cast<Bits>(left) & static_cast<Bits>(right));
}

// Whether `flags` holds all of `wanted`.
template <detail::Flags Enum>
constexpr bool has(Enum flags, Enum wanted) noexcept {
    return (flags & wanted) == wanted;
}

// A call that waits throws ETIMEDOUT when its time is up. Its try_ form returns nothing or false instead, and by
// default does not wait. Signals do not end a wait.
using Timeout = std::chrono::nanoseconds;
inline constexpr Timeout forever = Timeout::max();
inline constexpr Timeout no_wait = Timeout::zero();

// The bytes of any contiguous range of plain values: a span, an array, a vector, a string.
struct Bytes : std::span<const std::byte> {
    Bytes() = default;
    Bytes(const void* start, std::size_t length) noexcept : span(static_cast<const std::byte*>(start), length) {}
    template <detail::Readable Range>
    Bytes(const Range& range) noexcept : span(std::as_bytes(std::span(range))) {}
    // Text, without its terminator.
    Bytes(const char* text) noexcept : Bytes(std::string_view(text)) {}
};

// The same, of a range that can be written.
struct MutableBytes : std::span<std::byte> {
    MutableBytes() = default;
    MutableBytes(void* start, std::size_t length) noexcept : span(static_cast<std::byte*>(start), length) {}
    template <detail::Writable Range>  // NOLINTNEXTLINE(bugprone-forwarding-reference-overload)
    MutableBytes(Range&& range) noexcept : span(std::as_writable_bytes(std::span(range))) {}
};

}  // namespace anyverbs
