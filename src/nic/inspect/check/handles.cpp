#include "nic/inspect/check/handles.hpp"

#include <algorithm>
#include <map>
#include <string>

#include "nic/inspect/call.hpp"
#include "nic/inspect/check/checker.hpp"

namespace anyverbs::nic::check {
namespace {

constexpr std::size_t most_graves = 16384;

}  // namespace

void Handles::on_created(const void* handle, const Context& context, const char* noun) {
    const std::string_view kind = noun;
    // A DevX object is reported as the queue or the key that it is.
    const bool kept_by_library = kind == "DevX object" || (Call::outermost_name().starts_with("rdma_") &&
                                                           (kind == "context" || kind.ends_with("domain")));
    notes_.insert_or_assign(handle, Note{&context, noun, checker_.stacks.here(), ++made_, !kept_by_library});
}

void Handles::bury(const void* handle, void* storage) noexcept {
    std::unique_ptr<void, FreeStorage> owned(storage);
    const auto found = notes_.find(handle);
    if (found == notes_.end()) return;
    found->second.is_live = false;
    accepted_[place_of(handle)] = nullptr;
    despite_memory([&] {
        found->second.destroyed = checker_.stacks.here();
        graves_.emplace_back(handle, std::move(owned));
    });
    if (graves_.size() <= most_graves) return;
    notes_.erase(graves_.front().first);
    graves_.pop_front();
}

bool Handles::accepts(const void* handle, std::string_view call, const char* name) noexcept {
    const auto found = notes_.find(handle);
    if (found != notes_.end() && found->second.is_live) {
        accepted_[place_of(handle)].store(handle, std::memory_order_relaxed);
        return true;
    }
    despite_memory([&] {
        const Place used{"used", checker_.stacks.here()};
        if (found == notes_.end()) {
            checker_.findings.add(
                Severity::error, FindingKind::bad_handle, {used},
                "{} was given {} as {}, which is no handle of this process. Pass the pointer that the library "
                "returned, not a copy of the struct or another process's pointer",
                call, handle, name);
        } else {
            checker_.findings.add(Severity::error, FindingKind::bad_handle,
                                  {used, {"destroyed", found->second.destroyed}, {"created", found->second.created}},
                                  "{} was given a {} that has been destroyed. Destroy it once, after its last use",
                                  call, found->second.noun);
        }
    });
    return false;
}

const Stack* Handles::creation_of(const void* handle) const noexcept {
    const auto found = notes_.find(handle);
    return found != notes_.end() ? found->second.created : nullptr;
}

bool Handles::is_programs(const void* handle) const noexcept {
    const auto found = notes_.find(handle);
    return found != notes_.end() && found->second.is_programs;
}

bool Handles::is_inherited(const void* handle) const noexcept {
    const auto found = notes_.find(handle);
    return found != notes_.end() && found->second.is_inherited;
}

void Handles::report_leaks(const Context* context) {
    struct Leak {
        std::uint64_t order = UINT64_MAX;
        std::size_t count = 0;
        const char* noun = nullptr;
        const Stack* created = nullptr;
    };
    std::map<std::pair<const char*, const Stack*>, Leak> by_place;
    for (const auto& [handle, note] : notes_) {
        if (!note.is_live || !note.is_programs) continue;
        if (context != nullptr && (note.context != context || std::string_view(note.noun) == "context")) continue;
        Leak& leak = by_place[{note.noun, note.created}];
        leak = {std::min(leak.order, note.order), leak.count + 1, note.noun, note.created};
    }
    std::map<std::uint64_t, Leak> in_order;
    for (const auto& [place, leak] : by_place) in_order[leak.order] = leak;
    for (const auto& [order, leak] : in_order) {
        // The stack traces of all that a failing process leaves would bury the cause.
        const std::string brief =
            checker_.is_failing ? fmt::format("{} {}{}", leak.count, leak.noun, leak.count == 1 ? "" : "s") : "";
        checker_.findings.add_briefly(
            brief, Severity::advice, FindingKind::leak, {{"created", leak.created}},
            "{} {}{} still there when {}. The kernel frees what is left, but a program that runs for long can "
            "run out",
            leak.count, leak.noun, leak.count == 1 ? " was" : "s were",
            context != nullptr ? "the context was closed" : "the process ended");
    }
}

void Handles::after_fork_child() noexcept {
    for (auto& [handle, note] : notes_) note.is_inherited |= std::exchange(note.is_programs, false);
}

}  // namespace anyverbs::nic::check
