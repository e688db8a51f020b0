// No process is the switch. Each lays a cable to every process that it sends to, and passes it over a Unix socket,
// which then carries the wake-ups and tells of either's end.
#include "nic/links/roce/switch_medium.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <list>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/links/roce/alarm.hpp"
#include "nic/links/roce/cable.hpp"
#include "nic/links/roce/seat.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::uint64_t retry_ns = 5'000'000;
constexpr unsigned bursts_in_turn = 64;
constexpr std::size_t bytes_in_turn = 256 << 10;
constexpr std::uint16_t first_source_port = 0xc000;
static_assert(seats == 64 * std::tuple_size_v<decltype(settings::Topology::members)::value_type>);

std::string door_name(std::uint32_t seat) { return fmt::format("switch/{}", seat); }

// All rails to a process share a cable. A path that has once been delayed keeps its own, so as to hold up no other.
struct CableName {
    std::uint8_t host;
    std::uint32_t seat;
    std::uint32_t path = 0;

    [[nodiscard]] std::uint64_t key() const noexcept { return std::uint64_t{path} << 32 | (host * seats + seat); }
};

struct Outgoing {
    explicit Outgoing(Descriptor connected) : socket(std::move(connected)) {}

    Descriptor socket;
    Descriptor file = make_memory_file("anyverbs-cable", sizeof(Cable));  // Until the peer has been sent it.
    CableWriter cable{file};
    std::optional<Watch> watch;
};

struct Incoming {
    Descriptor socket;  // Empty once the writer has gone. What it has sent is still delivered.
    std::optional<Watch> watch;
    std::optional<CableReader> cable;
};

class SwitchMedium final : public Medium {
public:
    explicit SwitchMedium(Worker& worker)
        : worker_(worker),
          core_(worker.core),
          host_(*core_.settings.host),
          alarm_(core_.reactor, [this] { client_->on_alarm(); }),
          retry_(core_.control.timers, [this] { retry(); }),
          next_due_(worker.timers, [this] { due_ns_ = UINT64_MAX; }) {  // The thread's turn ends with receive().
        const Rendezvous site(core_.settings.site());
        const auto seat =
            take_any_seat([&](std::uint32_t tried) { return bool(door_ = site.claim(door_name(tried))); });
        if (!seat)
            refuse(ENOMEM, "{} has {} processes that use the NIC, which is the limit. Spread them over more hosts",
                   settings::host_name(host_), seats - 1);
        seat_ = *seat;
        retry();
    }

    [[nodiscard]] std::uint32_t seat() const noexcept { return seat_; }

    void serve(Client& client) override { client_ = &client; }
    [[nodiscard]] std::uint64_t now() const noexcept override { return now_ns(); }
    void set_alarm(std::uint64_t time) noexcept override { alarm_.set(time); }
    [[nodiscard]] std::uint16_t source_port(const Addresses& /*addresses*/) const noexcept override {
        return static_cast<std::uint16_t>(first_source_port + seat_);
    }
    [[nodiscard]] std::uint32_t most_in_burst() const noexcept override { return UINT32_MAX; }
    [[nodiscard]] std::uint64_t room() const noexcept override { return 1 << 20; }
    [[nodiscard]] bool needs_icrc() const noexcept override { return false; }
    [[nodiscard]] std::uint64_t lag_ns(const Addresses& addresses, std::uint32_t qpn) noexcept override;
    void withdraw(const Addresses& addresses, std::uint32_t qpn) noexcept override {
        if (Outgoing* peer = find(addresses, qpn)) peer->cable.withdraw();
    }

    void send(std::span<const Burst> bursts) noexcept override;
    bool receive() noexcept override;
    void wake_on_arrival(bool wanted) noexcept override;

    void join(const ibv_gid& /*group*/) override {
        if (settings::Topology* topology = core_.topology.get())
            topology->members[host_][seat_ / 64] |= 1ULL << seat_ % 64;
    }
    void leave(const ibv_gid& /*group*/) noexcept override {}  // The responder drops what no member wants.

