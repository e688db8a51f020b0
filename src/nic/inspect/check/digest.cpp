#include "nic/inspect/check/digest.hpp"

#include <cstring>

namespace anyverbs::nic::check {
namespace {

using Lanes = std::uint64_t __attribute__((vector_size(32)));
constexpr std::size_t stride = 4 * sizeof(Lanes);

// Each lane is rotated before a word is added, so that a word counts by its place. A step loses nothing, so a change to
// one word always shows.
[[gnu::always_inline]] inline std::uint64_t add_strides(std::uint64_t digest, const std::byte* bytes,
                                                        std::size_t length) noexcept {
    Lanes sums[4] = {};
    for (const std::byte* end = bytes + length; bytes != end; bytes += stride) {
#pragma GCC unroll 4
        for (std::size_t i = 0; i < 4; ++i) {
            Lanes words;
            std::memcpy(&words, bytes + i * sizeof words, sizeof words);
            sums[i] = words + (sums[i] << 7 | sums[i] >> 57);
        }
    }
    for (const Lanes& sum : sums) {
        for (int lane = 0; lane < 4; ++lane) digest = mix(digest, sum[lane]);
    }
    return digest;
}

#ifdef __x86_64__
[[gnu::target("avx512vl")]] std::uint64_t add_with_avx512(std::uint64_t digest, const std::byte* bytes,
                                                          std::size_t length) noexcept {
    return add_strides(digest, bytes, length);
}
[[gnu::target("avx2")]] std::uint64_t add_with_avx2(std::uint64_t digest, const std::byte* bytes,
                                                    std::size_t length) noexcept {
    return add_strides(digest, bytes, length);
}
#endif

[[gnu::noinline]] std::uint64_t add_long(std::uint64_t digest, const std::byte* bytes, std::size_t length) noexcept {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vl")) return add_with_avx512(digest, bytes, length);
    if (__builtin_cpu_supports("avx2")) return add_with_avx2(digest, bytes, length);
#endif
    return add_strides(digest, bytes, length);
}

}  // namespace

void add_unguarded(std::uint64_t* digest, const std::byte* bytes, std::size_t length) noexcept {
    std::size_t done = length < 2 * stride ? 0 : length - length % stride;
    std::uint64_t result = done != 0 ? add_long(*digest, bytes, done) : *digest;
    for (std::uint64_t word = 0; length - done >= sizeof word; done += sizeof word) {
        std::memcpy(&word, bytes + done, sizeof word);
        result = mix(result, word);
    }
    for (; done != length; ++done) result = mix(result, static_cast<std::uint64_t>(bytes[done]));
    *digest = result;
}

}  // namespace anyverbs::nic::check
