// Options that can have no effect beside the others.
#pragma once

#include <functional>

#include "settings/settings.hpp"

namespace anyverbs::cli {

// Only warns, since a script may give the same options to runs of every kind. `is_given` tells whether an option was on
// the command line, and not only in its variable.
void warn_of_idle_options(const settings::Settings& settings, const std::function<bool(const char*)>& is_given);

}  // namespace anyverbs::cli
