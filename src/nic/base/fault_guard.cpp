#include "nic/base/fault_guard.hpp"

#include <sys/syscall.h>
#include <ucontext.h>

#include <csignal>
#include <cstdint>
#include <cstring>
#include <utility>

#include "nic/base/held.hpp"

namespace anyverbs::nic {

[[gnu::tls_model("initial-exec")]] constinit thread_local JumpPlace* guarded_copy = nullptr;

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

// As the kernel has it.
struct Action {
    void (*handler)(int, siginfo_t*, void*);
    unsigned long flags;
    void (*restorer)();
    std::uint64_t mask;

    [[nodiscard]] bool is(void (*special)(int)) const noexcept {
        return reinterpret_cast<std::uintptr_t>(handler) == reinterpret_cast<std::uintptr_t>(special);
    }
};

decltype(&sigaction) libc_sigaction = nullptr;
std::atomic<bool> installed{false};
std::array<Action, 2> programs_actions{};

Action& programs_action(int number) noexcept { return programs_actions[number == SIGSEGV ? 0 : 1]; }

void pass_on(int number, siginfo_t* info, void* context) {
    const bool sent = info->si_code <= 0;
    const Action next = programs_action(number);
    if (next.is(SIG_IGN) && sent) return;
    if (next.is(SIG_DFL) || next.is(SIG_IGN)) {
        print_held();
        // A fault comes again when we return, and dumps core with its own address and stack.
        const Action usual{};
        direct_call(SYS_rt_sigaction, number, &usual, 0, sizeof usual.mask);
        if (sent) raise(number);
        return;
    }
    if ((next.flags & SA_RESETHAND) != 0) programs_action(number).handler = nullptr;
    next.handler(number, info, context);  // The kernel too passes all three, whichever it takes.
}

[[noreturn]] void abandon_copy() { ANYVERBS_JUMP(*std::exchange(guarded_copy, nullptr)); }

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
    if (info->si_code <= 0 || guarded_copy == nullptr) return pass_on(number, info, context);
        // The handler returns, and only then jumps, so that the kernel and any sanitizer see the signal end.
#if defined(__x86_64__)
    constexpr greg_t red_zone = 128;
    registers.gregs[REG_RSP] = ((registers.gregs[REG_RSP] - red_zone) & -16) - 8;  // As after a call.
    registers.gregs[REG_RIP] = reinterpret_cast<greg_t>(&abandon_copy);
#else
    registers.pc = reinterpret_cast<std::uintptr_t>(&abandon_copy);
#endif
}

// Ours runs on the stack, and with the mask, that the program has asked for.
void stand_in_for(int number, const Action& action) noexcept {
    programs_action(number) = action;
    const bool has_handler = !action.is(SIG_DFL) && !action.is(SIG_IGN);
    struct sigaction ours {};
    ours.sa_sigaction = on_fault;
    constexpr int copied_flags = SA_ONSTACK | SA_RESTART | SA_NODEFER;
    ours.sa_flags =
        SA_SIGINFO | (has_handler ? static_cast<int>(action.flags) & copied_flags : SA_ONSTACK | SA_RESTART);
    std::memcpy(&ours.sa_mask, &action.mask, sizeof action.mask);
    libc_sigaction(number, &ours, nullptr);
}

}  // namespace

void prepare_fault_guard() noexcept {
    libc_sigaction = reinterpret_cast<decltype(&sigaction)>(libc_function("sigaction"));
}

void install_fault_guard() noexcept {
    if (installed.exchange(true)) return;
    for (const int number : {SIGSEGV, SIGBUS}) {
        Action present{};
        direct_call(SYS_rt_sigaction, number, 0, &present, sizeof present.mask);
        if (present.handler != on_fault) stand_in_for(number, present);
    }
}

std::optional<long> on_sigaction(const SystemCall& call) noexcept {
    const auto number = static_cast<int>(call.arguments[0]);
    if ((number != SIGSEGV && number != SIGBUS) || !installed || !is_own_process()) return std::nullopt;
    const auto* wanted = reinterpret_cast<const Action*>(call.arguments[1]);
    if (wanted != nullptr && wanted->handler == on_fault) return std::nullopt;
    const Action previous = programs_action(number);
    if (wanted != nullptr) stand_in_for(number, *wanted);
    if (call.arguments[2] != 0) *reinterpret_cast<Action*>(call.arguments[2]) = previous;
    return 0;
}

}  // namespace anyverbs::nic
