// ConnectX's rules for making a queue pair, and the sizes that it rounds queues up to.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstdint>
#include <optional>

#include "nic/objects/qp_plan.hpp"
#include "nic/transport/frame_queue.hpp"

namespace anyverbs::nic::mlx5 {

inline constexpr mlx5dv_dci_streams_caps stream_limits{.max_log_num_concurent = 8, .max_log_num_errored = 4};

inline constexpr std::uint64_t key_operations =
    MLX5DV_QP_EX_WITH_MR_INTERLEAVED | MLX5DV_QP_EX_WITH_MR_LIST | MLX5DV_QP_EX_WITH_MKEY_CONFIGURE;

QueuePairPlan plan_queue_pair(const Device& device, const ibv_qp_init_attr_ex& wanted,
                              const mlx5dv_qp_init_attr& extras);

inline constexpr mlx5dv_striding_rq_caps stride_limits{6, 13, 9, 16, 1U << IBV_QPT_RAW_PACKET};

// Nothing unless the work queue is to be a multi-packet one.
std::optional<Strides> plan_strides(const mlx5dv_wq_init_attr& extras);

}  // namespace anyverbs::nic::mlx5
