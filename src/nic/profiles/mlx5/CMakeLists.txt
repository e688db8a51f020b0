target_sources(anyverbs-nic PRIVATE
    completion_ring.cpp driver.cpp exports.cpp indirect_key.cpp profile.cpp qp_plan.cpp receive_ring.cpp ring_memory.cpp
    work_rings.cpp wqe_reader.cpp wqe_writer.cpp)
