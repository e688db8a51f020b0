#include "nic/cm/local_ports.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <optional>

#include "nic/base/refusal.hpp"
#include "nic/protocol/causes.hpp"

// Names cannot be listed, so a wildcard could not find the bindings to single addresses that it overlaps. Each of
// those therefore also takes one of a few numbered slots on its port. Both kinds take their own names before they look
// for the other's, so two that race cannot both win.

namespace anyverbs::nic::cm {
namespace {

constexpr unsigned slots_per_port = 32;
constexpr unsigned sharers_per_port = 8;

// Linux's default range of local ports, in whole blocks.
constexpr unsigned first_ephemeral_port = 32768;
constexpr unsigned block_size = 64;
constexpr unsigned block_count = 441;

std::string name_of(const Service& service) {
    const Address& address = service.address;
    return fmt::format("cm/{:x}/{}/{}{:x}", static_cast<unsigned>(service.space), address.port(),
                       address.is_ipv4() ? 4 : 6, address.is_wildcard() ? 0 : digest(address.host()));
}

std::string wildcard_name(const Service& service, sa_family_t family) {
    return name_of({service.space, Address::wildcard(family).with_port(service.address.port())});
}

std::string slot_name(const std::string& wildcard, unsigned slot) { return fmt::format("{}/{}", wildcard, slot); }

std::string sharer_name(const Service& service, unsigned slot) { return slot_name(name_of(service) + "/shared", slot); }

// As in Linux, even a single IPv6 address is in the way of the IPv4 wildcard, unless it has set AFONLY.
std::vector<std::string> wildcards_over(const Service& service, bool ipv6_only) {
    const Address anywhere = Address::wildcard(service.address.family()).with_port(service.address.port());
    return port_names({service.space, anywhere}, ipv6_only);
}

Descriptor take_slot(const Rendezvous& rendezvous, const Service& service, const std::string& wildcard) {
    for (unsigned slot = 0; slot < slots_per_port; ++slot) {
        if (Descriptor mark = rendezvous.mark(slot_name(wildcard, slot))) return mark;
    }
    refuse(EADDRINUSE, "port {} is bound on {} addresses, which is the limit: bind the wildcard address instead",
           service.address.port(), slots_per_port);
}

// Whether a binding of the other kind is in the way.
bool is_overlapped(const Rendezvous& rendezvous, const Service& service, bool ipv6_only) {
    const bool is_single = !service.address.is_wildcard();
    for (const std::string& wildcard : wildcards_over(service, ipv6_only)) {
        if (is_single && rendezvous.is_marked(wildcard)) return true;
        for (unsigned slot = 0; !is_single && slot < slots_per_port; ++slot) {
            if (rendezvous.is_marked(slot_name(wildcard, slot))) return true;
        }
    }
    return false;
}

}  // namespace

std::vector<std::string> port_names(const Service& service, bool ipv6_only) {
    std::vector names{name_of(service)};
    if (service.address.is_wildcard() && !service.address.is_ipv4() && !ipv6_only) {
        names.push_back(wildcard_name(service, AF_INET));
    }
    return names;
}

std::vector<Descriptor> guard_port(const Rendezvous& rendezvous, const Service& service, bool ipv6_only) {
    std::vector<Descriptor> marks;
    for (const std::string& name : port_names(service, ipv6_only)) {
        if (!marks.emplace_back(rendezvous.mark(name))) return {};
    }
    if (!service.address.is_wildcard()) {
        for (const std::string& wildcard : wildcards_over(service, ipv6_only))
            marks.push_back(take_slot(rendezvous, service, wildcard));
    }
    if (is_overlapped(rendezvous, service, ipv6_only)) return {};
    return marks;
}

bool is_port_guarded(const Rendezvous& rendezvous, const Service& service, bool ipv6_only) {
    const auto marked = [&](const std::string& name) { return rendezvous.is_marked(name); };
    return std::ranges::any_of(port_names(service, ipv6_only), marked) || is_overlapped(rendezvous, service, ipv6_only);
}

bool clashes_by_wildcard(const Rendezvous& rendezvous, const Service& service, bool ipv6_only) {
    return service.address.is_wildcard() || is_overlapped(rendezvous, service, ipv6_only);
}

Descriptor share_port(const Rendezvous& rendezvous, const Service& service) {
    for (unsigned slot = 0; slot < sharers_per_port; ++slot) {
        if (Descriptor mark = rendezvous.mark(sharer_name(service, slot))) return mark;
    }
    return {};
}

bool is_port_shared(const Rendezvous& rendezvous, const Service& service) {
    for (unsigned slot = 0; slot < sharers_per_port; ++slot) {
        if (rendezvous.is_marked(sharer_name(service, slot))) return true;
    }
    return false;
}

std::uint16_t EphemeralPorts::take() {
    const auto roomy = std::ranges::find_if(blocks_, [](const auto& entry) { return ~entry.second.used != 0; });
    const unsigned index = roomy != blocks_.end() ? roomy->first : add_block();
    std::uint64_t& used = blocks_[index].used;
    const auto offset = static_cast<unsigned>(std::countr_one(used));
    used |= std::uint64_t{1} << offset;
    return static_cast<std::uint16_t>(first_ephemeral_port + index * block_size + offset);
}

void EphemeralPorts::give_back(std::uint16_t port) noexcept {
    const auto block = blocks_.find((port - first_ephemeral_port) / block_size);
    block->second.used &= ~(std::uint64_t{1} << (port % block_size));
    if (block->second.used == 0) blocks_.erase(block);
}

unsigned EphemeralPorts::add_block() {
    const auto start = static_cast<unsigned>(random_bits() % block_count);
    std::optional<unsigned> foreign;
    for (unsigned step = 0; step < block_count; ++step) {
        const unsigned index = (start + step) % block_count;
        if (blocks_.contains(index)) continue;
        if (Descriptor reservation = rendezvous_.mark(fmt::format("cm/block/{}", index))) {
            blocks_[index].reservation = std::move(reservation);
            return index;
        }
        if (!foreign) foreign = index;
    }
    // No message is routed by its source port, so sharing numbers with another process beats failing.
    if (foreign) return *foreign;
    refuse(EADDRNOTAVAIL, "this process holds all {} ephemeral ports: destroy the ids that it no longer needs",
           block_count * block_size);
}

}  // namespace anyverbs::nic::cm
