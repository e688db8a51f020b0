#include "nic/base/refusal.hpp"

#include <cerrno>
#include <system_error>

namespace anyverbs::nic {

void throw_refusal(int code, fmt::string_view cause, fmt::format_args arguments) {
    throw Refusal(code, fmt::vformat(cause, arguments));
}

void refuse_errno(const char* what) {
    const int code = errno;
    refuse(code, "cannot {}: {}{}", what, std::generic_category().message(code),
           code == EMFILE ? ". Raise the limit with `ulimit -n`" : "");
}

}  // namespace anyverbs::nic
