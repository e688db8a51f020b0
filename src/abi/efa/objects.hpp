// What libefa's entry points share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "abi/verbs/objects.hpp"
#include "nic/profiles/efa/profile.hpp"

namespace anyverbs::abi::efa {

template <class T>
T& on_efa(T& object) {
    object.device().require(nic::efa::is_efa(object.device()), "EFA direct verbs");
    return object;
}

inline nic::Context& efa_context(ibv_context* context) { return on_efa(context_of(context)); }

inline void check_length(const void* attributes, std::uint32_t length, std::size_t shortest) {
    given(attributes, "attr");
    if (length < shortest)
        nic::refuse(EINVAL, "inlen is {}, and must be at least {}: the struct's size", length, shortest);
}

// The caller's struct may be older and shorter than ours, or newer if it leaves the rest at zero.
template <class T>
T copy_in(const void* attributes, std::uint32_t length, std::size_t shortest) {
    check_length(attributes, length, shortest);
    T result{};
    const std::size_t known = std::min<std::size_t>(length, sizeof result);
    std::memcpy(&result, attributes, known);
    const auto* bytes = static_cast<const unsigned char*>(attributes);
    if (result.comp_mask != 0 ||
        std::any_of(bytes + known, bytes + length, [](unsigned char byte) { return byte != 0; }))
        nic::refuse(EINVAL, "comp_mask, and any bytes after the first {}, must be zero", sizeof result);
    return result;
}

template <class T>
void copy_out(const T& value, void* result, std::uint32_t length, std::size_t shortest) {
    check_length(result, length, shortest);
    std::memset(result, 0, length);
    std::memcpy(result, &value, std::min<std::size_t>(length, sizeof value));
}

}  // namespace anyverbs::abi::efa
