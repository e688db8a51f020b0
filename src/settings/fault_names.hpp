// The calls, errors and statuses that a fault rule can name.
#pragma once

#include <string_view>
#include <vector>

namespace anyverbs::settings {

// These throw std::invalid_argument with a remedy. Letter case does not matter, and the ibv_ prefixes may be left out.
std::vector<std::string_view> calls_matching(std::string_view pattern);
int errno_named(std::string_view name);
int status_named(std::string_view name);

// Such as "IBV_WC_LOC_LEN_ERR".
const char* name_of_status(int status) noexcept;

}  // namespace anyverbs::settings
