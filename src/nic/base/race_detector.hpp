// ThreadSanitizer in the program sees our calls of libc, and not our atomics. So where threads find an object without a
// lock, as through a static, it must be told that the object was made first.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void __tsan_acquire(void* address);
[[gnu::weak, gnu::visibility("default")]] void __tsan_release(void* address);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace anyverbs::nic::race_detector {

// Before another thread can find it.
template <class T>
T* made(T* object) noexcept {
    if (__tsan_release != nullptr) __tsan_release(object);
    return object;
}

template <class T>
T& found(T* object) noexcept {
    if (__tsan_acquire != nullptr) __tsan_acquire(object);
    return *object;
}

}  // namespace anyverbs::nic::race_detector
