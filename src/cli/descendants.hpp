// The processes below this one, as /proc shows them.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace anyverbs::cli {

struct Descendant {
    pid_t pid;
    std::optional<std::uint8_t> host;
};

// Those that have not ended, parents first. Each is on the host that its environment names, or else on its parent's.
// `children` gives the hosts of those that may not have called exec yet.
std::vector<Descendant> living_descendants(const std::map<pid_t, std::uint8_t>& children);

}  // namespace anyverbs::cli
