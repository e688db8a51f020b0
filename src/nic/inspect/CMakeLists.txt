target_sources(anyverbs-nic PRIVATE counters.cpp explain.cpp inspector.cpp)
include(show.cmake)
