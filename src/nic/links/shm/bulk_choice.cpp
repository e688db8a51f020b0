#include "nic/links/shm/bulk_choice.hpp"

#include <utility>

namespace anyverbs::nic::shm {

void BulkChoice::take_time() noexcept {
    const auto total = static_cast<double>(retired_[0] + retired_[1]);
    if (total == 0) return;
    const std::uint64_t now = now_ns();
    const auto elapsed = static_cast<double>(now - std::exchange(since_ns_, now));
    for (std::size_t way = 0; way < records_.size(); ++way) {
        Record& record = records_[way];
        const auto bytes = static_cast<double>(std::exchange(retired_[way], 0));
        record.bytes += bytes;
        record.time_ns += elapsed * bytes / total;
        // Half a trial, so that the last sample of one is clear of its start.
        if (record.bytes * 2 < trial) continue;
        const double rate = record.bytes / (record.time_ns + 1);
        // The way in use is sampled often, and one interruption must not end it.
        const bool in_use = prefers_value_ == (way == 1) && record.rate != 0;
        record = {.rate = in_use ? (7 * record.rate + rate) / 8 : rate};
    }
    // The ring keeps both cores busy, so it has to be clearly better.
    prefers_value_ = records_[1].rate > 1.1 * records_[0].rate;
}

}  // namespace anyverbs::nic::shm
