#include "nic/profiles/efa/profile.hpp"

#include <memory>

#include "nic/profiles/efa/qp_plan.hpp"
#include "nic/profiles/efa/unordered_requester.hpp"

namespace anyverbs::nic::efa {

namespace {

class EfaProfile final : public Profile {
public:
    EfaProfile() noexcept : Profile(efa::caps) {}

    [[nodiscard]] QueuePairPlan plan_queue_pair(const Device& device,
                                                const ibv_qp_init_attr_ex& wanted) const override {
        return efa::plan_queue_pair(device, wanted, standard_kind(wanted.qp_type), 0);
    }
    [[nodiscard]] std::unique_ptr<Requester> make_requester(QpContext& owner) const override {
        return std::make_unique<UnorderedRequester>(owner);
    }
};

}  // namespace

const Profile& profile() {
    static const Profile* const made = new EfaProfile;
    return *made;
}

}  // namespace anyverbs::nic::efa
