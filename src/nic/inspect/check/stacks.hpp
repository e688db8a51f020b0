// Where in the program a call came from, cheaply enough to ask at every post.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <set>
#include <vector>

namespace anyverbs::nic::check {

// Return addresses, innermost first, and then zeros. Our own frames are among them.
using Stack = std::array<std::uintptr_t, 32>;

// It allocates nothing, and takes no lock of ours.
Stack unwind() noexcept;

// Needs the control lock. Stacks are kept for good, so a pointer to one is its identity.
class Stacks {
public:
    // These give null beyond 65,536 different stacks.
    [[gnu::noinline]] const Stack* here();
    const Stack* keep(const Stack& stack);

private:
    // Unwinding takes microseconds. But if the stack pointer is the same, and so is each return address in the place
    // where it was, then so is the stack.
    struct Seen {
        std::uintptr_t frame;
        const Stack* stack;
        std::vector<std::pair<const std::uintptr_t*, std::uintptr_t>> returns;

        [[nodiscard]] bool is_current() const noexcept;
    };

    std::set<Stack> kept_;
    std::array<std::vector<Seen>, 256> seen_;
};

}  // namespace anyverbs::nic::check
