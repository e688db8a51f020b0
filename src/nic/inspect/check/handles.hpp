// Which handles the program holds, and has held: finds the destroyed, the foreign and the leaked.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <string_view>
#include <unordered_map>

#include "nic/inspect/check/findings.hpp"

namespace anyverbs::nic {
class Context;
}

namespace anyverbs::nic::check {

class Checker;

class Handles {
public:
    explicit Handles(Checker& checker) noexcept : checker_(checker) {}

    // `handle` is what the program is given. A context is its own.
    void on_created(const void* handle, const Context& context, const char* noun);
    // It could not be made after all.
    void forget(const void* handle) noexcept { notes_.erase(handle); }
    // Takes the storage, whose destructor has run. It stays as it is for a while, since verbs.h reads a handle before
    // it calls us.
    void bury(const void* handle, void* storage) noexcept;
    // Without the control lock. False says nothing.
    [[nodiscard]] bool was_just_accepted(const void* handle) const noexcept {
        return handle != nullptr && accepted_[place_of(handle)].load(std::memory_order_relaxed) == handle;
    }
    // False, with a finding, unless the handle is live. `name` is that of the call's argument.
    bool accepts(const void* handle, std::string_view call, const char* name) noexcept;
    [[nodiscard]] const Stack* creation_of(const void* handle) const noexcept;
    [[nodiscard]] bool is_programs(const void* handle) const noexcept;
    // The program made it before this process was forked.
    [[nodiscard]] bool is_inherited(const void* handle) const noexcept;

    // For a context that is being closed, or with null for the end of the process.
    void report_leaks(const Context* context);
    void after_fork_child() noexcept;

private:
    struct Note {
        const Context* context;
        const char* noun;
        const Stack* created;
        std::uint64_t order;
        bool is_programs;  // Not the parent's, nor one that librdmacm keeps for itself.
        bool is_live = true;
        bool is_inherited = false;
        const Stack* destroyed = nullptr;
    };
    struct FreeStorage {
        void operator()(void* storage) const noexcept { std::free(storage); }
    };

    static std::size_t place_of(const void* handle) noexcept {
        return reinterpret_cast<std::uintptr_t>(handle) * 0x9e3779b97f4a7c15 >> 54;
    }

    Checker& checker_;
    std::array<std::atomic<const void*>, 1024> accepted_{};
    std::unordered_map<const void*, Note> notes_;
    std::deque<std::pair<const void*, std::unique_ptr<void, FreeStorage>>> graves_;
    std::uint64_t made_ = 0;
};

}  // namespace anyverbs::nic::check
