target_sources(anyverbs-nic PRIVATE
    doorbell_watch.cpp guest/descriptor_calls.cpp guest/guest.cpp guest/memory_calls.cpp interface_watch.cpp nic.cpp
    nic_thread.cpp)
