target_sources(anyverbs-nic PRIVATE
    checked.cpp completion.cpp core_entries.cpp counters.cpp device.cpp ethernet.cpp memory.cpp names.cpp query.cpp
    queues.cpp work_builders.cpp)
