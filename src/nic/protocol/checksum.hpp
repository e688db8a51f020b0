// The Internet checksum. Sums are in the byte order of the data, so a result is stored as it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace anyverbs::nic {

class Checksum {
public:
    // Only the last bytes may be odd in number.
    Checksum& add(std::span<const std::byte> bytes) noexcept {
        const std::size_t whole = bytes.size() / 4 * 4;
        std::uint64_t sum = sum_;
        for (std::size_t done = 0; done != whole; done += 4) {
            std::uint32_t word = 0;
            std::memcpy(&word, &bytes[done], sizeof word);
            sum += word;
        }
        std::uint32_t rest = 0;
        if (whole != bytes.size()) std::memcpy(&rest, &bytes[whole], bytes.size() - whole);
        sum_ = sum + rest;
        return *this;
    }
    Checksum& add(std::uint16_t word) noexcept {
        sum_ += word;
        return *this;
    }

    // Zero for bytes whose checksum field is right.
    [[nodiscard]] std::uint16_t result() const noexcept {
        std::uint64_t sum = sum_;
        while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
        return static_cast<std::uint16_t>(~sum);
    }

private:
    std::uint64_t sum_ = 0;
};

}  // namespace anyverbs::nic
