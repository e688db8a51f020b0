#pragma once

#include <string>
#include <string_view>

namespace anyverbs::cli {

// The absolute path of one of our libraries, found relative to this program. Throws if it cannot be read.
std::string library_path(std::string_view name);

}  // namespace anyverbs::cli
