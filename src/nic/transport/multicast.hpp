// Which queue pairs of this process belong to which multicast groups.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

namespace anyverbs::nic {

class QueuePair;

class MulticastGroups {
public:
    void attach(QueuePair& member, const ibv_gid& group, std::uint16_t lid);
    void detach(QueuePair& member, const ibv_gid& group);
    void detach_from_all(QueuePair& member) noexcept;
    void clear() noexcept { groups_.clear(); }

    // Null if it has none here.
    [[nodiscard]] const std::vector<QueuePair*>* members(const ibv_gid& group) const noexcept;

private:
    using Name = std::pair<__be64, __be64>;
    static Name name_of(const ibv_gid& group) noexcept {
        return {group.global.subnet_prefix, group.global.interface_id};
    }
    bool remove(QueuePair& member, Name name) noexcept;

    std::map<Name, std::vector<QueuePair*>> groups_;
};

}  // namespace anyverbs::nic
