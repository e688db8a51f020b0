target_sources(anyverbs-nic PRIVATE
    address_handle.cpp completion_counter.cpp pinned_memory.cpp completion_channel.cpp completion_queue.cpp context.cpp domains.cpp memory_objects.cpp object.cpp profile.cpp
    qp_plan.cpp qp_rules.cpp queue_pair.cpp registry.cpp shared_receive_queue.cpp work_batch.cpp)
