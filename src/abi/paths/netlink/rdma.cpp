// What RDMA netlink tells of devices and their ports.
#include <rdma/rdma_netlink.h>

#include <cerrno>

#include "abi/paths/netlink/messages.hpp"
#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths::netlink {
namespace {

constexpr std::uint32_t only_port = 1;
constexpr std::uint16_t get_device = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET);
constexpr std::uint16_t get_port = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_PORT_GET);
constexpr std::uint16_t get_system = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET);

void put_device(const DeviceFacts& device, Reply& reply) {
    reply.put(RDMA_NLDEV_ATTR_CAP_FLAGS, device.capabilities);
    reply.put_text(RDMA_NLDEV_ATTR_FW_VERSION, device.firmware);
    reply.put(RDMA_NLDEV_ATTR_NODE_GUID, device.guid);
    reply.put(RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, device.guid);
    reply.put(RDMA_NLDEV_ATTR_DEV_NODE_TYPE, device.node_type);
    if (device.protocol != nullptr) reply.put_text(RDMA_NLDEV_ATTR_DEV_PROTOCOL, device.protocol);
}

void put_port(const DeviceFacts& device, Reply& reply) {
    if (device.lid != 0) {
        reply.put(RDMA_NLDEV_ATTR_CAP_FLAGS, device.port_capabilities);
        reply.put(RDMA_NLDEV_ATTR_SUBNET_PREFIX, device.subnet_prefix);
        reply.put(RDMA_NLDEV_ATTR_LID, device.lid);
        reply.put(RDMA_NLDEV_ATTR_SM_LID, device.manager_lid);
        reply.put(RDMA_NLDEV_ATTR_LMC, device.lid_mask_count);
    }
    reply.put(RDMA_NLDEV_ATTR_PORT_STATE, device.state);
    reply.put(RDMA_NLDEV_ATTR_PORT_PHYS_STATE, device.physical_state);
    if (device.interface != nullptr) {
        reply.put(RDMA_NLDEV_ATTR_NDEV_INDEX, device.interface_index);
        reply.put_text(RDMA_NLDEV_ATTR_NDEV_NAME, device.interface);
    }
}

void describe(const View& view, int position, const Request& request, Reply& reply) {
    const DeviceFacts device = view.facts_of(position);
    const bool is_port = request.header.nlmsg_type == get_port;
    // Linux gives one port the type of a device's message, and a dump of ports their own.
    reply.begin(is_port && request.is_dump() ? get_port : get_device, request.is_dump());
    reply.put(RDMA_NLDEV_ATTR_DEV_INDEX, position);
    reply.put_text(RDMA_NLDEV_ATTR_DEV_NAME, device.name);
    reply.put(RDMA_NLDEV_ATTR_PORT_INDEX, only_port);
    is_port ? put_port(device, reply) : put_device(device, reply);
}

std::optional<std::uint32_t> number_in(const Request& request, std::uint16_t attribute) {
    const auto bytes = find_attribute(request.body, attribute);
    return bytes ? std::optional(value_in<std::uint32_t>(*bytes)) : std::nullopt;
}

}  // namespace

int answer_about_devices(const Request& request, Reply& reply) {
    const std::uint16_t type = request.header.nlmsg_type;
    if (type == get_system) {
        reply.begin(type, false);
        reply.put(RDMA_NLDEV_SYS_ATTR_NETNS_MODE, std::uint8_t{1});    // Every network namespace sees the devices.
        reply.put(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, std::uint8_t{1});  // As ibv_is_fork_initialized says.
        return 0;
    }
    if (type != get_device && type != get_port) return EOPNOTSUPP;
    const View* view = anyverbs_locate_view();
    if (view == nullptr) return EINVAL;
    if (type == get_device && request.is_dump()) {
        for (int position = 0; position < view->devices; ++position) describe(*view, position, request, reply);
        return 0;
    }
    const auto position = number_in(request, RDMA_NLDEV_ATTR_DEV_INDEX);
    if (!position || *position >= static_cast<std::uint32_t>(view->devices)) return EINVAL;
    if (type == get_port && !request.is_dump() && number_in(request, RDMA_NLDEV_ATTR_PORT_INDEX) != only_port)
        return EINVAL;
    describe(*view, static_cast<int>(*position), request, reply);
    return 0;
}

}  // namespace anyverbs::abi::paths::netlink
