// The names of enumerators and the values of rates. Programs print and compare these, so they are part of the ABI.

#include <infiniband/verbs.h>

#include <algorithm>
#include <array>

#include "abi/verbs/newer.hpp"

namespace {

template <std::size_t Count>
const char* name_in(const std::array<const char*, Count>& names, int value) noexcept {
    return static_cast<std::size_t>(value) < Count ? names[static_cast<std::size_t>(value)] : "unknown";
}

struct Rate {
    int mbps;
    int multiple;  // Of 2.5 Gb/s, or -1 if it has none.
};

// From IBV_RATE_2_5_GBPS on, in the order of the enumeration.
constexpr std::array<Rate, 23> rates{{
    {2500, 1},    {10000, 4},  {30000, 12}, {5000, 2},     {20000, 8},    {40000, 16},   {60000, 24},    {80000, 32},
    {120000, 48}, {14062, -1}, {56250, -1}, {112500, -1},  {168750, -1},  {25781, -1},   {103125, -1},   {206250, -1},
    {309375, -1}, {28125, 11}, {53125, 20}, {425000, 160}, {637500, 240}, {850000, 320}, {1275000, 480},
}};

Rate rate_of(ibv_rate rate) noexcept {
    const auto index = static_cast<std::size_t>(rate - IBV_RATE_2_5_GBPS);
    return index < rates.size() ? rates[index] : Rate{-1, -1};
}

ibv_rate rate_with(int Rate::*field, int value) noexcept {
    const auto* found =
        std::find_if(rates.begin(), rates.end(), [&](const Rate& rate) { return rate.*field == value; });
    return value < 0 || found == rates.end() ? IBV_RATE_MAX
                                             : static_cast<ibv_rate>(found - rates.begin() + IBV_RATE_2_5_GBPS);
}

}  // namespace

extern "C" {

int ibv_rate_to_mult(ibv_rate rate) { return rate_of(rate).multiple; }
int ibv_rate_to_mbps(ibv_rate rate) { return rate_of(rate).mbps; }
ibv_rate mult_to_ibv_rate(int mult) { return rate_with(&Rate::multiple, mult); }
ibv_rate mbps_to_ibv_rate(int mbps) { return rate_with(&Rate::mbps, mbps); }

const char* ibv_node_type_str(ibv_node_type node_type) {
    static constexpr std::array names{"unknown",           "InfiniBand channel adapter",
                                      "InfiniBand switch", "InfiniBand router",
                                      "iWARP NIC",         "usNIC",
                                      "usNIC UDP",         "unspecified"};
    return name_in(names, node_type);
}

const char* ibv_port_state_str(ibv_port_state port_state) {
    static constexpr std::array names{"no state change (NOP)", "down", "init", "armed", "active", "active defer"};
    return name_in(names, port_state);
}

const char* ibv_event_type_str(ibv_event_type event) {
    static constexpr std::array names{"CQ error",
                                      "local work queue catastrophic error",
                                      "invalid request local work queue error",
                                      "local access violation work queue error",
                                      "communication established",
                                      "send queue drained",
                                      "path migrated",
                                      "path migration request error",
                                      "local catastrophic error",
                                      "port active",
                                      "port error",
                                      "LID change",
                                      "P_Key change",
                                      "SM change",
                                      "SRQ catastrophic error",
                                      "SRQ limit reached",
                                      "last WQE reached",
                                      "client reregistration",
                                      "GID table change",
                                      "WQ fatal",
                                      "Device link speed change"};
    return name_in(names, event);
}

const char* ibv_wc_status_str(ibv_wc_status status) {
    static constexpr std::array names{"success",
                                      "local length error",
                                      "local QP operation error",
                                      "local EE context operation error",
                                      "local protection error",
                                      "Work Request Flushed Error",
                                      "memory management operation error",
                                      "bad response error",
                                      "local access error",
                                      "remote invalid request error",
                                      "remote access error",
                                      "remote operation error",
                                      "transport retry counter exceeded",
                                      "RNR retry counter exceeded",
                                      "local RDD violation error",
                                      "remote invalid RD request",
                                      "aborted error",
                                      "invalid EE context number",
                                      "invalid EE context state",
                                      "fatal error",
                                      "response timeout error",
                                      "general error",
                                      "TM error",
                                      "TM software rendezvous"};
    return name_in(names, status);
}

}  // extern "C"

ANYVERBS_NEWER_ENTRY(const char*, ibv_wr_opcode_str, (int opcode)) {
    static constexpr std::array names{"rdma-write",
                                      "rdma-write-with-imm",
                                      "send",
                                      "send-with-imm",
                                      "rdma-read",
                                      "atomic-cmp-and-swp",
                                      "atomic-fetch-and-add",
                                      "local-inv",
                                      "bind-mw",
                                      "send-with-inv",
                                      "tso",
                                      "driver1",
                                      "unknown",
                                      "unknown",
                                      "flush",
                                      "atomic-write"};
    return name_in(names, opcode);
}
