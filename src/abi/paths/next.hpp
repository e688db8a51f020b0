// How a function of this library stands in front of libc's.
//
// The definitions get their libc names from asm labels, so that they need not agree with glibc's headers about
// attributes, redirections and structs that they only pass along. On x86-64 and aarch64 a variadic argument, such as
// the mode of open, travels as a named one would.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <type_traits>

namespace anyverbs::abi::paths {

// How libc reports an error.
template <class Result = int>
Result fail(int error) {
    errno = error;
    if constexpr (std::is_pointer_v<Result>) {
        return nullptr;
    } else {
        return -1;
    }
}

#if defined(__x86_64__)
inline constexpr const char* oldest_glibc = "GLIBC_2.2.5";
inline constexpr const char* fxstatat_glibc = "GLIBC_2.4";
#else
inline constexpr const char* oldest_glibc = "GLIBC_2.17";
inline constexpr const char* fxstatat_glibc = oldest_glibc;
#endif

// The definition that ours hides.
class Next {
public:
    constexpr explicit Next(const char* name) : name_(name) {}

    void* address() {
        // Relaxed: every thread finds the same address, and nothing else is published with it.
        void* found = address_.load(std::memory_order_relaxed);
        if (found == nullptr) address_.store(found = look_up(), std::memory_order_relaxed);
        return found;
    }

    template <class Result, class... Arguments>
    Result call(Arguments... arguments) {
        return reinterpret_cast<Result (*)(Arguments...)>(address())(arguments...);
    }

private:
    [[nodiscard]] void* look_up() const {
        // Programs built for old glibc, conda's among them, call the __xstat family, which dlsym no longer finds.
        if (std::strstr(name_, "xstat") == nullptr) return dlsym(RTLD_NEXT, name_);
        return dlvsym(RTLD_NEXT, name_, std::strstr(name_, "xstatat") != nullptr ? fxstatat_glibc : oldest_glibc);
    }

    const char* name_;
    std::atomic<void*> address_{nullptr};
};

}  // namespace anyverbs::abi::paths

// The next definition is looked up at load time, because dlsym takes a lock that open and stat must not wait for.
// A call from an earlier constructor looks it up itself.
#define DEFINE(Result, name, parameters)                                           \
    constinit static Next next_##name(#name);                                      \
    [[gnu::constructor]] static void look_up_##name() { next_##name.address(); }   \
    [[gnu::visibility("default")]] Result interposed_##name parameters asm(#name); \
    Result interposed_##name parameters
