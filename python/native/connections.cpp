// Connection and Listener. The package waits for events, on their descriptors.
#include <deque>

#include "batches.hpp"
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

    // A failed request stays until the end, for its id.
    void release_finished() {
        if (started.empty()) return;
        Ledger::Tag failed = 0;
        const Ticket last = may_wait([&] {
            const Ticket ticket = finished();
            try {
                try_wait(ticket);
            } catch (const Error& error) {
                failed = error.id();
            }
            return ticket;
        });
        while (!started.empty() && started.front().first <= last) {
            const Ledger::Tag tag = started.front().second;
            started.pop_front();
            if (tag != failed || Ledger::id_of(tag).is_none()) Ledger::settle(tag);
        }
    }
};

Holder hold(anyverbs::Connection made) {
    Holder holder = Holder::of(Connection(std::move(made)));
    holder.stop_with([](void* connection) {
        try {
            may_wait([&] { static_cast<Connection*>(connection)->disconnect(); });
        } catch (const Error&) {  // It is the parent's.
        }
    });
    return holder;
}

// Makes a call, and then releases the work that has finished, even if it finished by ending the connection.
template <class Call>
auto progress(const Holder& holder, Call call) {
    struct Releasing {
        std::shared_ptr<Connection> connection;
        ~Releasing() { connection->release_finished(); }
    } const releasing{holder.as<Connection>()};
    try {
        return call(*releasing.connection);
    } catch (const Error& error) {
        holder.require_open();
        if (error.status() == Status::success) throw;
        raise_work_error(error, Ledger::id_of(error.id()));
    }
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

// Lingering is a wait, so the package does it.
ConnectionOptions to_connection_options(const nb::tuple& given) {
    ConnectionOptions options{to<std::size_t>(given[0], "send_buffer"), to<std::size_t>(given[1], "receive_buffer"),
                              no_wait};
    for (const nb::handle name : given[2]) options.devices.push_back(to_text(name));
    const std::chrono::duration<double> patience(nb::cast<double>(given[3]));
    options.peer_timeout = patience < forever / 2 ? std::chrono::round<Timeout>(patience) : forever;
    return options;
}

Any try_receive(const Holder& owner) {
    return progress(owner, [](Connection& connection) {
        // If either call lets go of the GIL, another thread may take the message that was measured.
        while (const std::optional<std::size_t> size = may_wait([&] { return connection.try_peek(); })) {
            auto message = nb::steal<Any>(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(*size)));
            if (!message.is_valid()) nb::raise_python_error();
            const MutableBytes room(PyBytes_AsString(message.ptr()), *size);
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

// `begin` starts the request with its tag for an id.
template <class Begin>
Ticket start(Holder& owner, nb::handle object, const Request& request, const Begin& begin) {
    return progress(owner, [&](Connection& connection) {
        const Ledger::Tag tag = owner.ledger().enter(object.ptr(), request, Ledger::Ending::by_itself);
        try {
            const Ticket ticket = may_wait([&] { return begin(connection, tag); });
            return connection.started.emplace_back(ticket, tag).first;
        } catch (...) {
            Ledger::settle(tag);
            throw;
        }
    });
}

Ticket start_work(Holder& owner, nb::handle given) {
    const HeldWork& held = argument<HeldWork>(given, "work", "a Work");
    return start(owner, given, held,
                 [&](Connection& connection, Ledger::Tag tag) { return connection.start(Work(held.work).id(tag)); });
}

Ticket start_batch(Holder& owner, bool writes, nb::handle local, nb::handle remote, const nb::dict& options) {
    HeldWork held;
    Batch batch = to_batch(held, writes, local, remote, options);
    const nb::object keeper = nb::cast(std::move(held));
    return start(owner, keeper, *nb::inst_ptr<HeldWork>(keeper), [&](Connection& connection, Ledger::Tag tag) {
        batch.id(tag);
        return writes ? connection.start_write(std::move(batch)) : connection.start_read(std::move(batch));
    });
}

void bind_streams(nb::module_& module) {
    module.def(
        "listen",
        [](const char* host, nb::handle port, const nb::tuple& options) {
            return Holder::of(listen(host, to<std::uint16_t>(port, "port"), to_connection_options(options)));
        },
        "host"_a, "port"_a.none(), "options"_a);
    module.def("try_accept", [](const Holder& listener) {
        auto accepted = call_waiting<Listener>(listener, &Listener::try_accept, no_wait);
        return accepted ? Any(nb::cast(hold(std::move(*accepted)))) : Any(nb::none());
    });
    module.def(
        "start_connect",
        [](const char* host, nb::handle port, const nb::tuple& options) {
            return hold(start_connect(host, to<std::uint16_t>(port, "port"), to_connection_options(options)));
        },
        "host"_a, "port"_a.none(), "options"_a);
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
    module.def("try_receive_remote_tensors", [](const Holder& owner) {
        const auto tensors = progress_waiting(owner, [](Connection& connection) {
            return take_if_any(connection, [&] { return connection.receive_remote_tensors(no_wait); });
        });
        return tensors ? Any(to_bytes(tensors->serialize())) : Any(nb::none());
    });

    module.def("start", start_work, "connection"_a, "work"_a.none());
    module.def("start_batch", start_batch, "connection"_a, "writes"_a, "local"_a.none(), "remote"_a.none(),
               "options"_a);
    module.def("rails", [](const Holder& owner) {
        nb::list names;
        for (const std::string& name : call_waiting<Connection>(owner, &Connection::devices))
            names.append(to_str(name));
        return Any(names);
    });
    // A long transfer is driven faster from here than from Python, so this one call does wait, for a moment.
    module.def(
        "try_wait",
        [](const Holder& owner, nb::handle number, double seconds) {
            const auto ticket = to<Ticket>(number, "ticket");
            const auto time = std::chrono::duration_cast<Timeout>(std::chrono::duration<double>(seconds));
            return progress_waiting(owner, [&](Connection& connection) {
                constexpr Timeout with_gil = std::chrono::microseconds(40);
                if (connection.try_wait(ticket, std::min(time, with_gil))) return true;
                if (time <= with_gil) return false;
                MayWait::let_go();
                return connection.try_wait(ticket, time - with_gil);
            });
        },
        "connection"_a, "ticket"_a.none(), "seconds"_a = 0.0);
    module.def("connection_defaults", [] {
        using Seconds = std::chrono::duration<double>;
        const ConnectionOptions usual;
        return Any(nb::make_tuple(usual.send_buffer, usual.receive_buffer, Seconds(usual.linger).count(),
                                  Seconds(usual.peer_timeout).count()));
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
