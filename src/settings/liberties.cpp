#include "settings/liberties.hpp"

namespace anyverbs::settings {

std::string after_failed_chaos(std::uint32_t taken, std::uint64_t seed) {
    if (taken == 0)
        return "the run has failed, but --chaos had taken no liberty. It had --seed " + std::to_string(seed);
    std::string names;
    for (std::size_t i = 0; i < liberty_names.size(); ++i) {
        if ((taken >> i & 1) != 0) names.append(names.empty() ? "" : ",").append(liberty_names[i]);
    }
    return "the run has failed after taking these liberties: --chaos=" + names + " --seed " + std::to_string(seed) +
           ". Run it again with fewer of them to find the one that matters";
}

}  // namespace anyverbs::settings
