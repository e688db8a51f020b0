#pragma once

#include <string>
#include <string_view>

namespace anyverbs::cli {

inline constexpr std::string_view preload_separators = ": ";

// The absolute path of one of our libraries, found relative to this program. Throws if it cannot be read.
std::string library_path(std::string_view name);
// The same file, by a path that LD_PRELOAD can hold. If the installation's own has a space or a colon, this one leads
// through a symbolic link in the folder for temporary files. Throws if no link can be made.
std::string preloadable_path(std::string_view name);

}  // namespace anyverbs::cli
