#include "abi/rdmacm/ledger.hpp"

#include <array>
#include <cerrno>
#include <cstddef>
#include <map>

#include "nic/base/refusal.hpp"
#include "nic/inspect/call.hpp"
#include "nic/inspect/check/checker.hpp"

namespace anyverbs::abi::rdmacm {
namespace {

using nic::check::Checker;
using nic::check::FindingKind;
using nic::check::Severity;
using nic::check::Stack;

constexpr std::size_t most_graves = 4096;

struct Words {
    const char* noun;
    const char* released;
    const char* releaser;
    int code;
};

const Words& words_for(Ledger::Kind kind) noexcept {
    static constexpr std::array all{Words{"event channel", "destroyed", "rdma_destroy_event_channel", EBADF},
                                    Words{"id", "destroyed", "rdma_destroy_id", EINVAL},
                                    Words{"event", "acknowledged", "rdma_ack_cm_event", EINVAL}};
    return all[static_cast<std::size_t>(kind)];
}

const Stack* here() noexcept {
    const Stack* stack = nullptr;
    if (Checker* checker = Checker::if_any()) nic::check::despite_memory([&] { stack = checker->stacks.here(); });
    return stack;
}

}  // namespace

Ledger::Ledger(const settings::Settings& settings)
    : keeps_graves_(settings.check || settings.allows(settings::Liberty::private_data)) {}

void Ledger::enter(Kind kind, const void* handle, std::shared_ptr<void> object, bool is_programs) {
    entries_.insert_or_assign(handle, Entry{kind, is_programs, std::move(object), here()});
}

Ledger::Entry& Ledger::live_entry(Kind kind, const void* handle) {
    const Words& words = words_for(kind);
    if (handle == nullptr) nic::refuse(EINVAL, "the {} is null", words.noun);
    const auto found = entries_.find(handle);
    const bool is_known = found != entries_.end() && found->second.kind == kind;
    if (is_known && found->second.object) return found->second;

    if (Checker* checker = Checker::if_any(); checker != nullptr && is_known) {
        const Entry& entry = found->second;
        // A reader that nobody has joined may come round once more as its process ends, and merely fails.
        const bool is_late_reader = kind == Kind::channel && entry.releasing_thread != __builtin_thread_pointer() &&
                                    nic::Call::outermost_name() == "rdma_get_cm_event";
        checker->findings.add(is_late_reader ? Severity::advice : Severity::error, FindingKind::bad_handle,
                              {{"used", here()}, {words.released, entry.released}, {"created", entry.created}},
                              "{} was given an {} that has been {}. Call {} once, after its last use",
                              nic::Call::outermost_name(), words.noun, words.released, words.releaser);
    } else if (checker != nullptr) {
        checker->findings.add(Severity::error, FindingKind::bad_handle, {{"used", here()}},
                              "{} was given {}, which is no {} of this process. Pass the pointer that the library "
                              "returned, not a copy of the struct or another process's pointer",
                              nic::Call::outermost_name(), handle, words.noun);
    }
    nic::refuse(words.code,
                "the {} has been {} already, or is not a pointer that the library returned. Call {} once, "
                "after its last use",
                words.noun, words.released, words.releaser);
}

std::shared_ptr<void> Ledger::remove(Kind kind, const void* handle) {
    Entry& entry = live_entry(kind, handle);
    bool is_buried = false;
    if (keeps_graves_) {
        nic::check::despite_memory([&] {
            graves_.emplace_back(handle, entry.object);
            is_buried = true;
        });
    }
    entry.released = here();
    entry.releasing_thread = __builtin_thread_pointer();
    auto object = std::move(entry.object);
    if (!is_buried) {
        entries_.erase(handle);
    } else if (graves_.size() > most_graves) {
        entries_.erase(graves_.front().first);
        graves_.pop_front();
    }
    return object;
}

void Ledger::write_off(const void* handle) noexcept {
    if (const auto found = entries_.find(handle); found != entries_.end()) found->second.is_programs = false;
}

const Stack* Ledger::creation_of(const void* handle) const noexcept {
    const auto found = entries_.find(handle);
    return found != entries_.end() ? found->second.created : nullptr;
}

void Ledger::report_leaks() const {
    std::map<std::pair<Kind, const Stack*>, std::size_t> by_place;
    for (const auto& [handle, entry] : entries_) {
        if (entry.object && entry.is_programs) ++by_place[{entry.kind, entry.created}];
    }
    auto& findings = Checker::if_any()->findings;
    for (const auto& [place, count] : by_place) {
        const auto [kind, created] = place;
        const char* were = count == 1 ? " was" : "s were";
        if (kind == Kind::event) {
            findings.add(Severity::advice, FindingKind::unacknowledged_events, {{"fetched", created}},
                         "{} connection manager event{} never acknowledged, so rdma_destroy_id would wait for ever. "
                         "Call rdma_ack_cm_event for each",
                         count, were);
        } else if (kind == Kind::id) {
            findings.add(Severity::advice, FindingKind::leak, {{"created", created}},
                         "{} connection manager id{} still there when the process ended. Call rdma_destroy_id for "
                         "each, also for those that came with a CONNECT_REQUEST",
                         count, were);
        } else {
            findings.add(
                Severity::advice, FindingKind::leak, {{"created", created}},
                "{} event channel{} still there when the process ended. Call rdma_destroy_event_channel for each",
                count, were);
        }
    }
}

void Ledger::after_fork_child() noexcept {
    for (auto& [handle, entry] : entries_) entry.is_programs = false;
}

}  // namespace anyverbs::abi::rdmacm
