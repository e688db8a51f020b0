#include "nic/base/libc_hooks.hpp"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <gnu/libc-version.h>
#include <link.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>

#include "nic/base/system.hpp"
#include "nic/base/valgrind.hpp"

// libc_hooks.S has the other side of these three.
extern "C" {
[[gnu::visibility("hidden")]] void anyverbs_hook_entry();
[[gnu::used]] std::array<decltype(anyverbs::nic::LibcHook::handle), 512> anyverbs_hook_handlers{};

// True if it has left the result in place of the call's number.
[[gnu::used]] bool anyverbs_hook_dispatch(anyverbs::nic::SystemCall& call) noexcept {
    const int saved_errno = errno;
    const std::optional<long> result = anyverbs_hook_handlers[call.number](call);
    errno = saved_errno;
    if (result) call.number = *result;
    return result.has_value();
}
}

namespace anyverbs::nic {
namespace {

std::atomic<long> own_pid{0};

using Code = std::span<std::uint8_t>;

// From glibc 2.41, close() has no system call of its own. It calls a function that all cancellation points share.
using SharedCall = long (*)(long, long, long, long, long, long, long number);
SharedCall shared_call = nullptr;
constexpr std::size_t longest_close = 64;

long close_in_place_of_shared_call(long file, long /*unused*/, long /*unused*/, long /*unused*/, long /*unused*/,
                                   long /*unused*/, long number) {
    SystemCall call{number, {static_cast<std::uint64_t>(file)}};
    return anyverbs_hook_dispatch(call) ? call.number : shared_call(file, 0, 0, 0, 0, 0, number);
}

// The executable segment of the module that holds `address`.
Code code_of_module(std::uint64_t address) noexcept {
    struct Search {
        std::uint64_t address;
        Code found;
    } search{address, {}};
    const auto visit = [](dl_phdr_info* module, std::size_t, void* argument) {
        Search& wanted = *static_cast<Search*>(argument);
        bool holds = false;
        Code code;
        for (const ElfW(Phdr) & segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
            if (segment.p_type != PT_LOAD) continue;
            const std::uint64_t start = module->dlpi_addr + segment.p_vaddr;
            holds |= wanted.address - start < segment.p_memsz;
            if ((segment.p_flags & PF_X) != 0) code = {reinterpret_cast<std::uint8_t*>(start), segment.p_filesz};
        }
        if (holds) wanted.found = code;
        return holds ? 1 : 0;
    };
    dl_iterate_phdr(visit, &search);
    return search.found;
}

// A page that a direct jump from anywhere in `code` can reach, or null.
std::uint8_t* map_page_near(Code code) noexcept {
#if defined(__x86_64__)
    constexpr std::int64_t reach = 2000 << 20;
#else
    constexpr std::int64_t reach = 100 << 20;
#endif
    constexpr std::int64_t step = 1 << 20;
    const auto start = static_cast<std::int64_t>(address_of(code.data()));
    for (std::int64_t distance = 0; std::abs(distance) < reach; distance = distance > 0 ? -distance : step - distance) {
        const long page = direct_call(SYS_mmap, start + distance, page_size(), PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page < 0) return nullptr;
        if (std::abs(page - start) <= reach) return reinterpret_cast<std::uint8_t*>(page);
        direct_call(SYS_munmap, page, page_size());
    }
    return nullptr;
}

bool protect(Code code, int protection) noexcept {
    const std::uint64_t slack = address_of(code.data()) % page_size();
    return direct_call(SYS_mprotect, code.data() - slack, code.size() + slack, protection) == 0;
}

#if defined(__x86_64__)

// A site is one instruction of five bytes, and `syscall` after it. A thread can then be before it or past it, but never
// inside what we replace.
constexpr std::size_t site_size = 5;
constexpr std::size_t stub_size = 32;
constexpr std::size_t longest_generic_call = 64;

// `generic` is syscall(), whose last step is to fetch the sixth argument.
std::uint8_t* next_site(Code code, const std::uint8_t* generic) noexcept {
    constexpr std::array<std::uint8_t, 2> system_call{0x0f, 0x05};
    constexpr std::array<std::uint8_t, site_size> fetch_sixth{0x4c, 0x8b, 0x4c, 0x24, 0x08};
    constexpr std::uint8_t load_number = 0xb8;
    for (Code rest = code.subspan(std::min(site_size, code.size()));;) {
        auto* call = static_cast<std::uint8_t*>(memmem(rest.data(), rest.size(), system_call.data(), 2));
        if (call == nullptr) return nullptr;
        std::uint8_t* site = call - site_size;
        std::uint32_t number = 0;
        std::memcpy(&number, site + 1, sizeof number);
        if (*site == load_number && number < anyverbs_hook_handlers.size() && anyverbs_hook_handlers[number] != nullptr)
            return site;
        if (address_of(site) - address_of(generic) < longest_generic_call &&
            std::equal(fetch_sixth.begin(), fetch_sixth.end(), site))
            return site;
        rest = rest.subspan(call + 1 - rest.data());
    }
}

// The site's instruction; `lea SYSCALL(%rip), %rcx`; and `movabs $ENTRY, %r11; jmp *%r11`.
void write_stub(std::uint8_t* stub, const std::uint8_t* site) noexcept {
    const auto append = [&stub](const auto& part) {
        std::memcpy(stub, &part, sizeof part);
        stub += sizeof part;
    };
    stub = std::copy_n(site, site_size, stub);
    append(std::array<std::uint8_t, 3>{0x48, 0x8d, 0x0d});
    append(static_cast<std::int32_t>(site + site_size - (stub + sizeof(std::int32_t))));
    append(std::array<std::uint8_t, 2>{0x49, 0xbb});
    append(&anyverbs_hook_entry);
    append(std::array<std::uint8_t, 3>{0x41, 0xff, 0xe3});
}

// Another thread may get there at any moment. While the back of the jump is written, its front jumps to itself.
void write_jump(std::uint8_t* site, const std::uint8_t* stub, bool as_call) noexcept {
    const auto distance = static_cast<std::uint32_t>(stub - (site + site_size));
    const auto set_front = [site](std::uint16_t bytes) {
        asm volatile("xchgw %0, (%1)" : "+r"(bytes) : "r"(site) : "memory");
    };
    set_front(0xfeeb);
    for (std::size_t i = 2; i < site_size; ++i) site[i] = static_cast<std::uint8_t>(distance >> 8 * (i - 1));
    set_front(static_cast<std::uint16_t>(distance << 8 | (as_call ? 0xe8 : 0xe9)));
}

// The `call` that follows `push $SYS_close`, if there is one. Sets `shared_call`.
std::uint8_t* find_shared_call(Code close) noexcept {
    constexpr std::array<std::uint8_t, 2> push_number{0x6a, SYS_close};
    const auto push = std::search(close.begin(), close.end(), push_number.begin(), push_number.end());
    const auto site = std::find(push, close.end(), 0xe8);
    if (site == close.end()) return nullptr;
    std::int32_t distance = 0;
    std::memcpy(&distance, &site[1], sizeof distance);
    shared_call = reinterpret_cast<SharedCall>(&*site + site_size + distance);
    return &*site;
}

// `movabs $TARGET, %r11; jmp *%r11`.
void write_far_jump(std::uint8_t* stub, SharedCall target) noexcept {
    std::ranges::copy(std::array<std::uint8_t, 13>{0x49, 0xbb, 0, 0, 0, 0, 0, 0, 0, 0, 0x41, 0xff, 0xe3}, stub);
    std::memcpy(stub + 2, &target, sizeof target);
}

#else

// A site is the `svc` itself, soon after an instruction that sets the call's number.
constexpr std::size_t site_size = 4;
constexpr std::size_t stub_size = 40;
constexpr std::size_t longest_generic_call = 64;
constexpr std::uint32_t system_call = 0xd4000001;

std::uint32_t branch(const void* from, const void* to) noexcept {
    return 0x14000000 | ((address_of(to) - address_of(from)) / 4 & 0x3ffffff);
}

// Whether the last of them that sets a call's number sets one that is hooked.
bool sets_hooked_number(std::span<const std::uint32_t> words) noexcept {
    constexpr std::uint32_t load_number = 0xd2800008;  // `mov x8, #0`, with 16 bits for the number from bit 5.
    for (auto word = words.rbegin(); word != words.rend() && *word != system_call; ++word) {
        const std::uint32_t number = *word >> 5 & 0xffff;
        if (*word == (load_number | number << 5))
            return number < anyverbs_hook_handlers.size() && anyverbs_hook_handlers[number] != nullptr;
    }
    return false;
}

std::uint8_t* next_site(Code code, const std::uint8_t* generic) noexcept {
    constexpr std::size_t longest_set_up = 8;
    const std::span words(reinterpret_cast<std::uint32_t*>(code.data()), code.size() / 4);
    for (std::size_t i = 1; i < words.size(); ++i) {
        if (words[i] == system_call && (sets_hooked_number(words.first(i).last(std::min(i, longest_set_up))) ||
                                        address_of(&words[i]) - address_of(generic) < longest_generic_call))
            return reinterpret_cast<std::uint8_t*>(&words[i]);
    }
    return nullptr;
}

// The entry returns to the second `ldp` if the call is done, and otherwise to the first.
void write_stub(std::uint8_t* stub, const std::uint8_t* site) noexcept {
    const std::array<std::uint32_t, 8> steps{0xa9bf7bf0,  // stp x16, x30, [sp, #-16]!
                                             0x580000f0,  // ldr x16, ENTRY
                                             0xd63f0200,  // blr x16
                                             0xa8c17bf0,  // ldp x16, x30, [sp], #16
                                             system_call,
                                             branch(stub + 20, site + 4),
                                             0xa8c17bf0,  // ldp x16, x30, [sp], #16
                                             branch(stub + 28, site + 4)};
    const auto entry = &anyverbs_hook_entry;
    std::memcpy(stub, steps.data(), sizeof steps);
    std::memcpy(stub + sizeof steps, &entry, sizeof entry);
    __builtin___clear_cache(reinterpret_cast<char*>(stub), reinterpret_cast<char*>(stub + stub_size));
}

void write_jump(std::uint8_t* site, const std::uint8_t* stub, bool as_call) noexcept {
    std::atomic_ref(*reinterpret_cast<std::uint32_t*>(site)).store(branch(site, stub) | (as_call ? 1U << 31 : 0));
    __builtin___clear_cache(reinterpret_cast<char*>(site), reinterpret_cast<char*>(site + site_size));
}

// The `bl` that follows `mov x6, #SYS_close`, if there is one. Sets `shared_call`.
std::uint8_t* find_shared_call(Code close) noexcept {
    const std::span words(reinterpret_cast<std::uint32_t*>(close.data()), close.size() / 4);
    const auto site = std::find_if(std::ranges::find(words, 0xd2800006 | SYS_close << 5), words.end(),
                                   [](std::uint32_t word) { return word >> 26 == 0x25; });
    if (site == words.end()) return nullptr;
    shared_call = reinterpret_cast<SharedCall>(&*site + (static_cast<std::int32_t>(*site << 6) >> 6));
    return reinterpret_cast<std::uint8_t*>(&*site);
}

void write_far_jump(std::uint8_t* stub, SharedCall target) noexcept {
    const std::array<std::uint32_t, 2> steps{0x58000050, 0xd61f0200};  // ldr x16, TARGET; br x16
    std::memcpy(stub, steps.data(), sizeof steps);
    std::memcpy(stub + sizeof steps, &target, sizeof target);
    __builtin___clear_cache(reinterpret_cast<char*>(stub), reinterpret_cast<char*>(stub + stub_size));
}

#endif

bool redirect(std::uint8_t* at, const std::uint8_t* stub, bool as_call) noexcept {
    const Code site{at, site_size};
    if (!protect(site, PROT_READ | PROT_WRITE | PROT_EXEC)) return false;
    write_jump(at, stub, as_call);
    protect(site, PROT_READ | PROT_EXEC);
    valgrind::forget_code(at, site_size);
    return true;
}

bool hook_shared_call_of_close(Code libc) noexcept {
    std::uint8_t* site = find_shared_call({static_cast<std::uint8_t*>(libc_function("close")), longest_close});
    std::uint8_t* stub = site != nullptr ? map_page_near(libc) : nullptr;
    if (stub == nullptr) return false;
    write_far_jump(stub, close_in_place_of_shared_call);
    return protect({stub, page_size()}, PROT_READ | PROT_EXEC) && redirect(site, stub, true);
}

bool hook_module(Code code, const std::uint8_t* generic) noexcept {
    std::uint8_t* stubs = code.empty() ? nullptr : map_page_near(code);
    if (stubs == nullptr) return false;
    std::array<std::uint8_t*, 4096 / stub_size> sites{};
    std::size_t count = 0;
    for (Code rest = code; count < sites.size() && (sites[count] = next_site(rest, generic)) != nullptr; ++count) {
        write_stub(stubs + count * stub_size, sites[count]);
        rest = code.subspan(sites[count] + site_size - code.data());
    }
    if (count == 0 || !protect({stubs, page_size()}, PROT_READ | PROT_EXEC)) return false;
    for (std::size_t i = 0; i < count; ++i) {
        if (!redirect(sites[i], stubs + i * stub_size, false)) return false;
    }
    return true;
}

}  // namespace

long SystemCall::make() const noexcept {
#if defined(__x86_64__)
    long result = number;
    register std::uint64_t fourth asm("r10") = arguments[3];
    register std::uint64_t fifth asm("r8") = arguments[4];
    register std::uint64_t sixth asm("r9") = arguments[5];
    asm volatile("syscall"
                 : "+a"(result)
                 : "D"(arguments[0]), "S"(arguments[1]), "d"(arguments[2]), "r"(fourth), "r"(fifth), "r"(sixth)
                 : "rcx", "r11", "memory");
    return result;
#else
    const std::uint64_t* from = arguments.data();
    long result = 0;
    asm volatile("ldp x0, x1, [%1]\nldp x2, x3, [%1, #16]\nldp x4, x5, [%1, #32]\nmov x8, %2\nsvc #0\nmov %0, x0"
                 : "=r"(result)
                 : "r"(from), "r"(number)
                 : "x0", "x1", "x2", "x3", "x4", "x5", "x8", "memory");
    return result;
#endif
}

bool hook_libc(std::span<const LibcHook> hooks) noexcept {
    adopt_process();
    for (const LibcHook& hook : hooks) anyverbs_hook_handlers[hook.number] = hook.handle;
    const auto* generic = static_cast<const std::uint8_t*>(libc_function("syscall"));
    hook_module(code_of_module(getauxval(AT_BASE)), nullptr);  // For dlclose of a library with registered data.
    const Code libc = code_of_module(address_of(generic));
    return hook_module(libc, generic) &&
           (strverscmp(gnu_get_libc_version(), "2.41") < 0 || hook_shared_call_of_close(libc));
}

bool is_own_process() noexcept { return direct_call(SYS_getpid) == own_pid.load(std::memory_order_relaxed); }

void adopt_process() noexcept { own_pid.store(direct_call(SYS_getpid), std::memory_order_relaxed); }

void* libc_function(const char* name) noexcept { return dlsym(dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD), name); }

}  // namespace anyverbs::nic
