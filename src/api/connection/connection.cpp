#include "anyverbs/connection.hpp"

#include <algorithm>

#include "api/connection/monitor.hpp"

namespace anyverbs {

using namespace detail;

namespace {

using Turn = Monitor::Turn;

struct ListenerNode : ParentsNode {
    static constexpr const char* name = "Listener";

    std::unique_ptr<Door> door;
    ConnectionOptions options;
};

Connection open_connection(std::unique_ptr<Meeting> meeting, const ConnectionOptions& options) {
    rdma_cm_id* raw = meeting->raw();
    const auto monitor = make_guarded<Monitor>(std::move(meeting), options);
    linger_at_exit(monitor, ExitStage::every);
    Connection connection;
    Inside::set(connection, raw, monitor);
    return connection;
}

std::optional<Bytes> next_message(Turn& session, Timeout timeout) {
    std::optional<Bytes> message;
    session.wait(timeout, false, [&] { return (message = session->peek()).has_value(); });
    return message;
}

template <class Value>
Value receive_parsed(const Connection& connection, const char* call, Timeout timeout) {
    Turn session(node_of<Monitor>(connection));
    Value value = Value::parse(or_timeout(call, next_message(session, timeout)));
    session->pop();
    return value;
}

}  // namespace

bool Connection::try_send(Bytes message, Timeout timeout) {
    Turn session(node_of<Monitor>(*this));
    if (!session.wait(timeout, true, [&] { return session->can_send(message.size()); })) return false;
    session->send(message);
    return true;
}

std::vector<std::byte> Connection::receive(Timeout timeout) {
    return or_timeout("Connection::receive", try_receive(timeout));
}

std::optional<std::vector<std::byte>> Connection::try_receive(Timeout timeout) {
    Turn session(node_of<Monitor>(*this));
    const auto message = next_message(session, timeout);
    if (!message) return std::nullopt;
    std::vector copy(message->begin(), message->end());
    session->pop();
    return copy;
}

std::size_t Connection::receive_into(MutableBytes buffer, Timeout timeout) {
    constexpr const char* call = "Connection::receive_into";
    Turn session(node_of<Monitor>(*this));
    const Bytes message = or_timeout(call, next_message(session, timeout));
    if (message.size() > buffer.size()) {
        fail(call, EMSGSIZE, "the message has {} bytes, and the buffer only {}. It can still be received",
             message.size(), buffer.size());
    }
    copy_bytes(message, buffer.data());
    session->pop();
    return message.size();
}

std::optional<std::size_t> Connection::try_peek(Timeout timeout) {
    Turn session(node_of<Monitor>(*this));
    const auto message = next_message(session, timeout);
    return message ? std::optional(message->size()) : std::nullopt;
}

RemoteBuffer Connection::receive_remote(Timeout timeout) {
    return receive_parsed<RemoteBuffer>(*this, "Connection::receive_remote", timeout);
}

RemoteTensors Connection::receive_remote_tensors(Timeout timeout) {
    return receive_parsed<RemoteTensors>(*this, "Connection::receive_remote_tensors", timeout);
}

ProtectionDomain Connection::domain() const {
    return owner_of<ProtectionDomain>(share<DomainNode>(Turn(node_of<Monitor>(*this))->domain()));
}

std::vector<std::string> Connection::devices() const { return Turn(node_of<Monitor>(*this))->devices(); }

std::uint64_t Connection::fetch_add(const RemoteBuffer& word, std::uint64_t addend, Timeout timeout) {
    const auto make = [](const Slice& old, const RemoteBuffer& target, std::uint64_t value, std::uint64_t) {
        return Work::fetch_add(old, target, value);
    };
    return node_of<Monitor>(*this).atomic(make, word, addend, 0, timeout);
}

std::uint64_t Connection::compare_swap(const RemoteBuffer& word, std::uint64_t expected, std::uint64_t desired,
                                       Timeout timeout) {
    return node_of<Monitor>(*this).atomic(Work::compare_swap, word, expected, desired, timeout);
}

Ticket Connection::start(const Work& work) { return Turn(node_of<Monitor>(*this))->start(work); }

Ticket Connection::start_write(Batch batch) {
    return Turn(node_of<Monitor>(*this))->start(Job::Kind::write, std::move(batch));
}

Ticket Connection::start_read(Batch batch) {
    return Turn(node_of<Monitor>(*this))->start(Job::Kind::read, std::move(batch));
}

bool Connection::try_wait(Ticket ticket, Timeout timeout) {
    Turn session(node_of<Monitor>(*this));
    if (ticket > session->started()) {
        fail("Connection::wait", EINVAL, "there is no ticket {}: the latest is {}", ticket, session->started());
    }
    return session.wait(timeout, false, [&] { return session->has_finished(ticket); });
}

Ticket Connection::finished() const {
    const Turn session(any_node_of<Monitor>(*this));
    return session->has_ended() ? session->started() : session->succeeded();
}

Mark Connection::mark() const { return Turn(node_of<Monitor>(*this))->mark(); }

bool Connection::try_flush(const Mark& mark, Timeout timeout) {
    Turn session(node_of<Monitor>(*this));
    if (const Mark now = session->mark();
        mark.operations > now.operations || mark.messages > now.messages || mark.long_messages > now.long_messages) {
        fail("Connection::flush", EINVAL, "the mark is ahead of this connection. Take it from its mark()");
    }
    return session.flush(mark, timeout);
}

bool Connection::close() noexcept {
    const bool arrived = !*this || static_cast<Monitor&>(*Inside::node(*this)).linger();
    Owner::close();
    return arrived;
}

bool Connection::try_establish(Timeout timeout) {
    Turn session(node_of<Monitor>(*this));
    return session.wait(timeout, false, [&] { return session->was_established(); });
}

void Connection::disconnect() {
    if (auto& monitor = any_node_of<Monitor>(*this); !monitor.is_inherited()) monitor.disconnect();
}

bool Connection::is_connected() const {
    if (any_node_of<Monitor>(*this).is_inherited()) return false;
    const Turn session(node_of<Monitor>(*this));
    session->poll_events();
    return session->is_open() && (session->was_established() || session->meeting().is_passive());
}

bool Connection::arm() { return node_of<Monitor>(*this).arm(); }

int Connection::descriptor() const { return node_of<Monitor>(*this).descriptor(); }

SocketAddress Connection::local_address() const { return Turn(node_of<Monitor>(*this))->meeting().local_address(); }

SocketAddress Connection::peer_address() const { return Turn(node_of<Monitor>(*this))->meeting().peer_address(); }

Connection Listener::accept(Timeout timeout) { return or_timeout("Listener::accept", try_accept(timeout)); }

std::optional<Connection> Listener::try_accept(Timeout timeout) {
    auto& node = node_of<ListenerNode>(*this);
    const Deadline deadline(timeout);
    do {
        if (auto meeting = node.door->next()) return open_connection(std::move(meeting), node.options);
    } while (sleep_on({node.door->descriptor()}, deadline));
    return std::nullopt;
}

int Listener::descriptor() const { return node_of<ListenerNode>(*this).door->descriptor(); }

SocketAddress Listener::local_address() const { return node_of<ListenerNode>(*this).door->address(); }

Listener listen(std::string_view host, std::uint16_t port, const ConnectionOptions& options) {
    const Devices devices(options);
    const auto node = std::make_shared<ListenerNode>();
    node->options = options;
    node->door = (devices.are_efa ? open_socket_door : open_cm_door)(host, port, devices);
    Listener listener;
    Inside::set(listener, node->door->raw(), node);
    return listener;
}

Connection start_connect(std::string_view host, std::uint16_t port, const ConnectionOptions& options) {
    const Devices devices(options);
    return open_connection((devices.are_efa ? start_socket_meeting : start_cm_meeting)(host, port, devices), options);
}

Connection connect(std::string_view host, std::uint16_t port, Timeout timeout, const ConnectionOptions& options) {
    Connection connection = start_connect(host, port, options);
    if (!connection.try_establish(timeout)) {
        fail("connect", ETIMEDOUT, "{} did not accept in time", to_string(SocketAddress{std::string(host), port}));
    }
    return connection;
}

}  // namespace anyverbs
