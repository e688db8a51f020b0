#include "settings/run_record.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace anyverbs::settings {
namespace {

// The number may have come to mean another file.
RunRecord* map_file(const char* folder, const char* rest) noexcept {
    std::array<char, 64> path{};
    std::snprintf(path.data(), path.size(), "%s%s", folder, rest);
    struct stat status {};
    if (stat(path.data(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size != sizeof(RunRecord))
        return nullptr;
    const int file = open(path.data(), O_RDWR | O_CLOEXEC);
    if (file < 0) return nullptr;
    void* memory = mmap(nullptr, sizeof(RunRecord), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (memory == MAP_FAILED) return nullptr;
    if (static_cast<RunRecord*>(memory)->mark == RunRecord::expected_mark) return static_cast<RunRecord*>(memory);
    munmap(memory, sizeof(RunRecord));
    return nullptr;
}

}  // namespace

// The variable is PID/fd/NUMBER. The supervisor's descriptor comes first, since ours may be an outer run's.
RunRecord* map_run_record() noexcept {
    const char* place = std::getenv(run_record_variable);
    const char* descriptor = place != nullptr ? std::strchr(place, '/') : nullptr;
    if (descriptor == nullptr) return nullptr;
    RunRecord* record = map_file("/proc/", place);
    return record != nullptr ? record : map_file("/proc/self", descriptor);
}

}  // namespace anyverbs::settings
