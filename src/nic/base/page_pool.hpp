// Memory for containers that change inside a hook of libc, where the program's allocator may be locked.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>

#include <memory_resource>
#include <new>

#include "nic/base/far_place.hpp"
#include "nic/base/libc_hooks.hpp"

namespace anyverbs::nic {

class PagePool {
public:
    // For one thread at a time.
    std::pmr::memory_resource* resource() noexcept { return &pool_; }

private:
    class Pages final : public std::pmr::memory_resource {
        void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
            const long pages = direct_call(SYS_mmap, far_place(bytes), bytes, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            if (pages < 0) throw std::bad_alloc();
            return reinterpret_cast<void*>(pages);
        }
        void do_deallocate(void* pages, std::size_t bytes, std::size_t /*alignment*/) override {
            direct_call(SYS_munmap, pages, bytes);
        }
        [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
    };

    Pages pages_;
    std::pmr::unsynchronized_pool_resource pool_{&pages_};
};

}  // namespace anyverbs::nic
