#include "cli/descendants.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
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
#include <thread>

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

bool has_children() {
    siginfo_t ignored{};
    return waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0;
}

std::optional<std::uint8_t> host_in_environment(pid_t pid) {
    std::ifstream environment("/proc/" + std::to_string(pid) + "/environ");
    std::vector<std::string> entries;
    for (std::string entry; std::getline(environment, entry, '\0');) entries.push_back(entry);
    return settings::host_in(entries);
}

}  // namespace

Descendants::Descendants() {
    if (!has_children()) return;
    const auto by_parent = living_by_parent();
    std::vector<pid_t> parents{getpid()};
    for (std::size_t i = 0; i < parents.size(); ++i) {
        for (auto [child, end] = by_parent.equal_range(parents[i]); child != end; ++child) {
            parents.push_back(child->second.pid);
            inherited_.push_back(child->second);
        }
    }
}

// The kernel's line reads "PID (NAME) STATE PARENT ...", and the name may hold anything.
std::multimap<pid_t, Descendants::Process> Descendants::living_by_parent() const {
    constexpr int fields_before_start = 17;
    std::multimap<pid_t, Process> found;
    std::error_code unreadable;
    for (const auto& entry : std::filesystem::directory_iterator("/proc", unreadable)) {
        Process process{.pid = std::atoi(entry.path().filename().c_str()), .started = 0};
        std::string line;
        if (process.pid != 0) std::getline(std::ifstream(entry.path() / "stat"), line, '\0');
        std::istringstream fields(line.substr(line.rfind(')') + 1));
        char state = 0;
        pid_t parent = 0;
        fields >> state >> parent;
        for (int i = 0; i != fields_before_start; ++i) fields >> line;
        if (!(fields >> process.started) || std::ranges::count(inherited_, process) != 0) continue;
        // A process whose first thread has ended shows as a zombie too.
        if (state != 'Z' || std::filesystem::hard_link_count(entry.path() / "task", unreadable) > 3)
            found.emplace(parent, process);
    }
    return found;
}

std::vector<Descendant> Descendants::living(const std::map<pid_t, std::uint8_t>& children) const {
    const auto by_parent = living_by_parent();
    std::vector<Descendant> found{{getpid(), std::nullopt}};
    for (std::size_t i = 0; i < found.size(); ++i) {
        for (auto [child, end] = by_parent.equal_range(found[i].pid); child != end; ++child) {
            const pid_t pid = child->second.pid;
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

// Some helpers end only once their program has, as does the resource tracker of Python's multiprocessing.
std::optional<std::string> Descendants::left_running() const {
    using namespace std::chrono_literals;
    std::vector<std::string> names;
    for (const auto deadline = std::chrono::steady_clock::now() + 500ms;; std::this_thread::sleep_for(5ms)) {
        while (waitpid(-1, nullptr, WNOHANG) > 0) {
        }
        if (!has_children()) return std::nullopt;
        names.clear();
        const auto by_parent = living_by_parent();
        for (auto [child, end] = by_parent.equal_range(getpid()); child != end; ++child) {
            std::string name = name_of(child->second.pid);
            std::ranges::replace_if(
                name, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
            if (name != collector_name) names.push_back(fmt::format("{} (pid {})", name, child->second.pid));
        }
        if (names.empty()) return std::nullopt;
        if (std::chrono::steady_clock::now() > deadline) break;
    }
    const std::size_t count = names.size();
    names.resize(std::min<std::size_t>(count, 4));
    return fmt::format("the program has left processes running: {}{}.", fmt::join(names, ", "),
                       count > names.size() ? fmt::format(" and {} more", count - names.size()) : "");
}

}  // namespace anyverbs::cli
