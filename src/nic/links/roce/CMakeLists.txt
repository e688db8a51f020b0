target_sources(anyverbs-nic PRIVATE
    cable.cpp datagram_route.cpp icrc.cpp knocker.cpp neighbour.cpp outbox.cpp packet.cpp roce_link.cpp
    rx_connection.cpp sending_socket.cpp shared_port.cpp steering.cpp switch_medium.cpp tx_connection.cpp udp_medium.cpp)
