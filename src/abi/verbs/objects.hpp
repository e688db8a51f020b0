// Making and destroying verbs objects for C callers.
#pragma once

#include <infiniband/verbs.h>

#include "abi/entry.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/domains.hpp"

namespace anyverbs::abi {

inline nic::Context& context_of(ibv_context* context) { return nic::Context::from(given(context, "context")); }
inline nic::ProtectionDomain& domain_of(ibv_pd* pd) { return nic::ProtectionDomain::from(given(pd, "pd")); }

template <class T, class Attributes>
decltype(T::handle)* create(const char* call, ibv_context* context, const Attributes* attributes) noexcept {
    return returning_pointer(
        call, [&] { return &nic::Object::create<T>(context_of(context), *given(attributes, "attr")).handle; });
}

template <class T, class Handle>
int destroy(const char* call, Handle* handle) noexcept {
    return returning_errno(call, [&] { T::from(given(handle, "the handle")).destroy(); });
}

}  // namespace anyverbs::abi
