#include "nic/base/fault_guard.hpp"

#include <pthread.h>
#include <ucontext.h>

#include <csignal>
#include <cstdint>
#include <utility>

namespace anyverbs::nic {

GuardedCopy guarded_copy;

#ifdef ANYVERBS_LISTS_GUARDED_CODE
// What survives_word_copy() lists. Each member is an address, relative to its own.
struct GuardedCode {
    std::int32_t begin;
    std::int32_t end;
    std::int32_t way_out;
};
// The linker defines these two.
[[gnu::visibility("hidden")]] extern const GuardedCode first_guarded_code[] asm("__start_anyverbs_guarded_code");
[[gnu::visibility("hidden")]] extern const GuardedCode end_of_guarded_code[] asm("__stop_anyverbs_guarded_code");
#endif

namespace {

struct sigaction earlier_segv;
struct sigaction earlier_bus;

void pass_on(int number, siginfo_t* info, void* context) {
    struct sigaction& earlier = number == SIGSEGV ? earlier_segv : earlier_bus;
    const bool sent = info->si_code <= 0;
    const struct sigaction next = earlier;
    if (next.sa_handler == SIG_IGN && sent) return;
    if (next.sa_handler == SIG_DFL || next.sa_handler == SIG_IGN) {
        // A fault comes again when we return, and dumps core with its own address and stack.
        signal(number, SIG_DFL);
        if (sent) raise(number);
        return;
    }
    if ((next.sa_flags & SA_RESETHAND) != 0) earlier.sa_handler = SIG_DFL;
    sigset_t blocked = static_cast<ucontext_t*>(context)->uc_sigmask;
    sigorset(&blocked, &blocked, &next.sa_mask);
    if ((next.sa_flags & SA_NODEFER) == 0) sigaddset(&blocked, number);
    pthread_sigmask(SIG_SETMASK, &blocked, nullptr);
    if ((next.sa_flags & SA_SIGINFO) != 0) {
        next.sa_sigaction(number, info, context);
    } else {
        next.sa_handler(number);
    }
}

[[noreturn]] void abandon_copy() { ANYVERBS_JUMP(guarded_copy.way_out); }

// False if the fault was not in listed code.
bool leave_listed_code([[maybe_unused]] mcontext_t& registers) {
#ifdef ANYVERBS_LISTS_GUARDED_CODE
    const auto address = [](const std::int32_t& relative) { return reinterpret_cast<greg_t>(&relative) + relative; };
    greg_t& next = registers.gregs[REG_RIP];
    for (const GuardedCode* code = first_guarded_code; code != end_of_guarded_code; ++code) {
        if (next < address(code->begin) || next >= address(code->end)) continue;
        next = address(code->way_out);
        return true;
    }
#endif
    return false;
}

void on_fault(int number, siginfo_t* info, void* context) {
    mcontext_t& registers = static_cast<ucontext_t*>(context)->uc_mcontext;
    if (info->si_code > 0 && leave_listed_code(registers)) return;
    if (info->si_code <= 0 || guarded_copy.thread.load(std::memory_order_relaxed) != __builtin_thread_pointer()) {
        return pass_on(number, info, context);
    }
    guarded_copy.thread.store(nullptr, std::memory_order_relaxed);
    // The handler returns, and only then jumps, so that the kernel and any sanitizer see the signal end.
#if defined(__x86_64__)
    constexpr greg_t red_zone = 128;
    registers.gregs[REG_RSP] = ((registers.gregs[REG_RSP] - red_zone) & -16) - 8;  // As after a call.
    registers.gregs[REG_RIP] = reinterpret_cast<greg_t>(&abandon_copy);
#else
    registers.pc = reinterpret_cast<std::uintptr_t>(&abandon_copy);
#endif
}

}  // namespace

void install_fault_guard() noexcept {
    static bool installed = false;  // Twice, and a handler installed in between could pass a fault back to us for ever.
    if (std::exchange(installed, true)) return;
    struct sigaction ours {};
    ours.sa_sigaction = on_fault;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
    sigaction(SIGSEGV, &ours, &earlier_segv);
    sigaction(SIGBUS, &ours, &earlier_bus);
}

}  // namespace anyverbs::nic
