#include "nic/cm/local_peer.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <type_traits>

#include "nic/base/explain.hpp"
#include "nic/base/rendezvous.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr unsigned messages_per_turn = 64;  // Leaves the data path its share of the lock.
constexpr std::uint64_t first_retry_ns = 200'000;
constexpr std::uint64_t last_retry_ns = 50'000'000;

struct Packet {
    static constexpr std::uint64_t current_format = 1;  // Changes with the layout of Message.
    std::uint64_t format;
    Message message;
};
static_assert(std::is_trivially_copyable_v<Packet>);

}  // namespace

LocalPeer::LocalPeer(Descriptor socket, Reactor& reactor, TimerQueue& timers, Receiver& receiver)
    : receiver_(receiver), socket_(std::move(socket)), retry_(timers, [this] { flush(); }) {
    watch_.emplace(reactor, socket_.get(), [this] { receive(messages_per_turn); });
}

void LocalPeer::stay_until_closed() {
    accepted_ = true;
    self_ = shared_from_this();
}

void LocalPeer::close() noexcept {
    const auto last = std::move(self_);
    retry_.cancel();
    unsent_.clear();
    watch_.reset();
    socket_ = {};
    unlink();
}

void LocalPeer::send(const Message& message) noexcept {
    if (!is_open() || (unsent_.empty() && transmit(message))) return;
    try {
        unsent_.push_back(message);
        self_ = shared_from_this();
    } catch (const std::exception&) {
        shutdown(socket_.get(), SHUT_RDWR);  // Both sides learn that their connections are gone, and none waits.
    }
    if (!retry_.running()) retry_.start(retry_delay_ns_ = first_retry_ns);
}

// False if it must be tried again. A dead peer takes everything: the watch is about to report it.
bool LocalPeer::transmit(const Message& message) noexcept {
    Packet packet{Packet::current_format, message};
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&packet);  // Or Valgrind reports it in every program.
#endif
    return send_message(socket_, &packet, sizeof packet) || errno == EPIPE || errno == ECONNRESET;
}

void LocalPeer::flush() noexcept {
    retry_delay_ns_ = std::min(2 * retry_delay_ns_, last_retry_ns);
    for (; !unsent_.empty() && transmit(unsent_.front()); unsent_.pop_front()) retry_delay_ns_ = first_retry_ns;
    if (!unsent_.empty()) {
        retry_.start(retry_delay_ns_);
    } else if (!accepted_) {
        const auto last = std::move(self_);
    }
}

void LocalPeer::catch_up() {
    constexpr unsigned more_than_a_socket_holds = 4096;
    receive(more_than_a_socket_holds);
}

void LocalPeer::receive(unsigned limit) {
    const std::shared_ptr<Peer> self = shared_from_this();
    for (unsigned count = 0; count < limit && is_open(); ++count) {
        Packet packet{};
        const Received result = receive_message(socket_, &packet, sizeof packet);
        if (result == Received::nothing) return;
        if (result == Received::message && packet.format == Packet::current_format) {
            receiver_.received(self, packet.message);
            continue;
        }
        if (result == Received::message) warn("a peer's connection manager is from another version of anyverbs");
        close();
        receiver_.lost(*this);
    }
}

}  // namespace anyverbs::nic::cm
