// Turns a refusal into the error convention of a C entry point. Not for calls that block: those must stay cancellable.
#pragma once

#include <pthread.h>

#include <cerrno>
#include <new>
#include <string_view>
#include <type_traits>

#include "nic/base/explain.hpp"
#include "nic/base/misuse.hpp"
#include "nic/base/refusal.hpp"
#include "nic/inspect/call.hpp"

namespace anyverbs::abi {

// Fault rules are read with the other settings, and the first call of all may be the one to fail.
void prepare_for(std::string_view call);

// Runs `body`, and returns 0 or the code of its refusal, which is also left in errno.
template <class Body>
int returning_errno(const char* call, Body body) noexcept {
    int cancellation = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    int code = 0;
    nic::Call current(call);
    try {
        prepare_for(call);
        current.begin();
        body();
        current.succeeded();
    } catch (const nic::OverLimit& refusal) {
        code = current.refused(refusal.code(), refusal.what(), true);
    } catch (const nic::Refusal& refusal) {
        code = current.refused(refusal.code(), refusal.what());
    } catch (const std::bad_alloc&) {
        code = current.refused(ENOMEM, "out of memory");
    } catch (const std::exception& error) {
        code = current.refused(EIO, error.what());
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

// Refuses a null argument, and shows a handle to whatever inspects the call.
template <class T>
T* given(T* argument, const char* name) {
    if (argument == nullptr) nic::refuse_null(name);
    if constexpr (nic::VerbsHandle<T>) nic::Call::meet(argument, name);
    if constexpr (std::is_same_v<T, ibv_device>) nic::Call::concern(argument);
    return argument;
}

}  // namespace anyverbs::abi
