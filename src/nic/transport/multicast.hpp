// Which queue pairs of this process belong to which multicast groups.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <map>
#include <vector>

#include "nic/protocol/gid.hpp"

namespace anyverbs::nic {

class QpContext;

class Core;

// Changing it needs all workers.
class MulticastGroups {
public:
    explicit MulticastGroups(Core& core) noexcept : core_(core) {}

    // Refuses what cannot be attached.
    static void check(const QpContext& member, const ibv_gid& group, std::uint16_t lid);
    void attach(QpContext& member, const ibv_gid& group);
    void detach(QpContext& member, const ibv_gid& group);
    void detach_from_all(QpContext& member) noexcept;
    void clear() noexcept { groups_.clear(); }

    // Null if it has none here.
    [[nodiscard]] const std::vector<QpContext*>* members(const ibv_gid& group) const noexcept;

private:
    bool remove(QpContext& member, GidKey name) noexcept;

    Core& core_;
    std::map<GidKey, std::vector<QpContext*>> groups_;
};

}  // namespace anyverbs::nic
