#include "nic/inspect/supervised.hpp"

#include <cstdlib>

#include "nic/base/explain.hpp"

namespace anyverbs::nic {
namespace {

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

}  // namespace anyverbs::nic
