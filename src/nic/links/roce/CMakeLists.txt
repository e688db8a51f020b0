target_sources(anyverbs-nic PRIVATE
    datagram_route.cpp flow.cpp icrc.cpp inlet.cpp knocker.cpp outbox.cpp packet.cpp roce_link.cpp sending_socket.cpp
    shared_port.cpp steering.cpp udp_medium.cpp)
