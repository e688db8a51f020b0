// Reads and writes the fields of a network format in turn. One function can describe a format to both.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace anyverbs::nic {

// Past the end it reads zeros, and is overrun.
class FieldReader {
public:
    explicit FieldReader(std::span<const std::byte> bytes) noexcept : bytes_(bytes) {}

    template <class T>
    void number(T& value, std::size_t size = sizeof(T)) noexcept {
        std::uint64_t sum = 0;
        for (const std::byte byte : take(size)) sum = sum << 8 | std::to_integer<std::uint64_t>(byte);
        value = static_cast<T>(sum);
    }
    // Bytes that stay in network order.
    void raw(void* to, std::size_t size) noexcept {
        if (const auto bytes = take(size); !bytes.empty()) std::memcpy(to, bytes.data(), size);
    }
    void skip(std::size_t size) noexcept { take(size); }

    [[nodiscard]] bool overrun() const noexcept { return overrun_; }
    [[nodiscard]] std::span<const std::byte> rest() const noexcept { return bytes_; }

private:
    std::span<const std::byte> take(std::size_t size) noexcept {
        overrun_ |= size > bytes_.size();
        if (overrun_) return {};
        const auto taken = bytes_.first(size);
        bytes_ = bytes_.subspan(size);
        return taken;
    }

    std::span<const std::byte> bytes_;
    bool overrun_ = false;
};

// The caller provides the room.
class FieldWriter {
public:
    explicit FieldWriter(std::byte* place) noexcept : place_(place) {}

    template <class T>
    void number(const T& value, std::size_t size = sizeof(T)) noexcept {
        while (size-- != 0) *place_++ = static_cast<std::byte>(static_cast<std::uint64_t>(value) >> 8 * size);
    }
    void raw(const void* from, std::size_t size) noexcept {
        std::memcpy(place_, from, size);
        place_ += size;
    }
    void skip(std::size_t size) noexcept {
        std::memset(place_, 0, size);
        place_ += size;
    }

    [[nodiscard]] std::byte* place() const noexcept { return place_; }

private:
    std::byte* place_;
};

}  // namespace anyverbs::nic
