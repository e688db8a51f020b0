// Letting go of the GIL for calls that can wait for a peer.
#pragma once

#include <Python.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "api/forks.hpp"

namespace anyverbs::python {

// A scope that touches nothing of Python's. It keeps the GIL until the API is about to wait, which most calls never
// are, and takes it back only at its end, when it holds none of the API's locks.
class MayWait {
public:
    MayWait() noexcept;
    MayWait(const MayWait&) = delete;
    ~MayWait();

    // Outside a scope it does nothing.
    static void let_go() noexcept;
    // Has `destroy` called with the GIL when this thread's scope ends. False outside one.
    static bool defer(int (*destroy)(void*), void* object);

private:
    PyThreadState* state_ = nullptr;
    std::vector<std::pair<int (*)(void*), void*>> deferred_;
};

// For a call that is known to be slow.
struct WithoutGil : MayWait {
    WithoutGil() noexcept { let_go(); }
};

// Runs `call` with the GIL, in a thread that is not Python's.
void visit_python(const std::function<void()>& call);
// Called once, so that a fork never comes while such a thread arrives.
void keep_visitors_from_forks();

template <class Call>
auto may_wait(const Call& call) {
    const MayWait scope;
    return call();
}

// It stands in for the GIL for what the API allows to one thread at a time: endpoints, their tables and ids.
inline constinit detail::Mutex turns;

template <class Call>
auto in_turn(const Call& call) {
    const MayWait scope;
    const std::lock_guard guard(turns);
    return call();
}

// For an object of the API. Whichever reference is the last, its end can wait.
template <class T>
std::shared_ptr<T> share_waiting(T object) {
    return {new T(std::move(object)), [](T* last) { may_wait([last] { delete last; }); }};
}

// For an object that holds Python's, and that the API holds. A stream's thread may drop the last reference, and must
// not wait for the GIL to do so.
template <class T>
std::shared_ptr<T> lend(T* object) {
    return {object, [](T* last) {
                const auto destroy = [](void* pending) {
                    delete static_cast<T*>(pending);
                    return 0;
                };
                if (MayWait::defer(destroy, last) || Py_IsInitialized() == 0) return;
                if (PyGILState_GetThisThreadState() == nullptr) return void(Py_AddPendingCall(destroy, last));
                const PyGILState_STATE before = PyGILState_Ensure();
                destroy(last);
                PyGILState_Release(before);
            }};
}

}  // namespace anyverbs::python
