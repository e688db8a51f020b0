#pragma once

#include <cstddef>

// Defined in the core, which knows the settings. Writes the folder that stands for "/" in this process's view, and
// returns false if the settings are bad or the name does not fit.
extern "C" [[gnu::visibility("default")]] bool anyverbs_locate_view(char* folder, std::size_t capacity) noexcept;
