// The two forms in which `anyverbs top` shows a survey. Both are printable ASCII, whatever other processes have said.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "cli/top_survey.hpp"

namespace anyverbs::cli {

struct Window {
    std::size_t rows = SIZE_MAX;
    std::size_t columns = SIZE_MAX;
};

// Leaves out the idlest rows, and the least telling columns, until it fits. The last line has no newline.
std::string as_tables(const Survey& survey, Window window);

std::string as_json(const Survey& survey);

}  // namespace anyverbs::cli
