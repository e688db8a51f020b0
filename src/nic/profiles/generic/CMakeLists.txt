target_sources(anyverbs-nic PRIVATE
    profile.cpp)
