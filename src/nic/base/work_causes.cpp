#include "nic/base/work_causes.hpp"

#include <pthread.h>
#include <sched.h>

#include <array>
#include <charconv>
#include <mutex>
#include <new>

#include "nic/base/explain.hpp"

namespace anyverbs::nic {
namespace {

struct Entry {
    std::uint32_t qpn;
    bool is_tied;
    std::uint64_t wr_id;
    std::size_t length;
    std::array<char, sizeof(Line)> text;
};

constinit std::mutex mutex;
constinit std::array<Entry, 64> entries{};  // A ring.
constinit std::uint64_t count = 0;

[[gnu::constructor(101)]] void free_mutex_after_forks() noexcept {
    pthread_atfork(nullptr, nullptr, [] { new (&mutex) std::mutex; });
}

// A signal handler may have interrupted the holder, so it gives up in the end.
std::unique_lock<std::mutex> hold() noexcept {
    std::unique_lock lock(mutex, std::try_to_lock);
    for (int tries = 0; !lock && tries != 1000; ++tries) {
        sched_yield();
        static_cast<void>(lock.try_lock());
    }
    return lock;
}

Entry* newest(std::uint32_t qpn, const std::uint64_t* wr_id) noexcept {
    for (std::uint64_t index = count; index != 0 && count - index != entries.size(); --index) {
        Entry& entry = entries[(index - 1) % entries.size()];
        if (entry.qpn == qpn && (wr_id == nullptr || (entry.is_tied && entry.wr_id == *wr_id))) return &entry;
    }
    return nullptr;
}

}  // namespace

void keep_work_cause(std::string_view line) noexcept {
    constexpr std::string_view start = "qp 0x";
    std::uint32_t qpn = 0;
    if (!line.starts_with(start)) return;
    std::from_chars(line.begin() + start.size(), line.end(), qpn, 16);
    if (const auto lock = hold()) {
        Entry& entry = entries[count++ % entries.size()];
        entry.qpn = qpn;
        entry.is_tied = false;
        entry.length = line.copy(entry.text.data(), entry.text.size());
    }
}

void tie_work_cause(std::uint32_t qpn, std::uint64_t wr_id) noexcept {
    const auto lock = hold();
    if (Entry* entry = lock ? newest(qpn, nullptr) : nullptr; entry != nullptr && !entry->is_tied) {
        entry->is_tied = true;
        entry->wr_id = wr_id;
    }
}

void recall_work_cause(std::uint32_t qpn, const std::uint64_t* wr_id) noexcept {
    const auto lock = hold();
    const Entry* entry = lock ? newest(qpn, wr_id) : nullptr;
    keep_cause(entry != nullptr ? std::string_view(entry->text.data(), entry->length) : "");
}

}  // namespace anyverbs::nic
