// `anyverbs devices`: asks our libibverbs, as any program would.
#include <arpa/inet.h>
#include <infiniband/verbs.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <system_error>

#include "cli/commands.hpp"
#include "cli/verbs.hpp"

namespace anyverbs::cli {
namespace {

void check(int error, const std::string& action) {
    if (error != 0) throw std::system_error(error, std::generic_category(), "cannot " + action);
}

const char* gid_type_suffix(std::uint32_t type) {
    switch (type) {
        case IBV_GID_TYPE_ROCE_V1: return " (RoCE v1)";
        case IBV_GID_TYPE_ROCE_V2: return " (RoCE v2)";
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

void print_port(const Verbs& verbs, ibv_context* context, std::uint8_t number) {
    ibv_port_attr port{};
    check(verbs.query_port(context, number, reinterpret_cast<_compat_ibv_port_attr*>(&port)), "query a port");
    std::printf("  port %d  %s, %s, LID %d\n", number, link_layer_name(port.link_layer),
                verbs.port_state_str(port.state), port.lid);
    for (int index = 0; index < port.gid_tbl_len; ++index) {
        ibv_gid_entry entry{};
        const int error = verbs.query_gid(context, number, index, &entry, 0, sizeof entry);
        if (error == ENODATA) continue;
        check(error, "query a GID");
        std::array<char, INET6_ADDRSTRLEN> text{};
        inet_ntop(AF_INET6, entry.gid.raw, text.data(), text.size());
        std::printf("  GID %d   %s%s\n", index, text.data(), gid_type_suffix(entry.gid_type));
    }
}

void print_device(const Verbs& verbs, ibv_device* device) {
    const std::unique_ptr<ibv_context, int (*)(ibv_context*)> context(verbs.open_device(device), verbs.close_device);
    if (!context) throw std::system_error(errno, std::generic_category(), "cannot open a device (try anyverbs doctor)");
    ibv_device_attr attributes{};
    check(verbs.query_device(context.get(), &attributes), "query a device");
    std::printf("%s\n  GUID    %016lx\n", device->name, be64toh(attributes.node_guid));
    for (std::uint8_t port = 1; port <= attributes.phys_port_cnt; ++port) print_port(verbs, context.get(), port);
}

}  // namespace

int list_devices() {
    const Verbs verbs;
    int count = 0;
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(verbs.get_device_list(&count),
                                                                    verbs.free_device_list);
    if (!list) throw std::system_error(errno, std::generic_category(), "cannot list the devices");
    for (ibv_device* device : std::span(list.get(), count)) print_device(verbs, device);
    return EXIT_SUCCESS;
}

}  // namespace anyverbs::cli
