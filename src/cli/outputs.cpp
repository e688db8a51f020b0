#include "cli/outputs.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace anyverbs::cli {
namespace {

namespace fs = std::filesystem;

// How a file that an earlier run wrote begins.
constexpr std::string_view start_of_report = R"({"severity":")";
constexpr std::string_view start_of_counters = R"({"pid":)";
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

void keep_apart(const char* option, const std::string& path, const char* other_option, const std::string& other_path) {
    if (path.empty() || other_path.empty() || path.starts_with("/dev/std") || path == "/dev/null") return;
    std::error_code missing;
    const bool same = fs::equivalent(path, other_path, missing) ||
                      fs::weakly_canonical(path, missing) == fs::weakly_canonical(other_path, missing);
    if (same && !missing)
        throw std::invalid_argument(std::string(option) + " and " + other_option + " both name '" + path +
                                    "'. Give each its own file.");
}

int open_output(const char* option, const std::string& path) {
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK, 0666);
    if (file >= 0) return file;
    if (errno == ENXIO) {
        throw std::invalid_argument(std::string(option) + " cannot be '" + path +
                                    "': nothing reads from it. Name a file, and follow it with `tail -f`.");
    }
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
    keep_apart("--counters", settings.counters, "--report", settings.report);
    keep_apart("--counters", settings.counters, "--pcap", settings.pcap);
    keep_apart("--report", settings.report, "--pcap", settings.pcap);
    protect("--counters", settings.counters, start_of_counters);
    protect("--report", settings.report, start_of_report);
    protect("--pcap", settings.pcap, {start_of_capture.data(), start_of_capture.size()});
}

void prepare_outputs(const settings::Settings& settings) {
    if (!settings.counters.empty()) {
        const int file = open_output("--counters", settings.counters);
        if (std::error_code unknown; !fs::is_fifo(settings.counters, unknown)) close(file);  // Its reader would stop.
    }
    claim("--report", settings.report);
    claim("--pcap", settings.pcap);
}

}  // namespace anyverbs::cli
