#include "nic/inspect/check/stacks.hpp"

#include <unwind.h>

#include <algorithm>

namespace anyverbs::nic::check {
namespace {

constexpr std::size_t most_stacks = 65536;
constexpr std::size_t most_seen_in_bucket = 32;
constexpr std::size_t words_searched = 512;

struct Walk {
    Stack stack{};
    Stack frame_ends{};  // The stack pointer at each call.
    std::size_t count = 0;
};

[[gnu::always_inline]] inline Walk walk() noexcept {
    Walk result;
    _Unwind_Backtrace(
        [](_Unwind_Context* context, void* argument) {
            Walk& found = *static_cast<Walk*>(argument);
            if (_Unwind_GetIP(context) == 0) return _URC_END_OF_STACK;
            found.stack[found.count] = _Unwind_GetIP(context);
            found.frame_ends[found.count] = _Unwind_GetCFA(context);
            return ++found.count == found.stack.size() ? _URC_END_OF_STACK : _URC_NO_REASON;
        },
        &result);
    return result;
}

// On x86-64 it is the last word of the callee's frame. Null if it is not in that frame at all.
[[gnu::no_sanitize("address", "thread")]] const std::uintptr_t* place_of(std::uintptr_t address, std::uintptr_t start,
                                                                         std::uintptr_t end) noexcept {
    const auto* word = reinterpret_cast<const std::uintptr_t*>(end);
    for (std::size_t i = 0; i<words_searched&& reinterpret_cast<std::uintptr_t>(word)> start; ++i) {
        if (*--word == address) return word;
    }
    return nullptr;
}

}  // namespace

Stack unwind() noexcept { return walk().stack; }

// Innermost first: each match shows that the next frame exists.
[[gnu::no_sanitize("address", "thread")]] bool Stacks::Seen::is_current() const noexcept {
    for (const auto& [place, address] : returns) {
        if (*place != address) return false;
    }
    return true;
}

const Stack* Stacks::here() {
    const auto frame = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
    std::vector<Seen>& bucket = seen_[frame / 16 % seen_.size()];
    for (const Seen& seen : bucket) {
        if (seen.frame == frame && seen.is_current()) return seen.stack;
    }
    const Walk found = walk();
    Seen seen{frame, keep(found.stack), {}};
    // The first address is in this function.
    for (std::size_t i = 1; i < found.count; ++i) {
        const std::uintptr_t* place = place_of(found.stack[i], found.frame_ends[i - 1], found.frame_ends[i]);
        if (place == nullptr) return seen.stack;
        seen.returns.emplace_back(place, found.stack[i]);
    }
    if (bucket.size() == most_seen_in_bucket) bucket.pop_back();
    return bucket.insert(bucket.begin(), std::move(seen))->stack;
}

const Stack* Stacks::keep(const Stack& stack) {
    if (kept_.size() == most_stacks && !kept_.contains(stack)) return nullptr;
    return &*kept_.insert(stack).first;
}

}  // namespace anyverbs::nic::check
