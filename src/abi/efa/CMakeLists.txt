target_sources(anyverbs-nic PRIVATE efadv.cpp rings.cpp)
