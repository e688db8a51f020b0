// Takes DevX commands, as the kernel and the firmware do. These take the locks that they need. If the firmware would
// have been the one to refuse, its status and a syndrome are in the output.
#pragma once

#include <cstddef>
#include <span>

#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/mlx5/devx/devx_object.hpp"

namespace anyverbs::nic::mlx5::devx {

// The program's buffers, which may be the same.
struct Command {
    std::span<const std::byte> input;
    std::span<std::byte> output;
};

// The calls that take commands. Each opcode belongs to one.
enum class Door : std::uint8_t { general, create, modify, query };

void ask_device(const Context& context, Command command);
DevxObject& create(Context& context, Command command);
// These two take Door::modify or Door::query.
void apply(Door door, const DevxObject& object, Command command);
void apply(Door door, QueuePair& made_by_verbs, Command command);

}  // namespace anyverbs::nic::mlx5::devx
