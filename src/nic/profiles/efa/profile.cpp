#include "nic/profiles/efa/profile.hpp"

#include <bit>
#include <cerrno>
#include <cstring>
#include <memory>

#include "nic/base/refusal.hpp"
#include "nic/objects/qp_rules.hpp"
#include "nic/profiles/efa/qp_plan.hpp"
#include "nic/profiles/efa/unordered_requester.hpp"

namespace anyverbs::nic::efa {

namespace {

class EfaProfile final : public Profile {
public:
    EfaProfile() noexcept : Profile(efa::caps) {}

    [[nodiscard]] QueuePairPlan plan_queue_pair(const Device& device,
                                                const ibv_qp_init_attr_ex& wanted) const override {
        return efa::plan_queue_pair(device, wanted, standard_kind(wanted), 0);
    }
    [[nodiscard]] std::uint32_t completion_queue_size(std::uint32_t wanted) const noexcept override {
        return std::bit_ceil(wanted);
    }

    void adapt_address(const Device& /*device*/, ibv_ah_attr& address) const override { address.sl = 0; }
    void adapt_change(const QpContext& /*owner*/, ibv_qp_attr& wanted, int mask) const override {
        if ((mask & IBV_QP_PKEY_INDEX) != 0 && wanted.pkey_index != 0)
            refuse(EOPNOTSUPP, "pkey_index is {}, and EFA has only 0", wanted.pkey_index);
    }
    void adapt_answer(const QpContext& /*owner*/, int mask, ibv_qp_attr& current,
                      ibv_qp_init_attr& creation) const override {
        constexpr int known = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN |
                              IBV_QP_CAP | IBV_QP_RNR_RETRY;
        if ((mask & ~known) != 0) refuse(EOPNOTSUPP, "EFA cannot be asked for {}", names_in(mask & ~known));
        current.cur_qp_state = IBV_QPS_RESET;
        current.port_num = 1;
        creation.sq_sig_all = 1;
    }

    [[nodiscard]] std::unique_ptr<Requester> make_requester(QpContext& owner) const override {
        return std::make_unique<UnorderedRequester>(owner);
    }
};

}  // namespace

void amend(ibv_device_attr_ex& reported) noexcept {
    ibv_device_attr& basic = reported.orig_attr;
    std::strncpy(&basic.fw_ver[0], "0.0.0.0", sizeof basic.fw_ver);
    basic.sys_image_guid = 0;
    basic.page_size_cap = 0xfffff000;
    basic.hw_ver = basic.vendor_part_id;
    basic.max_ah = 1024;  // The card counts all handles of a domain for one GID as one.
}

const Profile& profile() {
    static const Profile* const made = new EfaProfile;
    return *made;
}

}  // namespace anyverbs::nic::efa
