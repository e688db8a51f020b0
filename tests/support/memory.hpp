// Memory for the NIC to work on. Tests touch it only through these functions, which ThreadSanitizer does not watch:
// it cannot see the ordering that passes through another process, as it could not see a real NIC's.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace anyverbs::test {

using Bytes = std::span<std::uint8_t>;

inline constexpr std::uint32_t kib = 1024;
inline constexpr std::uint32_t mib = 1024 * kib;

enum class Memory : std::uint8_t { ordinary, shared_anonymous, memfd, dev_shm, shared_file, private_file };
std::string name_of(Memory kind);
std::size_t page_size();

// Zeroed and page-aligned. A file behind it stays open, and keeps its name, for as long as it is mapped.
class Mapping {
public:
    explicit Mapping(std::size_t size, Memory kind = Memory::ordinary);
    Mapping(const Mapping&) = delete;
    Mapping& operator=(const Mapping&) = delete;
    ~Mapping();

    [[nodiscard]] std::uint8_t* data() const { return bytes_.data(); }
    [[nodiscard]] std::size_t size() const { return bytes_.size(); }
    [[nodiscard]] Bytes bytes(std::size_t offset = 0, std::size_t length = std::dynamic_extent) const {
        return bytes_.subspan(offset, length);
    }
    [[nodiscard]] int file() const { return file_; }

private:
    Bytes bytes_;
    int file_ = -1;
    std::string path_;
};

// A seed names an endless sequence of non-zero bytes; `from` is a position in it.
void fill(Bytes bytes, std::uint64_t seed, std::size_t from = 0);
testing::AssertionResult holds(Bytes bytes, std::uint64_t seed, std::size_t from = 0);
void clear(Bytes bytes);
testing::AssertionResult untouched(Bytes bytes);
testing::AssertionResult same(Bytes bytes, Bytes expected);
void copy(Bytes from, Bytes to);

// The first eight bytes, which must be aligned.
std::uint64_t load_word(Bytes bytes);
void store_word(Bytes bytes, std::uint64_t value);

}  // namespace anyverbs::test
