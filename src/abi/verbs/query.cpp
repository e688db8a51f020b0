// Questions about a device and its port.

#include <endian.h>
#include <infiniband/verbs.h>

#include <algorithm>
#include <cstring>

#include "abi/entry.hpp"
#include "abi/paths/interfaces.hpp"
#include "abi/verbs/newer.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/objects/context.hpp"

#undef ibv_query_port

using namespace anyverbs;
using namespace anyverbs::abi;

namespace {

const nic::Device& device_of(ibv_context* context) { return nic::Context::from(given(context, "context")).device(); }

const nic::Device& port_of(ibv_context* context, std::uint32_t port) {
    const nic::Device& device = device_of(context);
    nic::Context::from(context).registry().core.host.follow_interface();
    device.check_port(port);
    return device;
}

// The real library reads P_Keys from files.
void check_pkey_port(ibv_context* context, std::uint8_t port) {
    if (device_of(context); port != 1) nic::refuse(ENOENT, "there is no port {}. Set port_num to 1", port);
}

// The caller's struct may be older and shorter than ours, or newer and longer.
template <class T>
void copy_out(const T& value, void* result, std::size_t size) {
    std::memset(given(result, "the result"), 0, size);
    std::memcpy(result, &value, std::min(size, sizeof value));
}

int query_port(ibv_context* context, std::uint8_t port, ibv_port_attr* result, std::size_t size) {
    return returning_errno("ibv_query_port", [&] {
        const ibv_port_attr attributes = port_of(context, port).port_attributes();
        copy_out(attributes, result, size);
        if (const std::uint32_t speed = attributes.active_speed; size >= newer::active_speed_ex_offset + sizeof speed) {
            std::memcpy(reinterpret_cast<std::byte*>(result) + newer::active_speed_ex_offset, &speed, sizeof speed);
        }
    });
}

int query_device_ex(ibv_context* context, const ibv_query_device_ex_input* input, ibv_device_attr_ex* result,
                    std::size_t size) {
    return returning_errno("ibv_query_device", [&] {
        if (input != nullptr && input->comp_mask != 0)
            nic::refuse(EINVAL, "comp_mask is {:#x}, and must be 0", input->comp_mask);
        copy_out(device_of(context).attributes(), result, size);
    });
}

int query_rt_values(ibv_context* context, ibv_values_ex* values) {
    return returning_errno("ibv_query_rt_values_ex", [&] {
        device_of(context).require(device_of(context).caps().has_clock, "clock");
        if (values->comp_mask >= IBV_VALUES_MASK_RESERVED)
            nic::refuse(EINVAL, "comp_mask {:#x} has unknown bits", values->comp_mask);
        // As on ConnectX, the whole count of the clock is in tv_nsec.
        if (values->comp_mask != 0) values->raw_clock = {0, static_cast<long>(nic::now_ns())};
    });
}

std::uint32_t checked_gid_index(const nic::Device& device, std::uint32_t index) {
    if (index >= device.gid_table_length()) {
        nic::refuse(EINVAL, "GID index {} is outside the table of {}", static_cast<int>(index),
                    device.gid_table_length());
    }
    return index;
}

void check_gid_query(std::uint32_t flags, std::size_t entry_size) {
    if (flags != 0) nic::refuse(EINVAL, "flags are {:#x}, and must be 0", flags);
    if (entry_size < sizeof(ibv_gid_entry))
        nic::refuse(EINVAL, "an entry has {} bytes, not {}", sizeof(ibv_gid_entry), entry_size);
}

ibv_gid_entry gid_entry(const nic::Device& device, std::uint32_t index) noexcept {
    const std::uint32_t unwired = device.host() ? paths::interface_index(device.index()) : paths::loopback.index;
    const std::uint32_t interface = device.interface() != nullptr ? device.interface()->index : unwired;
    return {device.gid(index), index, 1, device.gid_type(index), device.is_ethernet() ? interface : 0};
}

}  // namespace

void abi::install_device_operations(verbs_context& context) noexcept {
    context.query_port = query_port;
    context.query_device_ex = query_device_ex;
    context.query_rt_values = query_rt_values;
    context.context.ops._compat_query_device = ibv_query_device;
    context.context.ops._compat_query_port = ibv_query_port;
}

extern "C" {

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
    return query_device_ex(context, nullptr, reinterpret_cast<ibv_device_attr_ex*>(device_attr), sizeof *device_attr);
}

