#include "gil.hpp"

#include "boundary.hpp"

namespace anyverbs::python {
namespace {

thread_local MayWait* outermost = nullptr;

// A thread state is made under a lock of the interpreter's, without the GIL. The child of a fork takes that lock before
// Python 3.11 has renewed it, and would wait for ever.
std::mutex arriving;
PyInterpreterState* interpreter = nullptr;

PyThreadState* arrive() {
    const std::lock_guard guard(arriving);
    return PyThreadState_New(interpreter);
}

}  // namespace

MayWait::MayWait() noexcept {
    if (outermost == nullptr) outermost = this;
}

MayWait::~MayWait() {
    if (outermost != this) return;
    outermost = nullptr;
    if (state_ != nullptr) reacquire(state_);
    for (const auto& [destroy, object] : deferred_) destroy(object);
}

void MayWait::let_go() noexcept {
    if (outermost != nullptr && outermost->state_ == nullptr) outermost->state_ = PyEval_SaveThread();
}

bool MayWait::defer(int (*destroy)(void*), void* object) {
    if (outermost != nullptr) outermost->deferred_.emplace_back(destroy, object);
    return outermost != nullptr;
}

void visit_python(const std::function<void()>& call) {
    PyThreadState* state = arrive();
    if (state == nullptr) throw std::bad_alloc();
    reacquire(state);
    call();
    PyGILState_Release(PyGILState_UNLOCKED);  // In the stable ABI, only this deletes a state before the GIL goes.
}

void keep_visitors_from_forks() {
    interpreter = PyInterpreterState_Get();
    const auto lock = nb::cpp_function([] {
        const WithoutGil waiting;  // Under tracemalloc, the thread that arrives needs the GIL.
        arriving.lock();
    });
    const auto unlock = nb::cpp_function([] { arriving.unlock(); });
    nb::module_::import_("os").attr("register_at_fork")(nb::arg("before") = lock, nb::arg("after_in_parent") = unlock,
                                                        nb::arg("after_in_child") = unlock);
}

}  // namespace anyverbs::python
