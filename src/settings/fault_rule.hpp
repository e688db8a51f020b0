// A rule of --fault, as docs/debugging.md describes it.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "settings/hosts.hpp"

namespace anyverbs::settings {

inline constexpr std::size_t max_fault_rules = 64;
inline constexpr std::size_t longest_shared_rule = 1000;
inline constexpr std::uint64_t longest_fault_delay_ns = 600'000'000'000;

enum class FaultAction : std::uint8_t {
    fail,
    status,
    drop,
    duplicate,
    delay,
    reorder,
    bandwidth,
    port_down,
    port_up,
    kill,
    host_down,
    reject,
    timeout,
    partition,
    latency,
};

// What op= selects.
namespace fault_op {
inline constexpr std::uint8_t send = 1;
inline constexpr std::uint8_t write = 2;
inline constexpr std::uint8_t read = 4;
inline constexpr std::uint8_t atomic = 8;
inline constexpr std::uint8_t local = 16;
inline constexpr std::uint8_t receive = 32;
inline constexpr std::uint8_t of_send_queue = receive - 1;
}  // namespace fault_op

using HostSet = std::bitset<max_hosts>;

// A selector that is zero or empty was not given.
struct FaultRule {
    std::string text;
    FaultAction action{};
    std::uint64_t value = 0;  // An errno, an ibv_wc_status, nanoseconds, or bytes a second.

    std::vector<std::string_view> calls;  // As canonical_call() gives them.
    std::uint8_t operations = 0;
    HostSet hosts;
    HostSet peers;
    std::string device;
    std::uint64_t qp_number = 0;
    std::uint64_t qp_ordinal = 0;  // Among those that the process creates, from 1.

    std::uint64_t nth = 0;
    std::uint64_t every = 0;
    std::uint64_t after = 0;
    std::uint64_t times = 0;
    double share = 0;
    std::uint64_t from_ns = 0;
    std::uint64_t until_ns = 0;

    [[nodiscard]] bool concerns_device() const noexcept {
        return action >= FaultAction::port_down && action <= FaultAction::host_down;
    }
    // It acts on the packets between simulated hosts.
    [[nodiscard]] bool concerns_network() const noexcept { return action >= FaultAction::partition; }
    [[nodiscard]] bool needs_hosts() const noexcept {
        return hosts.any() || peers.any() || concerns_network() || action == FaultAction::host_down;
    }
    [[nodiscard]] bool covers(std::optional<std::uint8_t> host) const noexcept {
        return hosts.none() || (host && hosts[*host]);
    }
    // Whether that long after it was set, it is within from= and until=.
    [[nodiscard]] bool is_due(std::uint64_t age_ns) const noexcept {
        return age_ns >= from_ns && (until_ns == 0 || age_ns < until_ns);
    }
    // It waits for no call and no work request.
    [[nodiscard]] bool is_timed() const noexcept { return concerns_device() && calls.empty() && operations == 0; }
};

// Rules are separated by ';'. Throws std::invalid_argument, whose text points at the place.
std::vector<FaultRule> parse_fault_rules(std::string_view text);

// What a rule that is given on one simulated host means to the others. Nothing if it concerns only the giver.
std::optional<FaultRule> shared_form(const FaultRule& rule, std::uint8_t host);

// A call and its _ex form are one.
std::string_view canonical_call(std::string_view call) noexcept;

// What to tell the user of a rule that never fired.
std::string never_fired(const FaultRule& rule);

}  // namespace anyverbs::settings
