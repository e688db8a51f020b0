#include "nic/objects/pinned_memory.hpp"

#include <array>
#include <cerrno>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {
namespace {

// With any more alignment, dlopen finds no room for our thread-local storage on aarch64.
alignas(std::max_align_t) thread_local std::array<std::byte, PinnedMemory::longest_use> copy;

}  // namespace

PinnedMemory::PinnedMemory(Core& core, const Source& source, bool writable) : writable_(writable) {
    if (const auto* part = std::get_if<DmaBufPart>(&source)) {
        // We store to doorbell records, though a card does not.
        foreign_ = ForeignMemory::of_dma_buf(core.gpu, *part, true, 0);
        length_ = part->length;
    } else {
        address_ = std::get<Pointed>(source).address;
        length_ = std::get<Pointed>(source).length;
        if (length_ == 0) refuse(EINVAL, "the memory must have at least one byte");
        if (address_ + length_ < address_)
            refuse(EINVAL, "{} bytes from {:#x} run past the end of the address space", length_, address_);
        try {
            shared_ = examine_range(address_, length_, writable).shared;
        } catch (const Refusal&) {
            foreign_ = ForeignMemory::of_pointer(core.gpu, address_, length_, true);
            if (!foreign_) throw;
        }
    }
    if (foreign_) address_ = foreign_->address();
}

void PinnedMemory::pin(Registry& registry) {
    if (foreign_) {
        if (foreign_->is_imitation && registry.hooks() != nullptr) registry.hooks()->on_imitation();
        return;
    }
    install_fault_guard();
    registry.core.host.finish_unmappings();
    pin_ = std::make_unique<Pin>(registry.pins, PageRange::around(address_, length_), writable_, shared_);
}

void PinnedMemory::unpin(Registry& registry) noexcept {
    const Exclusive all(registry.core);
    pin_.reset();
    registry.core.host.finish_unmappings();
}

void PinnedMemory::require_mapping(const char* what) const {
    if (foreign_ && foreign_->reach() == ForeignMemory::Reach::copied) {
        refuse(EOPNOTSUPP,
               "{} can lie in a GPU only if its driver is for CUDA 13.3 or later, and so maps its memory. Put it in "
               "host memory",
               what);
    }
}

std::byte* PinnedMemory::find(std::uint64_t offset, std::uint32_t length, bool writing) const noexcept {
    if (std::byte* found = pin_ ? pin_->find(address_ + offset, length, writing) : nullptr) return found;
    if (!layout().gather(address_ + offset, copy.data(), length, 0)) copy = {};
    return copy.data();
}

void PinnedMemory::put_back(std::uint64_t offset, const std::byte* bytes, std::uint32_t length) const noexcept {
    if (bytes == copy.data()) layout().scatter(address_ + offset, bytes, length, 0);
}

}  // namespace anyverbs::nic
