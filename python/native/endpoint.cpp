// Endpoint and its address table. The package waits for events, on the endpoint's descriptor.
#include <fmt/core.h>

#include <deque>

#include "ledger.hpp"
#include "memory.hpp"

namespace anyverbs::python {
namespace {

using namespace nb::literals;

// Every operation has a context here, since its memory must be kept until it ends.
struct Context : OperationContext {
    Ledger::Tag tag = 0;
    bool silent = false;
};

struct Contexts {
    std::deque<Context> all;
    std::vector<Context*> idle;
};

// It has the name that errors should show. The contexts are a base so that they outlast the queues.
struct Endpoint : Contexts, anyverbs::Endpoint {
    explicit Endpoint(anyverbs::Endpoint made) : anyverbs::Endpoint(std::move(made)) {}
};

// What the ledger keeps of an operation.
struct Operation : Request {};

namespace address {
using Struct = EndpointAddress;
constexpr Field fields[] = {ANYVERBS_FIELD(transport),    ANYVERBS_FIELD(gid),          ANYVERBS_FIELD(lid),
                            ANYVERBS_FIELD(number),       ANYVERBS_FIELD(write_number), ANYVERBS_FIELD(key),
                            ANYVERBS_FIELD(names_senders)};
}  // namespace address

namespace endpoint_options {
using Struct = EndpointOptions;
constexpr Field fields[] = {ANYVERBS_FIELD(send_depth),  ANYVERBS_FIELD(receive_depth),
                            ANYVERBS_FIELD(rnr_retries), ANYVERBS_FIELD(names_senders),
                            ANYVERBS_FIELD(initiators),  ANYVERBS_FIELD(writes_take_receives)};
}  // namespace endpoint_options

EndpointAddress to_address(nb::handle dict) {
    EndpointAddress address;
    from_dict(dict, &address, address::fields);
    return address;
}

Any describe_address(const EndpointAddress& address) { return to_dict(&address, address::fields); }

Any describe_limits(const EndpointLimits& limits) {
    using Struct = EndpointLimits;
    static constexpr Field fields[] = {
        ANYVERBS_FIELD(transport),         ANYVERBS_FIELD(max_message),        ANYVERBS_FIELD(max_read),
        ANYVERBS_FIELD(max_write),         ANYVERBS_FIELD(max_inline),         ANYVERBS_FIELD(max_depth),
        ANYVERBS_FIELD(max_receive_depth), ANYVERBS_FIELD(max_receive_pieces), ANYVERBS_FIELD(rnr_retries)};
    return to_dict(&limits, fields);
}

std::vector<Slice> take_pieces(Operation& operation, nb::handle local, bool written) {
    const bool is_list = PyList_Check(local.ptr()) || PyTuple_Check(local.ptr());
    std::vector<Slice> slices;
    if (local.is_none()) return slices;
    for (const nb::handle piece : is_list ? nb::tuple(local) : nb::tuple(nb::make_tuple(local))) {
        std::optional<HeldSlice> held = to_slice(piece);
        if (!held) throw_wrong_type("local", piece, "a MemoryRegion or a Slice; inject() takes any small buffer");
        if (written && !held->writable) {
            throw Error("Endpoint", EFAULT, "the destination is read-only. Register a writable buffer");
        }
        operation.needs.push_back(std::move(held->source));
        slices.push_back(held->slice());
    }
    return slices;
}

std::optional<std::uint32_t> to_immediate(nb::handle value) {
    return value.is_none() ? std::nullopt : std::optional(to<std::uint32_t>(value, "immediate"));
}

bool start(Endpoint& endpoint, OperationKind kind, Peer peer, const std::vector<Slice>& local,
           const RemoteBuffer& remote, const OperationOptions& options) {
    if (kind == OperationKind::send) return endpoint.send(peer, local, options);
    if (kind == OperationKind::receive) return endpoint.receive(local, options.context, options.more);
    if (local.size() > 1) throw invalid("Endpoint", fmt::format("a read or write has one piece, not {}", local.size()));
    const Slice piece = local.empty() ? Slice() : local.front();
    return kind == OperationKind::read ? endpoint.read(peer, piece, remote, options)
                                       : endpoint.write(peer, piece, remote, options);
}

bool post(Holder& owner, std::uint64_t code, nb::handle place, nb::handle local, const RemoteBuffer* remote,
          nb::handle id, nb::handle immediate, bool silent, bool more) {
    const OperationKind kind{code};
    const auto peer = to<Peer>(place, "peer");
    OperationOptions options{.immediate = to_immediate(immediate), .more = more};
    const nb::object kept = nb::cast(Operation{});
    auto& operation = nb::cast<Operation&>(kept);
    operation.id = Ref(id);
    const auto slices = take_pieces(operation, local, kind == OperationKind::receive || kind == OperationKind::read);

    const auto endpoint = owner.as<Endpoint>();
    if (endpoint->idle.empty()) endpoint->idle.push_back(&endpoint->all.emplace_back());
    Context& context = *endpoint->idle.back();
    context.tag = owner.ledger().enter(kept.ptr(), operation, Ledger::Ending::by_itself);
    endpoint->idle.pop_back();
    context.silent = silent;
    options.context = &context;
    const RemoteBuffer far = remote != nullptr ? *remote : RemoteBuffer();
    const auto take_back = [&] {
        endpoint->idle.push_back(&context);
        Ledger::settle(context.tag);
    };
    try {
        if (in_turn([&] { return start(*endpoint, kind, peer, slices, far, options); })) return true;
    } catch (...) {
        take_back();
        throw;
    }
    take_back();
    return false;
}

// Tuples of id, kind, peer, length, immediate, status, vendor status and cause.
Any poll(const Holder& owner, nb::handle most) {
    const auto limit = to<std::size_t>(most, "limit");
    nb::list found;
    // Settling can run code that polls or closes, so each event is finished before the next is taken.
    for (EndpointEvent event; found.size() < limit && (found.empty() || !owner.closed());) {
        const auto endpoint = owner.as<Endpoint>();
        std::string cause;
        const bool has_event = in_turn([&] {  // A failure resets a queue pair.
            if (endpoint->poll({&event, 1}) == 0) return false;
            if (!event.ok()) cause = endpoint->describe(event);
            return true;
        });
        if (!has_event) break;
        Context ended;
        if (auto* context = static_cast<Context*>(event.context)) {
            ended = *context;
            endpoint->idle.push_back(context);
        }
        const Ref id = Ledger::settle(ended.tag);
        if (ended.silent && event.ok()) continue;
        const auto maybe = [](bool known, std::uint64_t value) {
            return known ? nb::object(nb::int_(value)) : nb::none();
        };
        found.append(nb::make_tuple(id.or_none(), static_cast<std::uint64_t>(event.kind),
                                    maybe(event.peer != unknown_peer, event.peer), event.length,
                                    maybe(event.immediate.has_value(), event.immediate.value_or(0)),
                                    static_cast<int>(event.status), event.vendor_status, to_str(cause)));
    }
    return Any(found);
}

void bind_tables(nb::module_& module) {
    module.def("serialize_endpoint_address", [](nb::handle dict) { return to_bytes(to_address(dict).serialize()); });
    module.def("print_endpoint_address", [](nb::handle dict) { return to_str(to_string(to_address(dict))); });
    module.def("parse_endpoint_address",
               [](const nb::bytes& bytes) { return describe_address(EndpointAddress::parse(bytes_of(bytes))); });
    module.def("create_address_table", [](const Holder& domain, std::uint8_t type, nb::handle options) {
        const Path path = to_queue_pair_options(options).path;
        return Holder::of(AddressTable(*domain.as<ProtectionDomain>(), EndpointType{type}, path));
    });
    module.def("insert_peer", [](const Holder& table, nb::handle dict) {
        return call_in_turn<AddressTable>(table, &AddressTable::insert, to_address(dict));
    });
    module.def("remove_peer", [](const Holder& table, nb::handle peer) {
        call_in_turn<AddressTable>(table, &AddressTable::remove, to<Peer>(peer, "peer"));
    });
    module.def("address_of_peer", [](const Holder& table, nb::handle peer) {
        return describe_address(call_in_turn<AddressTable>(table, &AddressTable::address, to<Peer>(peer, "peer")));
    });
    module.def("count_peers",
               [](const Holder& table) { return call_in_turn<AddressTable>(table, &AddressTable::size); });
}

}  // namespace

void bind_endpoints(nb::module_& module) {
    bind_tables(module);
    nb::class_<Operation>(module, "_Operation", collectable<Operation>());  // NOLINT(bugprone-unused-raii)
    module.def("endpoint_defaults", [] {
        const EndpointOptions defaults;
        return to_dict(&defaults, endpoint_options::fields);
    });
    module.def("create_endpoint", [](const Holder& table, nb::handle given) {
        EndpointOptions options;
        from_dict(given, &options, endpoint_options::fields);
        return Holder::of(Endpoint(anyverbs::Endpoint(*table.as<AddressTable>(), options)));
    });
    module.def("endpoint_address",
               [](const Holder& owner) { return describe_address(owner.as<Endpoint>()->address()); });
    module.def("endpoint_limits", [](const Holder& owner) { return describe_limits(owner.as<Endpoint>()->limits()); });
    module.def("post_operation", post, "endpoint"_a, "kind"_a, "peer"_a.none(), "local"_a.none(), "remote"_a.none(),
               "id"_a.none(), "immediate"_a.none(), "silent"_a, "more"_a);
    module.def(
        "inject",
        [](const Holder& owner, nb::handle place, nb::handle message, nb::handle number) {
            const auto peer = to<Peer>(place, "peer");
            const auto immediate = to_immediate(number);
            const Pin pin(message, Pin::Need::read);
            return call_in_turn<Endpoint>(owner, &Endpoint::inject, peer, pin.bytes, immediate);
        },
        "endpoint"_a, "peer"_a.none(), "message"_a.none(), "immediate"_a.none());
    module.def("flush_endpoint", [](const Holder& owner) { call_in_turn<Endpoint>(owner, &Endpoint::flush); });
    module.def("poll_endpoint", poll);
    module.def("arm_endpoint", [](const Holder& owner) { call_in_turn<Endpoint>(owner, &Endpoint::arm); });
    module.def("endpoint_descriptor",
               [](const Holder& owner) { return call_in_turn<Endpoint>(owner, &Endpoint::descriptor); });
    module.def("count_operations", [](const Holder& owner, std::uint64_t kind) {
        const OperationCount count = call_in_turn<Endpoint>(owner, &Endpoint::count, OperationKind{kind});
        return Any(nb::make_tuple(count.succeeded, count.failed));
    });
}

}  // namespace anyverbs::python
