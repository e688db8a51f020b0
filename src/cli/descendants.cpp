#include "cli/descendants.hpp"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "cli/collector.hpp"
#include "settings/hosts.hpp"

namespace anyverbs::cli {
namespace {

// The mark is a limit that every process inherits, and that Linux does not enforce.
constexpr auto marked_limit = RLIMIT_LOCKS;
constexpr rlim_t first_mark = 0x616e7900;

std::string name_of(pid_t pid) {
    std::string name;
    std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/comm"), name);
    return name;
}

std::optional<std::uint8_t> mark_of(pid_t pid) {
    rlimit limit{};
    if (prlimit(pid, marked_limit, nullptr, &limit) != 0 || limit.rlim_cur - first_mark >= settings::max_hosts)
        return std::nullopt;
    return static_cast<std::uint8_t>(limit.rlim_cur - first_mark);
}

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
    std::ifstream environment("/proc/" + std::to_string(pid) + "/environ");
    std::vector<std::string> entries;
    for (std::string entry; std::getline(environment, entry, '\0');) entries.push_back(entry);
    return settings::host_in(entries);
}

std::optional<std::string> name_children() {
    pid_t ended = 0;
    while ((ended = waitpid(-1, nullptr, WNOHANG)) > 0) {
    }
    if (ended != 0) return std::nullopt;
    constexpr int most_named = 4;
    std::ifstream children("/proc/thread-self/children");
    std::string names;
    int count = 0;
    bool has_collector = false;
    for (pid_t pid = 0; children >> pid;) {
        std::string name = name_of(pid);
        has_collector |= name == collector_name;
        if (name.empty() || name == collector_name || ++count > most_named) continue;
        std::ranges::replace_if(
            name, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
        names.append(count == 1 ? ": " : ", ").append(name).append(" (pid ").append(std::to_string(pid)).append(")");
    }
    if (count == 0 && has_collector) return std::nullopt;
    if (count > most_named) names += " and " + std::to_string(count - most_named) + " more";
    return "the program has left processes running" + names + ".";
}

}  // namespace

std::vector<Descendant> living_descendants(const std::map<pid_t, std::uint8_t>& children) {
    const std::multimap<pid_t, pid_t> by_parent = living_by_parent();
    std::vector<Descendant> found{{getpid(), std::nullopt}};
    for (std::size_t i = 0; i < found.size(); ++i) {
        for (auto [child, end] = by_parent.equal_range(found[i].pid); child != end; ++child) {
            const pid_t pid = child->second;
            if (name_of(pid) == collector_name) continue;
            const auto host = children.contains(pid) ? children.at(pid) : host_in_environment(pid);
            found.push_back({pid, host ? host : found[i].host ? found[i].host : mark_of(pid)});
        }
    }
    found.erase(found.begin());
    return found;
}

void mark_descendants(std::uint8_t host) {
    rlimit limit{};
    getrlimit(marked_limit, &limit);
    limit.rlim_cur = first_mark + host;
    setrlimit(marked_limit, &limit);
}

std::optional<std::string> left_running(const std::function<void(int)>& wait) {
    using Clock = std::chrono::steady_clock;
    for (const auto deadline = Clock::now() + std::chrono::milliseconds(500);; wait(5)) {
        if (auto named = name_children(); !named || Clock::now() > deadline) return named;
    }
}

}  // namespace anyverbs::cli
