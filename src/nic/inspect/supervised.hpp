// The way to the `anyverbs run` that supervises this process.
#pragma once

#include "settings/run_record.hpp"

namespace anyverbs::nic {

// Null if there is none, or it cannot be reached.
settings::RunRecord* run_record() noexcept;

}  // namespace anyverbs::nic
