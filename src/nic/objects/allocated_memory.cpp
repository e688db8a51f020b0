// The memory that the device hands out.
#include "nic/base/refusal.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/memory_objects.hpp"

namespace anyverbs::nic {
namespace {

ShareableBuffer allocate(const Context& context, std::size_t size) {
    Core& core = context.registry().core;
    const Guard guard(core.control);
    return {core.shared_files, size};
}

std::size_t device_memory_size(const Context& context, const ibv_alloc_dm_attr& attributes) {
    const std::uint32_t limit = context.device().caps().max_device_memory;
    if (attributes.comp_mask != 0) refuse(EINVAL, "comp_mask is {:#x}, and must be 0", attributes.comp_mask);
    if (attributes.log_align_req > 12)
        refuse(EINVAL, "log_align_req {} is over the limit of 12", attributes.log_align_req);
    if (attributes.length > limit) refuse(EINVAL, "{} bytes are more than the device's {}", attributes.length, limit);
    return attributes.length;
}

}  // namespace

DeviceMemory::DeviceMemory(Context& context, const ibv_alloc_dm_attr& attributes)
    : Object(context, ObjectKind::device_memory), buffer_(allocate(context, device_memory_size(context, attributes))) {
    handle.context = context.verbs();
    handle.comp_mask = IBV_DM_MASK_HANDLE;
}

void DeviceMemory::attach() {
    const std::uint64_t left = device().caps().max_device_memory - registry().device_memory_used;
    if (buffer_.size() > left) refuse(ENOMEM, "{} bytes are asked for, and {} are left", buffer_.size(), left);
    registry().device_memory_used += round_up(buffer_.size(), cache_line);
    set_handle(handle.handle, core().next_serial());
}

void DeviceMemory::detach() noexcept { registry().device_memory_used -= round_up(buffer_.size(), cache_line); }

std::byte* DeviceMemory::part(std::uint64_t offset, std::uint64_t length, int error) const {
    if (offset > buffer_.size() || length > buffer_.size() - offset) {
        refuse(error, "{} bytes from offset {} are not within the block's {}", length, offset, buffer_.size());
    }
    return buffer_.data() + offset;
}

std::byte* DeviceMemory::words(std::uint64_t offset, std::uint64_t length) const {
    std::byte* address = part(offset, length, EFAULT);
    if ((offset | length) % 4 != 0) refuse(EINVAL, "offset {} and length {} must be multiples of 4", offset, length);
    return address;
}

Buffer::Buffer(ProtectionDomain& domain, std::size_t size)
    : Object(domain.context(), ObjectKind::buffer), domain_(&domain), memory_(allocate(context(), size)) {}

void Buffer::check_holds(const ProtectionDomain& domain, std::uint64_t address, std::uint64_t length) const {
    if (&domain != domain_) refuse(EINVAL, "the buffer was allocated for another protection domain");
    const std::uint64_t offset = address - address_of(data());
    if (offset > memory_.size() || length > memory_.size() - offset) {
        refuse(EINVAL, "{} bytes at {:#x} are not within the buffer's {} at {:#x}", length, address, memory_.size(),
               address_of(data()));
    }
}

}  // namespace anyverbs::nic
