#include "nic/objects/profile.hpp"

#include "nic/objects/qp_plan.hpp"
#include "nic/transport/ordered_requester.hpp"

namespace anyverbs::nic {

QueuePairPlan Profile::plan_queue_pair(const Device& device, const ibv_qp_init_attr_ex& wanted) const {
    return plan_common_part(device, wanted, standard_kind(wanted));
}

std::unique_ptr<Requester> Profile::make_requester(QpContext& owner) const {
    return std::make_unique<OrderedRequester>(owner);
}

}  // namespace anyverbs::nic
