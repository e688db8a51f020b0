// The files that the processes of a run append to.
#pragma once

#include "settings/settings.hpp"

namespace anyverbs::cli {

// Refuses any that cannot be written. Empties the report and the capture, unless a run that is still going has them.
void prepare_outputs(const settings::Settings& settings);
// Refuses an output that exists, and that no earlier run can have written.
void protect_other_files(const settings::Settings& settings);

}  // namespace anyverbs::cli
