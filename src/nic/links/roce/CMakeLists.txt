target_sources(anyverbs-nic PRIVATE
    datagram_route.cpp icrc.cpp knocker.cpp neighbour.cpp outbox.cpp packet.cpp roce_link.cpp rx_connection.cpp
    sending_socket.cpp shared_port.cpp steering.cpp tx_connection.cpp udp_medium.cpp)
