// Which devices a listener or a connection uses.
#include <fmt/format.h>

#include <map>
#include <mutex>

#include "anyverbs/backend.hpp"
#include "anyverbs/vendors/efa.hpp"
#include "api/connection/meeting.hpp"

namespace anyverbs::detail {
namespace {

constexpr const char* call = "ConnectionOptions";
constexpr std::chrono::milliseconds least_peer_timeout{100};

Mutex opening;

// Each is opened once, so that its connections share a domain. The connection manager does that for all but EFA.
Device open_shared(const std::string& name) {
    using Known = std::map<std::string, std::weak_ptr<DeviceNode>>;
    const std::lock_guard guard(opening);
    static Known* known = nullptr;  // Must outlast other statics.
    if (opening.mend() || known == nullptr) known = new Known;
    if (const auto found = known->find(name); found != known->end()) {
        if (const auto node = found->second.lock()) return owner_of<Device>(node);
    }
    if (name.empty()) fail(call, EINVAL, "the name of a device is empty");
    Device device = Device::open(name);
    if (!efa::is_supported(device)) {
        std::vector<Device> managed = cm::devices();
        const auto same = std::ranges::find(managed, name, [](const Device& other) { return other.info().name; });
        if (same != managed.end()) device = std::move(*same);
    }
    (*known)[name] = share<DeviceNode>(device);
    return device;
}

// Nothing if the connection manager has a device, and EFA is not demanded.
std::vector<std::string> default_names() {
    const auto is_efa = [](const DeviceInfo& info) {
        return info.name.starts_with("efa") || info.name.starts_with("rdmap");
    };
    const std::vector<DeviceInfo> all = devices();
    if (backend() != Backend::efa && (all.empty() || !std::ranges::all_of(all, is_efa))) return {};
    const Device first = Device::open();
    return efa::is_supported(first) ? std::vector{first.info().name} : std::vector<std::string>();
}

}  // namespace

Devices::Devices(const ConnectionOptions& options) {
    if (options.peer_timeout < least_peer_timeout) {
        fail(call, EINVAL, "peer_timeout is {:g} s, and must be at least 0.1 s",
             std::chrono::duration<double>(options.peer_timeout).count());
    }
    check_limit(call, "the number of devices", options.devices.size(), most_rails, "a connection");
    const std::vector<std::string> names = options.devices.empty() ? default_names() : options.devices;
    std::vector<Device> opened;
    for (const std::string& name : names) {
        if (std::ranges::count(names, name) > 1) fail(call, EINVAL, "devices names {:?} twice. Give each once", name);
        const bool is_efa = efa::is_supported(opened.emplace_back(open_shared(name)));
        if (opened.size() > 1 && is_efa != are_efa)
            fail(call, EINVAL, "devices has {}, of which only some are EFA. Give devices of one kind",
                 fmt::join(names, ", "));
        are_efa = is_efa;
    }
    if (!opened.empty()) domain = share<DomainNode>(domain_over(opened));
}

}  // namespace anyverbs::detail
