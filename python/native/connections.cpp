// The connection manager and Connection. The package waits for events, on their descriptors.
#include <deque>

#include "memory.hpp"
#include "work.hpp"

namespace anyverbs::python {
namespace {

using namespace nb::literals;
using cm::Id;

// A connection, and the work that it has started. It has the name that errors should show.
struct Connection : anyverbs::Connection {
    explicit Connection(anyverbs::Connection made) : anyverbs::Connection(std::move(made)) {}
    Connection(Connection&&) = default;
    ~Connection() {
        if (raw() == nullptr) return;
        const MayWait saying_goodbye;
        close();
    }

    std::deque<std::pair<Ticket, Ledger::Tag>> started;

    void release_finished() {
        if (started.empty()) return;
        const Ticket last = may_wait([this] { return finished(); });
        while (!started.empty() && started.front().first <= last) {
            const Ledger::Tag tag = started.front().second;
            started.pop_front();
            Ledger::settle(tag);
        }
    }
};

// Makes a call, and then releases the work that has finished, even if it finished by ending the connection.
template <class Call>
auto progress(const Holder& holder, Call call) {
    struct Releasing {
        std::shared_ptr<Connection> connection;
        ~Releasing() { connection->release_finished(); }
    } const releasing{holder.as<Connection>()};
    return call(*releasing.connection);
}

// The same, for a call that touches nothing of Python's. Any call may be the one that finds the connection broken.
template <class Call>
auto progress_waiting(const Holder& holder, Call call) {
    return progress(holder, [&](Connection& connection) { return may_wait([&] { return call(connection); }); });
}

// Another thread may take the message between the look and `take`, if that has let go of the GIL.
template <class Take>
auto take_if_any(Connection& connection, const Take& take) -> std::optional<decltype(take())> {
    try {
        if (connection.try_peek()) return take();
    } catch (const Error& error) {
        if (error.code().value() != ETIMEDOUT || !connection.is_connected()) throw;
    }
    return std::nullopt;
}

cm::Parameters to_parameters(nb::handle dict) {
    using Struct = cm::Parameters;
    static constexpr Field fields[] = {ANYVERBS_FIELD(responder_resources), ANYVERBS_FIELD(initiator_depth),
                                       ANYVERBS_FIELD(retries), ANYVERBS_FIELD(rnr_retries),
                                       ANYVERBS_FIELD(queue_pair)};
    const Pin data(dict["private_data"], Pin::Need::read);
    cm::Parameters parameters{{data.bytes.begin(), data.bytes.end()}};
    from_dict(dict, &parameters, fields);
    return parameters;
}

Any describe_event(const cm::Event& event) {
    nb::dict dict;
    dict["type"] = static_cast<int>(event.type);
    dict["status"] = event.status;
    dict["id"] = reinterpret_cast<std::uintptr_t>(event.id);
    dict["private_data"] = to_bytes(event.parameters.private_data);
    dict["responder_resources"] = event.parameters.responder_resources;
    dict["initiator_depth"] = event.parameters.initiator_depth;
    dict["queue_pair"] = event.parameters.queue_pair;
    dict["route"] = to_dict(event.route);
    dict["number"] = event.number;
    dict["key"] = event.key;
    try {
        event.check();
    } catch (const Error& error) {
        dict["_error"] = to_exception(error);
    }
    return Any(dict);
}

Any next_event(const Holder& owner) {
    std::optional<cm::Event> event =
        owner.is<Id>() ? call_in_turn<Id>(owner, &Id::try_next_event, no_wait)
                       : call_waiting<cm::EventChannel>(owner, &cm::EventChannel::try_next_event, no_wait);
    if (!event) return Any(nb::none());
    Any dict = describe_event(*event);
    if (event->request) dict["request"] = Holder::of(std::move(event->request));
    return dict;
}

cm::Event copy_last_event(const Id& id) {
    const cm::Event& last = id.last_event();
    return {last.type, last.status, last.id, {}, last.parameters, last.route, last.number, last.key};
}

// An owner of something that an id owns.
template <class T>
Holder part_of_id(const std::shared_ptr<Id>& id, T& part) {
    return Holder::of(std::shared_ptr<T>(&part, [id](T* closed) { may_wait([closed] { closed->close(); }); }),
                      part.raw());
}

Any create_own_queue_pair(const Holder& owner, nb::handle given) {
    const auto id = owner.as<Id>();
    const auto shared = optional_owner<SharedReceiveQueue>(item(given, "shared_receives"), "shared_receives");
    const auto domain = optional_owner<ProtectionDomain>(item(given, "domain"), "domain");
    const auto sends = optional_owner<CompletionQueue>(item(given, "sends"), "sends");
    const auto receives = optional_owner<CompletionQueue>(item(given, "receives"), "receives");
    QueuePairOptions wanted = to_queue_pair_options(given);
    wanted.shared_receives = shared.get();
    nb::list parts;
    parts.append(part_of_id(id, id->create_queue_pair(wanted, domain.get(), sends.get(), receives.get())));
    parts.append(sends ? nb::object(nb::none()) : nb::cast(part_of_id(id, id->send_completions())));
    parts.append(receives ? nb::object(nb::none()) : nb::cast(part_of_id(id, id->receive_completions())));
    return Any(parts);
}

void bind_ids(nb::module_& module) {
    module.def("cm_devices", [] {
        nb::list found;
        for (Device& device : cm::devices()) found.append(Holder::of(std::move(device)));
        return Any(found);
    });
    module.def("open_event_channel", [] { return Holder::of(cm::EventChannel::open()); });
    module.def(
        "create_id",
        [](nb::handle owner, int space) {
            const auto channel = optional_owner<cm::EventChannel>(owner, "channel");
            return Holder::of(channel ? Id(*channel, cm::PortSpace{space}) : Id(cm::PortSpace{space}));
        },
        "channel"_a.none(), "space"_a);
    module.def("port_space", [](const Holder& id) { return static_cast<int>(id.as<Id>()->port_space()); });
    module.def("configure_id", [](const Holder& owner, nb::handle given) {
        const auto id = owner.as<Id>();
        if (item(given, "reuse_address").is(Py_True)) id->set_reuse_address(true);
        if (const nb::handle value = item(given, "type_of_service"); value.is_valid()) {
            id->set_type_of_service(to<std::uint8_t>(value, "type_of_service"));
        }
        if (const nb::handle value = item(given, "ack_timeout"); value.is_valid()) {
            id->set_ack_timeout(to<std::uint8_t>(value, "ack_timeout"));
        }
    });
    module.def("bind", [](const Holder& id, const char* host, nb::handle port) {
        id.as<Id>()->bind(host, to<std::uint16_t>(port, "port"));
    });
    module.def("listen_on_id",
               [](const Holder& id, nb::handle backlog) { id.as<Id>()->listen(to<int>(backlog, "backlog")); });
    module.def("next_request", [](const Holder& id) {
        std::optional<Id> request = call_waiting<Id>(id, &Id::try_next_request, no_wait);
        return request ? Any(nb::cast(Holder::of(std::move(*request)))) : Any(nb::none());
    });
    module.def("accept_id", [](const Holder& id, nb::handle given) {
        call_in_turn<Id>(id, &Id::accept, to_parameters(given), no_wait);
    });
    module.def("reject", [](const Holder& id, nb::handle data) {
        call_in_turn<Id>(id, &Id::reject, Pin(data, Pin::Need::read).bytes);
    });
    module.def("resolve_address", [](const Holder& id, const char* host, nb::handle port) {
        call_in_turn<Id>(id, &Id::resolve_address, host, to<std::uint16_t>(port, "port"), no_wait);
    });
    module.def("resolve_route", [](const Holder& id) { call_in_turn<Id>(id, &Id::resolve_route, no_wait); });
    module.def("connect_id", [](const Holder& id, nb::handle given) {
        call_in_turn<Id>(id, &Id::connect, to_parameters(given), no_wait);
    });
    module.def("join_multicast", [](const Holder& id, const char* group, bool send_only) {
        call_in_turn<Id>(id, &Id::join_multicast, group, send_only, no_wait);
    });
    module.def("leave_multicast",
               [](const Holder& id, const char* group) { call_in_turn<Id>(id, &Id::leave_multicast, group); });
    module.def("try_finish", [](const Holder& id) { return call_in_turn<Id>(id, &Id::try_finish, no_wait); });
    module.def("last_event", [](const Holder& id) { return describe_event(call_in_turn<Id>(id, copy_last_event)); });
    module.def("next_event", next_event);
    module.def("create_own_queue_pair", create_own_queue_pair);
    module.def("move_external", [](const Holder& id, const Holder& pair, int state) {
        call_waiting<Id>(id, &Id::move_to, std::ref(*pair.as<QueuePair>()), State{state});
    });
    module.def("attributes_for", [](const Holder& id, int state) {
        const auto [attributes, mask] = id.as<Id>()->attributes_for(State{state});
        return Any(nb::make_tuple(to_dict(attributes), mask));
    });
    module.def("establish", [](const Holder& id) { id.as<Id>()->establish(); });
}

// Lingering is a wait, so the package does it.
ConnectionOptions to_connection_options(nb::handle send_buffer, nb::handle receive_buffer) {
    return {to<std::size_t>(send_buffer, "send_buffer"), to<std::size_t>(receive_buffer, "receive_buffer"), no_wait};
}

Any try_receive(const Holder& owner) {
    return progress(owner, [](Connection& connection) {
        // If either call lets go of the GIL, another thread may take the message that was measured.
        while (const std::optional<std::size_t> size = may_wait([&] { return connection.try_peek(); })) {
            auto message = nb::steal<Any>(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(*size)));
            if (!message.is_valid()) nb::raise_python_error();
            const MutableBytes room(PyBytes_AS_STRING(message.ptr()), *size);
            try {
                const std::size_t taken = may_wait([&] { return connection.receive_into(room, no_wait); });
                return taken == *size ? message : Any(to_bytes(room.first(taken)));
            } catch (const Error& error) {
                if (error.code().value() != EMSGSIZE && error.code().value() != ETIMEDOUT) throw;
            }
        }
        return Any(nb::none());
    });
}

Ticket start(Holder& owner, nb::pointer_and_handle<HeldWork> given) {
    return progress(owner, [&](Connection& connection) {
        const Ledger::Tag tag = owner.ledger().enter(given.h.ptr(), *given.p, Ledger::Ending::by_itself);
        try {
            const Ticket ticket = may_wait([&] { return connection.start(given.p->work); });
            return connection.started.emplace_back(ticket, tag).first;
        } catch (...) {
            Ledger::settle(tag);
            throw;
        }
    });
}

void bind_streams(nb::module_& module) {
    module.def("listen", [](const char* host, nb::handle port, nb::handle sends, nb::handle receives) {
        return Holder::of(listen(host, to<std::uint16_t>(port, "port"), to_connection_options(sends, receives)));
    });
    module.def("try_accept", [](const Holder& listener) {
        auto accepted = call_waiting<Listener>(listener, &Listener::try_accept, no_wait);
        return accepted ? Any(nb::cast(Holder::of(Connection{std::move(*accepted)}))) : Any(nb::none());
    });
    module.def("start_connect", [](const char* host, nb::handle port, nb::handle sends, nb::handle receives) {
        const ConnectionOptions options = to_connection_options(sends, receives);
        return Holder::of(Connection{start_connect(host, to<std::uint16_t>(port, "port"), options)});
    });
    module.def("try_establish", [](const Holder& owner) {
        return call_waiting<Connection>(owner, &Connection::try_establish, no_wait);
    });
    module.def(
        "try_send",
        [](const Holder& owner, nb::handle message) {
            const Pin pin(message, Pin::Need::read);
            return progress_waiting(owner, [&](Connection& connection) { return connection.try_send(pin.bytes); });
        },
        "connection"_a, "message"_a.none());
    module.def("try_peek", [](const Holder& owner) {
        const auto size = progress_waiting(owner, [](Connection& connection) { return connection.try_peek(); });
        return size ? Any(nb::int_(*size)) : Any(nb::none());
    });
    module.def("try_receive", try_receive);
    module.def("try_receive_into", [](const Holder& owner, nb::handle buffer) {
        const Pin pin(buffer, Pin::Need::write);
        const auto size = progress_waiting(owner, [&](Connection& connection) {
            return take_if_any(connection, [&] { return connection.receive_into(pin.bytes, no_wait); });
        });
        return size ? Any(nb::int_(*size)) : Any(nb::none());
    });
    module.def("try_receive_remote", [](const Holder& owner) {
        const auto remote = progress_waiting(owner, [](Connection& connection) {
            return take_if_any(connection, [&] { return connection.receive_remote(no_wait); });
        });
        return remote ? Any(nb::cast(*remote)) : Any(nb::none());
    });
    module.def("start", start);
    module.def("try_wait", [](const Holder& owner, nb::handle number) {
        const auto ticket = to<Ticket>(number, "ticket");
        return progress_waiting(owner, [&](Connection& connection) { return connection.try_wait(ticket); });
    });
    module.def("connection_defaults", [] {
        const auto [send_buffer, receive_buffer, linger] = ConnectionOptions{};
        return Any(nb::make_tuple(send_buffer, receive_buffer, std::chrono::duration<double>(linger).count()));
    });
    module.def("mark", [](const Holder& owner) {
        const auto [operations, messages, long_messages] = call_waiting<Connection>(owner, &Connection::mark);
        return Any(nb::make_tuple(operations, messages, long_messages));
    });
    module.def("try_flush", [](const Holder& owner, Ticket operations, std::uint64_t messages, std::uint64_t longs) {
        const Mark mark{operations, messages, longs};
        return progress_waiting(owner, [&](Connection& connection) { return connection.try_flush(mark); });
    });
    module.def("arm_connection", [](const Holder& owner) { return call_waiting<Connection>(owner, &Connection::arm); });
    module.def("is_connected",
               [](const Holder& owner) { return call_waiting<Connection>(owner, &Connection::is_connected); });
}

// Calls `call` with whichever of the types the holder has.
template <class First, class... Others, class Call>
auto with_any(const Holder& holder, Call call) {
    if constexpr (sizeof...(Others) != 0) {
        if (!holder.is<First>()) return with_any<Others...>(holder, call);
    }
    return call_waiting<First>(holder, call);
}

Any to_tuple(const SocketAddress& address) { return Any(nb::make_tuple(to_str(address.host), address.port)); }

}  // namespace

void bind_connections(nb::module_& module) {
    bind_ids(module);
    bind_streams(module);
    module.def("descriptor", [](const Holder& owner) {
        return with_any<CompletionQueue, Connection, Id, Listener, cm::EventChannel, CompletionChannel, Device>(
            owner, [](const auto& object) { return object.descriptor(); });
    });
    module.def("domain_of", [](const Holder& owner) {
        return Holder::of(with_any<Id, Connection>(owner, [](const auto& object) { return object.domain(); }));
    });
    module.def("disconnect", [](const Holder& owner) {
        if (owner.is<Id>()) return call_waiting<Id>(owner, &Id::disconnect);
        progress_waiting(owner, [](Connection& connection) { connection.disconnect(); });
    });
    module.def("local_address", [](const Holder& owner) {
        return to_tuple(
            with_any<Id, Connection, Listener>(owner, [](const auto& object) { return object.local_address(); }));
    });
    module.def("peer_address", [](const Holder& owner) {
        return to_tuple(with_any<Id, Connection>(owner, [](const auto& object) { return object.peer_address(); }));
    });
}

}  // namespace anyverbs::python
