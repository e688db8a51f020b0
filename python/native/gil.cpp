#include "gil.hpp"

#include "boundary.hpp"

namespace anyverbs::python {
namespace {

thread_local MayWait* outermost = nullptr;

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

}  // namespace anyverbs::python
