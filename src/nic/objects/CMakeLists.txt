target_sources(anyverbs-nic PRIVATE
    address_handle.cpp allocated_memory.cpp completion_channel.cpp completion_counter.cpp completion_queue.cpp
    context.cpp domains.cpp flow.cpp memory_region.cpp memory_window.cpp object.cpp pinned_memory.cpp profile.cpp
    qp_plan.cpp qp_rules.cpp queue_pair.cpp registry.cpp shared_receive_queue.cpp work_batch.cpp work_queue.cpp)
