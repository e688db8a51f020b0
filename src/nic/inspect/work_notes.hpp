// What inspection remembers of each work request.
#pragma once

#include <cstdint>
#include <new>
#include <unordered_map>
#include <vector>

#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {

class WorkNotes {
public:
    struct Note {
        std::uint32_t position = 0;
        bool tried = false;        // Fault rules have had their say on this try.
        bool lost = false;         // This try will not arrive.
        std::uint64_t due_ns = 0;  // It must not start before.
    };

    // A blank one for work that has none yet. If there is no memory, what is noted is soon forgotten.
    Note& of(const QpContext& owner, std::uint32_t position) noexcept {
        try {
            std::vector<Note>& notes = notes_[&owner];
            // Work that completes in any order can be overtaken by more than a queue's length.
            const std::size_t count =
                std::size_t{owner.send_queue().capacity()} * (owner.requester().keeps_order() ? 1 : 4);
            if (notes.size() < count) notes.assign(count, {});
            Note& note = notes[position % count];
            return note.position == position ? note : note = {position};
        } catch (const std::bad_alloc&) {
            return spare_ = {};
        }
    }

    void forget(const QpContext& owner) noexcept { notes_.erase(&owner); }
    void end_delays() noexcept {
        for (auto& [owner, notes] : notes_) {
            for (Note& note : notes) note.due_ns = 0;
        }
    }
    [[nodiscard]] bool empty() const noexcept { return notes_.empty(); }

private:
    std::unordered_map<const QpContext*, std::vector<Note>> notes_;
    Note spare_;
};

}  // namespace anyverbs::nic
