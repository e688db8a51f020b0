// The processes below this one, as /proc shows them.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace anyverbs::cli {

struct Descendant {
    pid_t pid;
    std::optional<std::uint8_t> host;
};

// What this process starts from now on. A shell may have had children before it became this program, as in
// `server & exec anyverbs run`, and those are none of our business.
class Descendants {
public:
    Descendants();

    // Those that have not ended, parents first, without the collectors of nested runs. Each is on the host that its
    // environment names, or else on its parent's, or else on that of its mark. `children` gives the hosts of those that
    // may not have called exec yet.
    [[nodiscard]] std::vector<Descendant> living(const std::map<pid_t, std::uint8_t>& children) const;
    // A sentence that names the children that are still running, if there are any. It waits a moment for them first.
    [[nodiscard]] std::optional<std::string> left_running() const;

private:
    struct Process {
        pid_t pid;
        std::uint64_t started;  // Tells it from a later one with the same number.

        bool operator==(const Process&) const = default;
    };

    [[nodiscard]] std::multimap<pid_t, Process> living_by_parent() const;

    std::vector<Process> inherited_;
};

// Marks this process and all that it will start. A daemon loses its parent, and may write over its environment.
void mark_descendants(std::uint8_t host);

}  // namespace anyverbs::cli
