target_sources(anyverbs-nic PRIVATE
    completion_ring.cpp profile.cpp qp_plan.cpp send_entry.cpp unordered_requester.cpp work_rings.cpp)
