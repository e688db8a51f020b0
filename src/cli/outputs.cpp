#include "cli/outputs.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace anyverbs::cli {
namespace {

// How a file that an earlier run wrote begins.
constexpr std::string_view start_of_json = "{\"";
constexpr auto start_of_capture = std::bit_cast<std::array<char, 4>>(settings::pcap_magic);

// /dev/stderr may lead to a log that the shell has opened.
bool has_content(const std::string& path) {
    struct stat status {};
    return !path.starts_with("/dev/std") && stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
           status.st_size != 0;
}

// Whoever forgets the option's value names their program instead.
void protect(const char* option, const std::string& path, std::string_view start) {
    if (!has_content(path)) return;
    std::string found(start.size(), '\0');
    std::ifstream(path).read(found.data(), std::ssize(found));
    if (found == start) return;
    throw std::invalid_argument(std::string(option) + " cannot be '" + path +
                                "', which holds something else. Name another file, or remove that one.");
}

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
    if (has_content(path) && flock(file, LOCK_EX | LOCK_NB) == 0 && ftruncate(file, 0) != 0)
        throw std::runtime_error("cannot empty '" + path + "': " + std::strerror(errno));
    flock(file, LOCK_SH);
}

}  // namespace

void protect_other_files(const settings::Settings& settings) {
    protect("--counters", settings.counters, start_of_json);
    protect("--report", settings.report, start_of_json);
    protect("--pcap", settings.pcap, {start_of_capture.data(), start_of_capture.size()});
}

void prepare_outputs(const settings::Settings& settings) {
    if (!settings.counters.empty()) close(open_output("--counters", settings.counters));
    claim("--report", settings.report);
    claim("--pcap", settings.pcap);
}

}  // namespace anyverbs::cli
