// Turns a refusal into the error convention of a C entry point. Not for calls that block: those must stay cancellable.
#pragma once

#include <pthread.h>

#include <cerrno>
#include <new>
#include <type_traits>

#include "nic/base/refusal.hpp"
#include "nic/inspect/explain.hpp"

namespace anyverbs::abi {

// Runs `body`, and returns 0 or the code of its refusal, which is also left in errno.
template <class Body>
int returning_errno(const char* call, Body body) noexcept {
    int cancellation = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    int code = 0;
    try {
        body();
    } catch (const nic::Refusal& refusal) {
        code = nic::explained(refusal.code(), "{} refused: {}", call, refusal.what());
        nic::keep_cause(refusal.what());
    } catch (const std::bad_alloc&) {
        code = nic::explained(ENOMEM, "{} refused: out of memory", call);
    } catch (const std::exception& error) {
        code = nic::explained(EIO, "{} failed: {}", call, error.what());
    }
    pthread_setcancelstate(cancellation, nullptr);
    if (code != 0) errno = code;
    return code;
}

template <class Body>
int returning_minus_one(const char* call, Body body) noexcept {
    return returning_errno(call, body) == 0 ? 0 : -1;
}

// Returns what `body` returns, or null.
template <class Body>
std::invoke_result_t<Body> returning_pointer(const char* call, Body body) noexcept {
    std::invoke_result_t<Body> result = nullptr;
    returning_errno(call, [&] { result = body(); });
    return result;
}

// Refuses a null argument.
template <class T>
T* given(T* argument, const char* name) {
    if (argument == nullptr) nic::refuse(EINVAL, "{} is null", name);
    return argument;
}

}  // namespace anyverbs::abi
