#include "nic/inspect/supervised.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdlib>
#include <cstring>

#include "nic/base/system.hpp"
#include "nic/inspect/explain.hpp"

namespace anyverbs::nic {
namespace {

using settings::RunRecord;

// The number may have come to mean another file.
RunRecord* map_record(const Line& path) noexcept {
    struct stat status {};
    if (stat(path.view().data(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size != sizeof(RunRecord))
        return nullptr;
    const Descriptor file(open(path.view().data(), O_RDWR | O_CLOEXEC));
    void* memory = mmap(nullptr, sizeof(RunRecord), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (memory == MAP_FAILED) return nullptr;
    if (static_cast<RunRecord*>(memory)->mark == RunRecord::expected_mark) return static_cast<RunRecord*>(memory);
    munmap(memory, sizeof(RunRecord));
    return nullptr;
}

RunRecord* find_record() noexcept {
    const char* place = std::getenv(settings::run_record_variable);
    const char* descriptor = place != nullptr ? std::strchr(place, '/') : nullptr;
    if (descriptor == nullptr) return nullptr;
    RunRecord* record = map_record(Line().add("/proc/self{}", descriptor));
    if (record == nullptr) record = map_record(Line().add("/proc/{}", place));
    if (record == nullptr) {
        warn(
            "the `anyverbs run` that started this process cannot be reached, so its exit status will miss what happens "
            "here");
    } else {
        ++record->processes;
    }
    return record;
}

}  // namespace

RunRecord* run_record() noexcept {
    static RunRecord* const record = find_record();
    return record;
}

}  // namespace anyverbs::nic
