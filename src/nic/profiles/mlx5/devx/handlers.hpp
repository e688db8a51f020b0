// What carries out each command. The lengths of its input and output have been checked, and the output is zeros.
#pragma once

#include <cstdint>

#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/mlx5/devx/command.hpp"
#include "nic/profiles/mlx5/devx/devx_object.hpp"

namespace anyverbs::nic::mlx5::devx {

// What the capabilities promise, as logarithms.
inline constexpr std::uint32_t log_longest_ring = 15;
inline constexpr std::uint32_t log_longest_cq = 22;
inline constexpr std::uint32_t log_longest_receive = 9;
inline constexpr std::uint32_t log_deepest_reads = 4;
inline constexpr std::uint32_t log_longest_message = 30;
inline constexpr std::uint32_t log_most_key_entries = 16;

// Event queues are numbered from here, one for each completion vector.
inline constexpr std::uint32_t first_event_queue = 7;

void query_capabilities(const Device& device, Input input, Output output);
void query_port(const Device& device, Input input, Output output);
void query_roce_address(const Device& device, Input input, Output output);

Made create_completion_queue(Context& context, Input input);
Made create_shared_queue(Context& context, Input input);
Made create_queue_pair(Context& context, Input input);
Made create_dc_target(Context& context, Input input);
Made create_key(Context& context, Input input);

void change_state(QueuePair& queue_pair, Input input);
// It leaves alone the fields that only DevX can set.
void query_queue_pair(QueuePair& queue_pair, Output output);

// These two give access flags.
inline std::uint32_t right_in(Input context, const Field& enable, std::uint32_t right) noexcept {
    return context.has(enable) ? right : 0;
}
std::uint32_t atomic_rights(Input context, const Field& enable, const Field& mode);

}  // namespace anyverbs::nic::mlx5::devx
