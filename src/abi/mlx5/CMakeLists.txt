target_sources(anyverbs-nic PRIVATE device.cpp devx.cpp queues.cpp work_builders.cpp)
