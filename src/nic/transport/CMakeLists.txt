target_sources(anyverbs-nic PRIVATE
    core.cpp counters.cpp cq_context.cpp diagnosis.cpp doorbells.cpp frame_losses.cpp frame_queue.cpp
    frame_target.cpp multicast.cpp ordered_requester.cpp poller.cpp
    proxy_log.cpp qp_context.cpp qp_posting.cpp queue_table.cpp requester_batch.cpp requester_failures.cpp
    requester_fast_path.cpp requester_gpu.cpp responder.cpp responder_fast_path.cpp shared_topology.cpp srq_context.cpp unlanded.cpp worker.cpp
    workers.cpp)
