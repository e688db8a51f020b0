#pragma once

#include <array>
#include <string>

#include "cli/description.hpp"

namespace anyverbs::cli {

inline constexpr std::array shells{"bash", "zsh"};

// Throws std::invalid_argument unless `shell` is one of `shells`.
std::string completion_script(const Program& program, const std::string& shell);

}  // namespace anyverbs::cli
