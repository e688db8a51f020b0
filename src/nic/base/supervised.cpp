#include "nic/base/supervised.hpp"

#include <atomic>
#include <cstdlib>

#include "nic/base/explain.hpp"

namespace anyverbs::nic {
namespace {

std::atomic<std::uint32_t> taken{0};

settings::RunRecord* join_run() noexcept {
    settings::RunRecord* record = settings::map_run_record();
    const char* place = std::getenv(settings::run_record_variable);
    if (record != nullptr) {
        ++record->processes;
    } else if (place != nullptr && *place != '\0') {
        warn(
            "the `anyverbs run` that started this process cannot be reached, so its exit status will miss what happens "
            "here");
    }
    return record;
}

}  // namespace

settings::RunRecord* run_record() noexcept {
    static settings::RunRecord* const record = join_run();
    return record;
}

void note_taken(settings::Liberty liberty) noexcept {
    if ((taken & bit_of(liberty)) != 0) return;
    taken |= bit_of(liberty);
    if (settings::RunRecord* record = run_record()) record->liberties |= bit_of(liberty);
}

std::uint32_t liberties_taken() noexcept { return taken; }

}  // namespace anyverbs::nic
