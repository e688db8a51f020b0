// Backends, devices, domains and their attributes. The package gives them their Python shape.
#include "owner.hpp"

namespace anyverbs::python {
namespace {

using namespace nb::literals;

Any describe_device(const DeviceInfo& info) {
    return Any(nb::make_tuple(to_str(info.name), info.guid, info.index, int{info.node_type}, int{info.transport_type},
                              info.software));
}

Any device_attributes(const Holder& device) {
    const ibv_device_attr_ex attributes = device.as<Device>()->attributes();
    using Struct = ibv_device_attr;
    static constexpr Field fields[] = {ANYVERBS_FIELD(fw_ver),
                                       ANYVERBS_FIELD(max_mr_size),
                                       ANYVERBS_FIELD(page_size_cap),
                                       ANYVERBS_FIELD(vendor_id),
                                       ANYVERBS_FIELD(vendor_part_id),
                                       ANYVERBS_FIELD(hw_ver),
                                       ANYVERBS_FIELD(max_qp),
                                       ANYVERBS_FIELD(max_qp_wr),
                                       ANYVERBS_FIELD(device_cap_flags),
                                       ANYVERBS_FIELD(max_sge),
                                       ANYVERBS_FIELD(max_sge_rd),
                                       ANYVERBS_FIELD(max_cq),
                                       ANYVERBS_FIELD(max_cqe),
                                       ANYVERBS_FIELD(max_mr),
                                       ANYVERBS_FIELD(max_pd),
                                       ANYVERBS_FIELD(max_qp_rd_atom),
                                       ANYVERBS_FIELD(max_qp_init_rd_atom),
                                       ANYVERBS_FIELD(atomic_cap),
                                       ANYVERBS_FIELD(max_mw),
                                       ANYVERBS_FIELD(max_mcast_grp),
                                       ANYVERBS_FIELD(max_mcast_qp_attach),
                                       ANYVERBS_FIELD(max_ah),
                                       ANYVERBS_FIELD(max_srq),
                                       ANYVERBS_FIELD(max_srq_wr),
                                       ANYVERBS_FIELD(max_srq_sge),
                                       ANYVERBS_FIELD(max_pkeys),
                                       ANYVERBS_FIELD(phys_port_cnt)};
    Any result = to_dict(&attributes.orig_attr, fields);
    result["sys_image_guid"] = be64toh(attributes.orig_attr.sys_image_guid);
    result["max_dm_size"] = attributes.max_dm_size;
    result["hca_core_clock"] = attributes.hca_core_clock;
    result["on_demand_paging"] = (attributes.odp_caps.general_caps & IBV_ODP_SUPPORT) != 0;
    return result;
}

Any port_attributes(const Holder& device, nb::handle number) {
    using Struct = ibv_port_attr;
    static constexpr Field fields[] = {ANYVERBS_FIELD(state),          ANYVERBS_FIELD(max_mtu),
                                       ANYVERBS_FIELD(active_mtu),     ANYVERBS_FIELD(gid_tbl_len),
                                       ANYVERBS_FIELD(port_cap_flags), ANYVERBS_FIELD(max_msg_sz),
                                       ANYVERBS_FIELD(pkey_tbl_len),   ANYVERBS_FIELD(lid),
                                       ANYVERBS_FIELD(sm_lid),         ANYVERBS_FIELD(lmc),
                                       ANYVERBS_FIELD(active_width),   ANYVERBS_FIELD(active_speed),
                                       ANYVERBS_FIELD(phys_state),     ANYVERBS_FIELD(link_layer)};
    const Struct port = device.as<Device>()->port(to<std::uint8_t>(number, "port"));
    return to_dict(&port, fields);
}

Any mlx5_capabilities(const Holder& device) {
    using Struct = mlx5::Capabilities;
    static constexpr Field fields[] = {
        ANYVERBS_FIELD(flags),     ANYVERBS_FIELD(tunnel_offloads),    ANYVERBS_FIELD(max_dynamic_doorbells),
        ANYVERBS_FIELD(lag_ports), ANYVERBS_FIELD(log_max_dc_streams), ANYVERBS_FIELD(max_memcpy_length)};
    const Struct capabilities = mlx5::capabilities(*device.as<Device>());
    return to_dict(&capabilities, fields);
}

Any efa_capabilities(const Holder& device) {
    using Struct = efa::Capabilities;
    static constexpr Field fields[] = {ANYVERBS_FIELD(max_send_depth),
                                       ANYVERBS_FIELD(max_receive_depth),
                                       ANYVERBS_FIELD(max_send_pieces),
                                       ANYVERBS_FIELD(max_receive_pieces),
                                       ANYVERBS_FIELD(max_inline_size),
                                       ANYVERBS_FIELD(max_rdma_size),
                                       ANYVERBS_FIELD(read),
                                       ANYVERBS_FIELD(write),
                                       ANYVERBS_FIELD(rnr_retry),
                                       ANYVERBS_FIELD(unsolicited_writes)};
    const Struct capabilities = efa::capabilities(*device.as<Device>());
    return to_dict(&capabilities, fields);
}

}  // namespace

void bind_devices(nb::module_& module) {
    module.def("version", version);
    module.def("use_backend", [](const char* name) { use(name); });
    module.def("backend", [] { return to_str(to_string(backend())); });
    module.def("join_fabric", [](const char* name) { join_fabric(name); });
    nb::class_<Fault>(module, "Fault")
        .def(nb::init<const char*>())
        .def("fired", &Fault::fired)
        .def("lift", &Fault::lift);
    module.def("devices", [] {
        nb::list found;
        for (const DeviceInfo& info : devices()) found.append(describe_device(info));
        return Any(found);
    });

    module.def("open_device", [](const char* name) { return Holder::of(Device::open(name)); });
    module.def("device_info", [](const Holder& device) { return describe_device(device.as<Device>()->info()); });
    module.def("device_attributes", device_attributes);
    module.def("port_attributes", port_attributes);
    module.def("gids", [](const Holder& device, nb::handle port) {
        nb::list found;
        for (const GidEntry& entry : device.as<Device>()->gids(to<std::uint8_t>(port, "port"))) {
            found.append(nb::make_tuple(to_bytes(entry.gid), entry.index, int{entry.type}));
        }
        return Any(found);
    });
    module.def("next_device_event", [](const Holder& device) {
        const std::optional<DeviceEvent> event = device.as<Device>()->try_next_event();
        if (!event) return Any(nb::none());
        return Any(nb::make_tuple(int{event->type}, reinterpret_cast<std::uintptr_t>(event->object), event->port));
    });

    module.def("create_domain",
               [](const Holder& device) { return Holder::of(ProtectionDomain(*device.as<Device>())); });
    module.def("create_thread_domain",
               [](const Holder& device) { return Holder::of(ThreadDomain(*device.as<Device>())); });
    module.def("create_parent_domain", [](const Holder& domain, const Holder& thread) {
        return Holder::of(ProtectionDomain::parent(*domain.as<ProtectionDomain>(), thread.as<ThreadDomain>().get()));
    });
    module.def("create_xrc_domain",
               [](const Holder& device, int file) { return Holder::of(XrcDomain(*device.as<Device>(), file)); });
    module.def("device_of", [](const Holder& owner) {
        return Holder::of(owner.is<cm::Id>() ? owner.as<cm::Id>()->device() : owner.as<ProtectionDomain>()->device());
    });

    module.def("is_mlx5", [](const Holder& device) { return mlx5::is_supported(*device.as<Device>()); });
    module.def("mlx5_capabilities", mlx5_capabilities);
    module.def("is_efa", [](const Holder& device) { return efa::is_supported(*device.as<Device>()); });
    module.def("efa_capabilities", efa_capabilities);
    module.def("efa_handle_number", [](const Holder& peer) { return efa::handle_number(*peer.as<AddressHandle>()); });
}

}  // namespace anyverbs::python
