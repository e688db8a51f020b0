#include "nic/links/shm/cancellable.hpp"

#include <dlfcn.h>

#include <algorithm>

namespace anyverbs::nic::shm {

#if defined(__x86_64__)

// glibc registers each thread, from version 2.35.
void Cancellable::prepare() noexcept {
    constexpr std::ptrdiff_t descriptor_in_area = 8;
    const auto* size = static_cast<const unsigned*>(dlsym(RTLD_DEFAULT, "__rseq_size"));
    const auto* offset = static_cast<const std::ptrdiff_t*>(dlsym(RTLD_DEFAULT, "__rseq_offset"));
    if (size != nullptr && offset != nullptr && *size != 0) descriptor_offset = *offset + descriptor_in_area;
}

bool Cancellable::copy(std::byte* to, const std::byte* from, std::size_t length) const noexcept {
    if (length < shortest_string_copy || is_aliased(to, from)) return copy_in_loop(to, from, length);
    // Each part has too few pages to use up its restarts. An aligned target is twice as quick.
    constexpr std::size_t longest_part = 64 * 1024;
    std::size_t done = -address_of(to) % cache_line;
    if (done != 0 && !copy_in_loop(to, from, done)) return false;
    std::uint32_t left = 0;
    for (; done < length && left == 0; done += longest_part) {
        std::byte* target = to + done;
        const std::byte* source = from + done;
        std::size_t count = std::min(length - done, longest_part);
        asm volatile(ANYVERBS_SEQUENCE("rep movsb\n")
                     : [left] "=&r"(left), "+&D"(target), "+&S"(source), "+&c"(count)
                     : ANYVERBS_SEQUENCE_INPUTS
                     : "r11", "cc", "memory");
    }
    return left == 0;
}

// A restart goes on from `done`, which only ever counts bytes that have been stored.
bool Cancellable::copy_in_loop(std::byte* to, const std::byte* from, std::size_t length) const noexcept {
    std::uint32_t left = 0;
    std::size_t done = 0;
    asm volatile(
        ANYVERBS_SEQUENCE("jmp 41f\n"
                          "4: movups (%[from],%[done]), %%xmm0\n"
                          "movups 16(%[from],%[done]), %%xmm1\n"
                          "movups 32(%[from],%[done]), %%xmm2\n"
                          "movups 48(%[from],%[done]), %%xmm3\n"
                          "movups %%xmm0, (%[to],%[done])\n"
                          "movups %%xmm1, 16(%[to],%[done])\n"
                          "movups %%xmm2, 32(%[to],%[done])\n"
                          "movups %%xmm3, 48(%[to],%[done])\n"
                          "add $64, %[done]\n"
                          "mov $64, %k[left]\n"
                          "41: cmp %[lines], %[done]\n"
                          "jb 4b\n"
                          "jmp 51f\n"
                          "5: mov (%[from],%[done]), %%r11\n"
                          "mov %%r11, (%[to],%[done])\n"
                          "add $8, %[done]\n"
                          "51: cmp %[words], %[done]\n"
                          "jb 5b\n"
                          "jmp 61f\n"
                          "6: mov (%[from],%[done]), %%r11b\n"
                          "mov %%r11b, (%[to],%[done])\n"
                          "inc %[done]\n"
                          "61: cmp %[length], %[done]\n"
                          "jb 6b\n")
        : [left] "=&r"(left), [done] "+&r"(done)
        : [to] "r"(to), [from] "r"(from), [lines] "r"(length & -64UL), [words] "r"(length & -8UL), [length] "r"(length),
          ANYVERBS_SEQUENCE_INPUTS
        : "r11", "xmm0", "xmm1", "xmm2", "xmm3", "cc", "memory");
    return left == 0;
}

bool Cancellable::apply(const Request& request, std::byte* address, std::byte* before) const noexcept {
    std::uint32_t left = 0;
    std::uint64_t value = request.atomic.compare_or_add;
    if (request.operation == Operation::fetch_add) {
        asm volatile(ANYVERBS_SEQUENCE("lock xadd %[value], (%[to])\n")
                     : [left] "=&r"(left), [value] "+&r"(value)
                     : [to] "r"(address), ANYVERBS_SEQUENCE_INPUTS
                     : "r11", "cc", "memory");
    } else {
        asm volatile(ANYVERBS_SEQUENCE("lock cmpxchg %[swap], (%[to])\n")
                     : [left] "=&r"(left), "+&a"(value)
                     : [to] "r"(address), [swap] "r"(request.atomic.swap), ANYVERBS_SEQUENCE_INPUTS
                     : "r11", "cc", "memory");
    }
    std::memcpy(before, &value, sizeof value);
    return left == 0;
}

#else

void Cancellable::prepare() noexcept {}

bool Cancellable::copy_in_loop(std::byte* to, const std::byte* from, std::size_t length) const noexcept {
    return copy(to, from, length);
}

bool Cancellable::copy(std::byte* to, const std::byte* from, std::size_t length) const noexcept {
    if (is_cancelled()) return false;
    copy_bytes(to, from, length);
    return true;
}

bool Cancellable::apply(const Request& request, std::byte* address, std::byte* before) const noexcept {
    if (is_cancelled()) return false;
    apply_atomic(&request, address, before);
    return true;
}

#endif

}  // namespace anyverbs::nic::shm
