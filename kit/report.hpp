// The results as plain text, for a person to read before passing them on.
#pragma once

#include "kit/plan.hpp"

namespace anyverbs::kit {

struct Report {
    std::string summary;
    std::string text;  // With the summary.
    bool is_clean;     // Everything ran, and nothing failed.
};

Report make_report(const std::vector<Card>& cards, const std::string& gpu, const Plan& plan);

}  // namespace anyverbs::kit