// Programs that call this by name may have the oldest form of the struct.
int ibv_query_port(ibv_context* context, std::uint8_t port_num, _compat_ibv_port_attr* port_attr) {
    return query_port(context, port_num, reinterpret_cast<ibv_port_attr*>(port_attr),
                      offsetof(ibv_port_attr, port_cap_flags2));
}

int ibv_query_gid(ibv_context* context, std::uint8_t port_num, int index, ibv_gid* gid) {
    return returning_minus_one(__func__, [&] {
        const nic::Device& device = port_of(context, port_num);
        *given(gid, "gid") = device.gid(checked_gid_index(device, static_cast<std::uint32_t>(index)));
    });
}

// The result is 0 for InfiniBand and RoCE v1, and 1 for RoCE v2.
int ibv_query_gid_type(ibv_context* context, std::uint8_t port_num, unsigned index, int* type) {
    return returning_minus_one(__func__, [&] {
        const nic::Device& device = port_of(context, port_num);
        const bool filled = device.has_gid(checked_gid_index(device, index));
        *type = filled && device.gid_type(index) == IBV_GID_TYPE_ROCE_V2 ? 1 : 0;
    });
}

int _ibv_query_gid_ex(ibv_context* context, std::uint32_t port_num, std::uint32_t gid_index, ibv_gid_entry* entry,
                      std::uint32_t flags, std::size_t entry_size) {
    bool empty = false;  // Scanning the table is no mistake, so this gets no explanation.
    const int error = returning_errno("ibv_query_gid_ex", [&] {
        check_gid_query(flags, entry_size);
        const nic::Device& device = port_of(context, port_num);
        empty = !device.has_gid(checked_gid_index(device, gid_index));
        if (!empty) copy_out(gid_entry(device, gid_index), entry, entry_size);
    });
    return empty ? errno = ENODATA : error;
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, std::size_t max_entries, std::uint32_t flags,
                             std::size_t entry_size) {
    std::uint32_t count = 0;
    const int error = returning_errno("ibv_query_gid_table", [&] {
        check_gid_query(flags, entry_size);
        const nic::Device& device = port_of(context, 1);
        for (std::uint32_t index = 0; index < device.gid_count(); ++index) {
            if (!device.has_gid(index)) continue;
            if (count == max_entries)
                nic::refuse(EINVAL, "there are {} GIDs, and room for {}", device.gid_count(), max_entries);
            copy_out(gid_entry(device, index), reinterpret_cast<std::byte*>(entries) + count++ * entry_size,
                     entry_size);
        }
    });
    return error != 0 ? -ssize_t{error} : ssize_t{count};
}

int ibv_query_pkey(ibv_context* context, std::uint8_t port_num, int index, __be16* pkey) {
    return returning_minus_one(__func__, [&] {
        check_pkey_port(context, port_num);
        if (index != 0) nic::refuse(ENOENT, "P_Key index {} is outside the table of 1", index);
        *given(pkey, "pkey") = htobe16(nic::Device::default_pkey);
    });
}

int ibv_get_pkey_index(ibv_context* context, std::uint8_t port_num, __be16 pkey) {
    return returning_minus_one(__func__, [&] {
        check_pkey_port(context, port_num);
        if (be16toh(pkey) != nic::Device::default_pkey) {
            nic::refuse(ENOENT, "the port has no P_Key {:#x}: its only one is 0xffff", be16toh(pkey));
        }
    });
}

int ibv_resolve_eth_l2_from_gid(ibv_context* context, ibv_ah_attr* attr, std::uint8_t* eth_mac, std::uint16_t* vid) {
    return -returning_errno(__func__, [&] {
        const nic::Path path = device_of(context).resolve(*given(attr, "attr"));
        if (path.destination == nic::wire_port && !device_of(context).host())
            nic::refuse(EOPNOTSUPP, "another host's MAC address is the kernel's to find");
        if (path.destination == nic::no_port && !path.multicast) nic::refuse(EHOSTUNREACH, "no port has that GID");
        const nic::Device& device = device_of(context);
        std::ranges::copy(path.destination == device.port() ? device.mac() : nic::mac_of(path.destination_gid),
                          eth_mac);
        if (vid != nullptr) *vid = 0xffff;  // No VLAN.
    });
}

}  // extern "C"

ANYVERBS_NEWER_ENTRY(int, ibv_query_port_speed, (ibv_context * context, std::uint32_t port, std::uint64_t* speed)) {
    return returning_errno("ibv_query_port_speed", [&] {
        port_of(context, port);
        *given(speed, "port_speed") = 1000;  // In units of 100 Mb/s, as the port's width and speed give.
    });
}
