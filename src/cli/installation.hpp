#pragma once

#include <string>
#include <string_view>

namespace anyverbs::cli {

inline constexpr std::string_view preload_separators = ": ";

// The absolute path of one of our libraries, found relative to this program. Throws if it cannot be read.
std::string library_path(std::string_view name);
// The same, but it also throws if LD_PRELOAD cannot hold the path.
std::string preloadable_path(std::string_view name);

}  // namespace anyverbs::cli
