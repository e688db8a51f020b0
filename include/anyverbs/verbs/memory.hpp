// Registered memory, and the values that name parts of it here and at a peer.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <string>

#include "anyverbs/base/types.hpp"
#include "anyverbs/verbs/device.hpp"

namespace anyverbs {

class Work;

// What may be done to memory besides reading it locally. Remote writes and atomics imply `local_write`.
enum class Access : unsigned {
    none = 0,
    local_write = IBV_ACCESS_LOCAL_WRITE,
    remote_write = IBV_ACCESS_REMOTE_WRITE,
    remote_read = IBV_ACCESS_REMOTE_READ,
    remote_atomic = IBV_ACCESS_REMOTE_ATOMIC,
    bind_windows = IBV_ACCESS_MW_BIND,
    on_demand = IBV_ACCESS_ON_DEMAND,
    relaxed_ordering = IBV_ACCESS_RELAXED_ORDERING,
};

// Such as "local_write|remote_read".
std::string to_string(Access access);

namespace detail {

template <>
inline constexpr bool is_flags<Access> = true;

[[noreturn]] void throw_outside(std::uint64_t offset, std::uint64_t length, std::uint64_t size);

// The length of a part, where `rest` means up to the end. Throws ERANGE unless it lies inside and is at most `limit`.
inline std::uint64_t part(std::uint64_t offset, std::uint64_t length, std::uint64_t size, std::uint64_t limit) {
    if (length == UINT64_MAX && offset <= size) length = size - offset;
    if (offset > size || length > size - offset || length > limit) [[unlikely]]
        throw_outside(offset, length, size);
    return length;
}

// Whether the elements fill one range, with the axes in any order. `step` is the stride between two neighbours.
template <class Number>
bool is_dense(const Number* shape, const Number* strides, int axes, Number step) {
    if (strides == nullptr || std::find(shape, shape + axes, 0) != shape + axes) return true;
    for (auto left = axes - std::count(shape, shape + axes, 1); left != 0; --left) {
        int axis = 0;
        while (axis != axes && (shape[axis] == 1 || strides[axis] != step)) ++axis;
        if (axis == axes) return false;
        step *= shape[axis];
    }
    return true;
}

// Of a DLTensor. Nothing unless it is dense.
template <class Tensor>
std::optional<MutableBytes> bytes_of_tensor(const Tensor& tensor) {
    if (!is_dense<std::int64_t>(tensor.shape, tensor.strides, tensor.ndim, 1)) return std::nullopt;
    std::size_t bits = std::size_t{tensor.dtype.bits} * tensor.dtype.lanes;
    for (int axis = 0; axis < tensor.ndim; ++axis) bits *= static_cast<std::size_t>(tensor.shape[axis]);
    return MutableBytes(static_cast<char*>(tensor.data) + tensor.byte_offset, (bits + 7) / 8);
}

[[noreturn]] void throw_strided();

}  // namespace detail

// As a length: all that is left.
inline constexpr std::uint64_t rest = UINT64_MAX;

// Local registered memory, of less than 4 GiB. It owns nothing, and has the layout of ibv_sge.
struct Slice {
    std::uint64_t address = 0;
    std::uint32_t length = 0;
    std::uint32_t key = 0;

    // Memory with no key. It serves only for inlined work, whose bytes are copied as it is posted.
    static Slice unregistered(Bytes bytes) {
        const auto size = static_cast<std::uint32_t>(detail::part(0, rest, bytes.size(), UINT32_MAX));
        return {reinterpret_cast<std::uintptr_t>(bytes.data()), size, 0};
    }

    // Every slice() throws ERANGE for a part that does not lie inside.
    [[nodiscard]] Slice slice(std::uint64_t offset, std::uint64_t size = rest) const {
        return {address + offset, static_cast<std::uint32_t>(detail::part(offset, size, length, UINT32_MAX)), key};
    }
    bool operator==(const Slice&) const = default;
};

// What a peer needs to read or write some memory.
struct RemoteBuffer {
    static constexpr std::size_t serialized_size = 24;

    std::uint64_t address = 0;
    std::uint64_t length = 0;
    std::uint32_t key = 0;

    [[nodiscard]] RemoteBuffer slice(std::uint64_t offset, std::uint64_t size = rest) const {
        return {address + offset, detail::part(offset, size, length, UINT64_MAX), key};
    }
    // The same bytes on every machine. parse() throws EBADMSG for anything else.
    [[nodiscard]] std::array<std::byte, serialized_size> serialize() const noexcept;
    static RemoteBuffer parse(Bytes bytes);
    bool operator==(const RemoteBuffer&) const = default;
};

// Memory on the device itself.
class DeviceMemory : public Owner<ibv_dm> {
public:
    DeviceMemory() = default;
    DeviceMemory(const Device& device, std::size_t size);

