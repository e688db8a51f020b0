#include "nic/memory/locked_memory.hpp"

#include <cerrno>

#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic {

void LockedMemory::change(std::optional<std::uint64_t> limit, std::uint64_t before, std::uint64_t after,
                          const char* noun) {
    const std::uint64_t others = used_ - before;
    if (limit && after > before && after > *limit - others) {
        refuse(*limit == 0 ? EPERM : ENOMEM,
               "the {} would lock {} bytes, {} are locked already, and --memlock allows {}. Lock less, register with "
               "IBV_ACCESS_ON_DEMAND, or raise the limit: on hardware, `ulimit -l`",
               noun, after, others, *limit);
    }
    used_ = others + after;
}

std::uint64_t pages_spanned(std::uint64_t address, std::uint64_t length) noexcept {
    return length == 0 ? 0 : round_up<std::uint64_t>(address % page_size() + length, page_size());
}

}  // namespace anyverbs::nic
