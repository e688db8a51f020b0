target_sources(anyverbs-nic PRIVATE device.cpp queues.cpp work_builders.cpp)
