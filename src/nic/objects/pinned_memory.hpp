// Memory of the program that the card uses without a key: a ring, a doorbell record or a counter. As on a card, it
// stays within reach when the program unmaps it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <variant>

#include "nic/memory/address_space.hpp"
#include "nic/memory/foreign_memory.hpp"
#include "nic/memory/pins.hpp"
#include "nic/objects/registry.hpp"

namespace anyverbs::nic {

class PinnedMemory {
public:
    static constexpr std::uint32_t longest_use = 512;

    struct Pointed {
        std::uint64_t address;
        std::uint64_t length;
    };
    using Source = std::variant<Pointed, DmaBufPart>;

    // Without any lock. Refuses what could not be pinned.
    PinnedMemory(Core& core, const Source& source, bool writable);

    // These two under the control lock.
    void pin(Registry& registry);
    void unpin(Registry& registry) noexcept;

    // Refuses memory that only a key can reach. `what` was to lie in it.
    void require_mapping(const char* what) const;
    // These two with any worker's lock. Bytes that are protected or in a GPU are copied, and lost ones are zeros. What
    // the first gives is for reading, until the next call.
    [[nodiscard]] std::byte* at(std::uint64_t offset, std::uint32_t length) const noexcept {
        return rarely(!is_plain()) ? find(offset, length, false) : to_pointer(address_ + offset);
    }
    template <class Change>
    void change(std::uint64_t offset, std::uint32_t length, Change change) const noexcept {
        if (!rarely(!is_plain())) return change(to_pointer(address_ + offset));
        std::byte* bytes = find(offset, length, true);
        change(bytes);
        put_back(offset, bytes, length);
    }

    [[nodiscard]] std::uint64_t address() const noexcept { return address_; }
    [[nodiscard]] std::uint64_t length() const noexcept { return length_; }
    // Null for the program's own memory.
    [[nodiscard]] const std::shared_ptr<ForeignMemory>& foreign() const noexcept { return foreign_; }

private:
    [[nodiscard]] bool is_plain() const noexcept {
        return pin_ ? !pin_->is_displaced : foreign_->reach() == ForeignMemory::Reach::plain;
    }
    [[nodiscard]] const Layout& layout() const noexcept { return pin_ ? static_cast<const Layout&>(*pin_) : *foreign_; }
    [[nodiscard, gnu::cold]] std::byte* find(std::uint64_t offset, std::uint32_t length, bool writing) const noexcept;
    [[gnu::cold]] void put_back(std::uint64_t offset, const std::byte* bytes, std::uint32_t length) const noexcept;

    std::uint64_t address_ = 0;
    std::uint64_t length_ = 0;
    bool writable_;
    bool shared_ = false;
    std::shared_ptr<ForeignMemory> foreign_;
    std::unique_ptr<Pin> pin_;
};

}  // namespace anyverbs::nic
