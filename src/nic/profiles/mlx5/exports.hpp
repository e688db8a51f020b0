// Gives out the rings of queues, as mlx5dv_init_obj does. These take the locks that they need.
#pragma once

#include <infiniband/mlx5dv.h>

#include "nic/objects/address_handle.hpp"
#include "nic/objects/completion_queue.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic::mlx5 {

void export_to(QueuePair& queue_pair, mlx5dv_qp& description);
void export_to(CompletionQueue& queue, mlx5dv_cq& description);
void export_to(SharedReceiveQueue& queue, mlx5dv_srq& description);
void export_to(WorkQueue& queue, mlx5dv_rwq& description);
void export_to(AddressHandle& address, mlx5dv_ah& description);

}  // namespace anyverbs::nic::mlx5
