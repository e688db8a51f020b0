// Gives what was sent the time to arrive when the process exits with its sender still open.
#pragma once

#include <cstdint>
#include <memory>

#include "anyverbs/base/types.hpp"

namespace anyverbs::detail {

class Lingerer {
public:
    // Makes progress and never waits. True once all has arrived, or the program has been told that it may not have.
    // `waited` is zero in the first call of each wait.
    virtual bool has_settled(Timeout waited) noexcept = 0;

protected:
    ~Lingerer() = default;
};

enum class ExitStage : std::uint8_t {
    every,  // In a handler of atexit() too, which comes before the device's own.
    last,   // Only when the program's handlers and destructors have run, for one that they could not use afterwards.
};

void linger_at_exit(std::weak_ptr<Lingerer> lingerer, ExitStage stage);

// Returns when all have settled. They take turns, since one may be the peer of another.
void linger_on(std::span<Lingerer* const> lingerers) noexcept;

}  // namespace anyverbs::detail
