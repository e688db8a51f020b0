#include "nic/links/eswitch/peers.hpp"

#include <utility>

namespace anyverbs::nic::eswitch {
namespace {

bool has_ended(const Peer& peer) noexcept {
    char byte = 0;
    return peer.socket && receive_message(peer.socket, &byte, sizeof byte) == Received::closed;
}

}  // namespace

std::string door_name(std::uint32_t seat) { return fmt::format("ethernet/{}", seat); }

Peer::Peer(const Seat& own, std::uint32_t its_seat, std::uint32_t its_incarnation, Descriptor connected)
    : seat(its_seat),
      incarnation(its_incarnation),
      station(own.board.stations[seat]),
      host(station.host),
      table(own.file, table_bytes, table_offset(seat), false),
      ring(own, seat),
      socket(std::move(connected)) {}

void Peers::forget_the_dead() noexcept { all_.remove_if(has_ended); }

void Peers::meet_all() {
    const std::uint32_t generation = own_.board.generation;
    forget_the_dead();
    for (std::uint32_t seat = 0; seat != seats; ++seat) {
        const std::uint32_t incarnation = own_.board.stations[seat].incarnation.load(std::memory_order_acquire);
        if (incarnation == tried_[seat]) continue;
        all_.remove_if([seat](const Peer& peer) { return peer.seat == seat; });
        if (incarnation != 0) meet(seat, incarnation);
        tried_[seat] = incarnation;
    }
    generation_ = generation;
}

// The machine itself and its simulated hosts are on different networks.
void Peers::meet(std::uint32_t seat, std::uint32_t incarnation) {
    const settings::Settings& settings = worker_.core.settings;
    const bool is_simulated = own_.board.stations[seat].host != settings::Topology::row_of(std::nullopt);
    if (is_simulated != settings.host.has_value()) return;
    if (seat == own_.number) return void(all_.emplace_back(own_, seat, incarnation, Descriptor()));
    Descriptor socket = Rendezvous(settings.fabric).connect(door_name(seat));
    if (!socket) return;
    std::list<Peer> met;
    Peer& peer = met.emplace_back(own_, seat, incarnation, std::move(socket));
    peer.watch.emplace(worker_.core.reactor, peer.socket.get(), [this] { forget_the_dead(); });
    all_.splice(all_.end(), met);
}

void Peers::wake_if_asleep(Peer& peer) noexcept {
    if (!peer.socket) return worker_.wake_thread();
    // Pairs with the fence in Worker::set_poll_state(): either it sees the frame, or we see it asleep.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const std::uint32_t state = peer.station.poll_state.load(std::memory_order_relaxed);
    if (poll_state_in(state) != PollState::asleep || std::exchange(peer.woken_in, state) == state) return;
    const char byte = 0;
    send_message(peer.socket, &byte, sizeof byte);
}

}  // namespace anyverbs::nic::eswitch
