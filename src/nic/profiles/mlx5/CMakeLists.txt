target_sources(anyverbs-nic PRIVATE
    completion_ring.cpp driver.cpp exports.cpp indirect_key.cpp profile.cpp qp_plan.cpp receive_ring.cpp ring_memory.cpp
    uar.cpp umem.cpp work_rings.cpp wqe_reader.cpp wqe_writer.cpp
    devx/channels.cpp devx/command.cpp devx/device_queries.cpp devx/devx_object.cpp devx/firmware.cpp devx/keys.cpp
    devx/numbers.cpp devx/queues.cpp devx/transitions.cpp)
