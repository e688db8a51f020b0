#include "api/connection/rails.hpp"

#include "anyverbs/vendors/efa.hpp"

namespace anyverbs::detail {
namespace {

constexpr std::size_t count_place = protocol::greeting.size();

constexpr std::size_t place_of_card(unsigned rail) { return 8 + rail * Rails::card_size; }

}  // namespace

void Rails::use(ProtectionDomain domain) {
    domain_ = std::move(domain);
    spanned_ = node_of<DomainNode>(domain_).rails.get();
    const Device device = domain_.device();
    can_write_ = !efa::is_supported(device) || efa::capabilities(device).write;
}

void Rails::adopt(std::unique_ptr<Rail> rail) {
    all_[0] = std::move(rail);
    count_ = 1;
    keep_order_ = true;
}

Rails::Hello Rails::make(std::uint8_t port) {
    const std::size_t count = spanned_ != nullptr ? spanned_->size() : 1;
    Hello hello{};
    std::ranges::copy(protocol::greeting, hello.begin());
    hello[count_place] = static_cast<std::byte>(count);
    // A transfer stands still until a failed rail is given up, so with others to go on, that is sooner.
    const std::uint8_t ack_timeout = ack_timeout_within(patience()) - (count > 1 ? 1 : 0);
    std::exception_ptr failure;
    for (unsigned index = 0; index != count; ++index) {
        try {
            const ProtectionDomain& own = spanned_ != nullptr ? spanned_->domain(index) : domain_;
            if (const Device device = own.device(); device.port(port).state != IBV_PORT_ACTIVE)
                fail("Connection", ENETDOWN, "port {} of {} is not active. Name a device whose port is", port,
                     device.info().name);
            auto rail = std::make_unique<Rail>(own, port, ack_timeout, poller_);
            const auto [address, probed] = rail->card();
            std::ranges::copy(probed.serialize(),
                              std::ranges::copy(address.serialize(), &hello[place_of_card(index)]).out);
            all_[index] = std::move(rail);
        } catch (const Error& error) {
            if (const int number = error.code().value(); number != ENETDOWN && number != ENODEV && number != EIO) throw;
            failure = std::current_exception();
        }
    }
    if (std::count(all_.begin(), all_.end(), nullptr) == most_rails) std::rethrow_exception(failure);
    return hello;
}

void Rails::join(const Hello& peer) {
    const auto peers_count = static_cast<std::size_t>(peer[count_place]);
    if (!protocol::is_greeting(peer) || peers_count == 0 || peers_count > most_rails)
        fail("Connection", EPROTO, "the peer is not a Connection of this version of anyverbs");
    const auto count = static_cast<unsigned>(std::min(peers_count, spanned_ != nullptr ? spanned_->size() : 1));
    std::string cause =
        "no device is active at both ends. Each is joined to the one in the same place of the peer's list";
    for (unsigned index = 0; index != count; ++index) {
        const auto card = std::span(peer).subspan(place_of_card(index), card_size);
        try {
            if (all_[index] && card[0] != std::byte{}) {
                all_[index]->join({Address::parse(card.first(Address::serialized_size)),
                                   RemoteBuffer::parse(card.subspan(Address::serialized_size))});
                continue;
            }
        } catch (const Error& error) {
            cause = fmt::format("{} cannot reach the peer's device: {}", all_[index]->device().name, error.what());
        }
        note_lost(index);
    }
    if (std::popcount(lost_) == static_cast<int>(count)) fail("Connection", EHOSTUNREACH, "{}", cause);
    count_ = count;
    for (unsigned index = 0; index != most_rails; ++index) {
        if (all_[index] && (live() >> index & 1U) == 0) all_[index]->close();
    }
    keep_order_ = count == 1 && all_[0]->keeps_order();
    peer_spans_ = peers_count > 1;
}

void Rails::note_lost_at_peer(std::uint8_t rails) {
    if (rails == lost_at_peer_) return;
    lost_at_peer_ |= rails;
    for_each_live([&](unsigned index, Rail& rail) {
        if ((rails >> index & 1U) != 0) rail.fail();
    });
}

std::optional<RailKeys> Rails::local_keys(std::uint32_t key) const {
    if (spanned_ == nullptr) return RailKeys{key};
    const auto keys = spanned_->find(key);
    return keys ? std::optional(keys->local) : std::nullopt;
}

}  // namespace anyverbs::detail
