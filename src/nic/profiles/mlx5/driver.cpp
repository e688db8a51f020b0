#include "nic/profiles/mlx5/driver.hpp"

#include <bit>
#include <cerrno>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/objects/qp_rules.hpp"

namespace anyverbs::nic::mlx5 {
namespace {

// The driver checks none of these, and the field keeps the low bits.
template <class T>
void cut(const char* name, T& value, std::uint32_t largest) noexcept {
    if (value <= largest) return;
    remark("{} is {}, and ConnectX makes {} of that. Keep it within 0 to {}", name, value, value & largest, largest);
    value &= largest;
}

void check_rate(const ibv_ah_attr& address) {
    constexpr unsigned fastest = 23;
    if (address.static_rate == 1 || address.static_rate > fastest) {
        refuse(EINVAL, "ah_attr.static_rate is {}. Use 0 for the port's rate, or one of the IBV_RATE_* constants",
               address.static_rate);
    }
}

// The card keeps its logarithm.
std::uint8_t depth_in_force(std::uint8_t wanted) noexcept {
    return wanted > deepest_read_queue ? wanted : std::bit_ceil(wanted);
}

void answer_for_target(int mask, ibv_qp_attr& current) {
    constexpr int known = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT | IBV_QP_MIN_RNR_TIMER | IBV_QP_AV |
                          IBV_QP_PATH_MTU | IBV_QP_PKEY_INDEX;
    if ((mask & ~known) != 0) refuse(EINVAL, "a DC target cannot be asked for {}", names_in(mask & ~known));
    if (current.qp_state != IBV_QPS_RTR) refuse(EINVAL, "a DC target can be queried only in RTR");
    const ibv_qp_attr all = std::exchange(current, {});
    if ((mask & IBV_QP_STATE) != 0) current.qp_state = all.qp_state;
    if ((mask & IBV_QP_ACCESS_FLAGS) != 0) current.qp_access_flags = all.qp_access_flags & remote_rights;
    if ((mask & IBV_QP_PORT) != 0) current.port_num = all.port_num;
    if ((mask & IBV_QP_MIN_RNR_TIMER) != 0) current.min_rnr_timer = all.min_rnr_timer;
    if ((mask & IBV_QP_PATH_MTU) != 0) current.path_mtu = all.path_mtu;
    if ((mask & IBV_QP_AV) == 0) return;
    current.ah_attr = {.grh = all.ah_attr.grh, .is_global = 1};
    current.ah_attr.grh.dgid = {};
}

}  // namespace

// Firmware chooses these. They are the values that users' logs show.
std::uint32_t vendor_error(FailedWork failed) noexcept {
    switch (failed.status) {
        case IBV_WC_SUCCESS: return 0;
        case IBV_WC_LOC_LEN_ERR: return failed.fills_memory ? 0xd7 : 0x68;
        case IBV_WC_LOC_PROT_ERR: return (failed.fills_memory ? 0x32 : 0x52) + (failed.has_unknown_key ? 0 : 1);
        case IBV_WC_LOC_ACCESS_ERR: return 0x33;
        case IBV_WC_WR_FLUSH_ERR: return 0xf9;
        case IBV_WC_MW_BIND_ERR: return 0x78;
        case IBV_WC_RETRY_EXC_ERR: return 0x81;
        case IBV_WC_RNR_RETRY_EXC_ERR: return 0x87;
        case IBV_WC_REM_ACCESS_ERR: return 0x88;
        case IBV_WC_REM_OP_ERR: return 0x89;
        case IBV_WC_REM_INV_REQ_ERR: return 0x8a;
        default: return 0x68;
    }
}

void amend(ibv_device_attr_ex& reported) noexcept {
    ibv_device_attr& basic = reported.orig_attr;
    basic.max_qp_wr /= 4;  // What the largest ring holds of an RC queue pair's entries. Shorter ones can be more.
    basic.device_cap_flags &= ~IBV_DEVICE_CURR_QP_STATE_MOD;
    basic.device_cap_flags |= IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR;
    reported.device_cap_flags_ex = (reported.device_cap_flags_ex & ~std::uint64_t{UINT32_MAX}) | basic.device_cap_flags;
    reported.odp_caps.per_transport_caps.uc_odp_caps = 0;
    reported.odp_caps.per_transport_caps.ud_odp_caps = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_SRQ_RECV;
}

void adapt_address(const Device& device, ibv_ah_attr& address) {
    if (device.is_ethernet()) check_rate(address);
    cut("ah_attr.sl", address.sl, 15);
}

void adapt_change(const QpContext& owner, ibv_qp_attr& wanted, int mask) {
    const auto has = [mask](int bit) { return (mask & bit) != 0; };
    if (has(IBV_QP_STATE) && wanted.qp_state == IBV_QPS_SQD)
        refuse(EINVAL, "ConnectX's driver has no step to SQD. Post a signalled request, and wait for its completion");
    if (has(IBV_QP_AV) && owner.qp_kind() != QpKind::dc_target) check_rate(wanted.ah_attr);
    if (has(IBV_QP_AV)) cut("ah_attr.sl", wanted.ah_attr.sl, 15);
    if (has(IBV_QP_TIMEOUT)) cut("timeout", wanted.timeout, 31);
    if (has(IBV_QP_MIN_RNR_TIMER)) cut("min_rnr_timer", wanted.min_rnr_timer, 31);
    if (has(IBV_QP_RETRY_CNT)) cut("retry_cnt", wanted.retry_cnt, 7);
    if (has(IBV_QP_RNR_RETRY)) cut("rnr_retry", wanted.rnr_retry, 7);
    if (has(IBV_QP_DEST_QPN)) cut("dest_qp_num", wanted.dest_qp_num, low_24_bits);
    wanted.max_rd_atomic = depth_in_force(wanted.max_rd_atomic);
    // A responder that is given 0 loses the rights to reads and atomics instead.
    if (wanted.max_dest_rd_atomic != 0) wanted.max_dest_rd_atomic = depth_in_force(wanted.max_dest_rd_atomic);
}

void adapt_answer(const QpContext& owner, int mask, ibv_qp_attr& current) {
    if (owner.qp_kind() == QpKind::dc_target) return answer_for_target(mask, current);
    current.qp_access_flags &= current.max_dest_rd_atomic != 0 ? remote_rights : std::uint32_t{IBV_ACCESS_REMOTE_WRITE};
    current.max_rd_atomic = depth_in_force(current.max_rd_atomic);
    current.max_dest_rd_atomic = depth_in_force(current.max_dest_rd_atomic);
    if (owner.qp_kind() == QpKind::ud && current.qp_state != IBV_QPS_RESET) current.path_mtu = IBV_MTU_4096;
    if (is_addressed(owner.transport())) current.ah_attr = {};
}

}  // namespace anyverbs::nic::mlx5
