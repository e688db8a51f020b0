#include "cli/descendants.hpp"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "settings/hosts.hpp"

namespace anyverbs::cli {
namespace {

// The kernel's line reads "PID (NAME) STATE PARENT ...", and the name may hold anything.
std::multimap<pid_t, pid_t> living_by_parent() {
    std::multimap<pid_t, pid_t> found;
    std::error_code unreadable;
    for (const auto& entry : std::filesystem::directory_iterator("/proc", unreadable)) {
        const pid_t pid = std::atoi(entry.path().filename().c_str());
        std::string line;
        if (pid != 0) std::getline(std::ifstream(entry.path() / "stat"), line, '\0');
        std::istringstream fields(line.substr(line.rfind(')') + 1));
        char state = 0;
        pid_t parent = 0;
        // A process whose first thread has ended shows as a zombie too.
        if (fields >> state >> parent &&
            (state != 'Z' || std::filesystem::hard_link_count(entry.path() / "task", unreadable) > 3))
            found.emplace(parent, pid);
    }
    return found;
}

std::optional<std::uint8_t> host_in_environment(pid_t pid) {
    constexpr std::string_view prefix = "ANYVERBS_HOST=";
    std::ifstream environment("/proc/" + std::to_string(pid) + "/environ");
    for (std::string entry; std::getline(environment, entry, '\0');) {
        if (entry.starts_with(prefix)) return settings::host_named(std::string_view(entry).substr(prefix.size()));
    }
    return std::nullopt;
}

}  // namespace

std::vector<Descendant> living_descendants(const std::map<pid_t, std::uint8_t>& children) {
    const std::multimap<pid_t, pid_t> by_parent = living_by_parent();
    std::vector<Descendant> found{{getpid(), std::nullopt}};
    for (std::size_t i = 0; i < found.size(); ++i) {
        for (auto [child, end] = by_parent.equal_range(found[i].pid); child != end; ++child) {
            const pid_t pid = child->second;
            const auto host = children.contains(pid) ? children.at(pid) : host_in_environment(pid);
            found.push_back({pid, host ? host : found[i].host});
        }
    }
    found.erase(found.begin());
    return found;
}

}  // namespace anyverbs::cli
