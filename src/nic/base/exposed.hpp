// The thin handles that programs hold, and the way from one to its object.
#pragma once

#include <array>

namespace anyverbs::nic {

// The C struct that the program holds.
template <class Handle, class Owner>
struct Exposed {
    Handle handle{};

    static Owner& from(const Handle* pointer) noexcept {
        return static_cast<Owner&>(*reinterpret_cast<Exposed*>(const_cast<Handle*>(pointer)));
    }
};

// A vendor's table of functions that the program holds beside it, with room for what newer headers add.
template <class Owner, std::size_t Slots>
struct VendorTable {
    std::array<void*, Slots> slots;
    Owner* owner;

    static Owner& from(const void* table) noexcept { return *static_cast<const VendorTable*>(table)->owner; }
};

}  // namespace anyverbs::nic
