// The calls, errors and statuses that a fault rule can name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace anyverbs::settings {

// These throw std::invalid_argument with a remedy. Letter case does not matter, and the ibv_ prefixes may be left out.
std::vector<std::string_view> calls_matching(std::string_view pattern);
int errno_named(std::string_view name);
int status_named(std::string_view name);

// "ENOMEM" and "IBV_WC_LOC_LEN_ERR", or the number if it has no name.
std::string name_of_errno(int code);
std::string name_of_status(int status);

}  // namespace anyverbs::settings
