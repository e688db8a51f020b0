#pragma once

#include <string>

#include "cli/description.hpp"

namespace anyverbs::cli {

// Writes anyverbs.1, and anyverbs-NAME.1 for each subcommand, into a folder that exists.
void write_manual(const Program& program, const std::string& folder);

}  // namespace anyverbs::cli
