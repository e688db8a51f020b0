// Our own invariants, never the user's input. They are checked in the sanitizer builds.
#pragma once

#include <cstdlib>

#include "nic/base/explain.hpp"

namespace anyverbs::nic {

[[noreturn, gnu::cold]] inline void fail_assertion(const char* condition, const char* file, int line) noexcept {
    warn("{}:{}: the invariant `{}` does not hold", file, line, condition);
    std::abort();
}

#ifdef ANYVERBS_SANITIZED
#define ANYVERBS_ASSERT(condition) ((condition) ? void() : fail_assertion(#condition, __FILE__, __LINE__))
#else
#define ANYVERBS_ASSERT(condition) void(sizeof(condition))
#endif

}  // namespace anyverbs::nic
