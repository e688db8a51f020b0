// Why work cannot be posted. The objections here hold for ordinary and triggered queue pairs alike.
#pragma once

#include <cerrno>

#include "anyverbs/verbs/work.hpp"

namespace anyverbs::detail {

struct Objection {
    int error = 0;
    const char* cause = "";
};

inline constexpr Objection remote_too_short{
    EMSGSIZE, "the remote buffer is shorter than the local one, or an atomic has less than 8 bytes"};
inline constexpr Objection contradictory_work{
    EINVAL, "only a send or write takes an immediate, and only a send without one can invalidate"};
inline constexpr Objection inlined_beyond_cpu{
    EFAULT,
    "the CPU copies inlined bytes, and cannot read a GPU's memory, a dma-buf, device memory or an indirect key. Do not "
    "inline them"};
inline constexpr Objection needless_destination{
    EISCONN, "a connected queue pair sends only to its peer, so its work takes no to()"};

// For a post that has accepted so many, and goes no further. Posted::check() then gives the cause.
Posted object(std::size_t accepted, Objection objection) noexcept;

}  // namespace anyverbs::detail
