// The NIC lives in the program's process, where a card would not. These answer the system calls by which the program,
// knowing nothing of that, would take away registered pages or the NIC's descriptors.
#pragma once

#include <optional>

#include "nic/base/libc_hooks.hpp"

namespace anyverbs::nic {

class Registry;

namespace guest {

// Once, when the NIC has been made.
void move_in() noexcept;

// Handlers of a LibcHook.
std::optional<long> on_memory_call(const SystemCall& call) noexcept;
std::optional<long> on_close(const SystemCall& call) noexcept;
std::optional<long> on_close_range(const SystemCall& call) noexcept;
std::optional<long> on_duplicate(const SystemCall& call) noexcept;

// With all workers. Carries out any munmap that could not have it.
void finish_unmappings(Registry& registry) noexcept;

}  // namespace guest
}  // namespace anyverbs::nic
