// Memory of the program that the card uses without a key: a ring, a doorbell record or a counter. As on a card, it
// stays within reach when the program unmaps it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "nic/memory/address_space.hpp"
#include "nic/memory/pins.hpp"
#include "nic/objects/registry.hpp"

namespace anyverbs::nic {

class PinnedMemory {
public:
    static constexpr std::uint32_t longest_use = 512;

    // Without any lock. Refuses what could not be pinned.
    PinnedMemory(std::uint64_t address, std::uint64_t length, bool writable);

    // These two under the control lock.
    void pin(Registry& registry);
    void unpin(Registry& registry) noexcept;

    // With any worker's lock, and for one use. If those bytes have been lost, it gives zeros that nobody else sees.
    [[nodiscard]] std::byte* at(std::uint64_t offset, std::uint32_t length, bool writing) const noexcept {
        return rarely(pin_->is_displaced) ? find(offset, length, writing) : to_pointer(address_ + offset);
    }
    [[nodiscard]] std::uint64_t address() const noexcept { return address_; }
    [[nodiscard]] std::uint64_t length() const noexcept { return length_; }

private:
    [[nodiscard, gnu::cold]] std::byte* find(std::uint64_t offset, std::uint32_t length, bool writing) const noexcept;

    std::uint64_t address_;
    std::uint64_t length_;
    bool writable_;
    bool shared_;
    std::unique_ptr<Pin> pin_;
};

}  // namespace anyverbs::nic