    // The connection manager goes straight to the other host's listeners, and needs none of these.
    void knock(const ibv_gid& /*host*/) noexcept override {}
    std::unique_ptr<Mailbox> open_mailbox(std::string_view /*name*/) override { return nullptr; }
    bool forward(std::string_view /*name*/, const Addresses& /*addresses*/,
                 std::span<const std::byte> /*bytes*/) noexcept override {
        return false;
    }

private:
    [[nodiscard]] CableName choose_cable(Place from, Place to, std::uint32_t seat, bool is_delayed) const noexcept;
    Outgoing* find(const Addresses& addresses, std::uint32_t qpn) noexcept;
    void send_to(Place from, Place to, std::uint32_t seat, const Burst& burst) noexcept;
    void send_to_members(Place from, const Burst& burst) noexcept;
    [[gnu::cold]] Outgoing* connect(CableName cable) noexcept;
    void introduce(Outgoing& peer) noexcept;
    void accept();
    void hear(Incoming& peer);
    void retry();
    bool drain(CableReader& cable) noexcept;
    void look_again_at(std::uint64_t time_ns) noexcept;

    Worker& worker_;
    Core& core_;
    std::uint8_t host_;
    std::uint32_t seat_ = 0;
    Client* client_ = nullptr;
    Descriptor door_;
    std::optional<Watch> door_watch_;
    Alarm alarm_;
    Timer retry_;
    Timer next_due_;
    std::uint64_t due_ns_ = UINT64_MAX;
    std::unordered_map<std::uint64_t, Outgoing> outgoing_;
    bool has_delayed_ = false;
    std::list<Incoming> incoming_;
    bool reading_ = false;
};

CableName SwitchMedium::choose_cable(Place from, Place to, std::uint32_t seat, bool is_delayed) const noexcept {
    const CableName own{to.host, seat, 1U + (from.rail << 8U | to.rail)};
    return is_delayed || (has_delayed_ && outgoing_.contains(own.key())) ? own : CableName{to.host, seat};
}

Outgoing* SwitchMedium::find(const Addresses& addresses, std::uint32_t qpn) noexcept {
    const auto from = place_of(addresses.local);
    const auto to = place_of(addresses.remote);
    const auto found =
        from && to ? outgoing_.find(choose_cable(*from, *to, seat_of(qpn), false).key()) : outgoing_.end();
    return found != outgoing_.end() ? &found->second : nullptr;
}

std::uint64_t SwitchMedium::lag_ns(const Addresses& addresses, std::uint32_t qpn) noexcept {
    const auto from = place_of(addresses.local);
    const auto to = place_of(addresses.remote);
    Outgoing* peer = find(addresses, qpn);
    if (peer == nullptr || !from || !to || core_.topology.cross(*from, *to).stopped_by != nullptr) return 0;
    return peer->cable.lag_ns();
}

void SwitchMedium::send(std::span<const Burst> bursts) noexcept {
    for (const Burst& burst : bursts) {
        const auto from = place_of(burst.addresses.local);
        if (!from) continue;
        if (const auto to = place_of(burst.addresses.remote)) {
            send_to(*from, *to, seat_for(burst.bytes), burst);
        } else if (is_multicast(burst.addresses.remote)) {
            send_to_members(*from, burst);
        }
    }
}

void SwitchMedium::send_to(Place from, Place to, std::uint32_t seat, const Burst& burst) noexcept {
    const settings::Crossing crossing = core_.topology.cross(from, to);
    if (crossing.stopped_by != nullptr) return;
    const CableName cable = choose_cable(from, to, seat, crossing.latency_ns != 0);
    const auto found = outgoing_.find(cable.key());
    Outgoing* peer = found != outgoing_.end() ? &found->second : connect(cable);
    if (peer == nullptr) return;
    if (!peer->cable.write(burst, crossing.latency_ns)) ++worker_.counters.wire.overload;
    if (const char byte = 0; peer->cable.must_wake()) send_message(peer->socket, &byte, sizeof byte);
}

void SwitchMedium::send_to_members(Place from, const Burst& burst) noexcept {
    settings::Topology* topology = core_.topology.get();
    for (std::uint8_t host = 0; topology != nullptr && host < settings::max_hosts; ++host) {
        for (std::uint32_t word = 0; host != host_ && word < seats / 64; ++word) {
            for (std::uint64_t rest = topology->members[host][word]; rest != 0; rest &= rest - 1)
                send_to(from, {host, from.rail}, 64 * word + std::countr_zero(rest), burst);
        }
    }
}

Outgoing* SwitchMedium::connect(CableName cable) noexcept {
    const std::uint64_t name = cable.key();
    has_delayed_ |= cable.path != 0;
    try {
        Descriptor socket = Rendezvous(core_.settings.site_of(cable.host)).connect(door_name(cable.seat));
        if (!socket) return nullptr;
        Outgoing& peer = outgoing_.try_emplace(name, std::move(socket)).first->second;
        peer.watch.emplace(core_.reactor, peer.socket.get(), [this, name, &peer] {
            if (char byte = 0; receive_message(peer.socket, &byte, sizeof byte) == Received::closed)
                outgoing_.erase(name);
        });
        introduce(peer);
        return &peer;
    } catch (const std::exception& error) {
        outgoing_.erase(name);
        complain(error.what());
        return nullptr;
    }
}

