// A protection domain that spans several devices, for connections with several rails.
//
// Memory in it is registered on each device. A Slice and a RemoteBuffer have room for one key, so they get a number of
// ours that stands for all the real ones. It is not used again, so a peer can remember what it stands for.
#pragma once

#include <array>
#include <functional>
#include <unordered_map>
#include <vector>

#include "api/node.hpp"

namespace anyverbs::detail {

inline constexpr std::size_t most_rails = 8;
using RailKeys = std::array<std::uint32_t, most_rails>;

// The domain that all connections on these devices share.
ProtectionDomain domain_over(const std::vector<Device>& devices);

class RailDomains {
public:
    struct Keys {
        RailKeys local{};
        RailKeys remote{};
    };

    // Some memory, registered on every device that still works.
    class Entry {
    public:
        Entry(std::shared_ptr<RailDomains> rails, const std::function<MemoryRegion(const ProtectionDomain&)>& make);
        Entry(const Entry&) = delete;
        Entry& operator=(const Entry&) = delete;
        ~Entry();

        [[nodiscard]] const MemoryRegion& first() const { return regions_.front(); }
        // As the first region's, but with our number for both keys.
        [[nodiscard]] ibv_mr* raw() { return &raw_; }

    private:
        std::shared_ptr<RailDomains> rails_;
        std::vector<MemoryRegion> regions_;
        ibv_mr raw_{};
    };

    explicit RailDomains(const std::vector<Device>& devices);

    [[nodiscard]] std::size_t size() const { return domains_.size(); }
    [[nodiscard]] const ProtectionDomain& domain(std::size_t rail) const { return domains_[rail]; }
    // For any thread. Nothing unless it is the key of an open region.
    [[nodiscard]] std::optional<Keys> find(std::uint32_t key);

private:
    std::unique_lock<Mutex> lock();

    std::vector<ProtectionDomain> domains_;
    Mutex mutex_;
    std::unordered_map<std::uint32_t, Keys> keys_;
    std::uint32_t last_key_;
};

}  // namespace anyverbs::detail
