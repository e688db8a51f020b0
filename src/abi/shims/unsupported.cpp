// Where the unsupported rows of the symbol tables lead: one function for each upstream way of reporting failure.
#include <cerrno>
#include <exception>

#include "nic/base/explain.hpp"
#include "nic/inspect/call.hpp"
#include "settings/settings.hpp"

namespace {

using namespace anyverbs;

long refuse(const char* function, long result) {
    try {
        // It may be the first call of all.
        nic::enable_explanations(settings::from_environment().explanations());
    } catch (const std::exception&) {  // Listing the devices reports bad settings.
    }
    nic::Call(function).refused(EOPNOTSUPP, "it is not implemented");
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
