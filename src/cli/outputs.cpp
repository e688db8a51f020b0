#include "cli/outputs.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <string>

namespace anyverbs::cli {
namespace {

int open_output(const char* option, const std::string& path) {
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0666);
    if (file >= 0) return file;
    throw std::invalid_argument(std::string(option) + " cannot be '" + path + "': " + std::strerror(errno) +
                                ". Name a file that you can write.");
}

// The descriptor stays open in the program, and its lock tells the next run that this one is still going.
void claim(const char* option, const std::string& path) {
    if (path.empty()) return;
    const int file = open_output(option, path);
    struct stat status {};
    const bool has_content = fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_size != 0;
    // /dev/stderr may lead to a log that the shell has opened.
    if (has_content && !path.starts_with("/dev/std") && flock(file, LOCK_EX | LOCK_NB) == 0 && ftruncate(file, 0) != 0)
        throw std::runtime_error("cannot empty '" + path + "': " + std::strerror(errno));
    flock(file, LOCK_SH);
}

}  // namespace

void prepare_outputs(const settings::Settings& settings) {
    if (!settings.counters.empty()) close(open_output("--counters", settings.counters));
    claim("--report", settings.report);
    claim("--pcap", settings.pcap);
}

}  // namespace anyverbs::cli
