// A channel in this process. The wide part of its data area is closed until it is needed, so that mlockall does not
// fill it.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstdint>

#include "nic/base/libc_hooks.hpp"
#include "nic/links/shm/layout.hpp"

namespace anyverbs::nic::shm {

class ChannelMapping {
public:
    ChannelMapping(const Descriptor& file, std::uint64_t offset) : mapping_(file, sizeof(Channel), offset) {
        protect(PROT_NONE);
    }

    [[nodiscard]] Channel& channel() const noexcept { return *mapping_.as<Channel>(); }
    [[gnu::cold, gnu::noinline]] void widen() const noexcept { protect(PROT_READ | PROT_WRITE); }

private:
    void protect(int rights) const noexcept {
        const std::size_t start = round_up(offsetof(Channel, data) + Channel::narrow_size, page_size());
        direct_call(SYS_mprotect, mapping_.as() + start, sizeof(Channel) - start, rights);
    }

    Mapping mapping_;
};

}  // namespace anyverbs::nic::shm
