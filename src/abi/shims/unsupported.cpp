// Where the unsupported rows of the symbol tables lead: one function for each upstream way of reporting failure.
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <exception>

#include "settings/settings.hpp"

namespace {

bool explaining() noexcept {
    try {
        return anyverbs::settings::from_environment().explanations() == anyverbs::settings::Explain::all;
    } catch (const std::exception&) {
        return false;  // Listing the devices reports bad settings.
    }
}

long refuse(const char* function, long result) {
    if (explaining())
        std::fprintf(stderr, "anyverbs[%d]: %s refused (EOPNOTSUPP): it is not implemented\n", getpid(), function);
    errno = EOPNOTSUPP;
    return result;
}

}  // namespace

// A long fills the whole result register, so it serves callers that expect an int, a bool, a ssize_t or a pointer.
extern "C" {
long anyverbs_unsupported_zero(const char* function) { return refuse(function, 0); }
long anyverbs_unsupported_errno(const char* function) { return refuse(function, EOPNOTSUPP); }
long anyverbs_unsupported_minus_errno(const char* function) { return refuse(function, -EOPNOTSUPP); }
long anyverbs_unsupported_minus_one(const char* function) { return refuse(function, -1); }
void anyverbs_unsupported_void(const char* function) { refuse(function, 0); }
}
