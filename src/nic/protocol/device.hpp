// One NIC with one port: its identity, its tables, and how an address picks a port.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>

#include "nic/protocol/address.hpp"
#include "nic/protocol/caps.hpp"
#include "nic/protocol/gid.hpp"
#include "settings/settings.hpp"
#include "settings/shared_rules.hpp"

namespace anyverbs::nic {

// Whether a device of some anyverbs has that GUID.
bool is_software_guid(__be64 guid) noexcept;

using settings::Condition;

class Device : public ibv_device {
public:
    static constexpr std::uint16_t default_pkey = 0xffff;

    Device(std::uint8_t position, std::string_view verbs_name, const Caps& caps, const settings::Settings& settings);
    static Device& from(ibv_device* handle) noexcept { return *static_cast<Device*>(handle); }

    [[nodiscard]] const Caps& caps() const noexcept { return *caps_; }
    [[nodiscard]] int index() const noexcept { return position_of(port_); }
    [[nodiscard]] PortId port() const noexcept { return port_; }
    [[nodiscard]] bool is_ethernet() const noexcept { return (port_ & ethernet_port) != 0; }
    [[nodiscard]] std::uint16_t lid() const noexcept { return lid_of(port_, first_lid_of(host_)); }
    [[nodiscard]] __be64 guid() const noexcept { return guid_; }
    [[nodiscard]] HostId host() const noexcept { return host_; }
    // Null unless the port is on a real network. What it points to never changes, and is never freed.
    [[nodiscard]] const settings::Interface* interface() const noexcept { return std::atomic_ref(interface_); }
    void set_interface(const settings::Interface& now) noexcept { std::atomic_ref(interface_).store(&now); }
    // It reaches other hosts, real or simulated.
    [[nodiscard]] bool is_on_wire() const noexcept { return is_on_wire_; }
    [[nodiscard]] bool has_lost_carrier() const noexcept { return interface() != nullptr && !interface()->has_carrier; }
    // Whether packets from other hosts to that address are for this port.
    [[nodiscard]] bool answers_to(const ibv_gid& address) const noexcept;
    // The largest that leaves a packet room for so many bytes of headers beyond the standard's.
    [[nodiscard]] ibv_mtu mtu(std::uint32_t extra_headers = 0) const noexcept;

    // These two are for raw packets.
    [[nodiscard]] Mac mac() const noexcept {
        return interface() != nullptr && interface()->mac != Mac{} ? interface()->mac
                                                                   : settings::mac_of(host_, position_of(port_));
    }
    [[nodiscard]] std::uint32_t ethernet_mtu() const noexcept {
        return interface() != nullptr ? std::min(interface()->mtu, largest_ethernet_mtu) : largest_ethernet_mtu;
    }

    [[nodiscard]] Condition condition() const noexcept { return std::atomic_ref(condition_); }
    void set_condition(Condition condition) noexcept { std::atomic_ref(condition_).store(condition); }

    [[nodiscard]] ibv_device_attr_ex attributes() const noexcept;
    [[nodiscard]] ibv_port_attr port_attributes() const noexcept;
    void check_port(std::uint32_t number, const char* field = "port_num") const;

    // Entries from gid_count() up to the table's length exist, and are empty. So is one whose address has gone.
    [[nodiscard]] std::uint32_t gid_table_length() const noexcept { return caps_->has_own_fabric ? 1 : 8; }
    [[nodiscard]] std::uint32_t gid_count() const noexcept;
    [[nodiscard]] ibv_gid gid(std::uint32_t index) const noexcept;
    [[nodiscard]] bool has_gid(std::uint32_t index) const noexcept { return !same_gid(gid(index), {}); }
    [[nodiscard]] ibv_gid_type gid_type(std::uint32_t index) const noexcept;
    [[nodiscard]] std::optional<std::uint8_t> find_gid(const ibv_gid& wanted, ibv_gid_type type) const noexcept;

    // Refuses an address that this port could not send to. One that merely leads nowhere is accepted.
    [[nodiscard]] Path resolve(const ibv_ah_attr& address) const;
    // The part of that which concerns this port alone.
    void check_source(const ibv_ah_attr& address) const;

    // Refuses, naming `feature`, unless this device has it.
    void require(bool has_it, const char* feature) const;
    void require_raw_packets() const;

private:
    [[nodiscard]] PortId port_at(const ibv_ah_attr& address) const noexcept;

    const Caps* caps_;
    mutable const settings::Interface* interface_;
    HostId host_;
    __be64 guid_;
    bool is_on_wire_;
    PortId port_;
    mutable Condition condition_ = Condition::active;
};

}  // namespace anyverbs::nic
