// The rails of one connection: which there are, which still work, and the keys of memory on each.
#pragma once

#include <bit>
#include <memory>
#include <unordered_map>
#include <vector>

#include "anyverbs/connection.hpp"
#include "api/connection/rail.hpp"
#include "api/rail_domains.hpp"

namespace anyverbs::detail {

class Rails {
public:
    // What two ends tell each other to join rails by hand: the greeting, a count, and a card or zeros for each rail.
    static constexpr std::size_t card_size = Address::serialized_size + RemoteBuffer::serialized_size;
    using Hello = std::array<std::byte, 8 + most_rails * card_size>;

    explicit Rails(Timeout peer_timeout) : peer_timeout_(peer_timeout), poller_(make_poller({})) {}

    // Readable when a rail has an event, or a source that has been added with no tag.
    [[nodiscard]] const Descriptor& poller() const { return poller_; }
    // How long a rail may go unanswered. The rest of the peer's timeout is for the pause between two probes.
    [[nodiscard]] Timeout patience() const { return peer_timeout_ == forever ? forever : peer_timeout_ / 2; }

    // Where the program's memory is registered. It is empty until the devices are known.
    [[nodiscard]] const ProtectionDomain& domain() const { return domain_; }
    void use(ProtectionDomain domain);
    // The first EFAs cannot, and refuse a region that asks for that right.
    [[nodiscard]] bool can_write() const { return can_write_; }
    // The only rail, which is connected.
    void adopt(std::unique_ptr<Rail> rail);
    // Makes a rail on each device of the domain. Both throw if that leaves none.
    Hello make(std::uint8_t port);
    void join(const Hello& peer);
    [[nodiscard]] bool are_joined() const { return count_ != 0; }

    // Whether all work takes effect in the order of its posting.
    [[nodiscard]] bool keep_order() const { return keep_order_; }
    [[nodiscard]] bool are_several() const { return count_ > 1; }
    [[nodiscard]] std::uint8_t live() const { return static_cast<std::uint8_t>(((1U << count_) - 1) & ~lost_); }
    [[nodiscard]] unsigned first_live() const { return std::countr_zero(live()); }
    // A lost one still has its received packets.
    Rail& operator[](unsigned index) const { return *all_[index]; }
    template <class Action>
    void for_each_live(const Action& action) const {
        for (unsigned left = live(); left != 0; left &= left - 1)
            action(std::countr_zero(left), *all_[std::countr_zero(left)]);
    }

    // Once its queue pair is closed.
    void note_lost(unsigned index) { lost_ |= 1U << index; }
    [[nodiscard]] std::uint8_t lost() const { return lost_; }
    void note_lost_at_peer(std::uint8_t rails);
    // Whether the peer has closed all the rails that we have. Until then, what we sent on one could still land.
    [[nodiscard]] bool is_loss_agreed() const { return (lost_ & ~lost_at_peer_) == 0; }

    // Nothing unless it is of an open region of the domain.
    [[nodiscard]] std::optional<RailKeys> local_keys(std::uint32_t key) const;
    // Whether the peer's keys stand for one on each of its rails.
    [[nodiscard]] bool peer_spans() const { return peer_spans_; }
    [[nodiscard]] RailDomains* spanned() const { return spanned_; }

private:
    Timeout peer_timeout_;
    Descriptor poller_;
    ProtectionDomain domain_;
    RailDomains* spanned_ = nullptr;
    std::array<std::unique_ptr<Rail>, most_rails> all_;
    unsigned count_ = 0;
    std::uint8_t lost_ = 0;
    std::uint8_t lost_at_peer_ = 0;
    bool can_write_ = true;
    bool keep_order_ = false;
    bool peer_spans_ = false;
};

}  // namespace anyverbs::detail
