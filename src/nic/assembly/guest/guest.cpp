#include "nic/assembly/guest/guest.hpp"

#include <dlfcn.h>
#include <sys/syscall.h>

#include "locks/biased_lock.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/fault_guard.hpp"
#include "nic/base/held.hpp"
#include "nic/memory/io_vector.hpp"

namespace anyverbs::nic::guest {
namespace {

constexpr LibcHook hooks[] = {
    {SYS_munmap, on_memory_call},     {SYS_mmap, on_memory_call},     {SYS_mremap, on_memory_call},
    {SYS_madvise, on_memory_call},    {SYS_mprotect, on_memory_call}, {SYS_pkey_mprotect, on_memory_call},
    {SYS_brk, on_memory_call},        {SYS_shmat, on_memory_call},    {SYS_shmdt, on_memory_call},
    {SYS_rt_sigaction, on_sigaction}, {SYS_close, on_close},          {sys_close_range, on_close_range},
    {SYS_dup3, on_duplicate},         {SYS_tgkill, on_raise},
#ifdef SYS_dup2
    {SYS_dup2, on_duplicate},
#endif
};

}  // namespace

void move_in() noexcept {
    prepare_fault_guard();
#ifndef ANYVERBS_SANITIZED
    // A sanitizer in the program sees our calls of libc, and nothing else that we do. It would not see a card's copies,
    // and it must see our locks.
    move_bytes = reinterpret_cast<decltype(move_bytes)>(libc_function("memmove"));
    if (dlsym(RTLD_DEFAULT, "__tsan_init") != nullptr) locks::BiasedLock::forbid_bias();
    dlerror();  // The program's next call would report that look-up.
#endif
    if (hook_libc(hooks)) return;
    warn(
        "libc cannot be hooked here, so a region does not keep its pages if they are unmapped, and the NIC's "
        "descriptors can be closed. Allow this process to change its own code (SELinux's execmod, systemd's "
        "MemoryDenyWriteExecute)");
}

}  // namespace anyverbs::nic::guest
