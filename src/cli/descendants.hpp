// The processes below this one, as /proc shows them.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace anyverbs::cli {

struct Descendant {
    pid_t pid;
    std::optional<std::uint8_t> host;
};

// Those that have not ended, parents first, without the collectors of nested runs. Each is on the host that its
// environment names, or else on its parent's, or else on that of its mark. `children` gives the hosts of those that may
// not have called exec yet.
std::vector<Descendant> living_descendants(const std::map<pid_t, std::uint8_t>& children);

// Marks this process and all that it will start. A daemon loses its parent, and may write over its environment.
void mark_descendants(std::uint8_t host);

// A sentence that names the children that are still running, if there are any. They get half a second, since some
// helpers end only once their program has. `wait` is given the milliseconds until the next look.
std::optional<std::string> left_running(const std::function<void(int)>& wait);

}  // namespace anyverbs::cli
