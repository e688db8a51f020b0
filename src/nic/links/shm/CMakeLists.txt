target_sources(anyverbs-nic PRIVATE
    cancellable.cpp channel_end.cpp data_ring.cpp inbound.cpp inbound_copies.cpp introductions.cpp node.cpp outbound.cpp
    outbound_fast_path.cpp outbound_recall.cpp peer_process.cpp proxy.cpp route_choice.cpp shared_copy.cpp shm_link.cpp
    shortcut.cpp)
