// Meeting through TCP, for EFA. The active side sends its hello, and the passive side answers when it accepts.
#include <netinet/in.h>
#include <sys/socket.h>

#include <list>
#include <mutex>

#include "api/cm/nodes.hpp"
#include "api/connection/meeting.hpp"
#include "settings/hosts.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::detail {
namespace {

constexpr std::size_t most_callers = 128;  // That have not sent their whole hello.

sockaddr_in& as_ipv4(sockaddr_storage& address) { return reinterpret_cast<sockaddr_in&>(address); }

std::optional<std::uint8_t> simulated_host() {
    const char* name = verbs().is_software() ? std::getenv("ANYVERBS_HOST") : nullptr;
    return name != nullptr ? settings::host_named(settings::folded(name)) : std::nullopt;
}

// All simulated hosts share the kernel's ports, so "this machine" must become the address of one.
sockaddr_storage address_for(const char* call, std::string_view host, std::uint16_t port, bool passive) {
    sockaddr_storage address = look_up(call, host, port, passive);
    const std::string numeric = describe(address).host;
    const bool is_wildcard = numeric == "0.0.0.0" || numeric == "::";
    const std::optional<std::uint8_t> own = simulated_host();
    // Without --net, nothing beyond this machine can reach the software NIC.
    const bool is_confined = is_wildcard && verbs().is_software() && std::getenv("ANYVERBS_NET") == nullptr;
    if (is_confined || (own && numeric == "127.0.0.1")) {
        address = {};
        as_ipv4(address) = {AF_INET, htons(port), {htonl(own ? settings::address_of({*own, 0}) : INADDR_LOOPBACK)}};
    }
    return address;
}

Descriptor open_socket(const sockaddr_storage& address) {
    return {"socket", socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
}

sockaddr_storage own_address_of(const Descriptor& socket) {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    getsockname(socket.get(), generic(address), &size);
    return address;
}

// A socket, and as much of the peer's hello as has come.
struct Line {
    // Zero, or the errno that has ended it.
    int read() {
        for (std::byte surplus{};;) {
            const std::span room = is_whole() ? std::span(&surplus, 1) : std::span<std::byte>(hello).subspan(length);
            const ssize_t count = recv(socket.get(), room.data(), room.size(), 0);
            if (count < 0) return errno == EAGAIN || errno == EINTR ? 0 : errno;
            if (count == 0) return ECONNRESET;
            if (is_whole()) return EPROTO;
            length += count;
            if (length > protocol::greeting.size() && !protocol::is_greeting(hello)) return EPROTO;
        }
    }
    [[nodiscard]] bool is_whole() const { return length == hello.size(); }

    Descriptor socket;
    sockaddr_storage peer{};
    Rails::Hello hello{};
    std::size_t length = 0;
};

class SocketMeeting final : public Meeting {
public:
    SocketMeeting(Line line, const Devices& devices)
        : line_(std::move(line)), domain_(devices.domain), passive_(line_.is_whole()) {
        blank_.verbs = domain_->device->raw;
    }

    void begin(Rails& rails) override {
        rails.use(owner_of<ProtectionDomain>(domain_));
        hello_ = rails.make(1);
        // By edge, since a socket is always writable, and stays readable once it has ended.
        add_source(rails.poller(), line_.socket.get(), nullptr, EPOLLIN | EPOLLOUT | EPOLLET);
        try {
            if (passive_) rails.join(line_.hello);
        } catch (const Error&) {  // Our hello lets the caller tell why.
            send_hello();
            has_peer_left_ = true;
        }
    }

    bool advance(Rails& rails) override {
        if (!has_peer_left_) {
            int error = send_hello();
            if (error == 0) error = line_.read();
            if (!rails.are_joined() && line_.is_whole() && !passive_) rails.join(line_.hello);
            if (error != 0 && !rails.are_joined() && !passive_) refuse(error);
            has_peer_left_ = error != 0;
        }
        is_joined_ = rails.are_joined();
        return is_joined_ && !passive_;
    }
    [[nodiscard]] bool is_sure() const override { return !is_joined_; }
    void leave() noexcept override {
        has_peer_left_ = true;
        shutdown(line_.socket.get(), SHUT_RDWR);
    }

    [[nodiscard]] bool is_passive() const override { return passive_; }
    [[nodiscard]] rdma_cm_id* raw() override { return &blank_; }
    [[nodiscard]] SocketAddress local_address() const override { return describe(own_address_of(line_.socket)); }
    [[nodiscard]] SocketAddress peer_address() const override { return describe(line_.peer); }

private:
    int send_hello() {
        if (sent_ == hello_.size()) return 0;
        const ssize_t count = send(line_.socket.get(), hello_.data() + sent_, hello_.size() - sent_, MSG_NOSIGNAL);
        if (count < 0) return errno == EAGAIN || errno == EINTR ? 0 : errno;
        sent_ += count;
        return 0;
    }

    [[noreturn]] void refuse(int error) const {
        const std::string goal = "connect to " + to_string(peer_address());
        if (error == EPROTO) throw Error(goal, EPROTO, "it is not a Listener of this version of anyverbs");
        if (error == ECONNREFUSED)
            throw Error(goal, error, "nobody listens there with an EFA device. On EFA that is a TCP port");
        if (error == ECONNRESET || error == EPIPE)
            throw Error(goal, ECONNREFUSED, "the peer rejected the request, or closed its listener");
        throw Error(goal, error, "on EFA the two ends meet over TCP, which must reach that address and port");
    }

    Line line_;
    std::shared_ptr<DomainNode> domain_;
    bool passive_;
    bool is_joined_ = false;
    Rails::Hello hello_{};
    std::size_t sent_ = 0;
    rdma_cm_id blank_{};
};

class SocketDoor final : public Door {
public:
    SocketDoor(std::string_view host, std::uint16_t port, Devices devices) : devices_(std::move(devices)) {
        blank_.verbs = devices_.domain->device->raw;
        sockaddr_storage address = address_for("listen", host, port, true);
        listen_at(address);
        address_ = describe(address);
        const std::optional<std::uint8_t> own = simulated_host();
        const bool is_everywhere = own && describe(look_up("listen", host, port, true)).host == "0.0.0.0";
        for (std::uint8_t rail = 1; is_everywhere && rail < anyverbs::devices().size(); ++rail) {
            as_ipv4(address).sin_addr.s_addr = htonl(settings::address_of({*own, rail}));
            listen_at(address);
        }
    }

    ~SocketDoor() override {
        if (mutex_.is_torn()) abandon(callers_);
    }

    std::unique_ptr<Meeting> next() override {
        const std::lock_guard guard(mutex_);
        for (const Descriptor& listener : listeners_) {
            while (take_caller(listener)) {
                if (auto meeting = hear(std::prev(callers_.end()))) return meeting;
            }
        }
        for (auto caller = callers_.begin(); caller != callers_.end();) {
            if (auto meeting = hear(caller++)) return meeting;
        }
        return nullptr;
    }
    [[nodiscard]] int descriptor() const override { return poller_.get(); }
    [[nodiscard]] rdma_cm_id* raw() override { return &blank_; }
    [[nodiscard]] SocketAddress address() const override { return address_; }

private:
    using Callers = std::list<Line>;

    // It sets the port, if that is 0.
    void listen_at(sockaddr_storage& address) {
        const Descriptor& listener = listeners_.emplace_back(open_socket(address));
        const int on = 1;
        setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        if (bind(listener.get(), generic(address), sizeof address) != 0 || ::listen(listener.get(), SOMAXCONN) != 0) {
            const int error = errno;
            fail("listen", error, "on EFA it needs the TCP port {}, which is taken or not allowed",
                 to_string(describe(address)));
        }
        address = own_address_of(listener);
        add_source(poller_, listener.get());
    }

    bool take_caller(const Descriptor& listener) {
        Line line;
        socklen_t size = sizeof line.peer;
        const int made = accept4(listener.get(), generic(line.peer), &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (made < 0 && errno != EMFILE && errno != ENFILE && errno != ENOMEM) return false;
        line.socket = {"accept", made};
        if (callers_.size() == most_callers) take_out(callers_.begin());
        add_source(poller_, made);
        callers_.push_back(std::move(line));
        return true;
    }

    // A caller that is no Connection, or has given up, is dropped.
    std::unique_ptr<Meeting> hear(Callers::iterator caller) {
        const int error = caller->read();
        if (error == 0 && !caller->is_whole()) return nullptr;
        Line line = take_out(caller);
        return error == 0 ? std::make_unique<SocketMeeting>(std::move(line), devices_) : nullptr;
    }

    Line take_out(Callers::iterator caller) {
        epoll_ctl(poller_.get(), EPOLL_CTL_DEL, caller->socket.get(), nullptr);
        Line line = std::move(*caller);
        callers_.erase(caller);
        return line;
    }

    Devices devices_;
    Descriptor poller_ = make_poller({});
    std::vector<Descriptor> listeners_;
    SocketAddress address_;
    Mutex mutex_;
    Callers callers_;
    rdma_cm_id blank_{};
};

}  // namespace

std::unique_ptr<Door> open_socket_door(std::string_view host, std::uint16_t port, const Devices& devices) {
    return std::make_unique<SocketDoor>(host, port, devices);
}

std::unique_ptr<Meeting> start_socket_meeting(std::string_view host, std::uint16_t port, const Devices& devices) {
    Line line{.peer = address_for("connect", host, port, false)};
    line.socket = open_socket(line.peer);
    if (::connect(line.socket.get(), generic(line.peer), sizeof line.peer) != 0 && errno != EINPROGRESS) {
        const int error = errno;
        fail("connect", error, "on EFA the two ends meet over TCP, which does not reach {}",
             to_string(describe(line.peer)));
    }
    return std::make_unique<SocketMeeting>(std::move(line), devices);
}

}  // namespace anyverbs::detail
