#include "cli/installation.hpp"

#include <sys/auxv.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>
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

}  // namespace

std::string library_path(std::string_view name) {
    static const std::string folder = parent_of(parent_of(own_path())) + "/" ANYVERBS_LIBRARY_SUBDIR "/";
    std::string path = folder + std::string(name);
    if (access(path.c_str(), R_OK) != 0) {
        throw std::runtime_error("cannot read " + path + ": " + std::strerror(errno) +
                                 ". Keep bin/ and " ANYVERBS_LIBRARY_SUBDIR
                                 "/ together, or link to the command instead of copying it.");
    }
    return path;
}

std::string preloadable_path(std::string_view name) {
    std::string path = library_path(name);
    if (path.find_first_of(preload_separators) == std::string::npos) return path;
    throw std::runtime_error("cannot preload '" + path +
                             "': LD_PRELOAD cannot hold a space or a colon. Move anyverbs to a path without.");
}

}  // namespace anyverbs::cli
