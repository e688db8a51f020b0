#include "cli/installation.hpp"

#include <fmt/core.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <functional>
#include <stdexcept>
#include <system_error>

namespace anyverbs::cli {
namespace {

std::string own_path() {
    std::array<char, PATH_MAX> path{};
    // Without /proc, the name given to execve is still there.
    for (const char* name : {"/proc/self/exe", reinterpret_cast<const char*>(getauxval(AT_EXECFN))}) {
        if (realpath(name, path.data()) != nullptr) return path.data();
    }
    throw std::system_error(errno, std::generic_category(), "cannot find where this program is installed");
}

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

const std::string& own_prefix() {
    static const std::string prefix = parent_of(parent_of(own_path()));
    return prefix;
}

// The loader would expand a `$LIB`.
bool is_preloadable(std::string_view path) {
    return path.find_first_of(preload_separators) == std::string_view::npos && path.find('$') == std::string_view::npos;
}

// Whoever can replace the link chooses the code that the user's programs load.
bool lets_others_rename(std::string folder) {
    struct stat root {};  // Its owner has another number in a user namespace.
    if (stat("/", &root) != 0) return true;
    for (struct stat status{}; !folder.empty(); folder = parent_of(folder)) {
        if (stat(folder.c_str(), &status) != 0) return true;
        if (status.st_uid != root.st_uid && status.st_uid != geteuid()) return true;
        if ((status.st_mode & (S_IWGRP | S_IWOTH)) != 0 && (status.st_mode & S_ISVTX) == 0) return true;
    }
    return false;
}

// A child may become another user.
bool lets_others_pass(std::string folder) {
    for (struct stat status{}; !folder.empty(); folder = parent_of(folder)) {
        if (stat(folder.c_str(), &status) != 0 || (status.st_mode & S_IXOTH) == 0) return false;
    }
    return true;
}

// False if the name is taken by anything but a folder that only this user can change.
bool claim_folder(const std::string& folder) {
    constexpr mode_t mode = 0711;  // A child may become another user.
    if (mkdir(folder.c_str(), mode) == 0) {
        chmod(folder.c_str(), mode);  // Whatever the umask.
    } else if (errno != EEXIST) {
        throw std::runtime_error(std::strerror(errno));
    }
    struct stat status {};
    return lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
           (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

// Runs share the link, and none removes it, since a descendant may start programs long after its launcher has ended.
std::string link_below(const char* temporary, const std::string& target) {
    std::error_code error;
    const std::string base = std::filesystem::canonical(temporary, error);
    if (error) throw std::runtime_error(error.message());
    if (!is_preloadable(base)) throw std::runtime_error("its path has a space, a colon or a dollar sign too");
    if (lets_others_rename(base)) throw std::runtime_error("other users could replace a link there");
    constexpr unsigned max_names = 100;
    for (unsigned attempt = 0; attempt < max_names; ++attempt) {
        const std::string folder = fmt::format("{}/anyverbs-{}.{}", base, geteuid(), attempt);
        if (!claim_folder(folder)) continue;
        std::string link = fmt::format("{}/{:016x}", folder, std::hash<std::string>()(target));
        if (symlink(target.c_str(), link.c_str()) != 0 && errno != EEXIST)
            throw std::runtime_error(std::strerror(errno));
        if (std::filesystem::read_symlink(link, error) == target) return link;
    }
    throw std::runtime_error("all the names for it are taken");
}

// Bare names in LD_PRELOAD would lose to a program's RPATH and to a folder that is put first in LD_LIBRARY_PATH, and a
// path through /proc would end with its descriptor. A link depends on nothing that a child can change.
std::string preloadable_prefix() {
    if (is_preloadable(own_prefix())) return own_prefix();
    std::array<const char*, 2> places{std::getenv("TMPDIR"), "/tmp"};
    std::error_code absent;
    if (places[0] != nullptr && lets_others_pass(own_prefix()) &&
        !lets_others_pass(std::filesystem::canonical(places[0], absent)))
        std::swap(places[0], places[1]);
    std::string causes;
    for (const char* temporary : places) {
        if (temporary == nullptr || *temporary == '\0') continue;
        try {
            return link_below(temporary, own_prefix());
        } catch (const std::runtime_error& cause) {
            causes += fmt::format("{}{} ({})", causes.empty() ? "" : " or ", temporary, cause.what());
        }
    }
    throw std::runtime_error(
        fmt::format("LD_PRELOAD cannot hold the space or colon in '{}', and no link to it can be made in {}. "
                    "Set TMPDIR to a folder of your own with neither in its path, or move anyverbs to one.",
                    own_prefix(), causes));
}

}  // namespace

std::string library_path(std::string_view name) {
    std::string path = own_prefix() + "/" ANYVERBS_LIBRARY_SUBDIR "/" + std::string(name);
    if (access(path.c_str(), R_OK) != 0) {
        throw std::runtime_error("cannot read " + path + ": " + std::strerror(errno) +
                                 ". Keep bin/ and " ANYVERBS_LIBRARY_SUBDIR
                                 "/ together, or link to the command instead of copying it.");
    }
    return path;
}

std::string preloadable_path(std::string_view name) {
    const std::string path = library_path(name);
    static const std::string prefix = preloadable_prefix();
    return prefix + path.substr(own_prefix().size());
}

}  // namespace anyverbs::cli
