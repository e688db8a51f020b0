// Named tensors, such as a model's weights: registered together, and described so that a peer can pull or push them.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "anyverbs/base/error.hpp"
#include "anyverbs/verbs/memory.hpp"

namespace anyverbs {

struct RemoteTensor {
    std::string name;
    std::string type;  // As NumPy and PyTorch spell it: "float32", "bfloat16".
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;  // In elements.
    RemoteBuffer memory;
    Access access = Access::none;

    bool operator==(const RemoteTensor&) const = default;
};

// What a peer needs to reach some Tensors.
struct RemoteTensors {
    std::vector<RemoteTensor> tensors;

    // The same bytes on every machine. parse() throws EBADMSG for anything else.
    [[nodiscard]] std::vector<std::byte> serialize() const;
    static RemoteTensors parse(Bytes bytes);
    bool operator==(const RemoteTensors&) const = default;
};

namespace detail {

// Of a DLDataType.
std::string name_of_type(unsigned code, unsigned bits, unsigned lanes);
[[noreturn]] void throw_about_tensor(const std::string& name, const Error& error);

}  // namespace detail

// It keeps its tensors registered, in place, until it is destroyed or assigned to.
class Tensors {
public:
    Tensors() = default;
    // From pairs of a name and either a DLTensor of DLPack, or a contiguous range of numbers such as a vector.
    template <class Mapping>
    Tensors(const ProtectionDomain& domain, Mapping& tensors, Access access = Access::local_write) {
        for (auto& [name, tensor] : tensors) {
            try {
                add_any(domain, std::string(name), tensor, access);
            } catch (const Error& error) {
                detail::throw_about_tensor(std::string(name), error);
            }
        }
    }

    // Takes a region that holds exactly one dense tensor. Without strides, its last axis is the fastest.
    void add(std::string name, MemoryRegion region, std::string type, std::vector<std::int64_t> shape,
             std::vector<std::int64_t> strides = {});

    [[nodiscard]] const RemoteTensors& remote() const noexcept { return description_; }

private:
    friend class Batch;

    template <class Tensor>
    void add_any(const ProtectionDomain& domain, const std::string& name, Tensor& tensor, Access access) {
        if constexpr (requires { tensor.ndim; }) {
            add(name, MemoryRegion::of_tensor(domain, tensor, access),
                detail::name_of_type(tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes),
                {tensor.shape, tensor.shape + tensor.ndim},
                {tensor.strides, tensor.strides + (tensor.strides != nullptr ? tensor.ndim : 0)});
        } else {
            using Number = detail::ElementOf<Tensor>;
            static_assert(std::is_arithmetic_v<Number>, "for another type, register the memory and call add()");
            constexpr unsigned code = std::is_same_v<const Number, const bool> ? 6
                                      : std::is_floating_point_v<Number>       ? 2
                                      : std::is_unsigned_v<Number>             ? 1
                                                                               : 0;
            MemoryRegion region;
            if constexpr (std::is_const_v<Number>) {
                region = MemoryRegion::read_only(domain, tensor, access);
            } else {
                region = MemoryRegion(domain, tensor, access);
            }
            add(name, std::move(region), detail::name_of_type(code, 8 * sizeof(Number), 1), {std::ssize(tensor)});
        }
    }

    RemoteTensors description_;
    std::vector<MemoryRegion> regions_;
    std::unordered_map<std::string, std::size_t> places_;
};

}  // namespace anyverbs
