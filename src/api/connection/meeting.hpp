// How the two ends of a connection find each other and join their rails: through the connection manager, or on EFA,
// which has none, through TCP. Afterwards it only tells that the peer has left.
#pragma once

#include <memory>
#include <string_view>

#include "api/connection/rails.hpp"

namespace anyverbs::detail {

class Meeting {
public:
    virtual ~Meeting() = default;

    // Once, first. Throws only for what is wrong on this side.
    virtual void begin(Rails& rails) = 0;
    // Takes what has come, and does the next steps. Throws if they fail, or the only device has been removed.
    // True once both ends have joined their rails. A passive side that has joined by hand cannot tell.
    virtual bool advance(Rails& rails) = 0;
    // Whether the peer's end has been closed, or its process has ended.
    [[nodiscard]] bool has_peer_left() const { return has_peer_left_; }
    // Whether that proves the end. Otherwise only a device that carries no rail may have gone.
    [[nodiscard]] virtual bool is_sure() const = 0;
    virtual void leave() noexcept = 0;

    [[nodiscard]] virtual bool is_passive() const = 0;
    [[nodiscard]] virtual rdma_cm_id* raw() = 0;
    [[nodiscard]] virtual SocketAddress local_address() const = 0;
    [[nodiscard]] virtual SocketAddress peer_address() const = 0;

protected:
    bool has_peer_left_ = false;
};

// Where passive sides come from. Any threads may use it at once.
class Door {
public:
    virtual ~Door() = default;

    // Null if no request of a Connection waits.
    virtual std::unique_ptr<Meeting> next() = 0;
    [[nodiscard]] virtual int descriptor() const = 0;
    [[nodiscard]] virtual rdma_cm_id* raw() = 0;
    [[nodiscard]] virtual SocketAddress address() const = 0;
};

// The devices that the options ask for.
struct Devices {
    // Throws if the options are wrong.
    explicit Devices(const ConnectionOptions& options);

    std::shared_ptr<DomainNode> domain;  // Null if the connection manager is to choose.
    bool are_efa = false;
};

std::unique_ptr<Door> open_cm_door(std::string_view host, std::uint16_t port, const Devices& devices);
std::unique_ptr<Meeting> start_cm_meeting(std::string_view host, std::uint16_t port, const Devices& devices);
std::unique_ptr<Door> open_socket_door(std::string_view host, std::uint16_t port, const Devices& devices);
std::unique_ptr<Meeting> start_socket_meeting(std::string_view host, std::uint16_t port, const Devices& devices);

}  // namespace anyverbs::detail
