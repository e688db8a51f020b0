#include "nic/objects/qp_rules.hpp"

#include <linux/capability.h>

#include <array>
#include <optional>
#include <string>

#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"
#include "nic/protocol/causes.hpp"

namespace anyverbs::nic {
namespace {

struct Masks {
    int required;
    int optional;
};

constexpr int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

// The table for RC. Other types have the same one, less the attributes that they lack.
std::optional<Masks> masks_of(ibv_qp_state from, ibv_qp_state to, bool datagram) noexcept {
    const int access = datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    const int identity = IBV_QP_PKEY_INDEX | IBV_QP_PORT | access;
    constexpr int responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    constexpr int migration = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
    const int running = IBV_QP_CUR_STATE | access | migration | IBV_QP_MIN_RNR_TIMER;
    const auto is = [&](ibv_qp_state a, ibv_qp_state b) { return from == a && to == b; };

    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return Masks{0, 0};
    if (is(IBV_QPS_RESET, IBV_QPS_INIT)) return Masks{identity, 0};
    if (is(IBV_QPS_INIT, IBV_QPS_INIT)) return Masks{0, identity};
    if (is(IBV_QPS_INIT, IBV_QPS_RTR)) {
        return Masks{IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | responder,
                     IBV_QP_ALT_PATH | IBV_QP_PKEY_INDEX | access};
    }
    if (is(IBV_QPS_RTR, IBV_QPS_RTS)) return Masks{IBV_QP_SQ_PSN | retries, running};
    if (is(IBV_QPS_RTS, IBV_QPS_RTS) || is(IBV_QPS_SQD, IBV_QPS_RTS)) return Masks{0, running};
    if (is(IBV_QPS_RTS, IBV_QPS_SQD)) return Masks{0, IBV_QP_EN_SQD_ASYNC_NOTIFY};
    if (is(IBV_QPS_SQD, IBV_QPS_SQD)) return Masks{0, identity | IBV_QP_AV | retries | responder | migration};
    if (is(IBV_QPS_SQE, IBV_QPS_RTS)) return Masks{0, IBV_QP_CUR_STATE | access};
    return std::nullopt;
}

std::optional<Masks> dc_masks_of(QpKind kind, ibv_qp_state from, ibv_qp_state to) noexcept {
    constexpr int identity = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    const auto is = [&](ibv_qp_state a, ibv_qp_state b) { return from == a && to == b; };
    if (kind == QpKind::dc_target) {
        if (is(IBV_QPS_RESET, IBV_QPS_INIT)) return Masks{identity | IBV_QP_ACCESS_FLAGS, 0};
        if (is(IBV_QPS_INIT, IBV_QPS_RTR)) return Masks{IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER, 0};
        return std::nullopt;
    }
    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return Masks{0, 0};
    if (is(IBV_QPS_RESET, IBV_QPS_INIT)) return Masks{identity, 0};
    if (is(IBV_QPS_INIT, IBV_QPS_INIT)) return Masks{0, identity};
    if (is(IBV_QPS_INIT, IBV_QPS_RTR)) return Masks{IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV};
    if (is(IBV_QPS_RTR, IBV_QPS_RTS)) return Masks{IBV_QP_SQ_PSN | retries, IBV_QP_MIN_RNR_TIMER};
    if (is(IBV_QPS_RTS, IBV_QPS_RTS)) return Masks{0, IBV_QP_MIN_RNR_TIMER};
    return std::nullopt;
}

int attributes_lacked_by(QpKind kind) noexcept {
    constexpr int of_requester = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    constexpr int of_responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    constexpr int of_reliability = of_requester | of_responder | IBV_QP_TIMEOUT;
    constexpr int of_connection =
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
    switch (kind) {
        case QpKind::xrc_send: return of_responder;
        case QpKind::xrc_target: return of_requester;
        case QpKind::uc: return of_reliability;
        case QpKind::raw: return ~IBV_QP_PORT;
        case QpKind::ud:
        case QpKind::srd: return of_reliability | of_connection;
        default: return 0;
    }
}

}  // namespace

std::string names_in(int mask) {
    constexpr std::array names{"STATE",
                               "CUR_STATE",
                               "EN_SQD_ASYNC_NOTIFY",
                               "ACCESS_FLAGS",
                               "PKEY_INDEX",
                               "PORT",
                               "QKEY",
                               "AV",
                               "PATH_MTU",
                               "TIMEOUT",
                               "RETRY_CNT",
                               "RNR_RETRY",
                               "RQ_PSN",
                               "MAX_QP_RD_ATOMIC",
                               "ALT_PATH",
                               "MIN_RNR_TIMER",
                               "SQ_PSN",
                               "MAX_DEST_RD_ATOMIC",
                               "PATH_MIG_STATE",
                               "CAP",
                               "DEST_QPN"};
    std::string text;
    for (unsigned bit = 0; bit < 32; ++bit) {
        if ((static_cast<unsigned>(mask) >> bit & 1) == 0) continue;
        if (!text.empty()) text += " | ";
        text += bit < names.size() ? fmt::format("IBV_QP_{}", names[bit]) : fmt::format("{:#x}", 1U << bit);
    }
    return text;
}

void check_in_any_state(const Device& device, const ibv_qp_attr& wanted, int mask) {
    if (const int unknown = mask & ~((2 * IBV_QP_DEST_QPN - 1) | IBV_QP_RATE_LIMIT); unknown != 0)
        refuse(EOPNOTSUPP, "the mask has unknown bits {}", names_in(unknown));
    if ((mask & IBV_QP_PORT) != 0) device.check_port(wanted.port_num);
    if ((mask & IBV_QP_ALT_PATH) != 0) {
        device.check_port(wanted.alt_port_num, "alt_port_num");
        device.check_port(wanted.alt_ah_attr.port_num, "alt_ah_attr.port_num");
        if (device.is_ethernet()) refuse(EINVAL, "RoCE has no alternate paths. Leave IBV_QP_ALT_PATH out");
    }
    if ((mask & IBV_QP_QKEY) != 0 && (wanted.qkey & controlled_qkey) != 0 && !has_capability(CAP_NET_RAW))
        refuse(EPERM, "qkey {:#x} has its top bit set, which needs CAP_NET_RAW. Use one below 0x80000000", wanted.qkey);
}

int checked_mask(const Device& device, QpKind kind, ibv_qp_state from, ibv_qp_state to, int mask) {
    if (const int lacking = mask & ~device.caps().qp_attributes; lacking != 0)
        refuse(EOPNOTSUPP, "{} does not have {}", device.caps().name, names_in(lacking));
    if (kind == QpKind::raw && (mask & IBV_QP_RATE_LIMIT) != 0) refuse(EOPNOTSUPP, "packet pacing is not supported");
    const TransportType transport = transport_of(kind);
    const bool datagram = kind == QpKind::ud || kind == QpKind::srd;
    auto masks = transport == TransportType::dc ? dc_masks_of(kind, from, to) : masks_of(from, to, datagram);
    if (!masks) refuse(EINVAL, "this type of queue pair has no transition from {} to {}", name_of(from), name_of(to));
    int lacked = attributes_lacked_by(kind);
    // The kernel ignores the attributes of the other half of an XRC connection, so that RC code serves for both.
    if (transport == TransportType::xrc) mask &= ~lacked;
    if (from == IBV_QPS_SQD && (datagram || kind == QpKind::uc))
        lacked |= IBV_QP_PORT | IBV_QP_AV;  // An AV implies a port.
    int allowed = ((masks->required | masks->optional) & ~lacked) | IBV_QP_STATE;
    if (kind == QpKind::srd && from == IBV_QPS_RTR && to == IBV_QPS_RTS) allowed |= IBV_QP_RNR_RETRY;
    if (transport == TransportType::dc) masks->required |= IBV_QP_STATE;
    if (kind == QpKind::raw && from != IBV_QPS_RESET) allowed = IBV_QP_STATE;

    const int missing = masks->required & ~lacked & ~mask;
    const int surplus = mask & ~allowed;
    if (missing != 0 || surplus != 0) {
        refuse(EINVAL, "from {} to {}, the mask{}{}{}{}{}", name_of(from), name_of(to), missing != 0 ? " lacks " : "",
               names_in(missing), missing != 0 && surplus != 0 ? ", and" : "", surplus != 0 ? " must not have " : "",
               names_in(surplus));
    }
    return mask;
}

void merge_attributes(const Device& device, const ibv_qp_attr& wanted, int mask, ibv_qp_attr& current) {
    const auto take = [&](int bit, auto ibv_qp_attr::*field, const char* name, std::uint32_t limit) {
        if ((mask & bit) == 0) return;
        check_limit(name, wanted.*field, limit);
        current.*field = wanted.*field;
    };
    const std::uint32_t max_depth = device.caps().max_rd_atomic;
    take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags, "qp_access_flags", UINT32_MAX);
    take(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index, "pkey_index", 0);
    take(IBV_QP_QKEY, &ibv_qp_attr::qkey, "qkey", UINT32_MAX);
    if ((mask & IBV_QP_PATH_MTU) != 0 && (wanted.path_mtu < IBV_MTU_256 || wanted.path_mtu > IBV_MTU_4096)) {
        refuse(EINVAL, "path_mtu is {}, and must be one of the constants IBV_MTU_256 to IBV_MTU_4096, which are 1 to 5",
               static_cast<unsigned>(wanted.path_mtu));
    }
    take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu, "path_mtu", IBV_MTU_4096);
    if ((mask & IBV_QP_PATH_MTU) != 0 && wanted.path_mtu > device.mtu()) {
        refuse(EINVAL, "path_mtu is {} bytes, and the MTU of {} allows {}. Use the port's active_mtu",
               128 << wanted.path_mtu, device.interface()->name, 128 << device.mtu());
    }
    take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout, "timeout", 31);
    take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt, "retry_cnt", 7);
    take(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry, "rnr_retry", 7);
    take(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer, "min_rnr_timer", 31);
    take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic, "max_rd_atomic", max_depth);
    take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic, "max_dest_rd_atomic", max_depth);
    take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num, "dest_qp_num", low_24_bits);
    if ((mask & IBV_QP_PORT) != 0) current.port_num = wanted.port_num;
    if ((mask & IBV_QP_AV) != 0) current.ah_attr = wanted.ah_attr;
    if (current.ah_attr.is_global == 0) current.ah_attr.grh = {};
    if ((mask & IBV_QP_RQ_PSN) != 0) current.rq_psn = wanted.rq_psn & low_24_bits;
    if ((mask & IBV_QP_SQ_PSN) != 0) current.sq_psn = wanted.sq_psn & low_24_bits;
    current.en_sqd_async_notify = (mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) != 0 ? wanted.en_sqd_async_notify : 0;
    if ((mask & IBV_QP_ALT_PATH) != 0 ||
        ((mask & IBV_QP_PATH_MIG_STATE) != 0 && wanted.path_mig_state != IBV_MIG_MIGRATED)) {
        refuse(EOPNOTSUPP, "the device lacks IBV_DEVICE_AUTO_PATH_MIG, and has no alternate path");
    }
}

}  // namespace anyverbs::nic
