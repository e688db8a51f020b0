# The connection manager: what Linux does in the kernel for librdmacm.
target_sources(anyverbs-nic PRIVATE
    address.cpp addressing.cpp attributes.cpp connection.cpp event_channel.cpp id.cpp keepalive.cpp local_peer.cpp
    local_ports.cpp local_transport.cpp mad.cpp manager.cpp route.cpp transit.cpp wire_agent.cpp wire_peer.cpp wire_transport.cpp)
