// Keeping pages that the program gives up, and reaching those that it has protected. None of this allocates, and no
// hook of libc sees it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace anyverbs::nic {

inline constexpr int populate_read = 22;  // MADV_POPULATE_READ and _WRITE, from Linux 5.14.
inline constexpr int populate_write = 23;

struct PageRange {
    std::uint64_t start = 0;
    std::uint64_t end = 0;

    // All the pages that those bytes touch.
    static PageRange around(std::uint64_t address, std::uint64_t length) noexcept;
    [[nodiscard]] std::uint64_t length() const noexcept { return end - start; }
    [[nodiscard]] bool overlaps(PageRange other) const noexcept { return start < other.end && other.start < end; }
};

// How the pages of a range can be kept.
enum class Keeping : std::uint8_t {
    own,     // Nobody else has them, so a copy would do as well.
    shared,  // Only the pages themselves will do.
    doomed,  // They are about to leave their file, so only a copy will do.
};

struct KeptPages {
    PageRange from;
    std::uint64_t to = 0;  // Zero if they could not be kept.
    bool moved = false;    // `from` is still mapped, but empty.
};

// Gives the front of the range a second address, far from the program's. The caller goes on with what is left.
KeptPages set_aside(PageRange range, Keeping keeping) noexcept;
// For when the program has not given them up after all.
void put_back(const KeptPages& pages) noexcept;

// A second address for a byte of a shared mapping, whatever the protection of the first.
class Alias {
public:
    Alias(std::uint64_t address, bool writing) noexcept;
    Alias(const Alias&) = delete;
    Alias& operator=(const Alias&) = delete;
    ~Alias();

    // Null if the mapping is private.
    [[nodiscard]] std::byte* get() const noexcept { return byte_; }

private:
    long page_;
    std::byte* byte_ = nullptr;
};

// Registered ones. That right cannot be probed for, so no protection may be lifted and put back from now on.
void note_executable_pages() noexcept;

// Copy whatever the protection of the memory at `address`, and without a fault. False if nothing is there.
bool force_read(std::uint64_t address, std::byte* to, std::size_t length) noexcept;
bool force_write(std::uint64_t address, const std::byte* from, std::size_t length) noexcept;

}  // namespace anyverbs::nic
