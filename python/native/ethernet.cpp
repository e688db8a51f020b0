// Flow rules, work queues and RSS. The package has parsed their addresses.
#include <algorithm>

#include "owner.hpp"

namespace anyverbs::python {
namespace {

using namespace ethernet;

namespace work_queue {
using Struct = WorkQueueOptions;
constexpr Field fields[] = {ANYVERBS_FIELD(depth),        ANYVERBS_FIELD(pieces),      ANYVERBS_FIELD(strips_vlan),
                            ANYVERBS_FIELD(scatters_fcs), ANYVERBS_FIELD(stride_size), ANYVERBS_FIELD(strides)};
}  // namespace work_queue

namespace flow {
using Struct = FlowOptions;
constexpr Field fields[] = {ANYVERBS_FIELD(kind), ANYVERBS_FIELD(priority), ANYVERBS_FIELD(traps),
                            ANYVERBS_FIELD(egress), ANYVERBS_FIELD(drops)};
}  // namespace flow

template <class T>
T to_value(nb::handle value, const char* name) {
    if constexpr (std::is_integral_v<T>) {
        return to<T>(value, name);
    } else {
        T bytes{};
        const Bytes given = bytes_of(nb::cast<nb::bytes>(value));
        std::copy_n(reinterpret_cast<const std::uint8_t*>(given.data()), std::min(given.size(), bytes.size()),
                    bytes.begin());
        return bytes;
    }
}

// The item is a value, or a value and a mask.
template <class T>
void read(nb::handle dict, const char* name, std::optional<Masked<T>>& field) {
    const nb::handle given = item(dict, name);
    if (!given.is_valid()) return;
    if (!nb::isinstance<nb::tuple>(given)) return void(field = to_value<T>(given, name));
    if (nb::len(given) != 2) throw_wrong_type(name, given, "a value, or a pair of a value and a mask");
    field = Masked<T>(to_value<T>(given[0], name), to_value<T>(given[1], name));
}

Match to_match(nb::handle dict) {
    Match match{.source_ip = to_text(dict["source_ip"]), .destination_ip = to_text(dict["destination_ip"])};
    read(dict, "destination_mac", match.destination_mac);
    read(dict, "source_mac", match.source_mac);
    read(dict, "ether_type", match.ether_type);
    read(dict, "vlan", match.vlan);
    read(dict, "traffic_class", match.traffic_class);
    read(dict, "flow_label", match.flow_label);
    read(dict, "source_port", match.source_port);
    read(dict, "destination_port", match.destination_port);
    if (const nb::handle given = item(dict, "protocol"); given.is_valid())
        match.protocol = to<Protocol>(given, "protocol");
    return match;
}

Holder create_flow(const Holder& pair, nb::handle given) {
    const auto counter = optional_owner<FlowCounter>(item(given, "counter"), "counter");
    FlowOptions options{.match = to_match(given["match"]), .inner = to_match(given["inner"]), .counter = counter.get()};
    from_dict(given, &options, flow::fields);
    read(given, "vxlan_id", options.vxlan_id);
    read(given, "gre_key", options.gre_key);
    read(given, "gre_protocol", options.gre_protocol);
    if (const nb::handle tag = item(given, "tag"); tag.is_valid()) options.tag = to<std::uint32_t>(tag, "tag");
    return Holder::of(pair.is<RssQueuePair>() ? Flow(*pair.as<RssQueuePair>(), options)
                                              : Flow(*pair.as<QueuePair>(), options));
}

Holder create_rss(const Holder& domain, nb::handle queues, nb::handle given) {
    std::vector<std::shared_ptr<WorkQueue>> held;
    std::vector<const WorkQueue*> table;
    for (const nb::handle queue : queues)
        table.push_back(held.emplace_back(link_to(queue, "each queue").holder->as<WorkQueue>()).get());
    RssOptions options{.fields = to<HashFields>(given["fields"], "fields"),
                       .mlx5_flags = to<mlx5::CreateFlags>(given["mlx5_flags"], "mlx5_flags"),
                       .port = to<std::uint8_t>(given["port"], "port")};
    if (const nb::handle key = item(given, "key"); key.is_valid())
        options.key = to_value<decltype(options.key)::value_type>(key, "key");
    return Holder::of(RssQueuePair(*domain.as<ProtectionDomain>(), table, options));
}

}  // namespace

void bind_ethernet(nb::module_& module) {
    module.def("mac", [](const Holder& device, nb::handle port) {
        return to_bytes(mac(*device.as<Device>(), to<std::uint8_t>(port, "port")));
    });
    module.def("create_flow", create_flow);
    module.def("create_flow_counter",
               [](const Holder& device) { return Holder::of(FlowCounter(*device.as<Device>())); });
    module.def("read_flow_counter", [](const Holder& counter) {
        const FlowCounter::Counts counts = counter.as<FlowCounter>()->read();
        return Any(nb::make_tuple(counts.frames, counts.bytes));
    });
    module.def("create_work_queue", [](const Holder& domain, const Holder& completions, nb::handle given) {
        WorkQueueOptions options;
        from_dict(given, &options, work_queue::fields);
        return Holder::of(WorkQueue(*domain.as<ProtectionDomain>(), *completions.as<CompletionQueue>(), options));
    });
    module.def("work_queue_options",
               [](const Holder& queue) { return to_dict(&queue.as<WorkQueue>()->options(), work_queue::fields); });
    module.def("reset_work_queue", [](Holder& queue) { call_waiting<WorkQueue>(queue, &WorkQueue::reset); });
    module.def("create_rss", create_rss);
}

}  // namespace anyverbs::python
