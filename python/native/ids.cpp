// The connection manager. The package waits for events, on their descriptors.
#include "owner.hpp"
#include "pin.hpp"

namespace anyverbs::python {
namespace {

using namespace nb::literals;
using cm::Id;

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

}  // namespace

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

}  // namespace anyverbs::python
