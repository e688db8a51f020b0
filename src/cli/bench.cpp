// `anyverbs bench`: becomes the benchmark, which is a program of its own.
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <vector>

#include "cli/commands.hpp"
#include "cli/installation.hpp"

namespace anyverbs::cli {

int bench(std::span<char*> arguments) {
    std::string program;
    try {
        program = library_path("anyverbs-bench");
    } catch (const std::runtime_error& missing) {
        throw std::runtime_error(std::string("the benchmark is not installed: ") + missing.what());
    }
    std::vector<char*> words{program.data()};
    words.insert(words.end(), arguments.begin(), arguments.end());
    words.push_back(nullptr);
    execv(program.c_str(), words.data());
    throw std::system_error(errno, std::generic_category(), "cannot run " + program);
}

}  // namespace anyverbs::cli
