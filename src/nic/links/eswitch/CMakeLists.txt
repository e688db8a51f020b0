target_sources(anyverbs-nic PRIVATE
    egress.cpp frame_ring.cpp ingress.cpp own_rules.cpp peers.cpp switch.cpp)
