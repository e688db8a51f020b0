// Setting up queues and addresses. The package gives them their Python shape.
#include <cstring>

#include "owner.hpp"

namespace anyverbs::python {
namespace {

using namespace nb::literals;

namespace address {
using Struct = Address;
constexpr Field fields[] = {ANYVERBS_FIELD(transport), ANYVERBS_FIELD(gid), ANYVERBS_FIELD(lid), ANYVERBS_FIELD(number),
                            ANYVERBS_FIELD(key),       ANYVERBS_FIELD(psn), ANYVERBS_FIELD(mtu), ANYVERBS_FIELD(reads)};
}  // namespace address

namespace route {
using Struct = ibv_ah_attr;
constexpr Field fields[] = {ANYVERBS_FIELD(dlid),        ANYVERBS_FIELD(sl),        ANYVERBS_FIELD(src_path_bits),
                            ANYVERBS_FIELD(static_rate), ANYVERBS_FIELD(is_global), ANYVERBS_FIELD(port_num)};
}  // namespace route

namespace global_route {
using Struct = ibv_global_route;
constexpr Field fields[] = {ANYVERBS_FIELD(dgid), ANYVERBS_FIELD(flow_label), ANYVERBS_FIELD(sgid_index),
                            ANYVERBS_FIELD(hop_limit), ANYVERBS_FIELD(traffic_class)};
}  // namespace global_route

namespace attributes {
using Struct = ibv_qp_attr;
constexpr Field fields[] = {ANYVERBS_FIELD(qp_state),
                            ANYVERBS_FIELD(path_mtu),
                            ANYVERBS_FIELD(qkey),
                            ANYVERBS_FIELD(rq_psn),
                            ANYVERBS_FIELD(sq_psn),
                            ANYVERBS_FIELD(dest_qp_num),
                            ANYVERBS_FIELD(qp_access_flags),
                            ANYVERBS_FIELD(pkey_index),
                            ANYVERBS_FIELD(en_sqd_async_notify),
                            ANYVERBS_FIELD(max_rd_atomic),
                            ANYVERBS_FIELD(max_dest_rd_atomic),
                            ANYVERBS_FIELD(min_rnr_timer),
                            ANYVERBS_FIELD(port_num),
                            ANYVERBS_FIELD(timeout),
                            ANYVERBS_FIELD(retry_cnt),
                            ANYVERBS_FIELD(rnr_retry)};
}  // namespace attributes

namespace options {
using Struct = QueuePairOptions;
constexpr Field fields[] = {ANYVERBS_FIELD(transport),
                            ANYVERBS_FIELD(send_depth),
                            ANYVERBS_FIELD(receive_depth),
                            ANYVERBS_FIELD(send_pieces),
                            ANYVERBS_FIELD(receive_pieces),
                            ANYVERBS_FIELD(inline_size),
                            ANYVERBS_FIELD(key),
                            ANYVERBS_FIELD(mtu),
                            ANYVERBS_FIELD(ack_timeout),
                            ANYVERBS_FIELD(retries),
                            ANYVERBS_FIELD(rnr_retries),
                            ANYVERBS_FIELD(rnr_timer),
                            ANYVERBS_FIELD(mlx5_flags),
                            ANYVERBS_FIELD(mlx5_send_ops),
                            ANYVERBS_FIELD(unsolicited_writes),
                            ANYVERBS_FIELD(strips_vlan),
                            ANYVERBS_FIELD(scatters_fcs),
                            ANYVERBS_FIELD(header_size)};
}  // namespace options

template <class T>
std::optional<T> optional_item(nb::handle dict, const char* name) {
    const nb::handle value = item(dict, name);
    return value.is_valid() ? std::optional(to<T>(value, name)) : std::nullopt;
}

Address to_address(nb::handle dict) {
    Address result;
    from_dict(dict, &result, address::fields);
    return result;
}

ibv_ah_attr to_route(nb::handle dict) {
    ibv_ah_attr result{};
    from_dict(dict, &result, route::fields);
    from_dict(dict, &result.grh, global_route::fields);
    return result;
}

Path to_path(nb::handle dict) {
    using Struct = Path;
    static constexpr Field fields[] = {ANYVERBS_FIELD(port), ANYVERBS_FIELD(service_level),
                                       ANYVERBS_FIELD(traffic_class), ANYVERBS_FIELD(hop_limit)};
    Path path{.gid_index = optional_item<std::uint8_t>(dict, "gid_index")};
    from_dict(dict, &path, fields);
    return path;
}

void bind_completion_queues(nb::module_& module) {
    module.def("create_channel",
               [](const Holder& device) { return Holder::of(CompletionChannel(*device.as<Device>())); });
    module.def("next_channel_event", [](const Holder& channel) {
        return reinterpret_cast<std::uintptr_t>(channel.as<CompletionChannel>()->try_next_event());
    });
    module.def("create_completion_queue", [](const Holder& device, nb::handle given) {
        const auto channel = optional_owner<CompletionChannel>(item(given, "channel"), "channel");
        const auto parent = optional_owner<ProtectionDomain>(item(given, "parent_domain"), "parent_domain");
        return Holder::of(CompletionQueue(*device.as<Device>(), {to<std::uint32_t>(given["depth"], "depth"),
                                                                 channel.get(), to<int>(given["vector"], "vector"),
                                                                 parent.get(), to<bool>(given["frames"], "frames")}));
    });
    module.def("arm_completions",
               [](const Holder& queue, bool solicited) { queue.as<CompletionQueue>()->arm(solicited); });
    module.def("depth", [](const Holder& queue) { return queue.as<CompletionQueue>()->depth(); });
    module.def("resize", [](const Holder& queue, nb::handle depth) {
        queue.as<CompletionQueue>()->resize(to<std::uint32_t>(depth, "depth"));
    });
}

void bind_shared_queues(nb::module_& module) {
    module.def("create_shared_queue", [](const Holder& domain, nb::handle given) {
        const auto xrc = optional_owner<XrcDomain>(item(given, "xrc_domain"), "xrc_domain");
        const auto completions = optional_owner<CompletionQueue>(item(given, "completions"), "completions");
        return Holder::of(
            SharedReceiveQueue(*domain.as<ProtectionDomain>(),
                               {to<std::uint32_t>(given["depth"], "depth"),
                                to<std::uint32_t>(given["pieces"], "pieces"), xrc.get(), completions.get()}));
    });
    module.def("arm_shared_queue", [](const Holder& queue, nb::handle limit) {
        queue.as<SharedReceiveQueue>()->arm(to<std::uint32_t>(limit, "limit"));
    });
    module.def("shared_queue_attributes", [](const Holder& queue) {
        const ibv_srq_attr found = queue.as<SharedReceiveQueue>()->attributes();
        return Any(nb::make_tuple(found.max_wr, found.max_sge, found.srq_limit));
    });
    module.def("number", [](const Holder& owner) {
        if (owner.is<AddressHandle>()) return owner.as<AddressHandle>()->number();
        return owner.is<QueuePair>() ? owner.as<QueuePair>()->number() : owner.as<SharedReceiveQueue>()->number();
    });
}

Holder create_queue_pair(const Holder& domain, nb::handle given) {
    const auto shared = optional_owner<SharedReceiveQueue>(item(given, "shared_receives"), "shared_receives");
    QueuePairOptions wanted = to_queue_pair_options(given);
    wanted.shared_receives = shared.get();
    if (domain.is<XrcDomain>()) return Holder::of(QueuePair(*domain.as<XrcDomain>(), wanted));
    const auto sends = link_to(given["completions"], "completions").holder->as<CompletionQueue>();
    const auto receives = optional_owner<CompletionQueue>(item(given, "receives"), "receives");
    return Holder::of(QueuePair(*domain.as<ProtectionDomain>(), *sends, receives ? *receives : *sends, wanted));
}

void bind_queue_pairs(nb::module_& module) {
    module.def("create_queue_pair", create_queue_pair);
    module.def("address", [](const Holder& pair) {
        const Address found = pair.as<QueuePair>()->address();
        return to_dict(&found, address::fields);
    });
    module.def("queue_pair_defaults", [] {
        const QueuePairOptions defaults;
        return to_dict(&defaults, options::fields);
    });
    module.def("options",
               [](const Holder& pair) { return to_dict(&pair.as<QueuePair>()->options(), options::fields); });
    module.def("state", [](const Holder& pair) { return static_cast<int>(pair.as<QueuePair>()->state()); });
    module.def("attributes", [](const Holder& pair) { return to_dict(pair.as<QueuePair>()->attributes()); });
    module.def("connect", [](const Holder& pair, nb::handle peer) {
        call_waiting<QueuePair>(pair, &QueuePair::connect, to_address(peer));
    });
    module.def("move_to",
               [](const Holder& pair, int state) { call_waiting<QueuePair>(pair, &QueuePair::move_to, State{state}); });
    module.def("modify", [](const Holder& pair, nb::handle given, int mask) {
        ibv_qp_attr wanted{};
        from_dict(given, &wanted, attributes::fields);
        if (const nb::handle path = item(given, "ah_attr"); path.is_valid()) wanted.ah_attr = to_route(path);
        call_waiting<QueuePair>(pair, &QueuePair::modify, wanted, mask);
    });
    module.def("set_membership", [](const Holder& owner, nb::handle group, bool member) {
        const Address wanted = to_address(group);
        const auto pair = owner.as<QueuePair>();
        member ? pair->attach(wanted.gid, wanted.lid) : pair->detach(wanted.gid, wanted.lid);
    });
}

void bind_addresses(nb::module_& module) {
    module.def("serialize_address", [](nb::handle given) { return to_bytes(to_address(given).serialize()); });
    module.def("parse_address", [](const nb::bytes& bytes) {
        const Address found = Address::parse(bytes_of(bytes));
        return to_dict(&found, address::fields);
    });
    module.def("create_address_handle", [](const Holder& domain, nb::handle peer, nb::handle path) {
        return Holder::of(AddressHandle(*domain.as<ProtectionDomain>(), to_address(peer), to_path(path)));
    });
    module.def("create_routed_handle", [](const Holder& domain, nb::handle path, nb::handle number, nb::handle key) {
        return Holder::of(AddressHandle(*domain.as<ProtectionDomain>(), to_route(path),
                                        to<std::uint32_t>(number, "number"), to<std::uint64_t>(key, "key")));
    });
    module.def("handle_key", [](const Holder& handle) { return handle.as<AddressHandle>()->key(); });
}

}  // namespace

Any to_dict(const ibv_ah_attr& route) {
    Any dict = to_dict(&route, route::fields);
    dict.attr("update")(to_dict(&route.grh, global_route::fields));
    return dict;
}

Any to_dict(const ibv_qp_attr& attributes) {
    Any dict = to_dict(&attributes, attributes::fields);
    dict["ah_attr"] = to_dict(attributes.ah_attr);
    return dict;
}

QueuePairOptions to_queue_pair_options(nb::handle dict) {
    QueuePairOptions wanted;
    from_dict(dict, &wanted, options::fields);
    wanted.access = optional_item<Access>(dict, "access");
    wanted.reads = optional_item<std::uint8_t>(dict, "reads");
    if (const nb::handle path = item(dict, "path"); path.is_valid()) wanted.path = to_path(path);
    return wanted;
}

void bind_queues(nb::module_& module) {
    bind_completion_queues(module);
    bind_shared_queues(module);
    bind_queue_pairs(module);
    bind_addresses(module);
}

}  // namespace anyverbs::python
