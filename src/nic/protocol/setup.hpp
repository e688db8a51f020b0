// Who has chosen a queue pair's attributes, and so where its user must change one.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace anyverbs::nic {

enum class Setup : std::uint8_t { by_hand, as_client, as_server };

constexpr Setup of_peer(Setup setup) noexcept {
    if (setup == Setup::by_hand) return setup;
    return setup == Setup::as_client ? Setup::as_server : Setup::as_client;
}

// What the user knows one attribute as, for each Setup. The connection manager takes most from the other side.
struct Knob {
    std::array<const char*, 3> names;
    [[nodiscard]] constexpr const char* in(Setup setup) const noexcept {
        return names[static_cast<std::size_t>(setup)];
    }
};

inline constexpr Knob rnr_retry_knob{{"rnr_retry", "the rnr_retry_count of the server's rdma_accept",
                                      "the rnr_retry_count of the client's rdma_connect"}};
inline constexpr Knob patience_knob{{"timeout and retry_cnt",
                                     "RDMA_OPTION_ID_ACK_TIMEOUT and the retry_count of the client's rdma_connect",
                                     "RDMA_OPTION_ID_ACK_TIMEOUT and the retry_count of the client's rdma_connect"}};
inline constexpr Knob read_depth_knob{
    {"max_rd_atomic",
     "the initiator_depth of the client's rdma_connect, and the responder_resources of the server's rdma_accept,",
     "the initiator_depth of the server's rdma_accept"}};
inline constexpr Knob responder_depth_knob{
    {"its max_dest_rd_atomic",
     "the responder_resources of the client's rdma_connect, and the initiator_depth of the server's rdma_accept,",
     "the responder_resources of the server's rdma_accept"}};

}  // namespace anyverbs::nic
