#include "abi/paths/tree/readings.hpp"

#include <endian.h>

#include <exception>

#include "abi/paths/interfaces.hpp"
#include "nic/assembly/nic.hpp"
#include "nic/base/explain.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::abi::paths {
namespace {

using Text = nic::ShortText<80>;

Text& fresh_text() {
    thread_local Text text;
    return text = {};
}

const nic::Device& device_at(int position) {
    nic::Core& core = nic::Nic::existing().core;
    core.host.follow_interface();
    return core.devices[position];
}

ibv_port_attr port_of(int device) noexcept {
    // A process that has opened no device has no thread to fire the rules that wait for a time.
    if (nic::Inspector* inspector = nic::Inspector::if_any()) {
        try {
            const nic::Guard guard(nic::Nic::existing().core.control);
            inspector->on_call("open", nullptr, nullptr);
        } catch (const std::exception&) {  // Rules that fail calls do not reach files.
        }
    }
    return device_at(device).port_attributes();
}

bool is_up(int device) noexcept { return port_of(device).state == IBV_PORT_ACTIVE; }

// Of a RoCE port. Adds its name to `name`, and returns its index.
std::uint32_t find_interface(const nic::Device& device, Text& name) {
    if (const settings::Interface* real = device.interface()) {
        name.add("{}", real->name);
        return real->index;
    }
    const auto rail = static_cast<std::uint8_t>(device.index());
    const nic::HostId host = device.host();
    const Interface interface = host ? interface_at({*host, rail}, false) : loopback;
    name.add("{}", interface.name.data());
    return interface.index;
}

}  // namespace

Content read_state(int device, std::uint32_t /*index*/) { return is_up(device) ? "4: ACTIVE\n" : "1: DOWN\n"; }

Content read_physical_state(int device, std::uint32_t /*index*/) {
    return is_up(device) ? "5: LinkUp\n" : "2: Polling\n";
}

Content read_gid(int device, std::uint32_t index) {
    const ibv_gid gid = device_at(device).gid(index);
    Text& text = fresh_text();
    for (std::size_t i = 0; i < sizeof gid; i += 2)
        text.add("{:02x}{:02x}{}", gid.raw[i], gid.raw[i + 1], i + 2 < sizeof gid ? ':' : '\n');
    return text.view();
}

Content read_gid_type(int device, std::uint32_t index) {
    const nic::Device& found = device_at(device);
    if (!found.has_gid(index)) return std::nullopt;
    return found.gid_type(index) == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2\n" : "IB/RoCE v1\n";
}

Content read_gid_interface(int device, std::uint32_t index) {
    const nic::Device& found = device_at(device);
    if (!found.is_ethernet() || !found.has_gid(index)) return std::nullopt;
    Text& text = fresh_text();
    find_interface(found, text);
    return text.add("\n").view();
}

DeviceFacts facts_of(int position) {
    const ibv_port_attr port = port_of(position);
    const nic::Device& device = device_at(position);
    thread_local ibv_device_attr attributes;
    attributes = device.attributes().orig_attr;
    DeviceFacts facts{.name = &device.name[0],
                      .firmware = &attributes.fw_ver[0],
                      .protocol = port.link_layer == IBV_LINK_LAYER_INFINIBAND ? "ib" : nullptr,
                      .capabilities = attributes.device_cap_flags,
                      .guid = be64toh(device.guid()),
                      .subnet_prefix = be64toh(device.gid(0).global.subnet_prefix),
                      .port_capabilities = port.port_cap_flags,
                      .lid = port.lid,
                      .manager_lid = port.sm_lid,
                      .lid_mask_count = port.lmc,
                      .node_type = static_cast<std::uint8_t>(device.node_type),
                      .state = static_cast<std::uint8_t>(port.state),
                      .physical_state = port.phys_state};
    if (device.is_ethernet()) {
        Text& name = fresh_text();
        facts.protocol = "roce";
        facts.interface_index = find_interface(device, name);
        facts.interface = name.view().data();
    }
    return facts;
}

}  // namespace anyverbs::abi::paths
