// Carries out a plan, and enters the results in it.
#pragma once

#include "kit/plan.hpp"

namespace anyverbs::kit {

// What is left at `deadline` stays Verdict::not_run.
void carry_out(Plan& plan, Clock::time_point deadline);

}  // namespace anyverbs::kit
