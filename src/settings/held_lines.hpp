// The newest explanations that the processes of a run are holding back, for its supervisor to show if they cannot.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace anyverbs::settings {

// It lies in shared memory, and has no lock: a process may be killed at any moment.
class HeldLines {
public:
    // Replaces the line with that ticket, if it is still there, or else the oldest. Gives its ticket, which is not
    // zero.
    std::uint64_t put(std::uint64_t ticket, pid_t pid, std::string_view text) noexcept {
        if (ticket == 0 || slot_of(ticket).ticket != ticket) ticket = ++newest_;
        Slot& slot = slot_of(ticket);
        slot.pid = pid;
        slot.text[text.copy(slot.text.data(), slot.text.size() - 1)] = '\0';
        slot.ticket = ticket;
        return ticket;
    }
    void withdraw(std::uint64_t ticket) noexcept { slot_of(ticket).ticket.compare_exchange_strong(ticket, 0); }

    // Oldest first.
    template <class Action>
    void for_each(Action action) const {
        const std::uint64_t newest = newest_;
        for (std::size_t i = 1; i <= slots_.size(); ++i) {
            const Slot& slot = slots_[(newest + i) % slots_.size()];
            if (slot.ticket != 0)
                action(slot.pid, std::string_view(slot.text.data(), strnlen(slot.text.data(), slot.text.size())));
        }
    }

private:
    struct Slot {
        std::atomic<std::uint64_t> ticket{0};
        pid_t pid = 0;
        std::array<char, 640> text{};
    };

    Slot& slot_of(std::uint64_t ticket) noexcept { return slots_[ticket % slots_.size()]; }

    std::atomic<std::uint64_t> newest_{0};
    std::array<Slot, 8> slots_{};
};

}  // namespace anyverbs::settings
