target_sources(anyverbs-nic PRIVATE
    address_space.cpp cuda_driver.cpp foreign_memory.cpp gpu_copier.cpp indirect_layout.cpp key_table.cpp
    locked_memory.cpp pages.cpp pins.cpp shareable.cpp)
