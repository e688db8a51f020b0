# The entry points of librdmacm, and what it does in user space.
target_sources(anyverbs-nic PRIVATE
    address_info.cpp addressing.cpp connections.cpp events.cpp handle.cpp ids.cpp ledger.cpp library.cpp queues.cpp)
