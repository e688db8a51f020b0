#include "nic/objects/completion_counter.hpp"

#include <cerrno>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {

CompletionCounter::CompletionCounter(Context& context, const Place& successes, const Place& errors)
    : Object(context, ObjectKind::completion_counter) {
    const auto place = [this](Count& count, const Place& source) {
        if (!source) return;
        const PinnedMemory& memory = count.programs.emplace(core(), *source, true);
        if (memory.address() % sizeof count.own != 0)
            refuse(EINVAL, "a count at {:#x} is not aligned to 8 bytes", memory.address());
        memory.require_mapping("a count");
    };
    place(counts_[0], errors);
    place(counts_[1], successes);
    handle.context = context.verbs();
}

template <class Change>
void CompletionCounter::change(bool succeeded, Change change) noexcept {
    auto& [own, programs] = counts_[succeeded ? 1 : 0];
    if (!programs) return change(std::atomic_ref(own));
    programs->change(0, sizeof own,
                     [&](std::byte* bytes) { change(std::atomic_ref(*reinterpret_cast<std::uint64_t*>(bytes))); });
}

// Pairs with the barrier of a program that reads its data after the count.
void CompletionCounter::add(bool succeeded, std::uint64_t amount) noexcept {
    change(succeeded, [=](auto count) { count.fetch_add(amount, std::memory_order_release); });
}

void CompletionCounter::set(bool succeeded, std::uint64_t value) noexcept {
    change(succeeded, [=](auto count) { count = value; });
}

std::uint64_t CompletionCounter::read(bool succeeded) noexcept {
    auto& [own, programs] = counts_[succeeded ? 1 : 0];
    return std::atomic_ref(programs ? *reinterpret_cast<std::uint64_t*>(programs->at(0, sizeof own)) : own);
}

void CompletionCounter::attach() {
    try {
        for (Count& count : counts_) {
            if (count.programs) count.programs->pin(registry());
        }
    } catch (const std::exception&) {
        detach();
        throw;
    }
    set(false, 0);
    set(true, 0);
    set_handle(handle.handle, core().next_serial());
}

void CompletionCounter::detach() noexcept {
    for (Count& count : counts_) {
        if (count.programs) count.programs->unpin(registry());
    }
}

}  // namespace anyverbs::nic
