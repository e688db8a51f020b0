// A completion counter: how many requests have succeeded, and how many have failed.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "nic/objects/context.hpp"
#include "nic/objects/pinned_memory.hpp"
#include "nic/transport/tally.hpp"

namespace anyverbs::nic {

// struct ibv_comp_cntr, which only newer headers have.
struct CounterHandle {
    ibv_context* context;
    std::uint32_t handle;
};

class CompletionCounter final : public Exposed<CounterHandle, CompletionCounter>, public Object, public Tally {
public:
    using Place = std::optional<PinnedMemory::Source>;

    // Each count lies in that memory of the program's, if there is some.
    CompletionCounter(Context& context, const Place& successes, const Place& errors);

    void add(bool succeeded, std::uint64_t amount) noexcept override;
    // These two need the control lock, which keeps the program's memory in its place.
    void set(bool succeeded, std::uint64_t value) noexcept;
    [[nodiscard]] std::uint64_t read(bool succeeded) noexcept;

private:
    struct Count {
        std::uint64_t own = 0;
        std::optional<PinnedMemory> programs;
    };

    template <class Change>
    void change(bool succeeded, Change change) noexcept;
    void attach() override;
    void detach() noexcept override;

    std::array<Count, 2> counts_;  // Errors first.
};

}  // namespace anyverbs::nic
