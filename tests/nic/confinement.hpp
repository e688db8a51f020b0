// Takes abilities away from the calling process, as containers do, and watches what it asks of the kernel.
#pragma once

#include <cstddef>
#include <functional>

namespace anyverbs::test {

// From now on that system call fails with this errno in every thread.
void deny_call(long number, int error);
// From now on process_vm_readv and process_vm_writev fail with this errno in every thread.
void deny_direct_copy(int error);
// The same, but the attempt kills the process.
void forbid_direct_copy();
// Whether a process here may read the memory of its child.
bool direct_copy_works();

// Runs `body` under that soft limit, one of RLIMIT_*.
void with_limit(int resource, std::size_t limit, const std::function<void()>& body);

// ThreadSanitizer makes calls while it holds locks that the watcher needs.
#if defined(__SANITIZE_THREAD__)
inline constexpr bool can_watch_system_calls = false;
#else
inline constexpr bool can_watch_system_calls = true;
#endif
// Runs `body` in a new thread, whose every system call but sched_yield waits until `before` has seen its number.
void watch_system_calls(const std::function<void()>& body, const std::function<void(int)>& before);
// The same, and shows the first argument too.
void watch_system_call_arguments(const std::function<void()>& body, const std::function<void(int, long)>& before);
// Runs `body` in a new thread. Giving up the core while there is nothing to do is not counted.
std::size_t count_system_calls(const std::function<void()>& body);

// Takes CLONE_NEW* flags. Without privilege it goes through a user namespace that keeps the ids.
bool enter_namespaces(int kinds);
bool namespaces_allowed(int kinds);

}  // namespace anyverbs::test
