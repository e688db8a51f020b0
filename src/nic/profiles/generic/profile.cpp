#include "nic/profiles/generic/profile.hpp"

namespace anyverbs::nic::generic {

const Profile& profile() {
    // A locally administered OUI: no vendor's special cases apply to us.
    static constexpr Caps caps{.vendor_id = 0x02616e, .part_id = 1};
    static const Profile* const made = new Profile(caps);
    return *made;
}

}  // namespace anyverbs::nic::generic
