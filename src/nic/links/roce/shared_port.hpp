// UDP port 4791 of one interface, shared by the processes of a fabric with no daemon.
//
// The first process opens a socket for every seat, and has the kernel pick one for each packet by its queue number. The
// kernel goes by a socket's position in the group, which changes when any of them closes. So none may: all are left in
// flight in a Unix socket, the vault, which every process holds and hands to newcomers. They close with the last
// holder.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "nic/base/reactor.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/base/system.hpp"
#include "nic/protocol/causes.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic::roce {

// A UDP socket that sends and receives only on that interface. Empty if the kernel lacks the family.
Descriptor open_udp_socket(int family, const settings::Interface& interface);
void set_option(const Descriptor& socket, int level, int name, int value) noexcept;

class SharedPort {
public:
    // A process has the same one on all its interfaces.
    struct Seat {
        std::uint32_t number;
        std::vector<Descriptor> doors;
    };
    static Seat take_seat(const settings::Settings& settings);

    // `position` is the interface's in the settings.
    SharedPort(const settings::Settings& settings, std::size_t position, Seat& seat, Reactor& reactor);

    [[nodiscard]] std::uint32_t seat() const noexcept { return seat_; }
    [[nodiscard]] const Descriptor& own_socket() const noexcept { return own_; }
    [[nodiscard]] const Descriptor& common_socket() const noexcept { return common_; }

private:
    void obtain_vault();
    bool open_port();
    void open_vault();
    void hand_over();

    const settings::Settings& settings_;
    const settings::Interface& interface_;
    Rendezvous rendezvous_;
    std::uint32_t seat_;
    Descriptor door_;
    Descriptor vault_;
    Descriptor own_;
    Descriptor common_;
    std::optional<Watch> watch_;
};

}  // namespace anyverbs::nic::roce
