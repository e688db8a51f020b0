// Registered memory, and its parts.
#pragma once

#include "owner.hpp"
#include "pin.hpp"

namespace anyverbs::python {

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
    Slice slice;
    Link source;
    bool writable;

    int traverse(visitproc visit, void* argument) const { return source.object.traverse(visit, argument); }
};

// Of a Slice or a MemoryRegion; otherwise nothing.
std::optional<HeldSlice> to_slice(nb::handle local);

}  // namespace anyverbs::python
