// Owns the ids, channels and events that the program holds, so that a stale pointer is refused and never followed.
// It also tells --check of their misuse. Everything here needs the control lock.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <unordered_map>
#include <utility>

#include "nic/inspect/check/stacks.hpp"
#include "settings/settings.hpp"

namespace anyverbs::abi::rdmacm {

class Ledger {
public:
    enum class Kind : std::uint8_t { channel, id, event };

    explicit Ledger(const settings::Settings& settings);

    // `object` comes from make_shared. It is the program's if the program is the one that must release it.
    void enter(Kind kind, const void* handle, std::shared_ptr<void> object, bool is_programs);
    // These refuse what is not there. Drop the last pointer to an id without the lock, which its destructor takes.
    std::shared_ptr<void> find(Kind kind, const void* handle) { return live_entry(kind, handle).object; }
    std::shared_ptr<void> remove(Kind kind, const void* handle);
    void vet(Kind kind, const void* handle) { live_entry(kind, handle); }
    // It can no longer be released, so it is no leak.
    void write_off(const void* handle) noexcept;

    template <class Action>
    void for_each(Kind kind, Action action) const {
        for (const auto& [handle, entry] : entries_) {
            if (entry.kind == kind && entry.object) action(entry.object.get());
        }
    }

    // Null without --check.
    [[nodiscard]] const nic::check::Stack* creation_of(const void* handle) const noexcept;
    void report_leaks() const;
    void after_fork_child() noexcept;

private:
    struct Entry {
        Kind kind;
        bool is_programs;
        std::shared_ptr<void> object;  // Null once it has been released.
        const nic::check::Stack* created;
        const nic::check::Stack* released = nullptr;
        const void* releasing_thread = nullptr;
    };

    Entry& live_entry(Kind kind, const void* handle);

    std::unordered_map<const void*, Entry> entries_;
    // What was released last. A weak pointer keeps the storage, and so its address, from being used again.
    std::deque<std::pair<const void*, std::weak_ptr<void>>> graves_;
    const bool keeps_graves_;
};

}  // namespace anyverbs::abi::rdmacm
