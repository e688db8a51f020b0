#include "nic/base/far_place.hpp"

#include <atomic>

#include "nic/base/system.hpp"

namespace anyverbs::nic {

std::uint64_t far_place(std::uint64_t length, std::uint64_t like) noexcept {
    constexpr std::uint64_t first = 0x30ULL << 40;
    constexpr std::uint64_t room = 0x10ULL << 40;
    constexpr std::uint64_t huge_page = 2 << 20;
    static std::atomic<std::uint64_t> used{0};
    length = round_up<std::uint64_t>(length, page_size());
    if (length < huge_page) return first + used.fetch_add(length) % room;
    // Huge pages move whole if they keep their alignment.
    return first + (round_up(used.fetch_add(length + 2 * huge_page), huge_page) + like % huge_page) % room;
}

}  // namespace anyverbs::nic
