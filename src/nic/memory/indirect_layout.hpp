// What an indirect key stands for: rounds of bytes from other keys, each entry in turn. A list is one such round.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "nic/memory/layout.hpp"

namespace anyverbs::nic {

class KeyTable;
class IoVector;

class IndirectLayout final : public Layout {
public:
    static constexpr int deepest_nesting = 4;

    struct Entry {
        std::uint64_t address;
        std::uint32_t key;
        std::uint32_t length;
        std::uint32_t stride;  // From one round to the next.
    };

    IndirectLayout(const KeyTable& keys, std::uint32_t pdn, std::uint32_t most_entries)
        : keys_(keys), pdn_(pdn), entries_(most_entries), ends_(most_entries) {}

    void begin(std::uint32_t rounds) noexcept {
        rounds_ = rounds;
        count_ = 0;
        round_length_ = 0;
    }
    void add(const Entry& entry) noexcept {
        entries_[count_] = entry;
        ends_[count_++] = round_length_ += entry.length;
    }
    [[nodiscard]] std::uint64_t length() const noexcept { return round_length_ * rounds_; }

    // The range must be within length(). The keys behind it are checked as they are reached, and a failure is
    // explained.
    bool resolve(std::uint64_t offset, std::uint32_t length, bool writing, IoVector& iov,
                 std::uint32_t for_qpn) const noexcept;
    bool gather(std::uint64_t offset, std::byte* to, std::uint32_t length,
                std::uint32_t for_qpn) const noexcept override;
    bool scatter(std::uint64_t offset, const std::byte* from, std::uint32_t length,
                 std::uint32_t for_qpn) const noexcept override;

private:
    struct Cursor {
        std::uint64_t round;
        std::uint32_t entry;
        std::uint64_t within;
    };

    [[nodiscard]] Cursor seek(std::uint64_t offset) const noexcept;
    bool resolve_part(const Cursor& at, std::uint32_t length, bool writing, IoVector& iov,
                      std::uint32_t for_qpn) const noexcept;
    template <class Copy>
    bool walk(std::uint64_t offset, std::uint32_t length, bool writing, std::uint32_t for_qpn,
              Copy copy) const noexcept;

    const KeyTable& keys_;
    std::uint32_t pdn_;
    std::uint32_t rounds_ = 0;
    std::uint32_t count_ = 0;
    std::uint64_t round_length_ = 0;
    std::vector<Entry> entries_;
    std::vector<std::uint64_t> ends_;  // Of each entry, within a round.
};

}  // namespace anyverbs::nic
