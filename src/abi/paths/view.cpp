// Describes the devices as Linux would. The facts come from the objects that answer the verbs, so the two agree.
#include "abi/paths/view.hpp"

#include <endian.h>
#include <fmt/core.h>

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "nic/assembly/nic.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/race_detector.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::abi::paths {
namespace {

using settings::NicKind;

struct Card {
    const char* driver;
    const char* pci_vendor;  // Null if it is not on the PCI bus.
    const char* pci_device;
    bool has_netdev;
};

constexpr Card card_of(NicKind kind) {
    switch (kind) {
        case NicKind::mlx5: return {"mlx5_core", "0x15b3", "0x101b", true};
        case NicKind::efa: return {"efa", "0x1d0f", "0xefa1", false};
        case NicKind::generic: break;
    }
    return {"anyverbs", nullptr, nullptr, true};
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

std::string netdev_of(const nic::Device& device) {
    return device.interface() != nullptr ? device.interface()->name : "lo";
}

bool is_up(int device) noexcept {
    nic::Core& core = nic::Nic::existing().core;
    // A process that has opened no device has no thread to fire the rules that wait for a time.
    if (nic::Inspector* inspector = nic::Inspector::if_any()) {
        try {
            const nic::Guard guard(core.control);
            inspector->on_call("open", nullptr, nullptr);
        } catch (const std::exception&) {  // Rules that fail calls do not reach files.
        }
    }
    core.host.follow_interface();
    return core.devices[device].port_attributes().state == IBV_PORT_ACTIVE;
}

const char* read_state(int device, std::uint32_t /*index*/) { return is_up(device) ? "4: ACTIVE\n" : "1: DOWN\n"; }
const char* read_physical_state(int device, std::uint32_t /*index*/) {
    return is_up(device) ? "5: LinkUp\n" : "2: Polling\n";
}

// The text lasts until this thread's next call.
const char* read_gid(int device, std::uint32_t index) {
    nic::Core& core = nic::Nic::existing().core;
    core.host.follow_interface();
    const ibv_gid gid = core.devices[device].gid(index);
    thread_local nic::ShortText<48> text;
    text = {};
    for (std::size_t i = 0; i < sizeof gid; i += 2)
        text.add("{:02x}{:02x}{}", gid.raw[i], gid.raw[i + 1], i + 2 < sizeof gid ? ':' : '\n');
    return text.view().data();
}

class Tree {
public:
    explicit Tree(const nic::Core& core) {
        add_file("/sys/class/infiniband_verbs/abi_version", "6");
        add("/dev/infiniband/rdma_cm", Node::Type::device);
        for (const nic::Device& device : core.devices) {
            add_device(device, card_of(core.settings.nics[device.index()]));
        }
        for (const auto& [path, entry] : entries_)
            nodes_.push_back({path.c_str(), entry.type, entry.text.c_str(), entry.read, entry.device, entry.index});
        view_ = nodes_;
    }

    [[nodiscard]] const View& view() const { return view_; }

private:
    struct Entry {
        Node::Type type;
        std::string text;
        decltype(Node::read) read = nullptr;
        int device = 0;
        std::uint32_t index = 0;
    };

    // The folders above it come too, up to the root.
    void add(const std::string& path, Node::Type type, const std::string& text = {}) {
        const bool is_new = entries_.try_emplace(path, Entry{type, text}).second;
        if (const std::size_t slash = path.rfind('/'); is_new && slash != 0) {
            add(path.substr(0, slash), Node::Type::folder);
        }
    }

    void add_file(const std::string& path, const std::string& line) { add(path, Node::Type::file, line + "\n"); }

    void add_changing_file(const std::string& path, decltype(Node::read) read, const nic::Device& device,
                           std::uint32_t index = 0) {
        add(path, Node::Type::file);
        entries_.at(path) = {Node::Type::file, "", read, device.index(), index};
    }

    // The target is given from /sys, and stored as a relative path, which programs such as hwloc expect.
    void add_link(const std::string& path, std::string target) {
        target.erase(0, sizeof "/sys");
        for (const char letter : path.substr(sizeof "/sys")) {
            if (letter == '/') target.insert(0, "../");
        }
        add(path, Node::Type::link, target);
    }

    // Returns its folder.
    std::string add_parent(int position, const Card& card) {
        if (card.pci_vendor == nullptr) return fmt::format("/sys/devices/anyverbs.{}", position);
        const std::string address = fmt::format(ANYVERBS_PCI_BUS ":{:02x}.0", position);
        std::string parent = "/sys/devices/pci" ANYVERBS_PCI_BUS "/" + address;
        add_link("/sys/bus/pci/devices/" + address, parent);
        add_file(parent + "/vendor", card.pci_vendor);
        add_file(parent + "/device", card.pci_device);
        add_file(parent + "/current_link_speed", "16.0 GT/s PCIe");
        add_file(parent + "/current_link_width", "16");
        return parent;
    }

    void add_device(const nic::Device& device, const Card& card) {
        const std::string name = &device.name[0];
        const std::string node_name = &device.dev_name[0];
        const std::string parent = add_parent(device.index(), card);
        // Not under /sys/bus/pci, where it would hide a real driver of that name.
        const std::string driver = std::string("/sys/bus/anyverbs/drivers/") + card.driver;
        add(driver, Node::Type::folder);
        add_link(parent + "/driver", driver);
        add_file(parent + "/numa_node", "-1");
        if (card.has_netdev) add_link(parent + "/net/" + netdev_of(device), "/sys/class/net/" + netdev_of(device));

        const std::string folder = parent + "/infiniband/" + name;
        const ibv_device_attr attributes = device.attributes().orig_attr;
        add_link(&device.ibdev_path[0], folder);
        add_link(folder + "/device", parent);
        add_file(folder + "/node_type", device.node_type == IBV_NODE_CA ? "1: CA" : "7: unspecified");
        add_file(folder + "/node_desc", "anyverbs " + name);
        add_file(folder + "/node_guid", in_groups(attributes.node_guid));
        add_file(folder + "/sys_image_guid", in_groups(attributes.sys_image_guid));
        add_file(folder + "/fw_ver", &attributes.fw_ver[0]);
        add_file(folder + "/board_id", "anyverbs");
        add_port(folder + "/ports/1", device);

        const std::string uverbs = parent + "/infiniband_verbs/" + node_name;
        add_link(&device.dev_path[0], uverbs);
        add_link(uverbs + "/device", parent);
        add_file(uverbs + "/ibdev", name);
        add_file(uverbs + "/abi_version", "1");
        add("/dev/infiniband/" + node_name, Node::Type::device);
    }

    void add_port(const std::string& folder, const nic::Device& device) {
        const ibv_port_attr port = device.port_attributes();
        add_changing_file(folder + "/state", read_state, device);
        add_changing_file(folder + "/phys_state", read_physical_state, device);
        add_file(folder + "/rate", "100 Gb/sec (4X EDR)");
        add_file(folder + "/link_layer", link_layer_name(port.link_layer));
        add_file(folder + "/lid", fmt::format("{:#x}", port.lid));
        add_file(folder + "/lid_mask_count", std::to_string(port.lmc));
        add_file(folder + "/pkeys/0", fmt::format("{:#06x}", nic::Device::default_pkey));
        add(folder + "/gid_attrs/ndevs", Node::Type::folder);
        // An interface may get more addresses.
        const std::uint32_t count = device.interface() != nullptr ? device.gid_table_length() : device.gid_count();
        for (std::uint32_t index = 0; index < count; ++index) {
            const auto entry = [&](const char* table) { return fmt::format("{}/{}/{}", folder, table, index); };
            add_changing_file(entry("gids"), read_gid, device, index);
            add_file(entry("gid_attrs/types"),
                     device.gid_type(index) == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
            if (port.link_layer == IBV_LINK_LAYER_ETHERNET) add_file(entry("gid_attrs/ndevs"), netdev_of(device));
        }
    }

    std::map<std::string, Entry> entries_;
    std::vector<Node> nodes_;
    View view_;
};

// Not a static with a guard, on which the child of an ill-timed fork would wait for ever.
std::atomic<Tree*> the_tree{nullptr};

}  // namespace
}  // namespace anyverbs::abi::paths

const anyverbs::abi::paths::View* anyverbs_locate_view() noexcept try {
    using namespace anyverbs::abi::paths;
    namespace race_detector = anyverbs::nic::race_detector;
    Tree* tree = the_tree.load();
    if (tree == nullptr) {
        auto made = std::make_unique<Tree>(anyverbs::nic::Nic::obtain().core);
        if (the_tree.compare_exchange_strong(tree, race_detector::made(made.get()))) tree = made.release();
    }
    return &race_detector::found(tree).view();
} catch (const std::exception&) {
    return nullptr;
}
