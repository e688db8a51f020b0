#include "nic/transport/multicast.hpp"

#include <algorithm>

#include "nic/base/refusal.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {

void MulticastGroups::check(const QpContext& member, const ibv_gid& group, std::uint16_t lid) {
    member.device().require(member.device().caps().max_multicast_groups != 0, "multicast");
    member.check_not_inherited();
    if (member.transport() != TransportType::ud)
        refuse(EINVAL, "qp {:#x} is not UD, and only UD multicasts", member.number());
    if (!is_multicast(group)) refuse(EINVAL, "the GID is not a multicast address: its first byte must be 0xff");
    if (!member.device().is_ethernet() && (lid < 0xc000 || lid == 0xffff)) {
        refuse(EINVAL, "LID {:#x} is not a multicast LID: those are 0xc000 to 0xfffe", lid);
    }
}

void MulticastGroups::attach(QpContext& member, const ibv_gid& group) {
    const Caps& limits = member.device().caps();
    core_.workers.place({&member}, Workers::Need::first);
    member.worker().catch_up();

    const auto* present = members(group);
    if (present == nullptr && groups_.size() == limits.max_multicast_groups) {
        refuse(ENOMEM, "this process is in {} multicast groups, which is the limit", groups_.size());
    }
    if (present != nullptr && std::find(present->begin(), present->end(), &member) != present->end()) return;
    if (present != nullptr && present->size() == limits.max_group_members) {
        refuse(ENOMEM, "the group has {} members in this process, which is the limit", present->size());
    }
    if (member.device().is_on_wire()) member.worker().wire->join(group);
    groups_[key_of(group)].push_back(&member);
    ++member.memberships;
    member.worker().local->join(group);
}

void MulticastGroups::detach(QpContext& member, const ibv_gid& group) {
    member.worker().catch_up();
    remove(member, key_of(group));
}

void MulticastGroups::detach_from_all(QpContext& member) noexcept {
    for (auto group = groups_.begin(); member.memberships != 0 && group != groups_.end();)
        remove(member, (group++)->first);
}

const std::vector<QpContext*>* MulticastGroups::members(const ibv_gid& group) const noexcept {
    const auto found = groups_.find(key_of(group));
    return found != groups_.end() ? &found->second : nullptr;
}

bool MulticastGroups::remove(QpContext& member, GidKey name) noexcept {
    const auto found = groups_.find(name);
    if (found == groups_.end() || std::erase(found->second, &member) == 0) return false;
    if (found->second.empty()) groups_.erase(found);
    --member.memberships;
    const ibv_gid group{.global = {name.first, name.second}};
    member.worker().local->leave(group);
    if (member.device().is_on_wire()) member.worker().wire->leave(group);
    return true;
}

}  // namespace anyverbs::nic
