#include "allocations.hpp"

#include <cerrno>
#include <cstdlib>

namespace anyverbs::test {
namespace {

constexpr long unlimited = -1;
thread_local long allocations_left = unlimited;

[[maybe_unused]] bool grant() {
    if (allocations_left > 0) return allocations_left-- != 0;
    if (allocations_left == unlimited) return true;
    errno = ENOMEM;
    return false;
}

}  // namespace

void with_allocations(long allowed, const std::function<void()>& body) {
    allocations_left = allowed;
    body();
    allocations_left = unlimited;
}

}  // namespace anyverbs::test

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

using anyverbs::test::grant;

void* __libc_malloc(std::size_t size);
void* __libc_calloc(std::size_t count, std::size_t size);
void* __libc_realloc(void* old, std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) { return grant() ? __libc_malloc(size) : nullptr; }
void* calloc(std::size_t count, std::size_t size) { return grant() ? __libc_calloc(count, size) : nullptr; }
void* realloc(void* old, std::size_t size) { return grant() ? __libc_realloc(old, size) : nullptr; }
void* aligned_alloc(std::size_t alignment, std::size_t size) {
    return grant() ? __libc_memalign(alignment, size) : nullptr;
}
int posix_memalign(void** result, std::size_t alignment, std::size_t size) {
    return (*result = aligned_alloc(alignment, size)) != nullptr ? 0 : ENOMEM;
}
}
// NOLINTEND(readability-identifier-naming)
#endif