// The user may have too many descriptors in flight for the moment. The cable fills meanwhile.
void SwitchMedium::introduce(Outgoing& peer) noexcept {
    if (send_message(peer.socket, &Cable::format, sizeof Cable::format, {peer.file.get()})) {
        peer.file = {};
    } else if (!retry_.running()) {
        retry_.start(retry_ns);
    }
}

void SwitchMedium::retry() {
    for (auto& [name, peer] : outgoing_) {
        if (peer.file) introduce(peer);
    }
    if (!door_watch_) door_watch_.emplace(core_.reactor, door_.get(), [this] { accept(); });
}

void SwitchMedium::accept() {
    try {
        while (Descriptor socket = Rendezvous::accept(door_)) {
            Incoming& peer = incoming_.emplace_back();
            peer.socket = std::move(socket);
            peer.watch.emplace(core_.reactor, peer.socket.get(), [this, &peer] { hear(peer); });
            hear(peer);
        }
    } catch (const std::exception& error) {
        complain(error.what());
        door_watch_.reset();  // The door stays readable, so watching it now would spin.
        retry_.start(retry_ns);
    }
}

// Hanging up makes the writer lay another cable.
void SwitchMedium::hear(Incoming& peer) {
    std::uint32_t format = 0;
    Descriptor file;
    const Received result = receive_message(peer.socket, &format, sizeof format, {&file, 1});
    if (result == Received::nothing || (result == Received::message && peer.cable)) return;
    try {
        if (result == Received::message) {
            if (format != Cable::format)
                refuse(EPROTO, "another version of anyverbs is on this fabric. Use one version");
            if (!file)
                refuse(EMFILE, "cannot hear another host: too many open files. Raise the limit with `ulimit -n`");
            return void(peer.cable.emplace(file));
        }
    } catch (const std::exception& error) {
        complain(error.what());
    }
    peer.watch.reset();
    peer.socket = {};
}

// What one call has read has been answered by the next, so only then is it settled.
bool SwitchMedium::receive() noexcept {
    if (std::exchange(reading_, true)) return false;
    bool any = false;
    for (auto peer = incoming_.begin(); peer != incoming_.end();) {
        if (peer->cable) {
            peer->cable->settle();
            any |= drain(*peer->cable);
        }
        const bool is_over = !peer->socket && (!peer->cable || peer->cable->peek() == nullptr);
        peer = is_over ? incoming_.erase(peer) : std::next(peer);
    }
    reading_ = false;
    return any;
}

bool SwitchMedium::drain(CableReader& cable) noexcept {
    std::size_t bytes = 0;
    for (unsigned count = 0; count < bursts_in_turn && bytes < bytes_in_turn; ++count) {
        const Cable::Record* record = cable.peek();
        if (record == nullptr || (record->is_late && record->due_ns > now_ns())) break;
        const std::span payload(reinterpret_cast<const std::byte*>(record + 1), record->length);
        client_->on_burst(
            {record->addresses, record->source_port, record->packet_size, payload, cable.age_of(*record), true});
        bytes += record->length;
        cable.pass();
    }
    return bytes != 0;
}

// While the NIC thread is awake it looks again by itself.
void SwitchMedium::wake_on_arrival(bool wanted) noexcept {
    if (!wanted || worker_.poll_state() == PollState::awake) return;
    bool has_asked = false;
    for (Incoming& peer : incoming_) has_asked |= peer.cable && peer.cable->ask_to_be_woken();
    // Pairs with the fence in CableWriter::must_wake().
    if (has_asked) std::atomic_thread_fence(std::memory_order_seq_cst);
    for (Incoming& peer : incoming_) {
        if (const Cable::Record* waiting = peer.cable ? peer.cable->peek() : nullptr) look_again_at(waiting->due_ns);
    }
}

void SwitchMedium::look_again_at(std::uint64_t time_ns) noexcept {
    if (time_ns >= due_ns_) return;
    due_ns_ = time_ns;
    next_due_.start(time_ns - std::min(time_ns, now_ns()));
}

}  // namespace

SeatedMedium open_switch_medium(Worker& worker) {
    auto medium = std::make_unique<SwitchMedium>(worker);
    const std::uint32_t seat = medium->seat();
    return {std::move(medium), seat};
}

}  // namespace anyverbs::nic::roce
