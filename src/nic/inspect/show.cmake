target_sources(anyverbs-nic PRIVATE capture.cpp status.cpp)
