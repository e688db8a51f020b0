// Registered memory, and its parts.
#pragma once

#include "owner.hpp"
#include "pin.hpp"

namespace anyverbs::python {

inline constexpr Access remote_rights = Access::remote_read | Access::remote_write | Access::remote_atomic;

// A region, or a block of a pool. It has the name that errors should show.
struct MemoryRegion {
    std::shared_ptr<const void> keep;
    std::shared_ptr<anyverbs::MemoryRegion> registration;
    void* start;    // Null if the CPU cannot address it.
    bool writable;  // By the CPU.
    RemoteBuffer remote;
    std::uint32_t local_key;
    Access access;
};

// The Python class Slice.
struct HeldSlice {
    RemoteBuffer range;  // With the local key.
    Link source;
    bool writable;

    // For one request. Throws if it has 4 GiB or more.
    [[nodiscard]] Slice slice() const;

    int traverse(visitproc visit, void* argument) const { return source.object.traverse(visit, argument); }
};

// With no `access`, it gets LOCAL_WRITE if it can be written.
std::pair<anyverbs::MemoryRegion, std::shared_ptr<Pin>> register_buffer(const ProtectionDomain& domain,
                                                                        nb::handle buffer, nb::handle access);

// Of a Slice or a MemoryRegion; otherwise nothing.
std::optional<HeldSlice> to_slice(nb::handle local);

}  // namespace anyverbs::python
