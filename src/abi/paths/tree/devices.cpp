// Describes the devices as Linux would. The facts come from the objects that answer the verbs, so the two agree.
#include <endian.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "abi/paths/interfaces.hpp"
#include "abi/paths/tree/pci.hpp"
#include "abi/paths/tree/readings.hpp"
#include "abi/paths/tree/tree.hpp"
#include "abi/paths/view.hpp"
#include "nic/assembly/nic.hpp"
#include "nic/base/race_detector.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::abi::paths {
namespace {

using settings::NicKind;

PciFunction card_of(const nic::Device& device, NicKind kind) {
    const auto part = static_cast<std::uint16_t>(device.caps().part_id);
    const std::uint32_t class_code = device.lid() != 0 ? 0x020700 : 0x020000;  // InfiniBand, or Ethernet.
    switch (kind) {
        case NicKind::mlx5: return {"mlx5_core", 0x15b3, part, class_code};
        case NicKind::efa: return {"efa", 0x1d0f, part, class_code};
        case NicKind::generic: break;
    }
    return {"anyverbs", own_pci_vendor, part, class_code};
}

std::string in_groups(__be64 half) {
    const std::uint64_t value = be64toh(half);
    return fmt::format("{:04x}:{:04x}:{:04x}:{:04x}", value >> 48, value >> 32 & 0xffff, value >> 16 & 0xffff,
                       value & 0xffff);
}

const char* link_layer_name(std::uint8_t layer) {
    switch (layer) {
        case IBV_LINK_LAYER_INFINIBAND: return "InfiniBand";
        case IBV_LINK_LAYER_ETHERNET: return "Ethernet";
        default: return "Unknown";
    }
}

// `card` is empty for one that belongs to no card of ours.
void add_simulated_interface(Tree& tree, const Interface& interface, const std::string& card) {
    const std::string folder = (card.empty() ? "/sys/devices/anyverbs" : card) + "/net/" + interface.name.data();
    const auto file = [&](const char* name, const std::string& line) { tree.add_file(folder + "/" + name, line); };
    std::string address;
    for (std::size_t i = 0; i < interface.hardware_bytes; ++i)
        address += fmt::format("{}{:02x}", i == 0 ? "" : ":", interface.hardware_address[i]);
    tree.add_to_class("net", folder, card);
    file("address", address);
    file("addr_len", std::to_string(interface.hardware_bytes));
    file("type", std::to_string(interface.hardware_type));
    file("ifindex", std::to_string(interface.index));
    file("iflink", std::to_string(interface.index));
    file("flags", fmt::format("{:#x}", interface.flags & ~IFF_RUNNING));
    file("mtu", std::to_string(interface.mtu));
    file("tx_queue_len", std::to_string(queue_length));
    file("speed", std::to_string(megabits_per_second));
    file("duplex", "full");
    file("carrier", "1");
    file("operstate", "up");
    file("dev_id", "0x0");
    file("dev_port", "0");
}

// An EFA card has none: its host's interface is another card's.
void add_interface(Tree& tree, const nic::Device& device, NicKind kind, const std::string& card) {
    if (const nic::HostId host = device.host()) {
        const Interface interface = interface_at({*host, static_cast<std::uint8_t>(device.index())}, device.lid() != 0);
        add_simulated_interface(tree, interface, kind != NicKind::efa ? card : "");
        tree.add_link("/sys/class/net/lo", "/sys/devices/virtual/net/lo");
    } else if (kind != NicKind::efa) {
        const std::string name = device.interface() != nullptr ? device.interface()->name : "lo";
        tree.add_link(card + "/net/" + name, "/sys/class/net/" + name);
    }
}

void add_counters(Tree& tree, const std::string& port, int device, NicKind kind) {
    const auto add = [&](const char* name, Counter counter) {
        tree.add_changing_file(port + name, read_counter, device, static_cast<std::uint32_t>(counter));
    };
    if (kind == NicKind::efa) {
        add("/hw_counters/tx_bytes", Counter::sent_bytes);
        add("/hw_counters/rx_bytes", Counter::received_bytes);
        add("/hw_counters/tx_pkts", Counter::sent_packets);
        add("/hw_counters/rx_pkts", Counter::received_packets);
        return;
    }
    add("/counters/port_xmit_data", Counter::sent_words);
    add("/counters/port_rcv_data", Counter::received_words);
    add("/counters/port_xmit_packets", Counter::sent_packets);
    add("/counters/port_rcv_packets", Counter::received_packets);
    // These count what goes wrong in a cable or a switch, and there is neither.
    for (const char* name :
         {"symbol_error", "link_error_recovery", "local_link_integrity_errors", "excessive_buffer_overrun_errors",
          "port_rcv_errors", "port_rcv_remote_physical_errors", "port_rcv_switch_relay_errors",
          "port_rcv_constraint_errors", "port_xmit_constraint_errors", "VL15_dropped"})
        tree.add_file(port + "/counters/" + name, "0");
}

void add_port(Tree& tree, const std::string& folder, const nic::Device& device) {
    const auto file = [&](const char* name, const std::string& line) { tree.add_file(folder + "/" + name, line); };
    const ibv_port_attr port = device.port_attributes();
    tree.add_changing_file(folder + "/state", read_state, device.index());
    tree.add_changing_file(folder + "/phys_state", read_physical_state, device.index());
    file("rate", "100 Gb/sec (4X EDR)");
    file("link_layer", link_layer_name(port.link_layer));
    file("lid", fmt::format("{:#x}", port.lid));
    file("lid_mask_count", std::to_string(port.lmc));
    file("sm_lid", fmt::format("{:#x}", port.sm_lid));
    file("sm_sl", std::to_string(port.sm_sl));
    file("cap_mask", fmt::format("{:#010x}", port.port_cap_flags));
    file("pkeys/0", fmt::format("{:#06x}", nic::Device::default_pkey));
    for (std::uint32_t index = 0; index < device.gid_table_length(); ++index) {
        const auto add = [&](const char* table, decltype(Node::read) read) {
            tree.add_changing_file(fmt::format("{}/{}/{}", folder, table, index), read, device.index(), index);
        };
        add("gids", read_gid);
        add("gid_attrs/types", read_gid_type);
        add("gid_attrs/ndevs", read_gid_interface);
    }
}

void add_device(Tree& tree, const nic::Device& device, const settings::Settings& settings) {
    const NicKind kind = settings.nics[device.index()];
    const std::string name = &device.name[0];
    const std::string card = add_pci_card(tree, card_of(device, kind), device.index(), settings.nics.size());
    add_interface(tree, device, kind, card);

    const std::string folder = card + "/infiniband/" + name;
    const auto file = [&](const char* leaf, const std::string& line) { tree.add_file(folder + "/" + leaf, line); };
    const ibv_device_attr attributes = device.attributes().orig_attr;
    tree.add_to_class("infiniband", folder, card);
    file("node_type", device.node_type == IBV_NODE_CA ? "1: CA" : "7: unspecified");
    file("node_desc", (settings.host ? settings::host_name(*settings.host) : "anyverbs") + " " + name);
    file("node_guid", in_groups(attributes.node_guid));
    file("sys_image_guid", in_groups(attributes.sys_image_guid));
    file("fw_ver", &attributes.fw_ver[0]);
    file("board_id", "anyverbs");
    if (kind != NicKind::efa) {
        file("hca_type", kind == NicKind::mlx5 ? fmt::format("MT{}", attributes.vendor_part_id) : "anyverbs");
        file("hw_rev", fmt::format("{:x}", attributes.hw_ver));
    }
    add_port(tree, folder + "/ports/1", device);
    add_counters(tree, folder + "/ports/1", device.index(), kind);

    const std::string node_name = &device.dev_name[0];
    const std::string uverbs = card + "/infiniband_verbs/" + node_name;
    tree.add_to_class("infiniband_verbs", uverbs, card);
    tree.add_file(uverbs + "/ibdev", name);
    tree.add_file(uverbs + "/abi_version", "1");
    tree.add("/dev/infiniband/" + node_name, Node::Type::device);
}

// libfabric looks for these two, to learn whether the kernel can register a GPU's memory.
Content read_kernel_symbols(int /*device*/, std::uint32_t /*index*/) try {
    thread_local std::string text;
    text =
        "0000000000000000 T ib_register_peer_memory_client\t[ib_uverbs]\n0000000000000000 T "
        "ib_umem_dmabuf_get\t[ib_uverbs]\n";
    const nic::Descriptor file(static_cast<int>(syscall(SYS_openat, AT_FDCWD, "/proc/kallsyms", O_RDONLY | O_CLOEXEC)));
    std::array<char, 4096> block;
    for (long got = 0; (got = syscall(SYS_read, file.get(), block.data(), block.size())) > 0;)
        text.append(block.data(), got);
    return text;
} catch (const std::bad_alloc&) {
    return std::nullopt;
}

class Description {
public:
    explicit Description(const nic::Core& core) {
        tree_.add_file("/sys/class/infiniband_verbs/abi_version", "6");
        tree_.add("/dev/infiniband/rdma_cm", Node::Type::device);
        tree_.add_file("/sys/module/nvidia_peermem/version", "1.0");
        tree_.add_changing_file("/proc/kallsyms", read_kernel_symbols, 0);
        for (const nic::Device& device : core.devices) add_device(tree_, device, core.settings);
        nodes_ = tree_.nodes();
        view_ = {nodes_, static_cast<int>(core.devices.size()), facts_of};
    }

    [[nodiscard]] const View& view() const { return view_; }

private:
    Tree tree_;
    std::vector<Node> nodes_;
    View view_;
};

// Not a static with a guard, on which the child of an ill-timed fork would wait for ever.
std::atomic<Description*> the_description{nullptr};

}  // namespace
}  // namespace anyverbs::abi::paths

const anyverbs::abi::paths::View* anyverbs_locate_view() noexcept try {
    using namespace anyverbs::abi::paths;
    namespace race_detector = anyverbs::nic::race_detector;
    Description* description = the_description.load();
    if (description == nullptr) {
        auto made = std::make_unique<Description>(anyverbs::nic::Nic::obtain().core);
        if (the_description.compare_exchange_strong(description, race_detector::made(made.get())))
            description = made.release();
    }
    return &race_detector::found(description).view();
} catch (const std::exception&) {
    return nullptr;
}
