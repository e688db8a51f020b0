// Which queue pairs of this process belong to which multicast groups.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <map>
#include <vector>

#include "nic/gid.hpp"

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
    bool remove(QueuePair& member, GidKey name) noexcept;

    std::map<GidKey, std::vector<QueuePair*>> groups_;
};

}  // namespace anyverbs::nic
