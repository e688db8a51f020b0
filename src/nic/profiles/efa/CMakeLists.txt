target_sources(anyverbs-nic PRIVATE
    profile.cpp qp_plan.cpp unordered_requester.cpp)
