target_sources(anyverbs-nic PRIVATE
    address.cpp causes.cpp device.cpp work.cpp)
