#include "api/rail_domains.hpp"

#include <map>
#include <mutex>
#include <random>

namespace anyverbs::detail {
namespace {

Mutex sharing;

bool has_failed(const ProtectionDomain& domain) try {
    return domain.device().port().state != IBV_PORT_ACTIVE;
} catch (const Error&) {
    return true;
}

}  // namespace

ProtectionDomain domain_over(const std::vector<Device>& devices) {
    const std::shared_ptr<DomainNode> first = shared_domain(devices.front());
    if (devices.size() == 1) return owner_of<ProtectionDomain>(first);
    using Known = std::map<std::vector<const ibv_context*>, std::weak_ptr<DomainNode>>;
    std::vector<const ibv_context*> contexts;
    contexts.reserve(devices.size());
    for (const Device& device : devices) contexts.push_back(device.raw());
    const std::lock_guard guard(sharing);
    static Known* known = nullptr;  // Must outlast other statics.
    if (sharing.mend() || known == nullptr) known = new Known;
    std::erase_if(*known, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<DomainNode> node = (*known)[contexts].lock();
    if (!node) {
        node = std::make_shared<DomainNode>(first->device);
        node->rails = std::make_shared<RailDomains>(devices);
        node->raw = first->raw;
        (*known)[contexts] = node;
    }
    return owner_of<ProtectionDomain>(node);
}

// A key of another domain is then unlikely to be taken for one of ours.
RailDomains::RailDomains(const std::vector<Device>& devices) : last_key_(std::random_device()()) {
    for (const Device& device : devices) domains_.push_back(owner_of<ProtectionDomain>(shared_domain(device)));
}

std::unique_lock<Mutex> RailDomains::lock() {
    std::unique_lock guard(mutex_);
    if (mutex_.mend()) abandon(keys_);
    return guard;
}

std::optional<RailDomains::Keys> RailDomains::find(std::uint32_t key) {
    const auto guard = lock();
    const auto found = keys_.find(key);
    return found != keys_.end() ? std::optional(found->second) : std::nullopt;
}

RailDomains::Entry::Entry(std::shared_ptr<RailDomains> rails,
                          const std::function<MemoryRegion(const ProtectionDomain&)>& make)
    : rails_(std::move(rails)) {
    Keys keys;
    for (std::size_t rail = 0; rail != rails_->size(); ++rail) {
        try {
            const ibv_mr& made = *regions_.emplace_back(make(rails_->domain(rail))).raw();
            keys.local.at(rail) = made.lkey;
            keys.remote.at(rail) = made.rkey;
        } catch (const Error&) {
            if (!has_failed(rails_->domain(rail)) || (regions_.empty() && rail + 1 == rails_->size())) throw;
        }
    }
    raw_ = *first().raw();
    const auto guard = rails_->lock();
    while (!rails_->keys_.emplace(++rails_->last_key_, keys).second) {
    }
    raw_.lkey = raw_.rkey = rails_->last_key_;
}

RailDomains::Entry::~Entry() {
    const auto guard = rails_->lock();
    rails_->keys_.erase(raw_.lkey);
}

}  // namespace anyverbs::detail
