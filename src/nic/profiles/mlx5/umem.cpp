#include "nic/profiles/mlx5/umem.hpp"

#include <cerrno>

#include "nic/base/refusal.hpp"
#include "nic/memory/locked_memory.hpp"

namespace anyverbs::nic::mlx5 {
namespace {

bool allows_writes(std::uint32_t access) {
    constexpr std::uint32_t known =
        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;
    if ((access & ~known) != 0)
        refuse(EINVAL, "a UMEM cannot have the access flags {:#x}: only local write, remote write and remote read",
               access & ~known);
    const bool writable = (access & IBV_ACCESS_LOCAL_WRITE) != 0;
    if ((access & IBV_ACCESS_REMOTE_WRITE) != 0 && !writable)
        refuse(EINVAL, "remote write access needs IBV_ACCESS_LOCAL_WRITE as well");
    return writable;
}

}  // namespace

Umem::Umem(Context& context, const PinnedMemory::Source& source, std::uint32_t access)
    : Object(context, ObjectKind::user_memory), writable_(allows_writes(access)), memory_(core(), source, writable_) {}

void Umem::attach() {
    handle.umem_id = number_ = registry().take_number(*this);
    try {
        memory_.pin(registry());
    } catch (const std::exception&) {
        registry().release_number(number_);
        throw;
    }
}

void Umem::detach() noexcept {
    memory_.unpin(registry());
    registry().release_number(number_);
}

std::uint64_t Umem::bytes_to_lock() const noexcept {
    return memory_.foreign() ? 0 : pages_spanned(memory_.address(), memory_.length());
}

}  // namespace anyverbs::nic::mlx5
