// Two processes with a connection between them. TEST_RAILS may name its devices, joined by commas.
#pragma once

#include <cstdlib>
#include <sstream>

#include "api/helpers.hpp"

namespace anyverbs::test {

using Play = std::function<void(Connection&, Channel&)>;

inline ConnectionOptions on_rails(ConnectionOptions options = {}) {
    const char* names = std::getenv("TEST_RAILS");  // NOLINT(concurrency-mt-unsafe)
    std::istringstream list(names != nullptr ? names : "");
    for (std::string name; std::getline(list, name, ',');) options.devices.push_back(name);
    return options;
}

inline Connection accepted(Channel& peer, const ConnectionOptions& options = {}) {
    Listener listener = listen("", 0, on_rails(options));
    peer.tell(listener.local_address().port);
    return listener.accept(patience());
}

inline void connected(const Play& server, const Play& client, const ConnectionOptions& options = {}) {
    in_two_processes(
        [&](Channel& peer) {
            Connection connection = accepted(peer, options);
            server(connection, peer);
        },
        [&](Channel& peer) {
            Connection connection = connect("", peer.hear<std::uint16_t>(), patience(), on_rails(options));
            client(connection, peer);
        });
}

inline bool has_atomics(const Connection& connection) {
    return connection.domain().device().attributes().orig_attr.atomic_cap != IBV_ATOMIC_NONE;
}

// With all the rights that the device has.
inline MemoryRegion open_memory(const Connection& connection, std::size_t size) {
    return MemoryRegion::allocate(connection.domain(), size,
                                  has_atomics(connection) ? everything : Access::remote_read | Access::remote_write);
}

}  // namespace anyverbs::test