    [[nodiscard]] std::size_t size() const;
    void write(std::size_t offset, Bytes bytes);
    void read(std::size_t offset, MutableBytes bytes) const;
};

// Memory that the device may use. Work names a part of it by slice(), and a peer by remote().
class MemoryRegion : public Owner<ibv_mr> {
public:
    MemoryRegion() = default;
    // Registers memory in place, the host's or a GPU's. It must outlast the registration, which holds `keep` until it
    // ends.
    MemoryRegion(const ProtectionDomain& domain, MutableBytes memory, Access access = Access::local_write,
                 std::shared_ptr<const void> keep = nullptr);
    // The same for a DLTensor of DLPack. Throws EINVAL unless its elements fill one range, in any order of axes.
    template <class Tensor>
    static MemoryRegion of_tensor(const ProtectionDomain& domain, const Tensor& tensor,
                                  Access access = Access::local_write, std::shared_ptr<const void> keep = nullptr) {
        const std::optional<MutableBytes> bytes = detail::bytes_of_tensor(tensor);
        if (!bytes) detail::throw_strided();
        return {domain, *bytes, access, std::move(keep)};
    }
    // Registers memory that nothing may write.
    static MemoryRegion read_only(const ProtectionDomain& domain, Bytes memory, Access access = Access::none,
                                  std::shared_ptr<const void> keep = nullptr);
    // New zeroed, page-aligned memory that is shareable: the software NIC's fastest. It holds one file descriptor.
    static MemoryRegion allocate(const ProtectionDomain& domain, std::size_t size, Access access = Access::local_write);
    // Memory that the CPU cannot address. Addresses in these regions start at 0, or at `address`.
    static MemoryRegion on_device(const ProtectionDomain& domain, const DeviceMemory& memory,
                                  Access access = Access::local_write);
    static MemoryRegion from_dmabuf(const ProtectionDomain& domain, int file, std::uint64_t offset, std::size_t size,
                                    std::uint64_t address, Access access = Access::local_write);

    [[nodiscard]] std::size_t size() const noexcept { return raw() != nullptr ? size_ : 0; }
    [[nodiscard]] Access access() const noexcept { return access_; }
    // The memory, as whole values of T. Empty if the CPU cannot address it.
    template <class T = std::byte>
    [[nodiscard]] std::span<T> as() const noexcept {
        if (raw() == nullptr || start_ == nullptr) return {};
        return {static_cast<T*>(start_), size_ / sizeof(T)};
    }
    // Keeps allocated memory mapped, or `keep` alive, after the region is closed.
    [[nodiscard]] std::shared_ptr<const void> keep() const;

    [[nodiscard]] Slice slice(std::uint64_t offset = 0, std::uint64_t length = rest) const {
        const std::uint32_t key = open().lkey;
        return {address_ + offset, static_cast<std::uint32_t>(detail::part(offset, length, size_, UINT32_MAX)), key};
    }
    [[nodiscard]] Slice slice(Bytes inside) const { return slice(offset_of(inside), inside.size()); }
    operator Slice() const { return slice(); }

    [[nodiscard]] RemoteBuffer remote(std::uint64_t offset = 0, std::uint64_t length = rest) const {
        return RemoteBuffer{address_, size_, open().rkey}.slice(offset, length);
    }
    [[nodiscard]] RemoteBuffer remote(Bytes inside) const { return remote(offset_of(inside), inside.size()); }

private:
    friend detail::Inside;

    [[noreturn]] static void throw_closed();
    [[nodiscard]] const ibv_mr& open() const {
        if (raw() == nullptr) [[unlikely]]
            throw_closed();
        return *raw();
    }
    [[nodiscard]] std::uint64_t offset_of(Bytes inside) const noexcept {
        return reinterpret_cast<std::uintptr_t>(inside.data()) - address_;
    }

    void* start_ = nullptr;
    std::uint64_t address_ = 0;
    std::size_t size_ = 0;
    Access access_ = Access::none;
};

// An allocator of registered, shareable memory, which carves many buffers from a few regions:
//     std::pmr::vector<float> values(1000, pool.raw());
// Buffers are aligned to 64 bytes and not zeroed. A peer with the key of one can reach its neighbours. Any thread may
// use the pool, and it lasts until it is closed and every buffer has been given back. Of its wholly free regions it
// keeps the latest, and 64 MiB more.
class MemoryPool : public Owner<std::pmr::memory_resource> {
public:
    MemoryPool() = default;
    explicit MemoryPool(const ProtectionDomain& domain, Access access = Access::local_write);

    // These throw ERANGE for memory that is not the pool's.
    [[nodiscard]] Slice slice(Bytes inside) const;
    [[nodiscard]] RemoteBuffer remote(Bytes inside) const;
};

// A type 2 window: remote access to a part of a region, granted and revoked through a send queue.
class MemoryWindow : public Owner<ibv_mw> {
public:
    MemoryWindow() = default;
    explicit MemoryWindow(const ProtectionDomain& domain);

    // The work that binds it, with a new key. The region needs Access::bind_windows, and the window keeps it
    // registered. Work::invalidate(remote().key) must come between two binds.
    [[nodiscard]] Work bind(const MemoryRegion& region, std::uint64_t offset, std::uint64_t length, Access access);
    // What the latest bind grants.
    [[nodiscard]] RemoteBuffer remote() const;
};

}  // namespace anyverbs
