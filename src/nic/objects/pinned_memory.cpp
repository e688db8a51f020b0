#include "nic/objects/pinned_memory.hpp"

#include <array>
#include <cerrno>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {
namespace {

alignas(cache_line) thread_local std::array<std::byte, PinnedMemory::longest_use> copy;

bool is_shared(std::uint64_t address, std::uint64_t length, bool writable) {
    if (length == 0) refuse(EINVAL, "the memory must have at least one byte");
    if (address + length < address)
        refuse(EINVAL, "{} bytes from {:#x} run past the end of the address space", length, address);
    return examine_range(address, length, writable).shared;
}

}  // namespace

PinnedMemory::PinnedMemory(std::uint64_t address, std::uint64_t length, bool writable)
    : address_(address), length_(length), writable_(writable), shared_(is_shared(address, length, writable)) {}

void PinnedMemory::pin(Registry& registry) {
    install_fault_guard();
    registry.core.host.finish_unmappings();
    pin_ = std::make_unique<Pin>(registry.pins, PageRange::around(address_, length_), writable_, shared_);
}

void PinnedMemory::unpin(Registry& registry) noexcept {
    const Exclusive all(registry.core);
    pin_.reset();
    registry.core.host.finish_unmappings();
}

std::byte* PinnedMemory::find(std::uint64_t offset, std::uint32_t length, bool writing) const noexcept {
    if (std::byte* found = pin_->find(address_ + offset, length, writing)) return found;
    if (!pin_->gather(address_ + offset, copy.data(), length, 0)) copy = {};
    return copy.data();
}

void PinnedMemory::put_back(std::uint64_t offset, const std::byte* bytes, std::uint32_t length) const noexcept {
    if (bytes == copy.data()) pin_->scatter(address_ + offset, bytes, length, 0);
}

}  // namespace anyverbs::nic
