// `anyverbs devices`: asks our libibverbs, as any program would.
#include <arpa/inet.h>
#include <fmt/core.h>
#include <infiniband/verbs.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include "cli/commands.hpp"
#include "cli/text.hpp"
#include "cli/verbs.hpp"

namespace anyverbs::cli {
namespace {

struct Gid {
    int index;
    std::string address;
    std::string version;  // Of RoCE. Empty on other link layers.
};

struct Port {
    int number;
    std::string link_layer;
    std::string state;
    int lid;
    std::vector<Gid> gids;
};

struct Device {
    std::string name;
    std::string guid;
    std::vector<Port> ports;
};

void check(int error, const std::string& action) {
    if (error != 0) throw std::system_error(error, std::generic_category(), "cannot " + action);
}

const char* roce_version(std::uint32_t type) {
    switch (type) {
        case IBV_GID_TYPE_ROCE_V1: return "RoCE v1";
        case IBV_GID_TYPE_ROCE_V2: return "RoCE v2";
        default: return "";
    }
}

const char* link_layer_name(std::uint8_t layer) {
    switch (layer) {
        case IBV_LINK_LAYER_INFINIBAND: return "InfiniBand";
        case IBV_LINK_LAYER_ETHERNET: return "Ethernet";
        default: return "Unknown";
    }
}

Port query_port(const Verbs& verbs, ibv_context* context, std::uint8_t number) {
    ibv_port_attr port{};
    check(verbs.query_port(context, number, reinterpret_cast<_compat_ibv_port_attr*>(&port)), "query a port");
    Port found{number, link_layer_name(port.link_layer), verbs.port_state_str(port.state), port.lid};
    for (int index = 0; index < port.gid_tbl_len; ++index) {
        ibv_gid_entry entry{};
        const int error = verbs.query_gid(context, number, index, &entry, 0, sizeof entry);
        if (error == ENODATA) continue;
        check(error, "query a GID");
        std::array<char, INET6_ADDRSTRLEN> text{};
        inet_ntop(AF_INET6, entry.gid.raw, text.data(), text.size());
        found.gids.push_back({index, text.data(), roce_version(entry.gid_type)});
    }
    return found;
}

Device query_device(const Verbs& verbs, ibv_device* device) {
    const std::unique_ptr<ibv_context, int (*)(ibv_context*)> context(verbs.open_device(device), verbs.close_device);
    if (!context) throw std::system_error(errno, std::generic_category(), "cannot open a device (try anyverbs doctor)");
    ibv_device_attr attributes{};
    check(verbs.query_device(context.get(), &attributes), "query a device");
    Device found{device->name, fmt::format("{:016x}", be64toh(attributes.node_guid))};
    for (std::uint8_t port = 1; port <= attributes.phys_port_cnt; ++port)
        found.ports.push_back(query_port(verbs, context.get(), port));
    return found;
}

void print(const Device& device) {
    std::printf("%s\n  GUID    %s\n", device.name.c_str(), device.guid.c_str());
    for (const Port& port : device.ports) {
        std::printf("  port %d  %s, %s, LID %d\n", port.number, port.link_layer.c_str(), port.state.c_str(), port.lid);
        for (const Gid& gid : port.gids) {
            const std::string suffix = gid.version.empty() ? "" : " (" + gid.version + ")";
            std::printf("  GID %d   %s%s\n", gid.index, gid.address.c_str(), suffix.c_str());
        }
    }
}

std::string json_gid(const Gid& gid) {
    return fmt::format(R"({{"index": {}, "gid": {}, "type": {}}})", gid.index, json_text(gid.address),
                       json_text_or_null(gid.version));
}

std::string json_port(const Port& port) {
    return fmt::format(R"({{"port": {}, "link_layer": {}, "state": {}, "lid": {}, "gids": {}}})", port.number,
                       json_text(port.link_layer), json_text(port.state), port.lid,
                       json_list(port.gids, json_gid, "      "));
}

std::string json_device(const Device& device) {
    return fmt::format(R"({{"name": {}, "guid": {}, "ports": {}}})", json_text(device.name), json_text(device.guid),
                       json_list(device.ports, json_port, "    "));
}

}  // namespace

int list_devices(const settings::Settings& settings, bool json) {
    const Verbs verbs;
    int count = 0;
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(verbs.get_device_list(&count),
                                                                    verbs.free_device_list);
    if (!list) throw std::system_error(errno, std::generic_category(), "cannot list the devices");
    std::vector<Device> devices;
    for (ibv_device* device : std::span(list.get(), count)) devices.push_back(query_device(verbs, device));
    if (json) {
        const std::string host = settings.host ? settings::host_name(*settings.host) : "";
        std::puts(fmt::format(R"({{"host": {}, "devices": {}}})", json_text_or_null(host),
                              json_list(devices, json_device, "  "))
                      .c_str());
    } else {
        for (const Device& device : devices) print(device);
    }
    return EXIT_SUCCESS;
}

}  // namespace anyverbs::cli
