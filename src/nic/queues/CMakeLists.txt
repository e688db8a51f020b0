target_sources(anyverbs-nic PRIVATE
    completion_buffer.cpp queue_memory.cpp receive_queue.cpp send_queue.cpp)
