#include "nic/links/roce/roce_link.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <optional>

#include "nic/links/roce/icrc.hpp"
#include "nic/links/roce/steering.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::uint64_t millisecond = 1'000'000;
constexpr std::uint64_t second = 1000 * millisecond;
constexpr std::uint8_t least_timeout = 12;  // 17 ms. A process can be kept off its core for longer than less allows.
constexpr std::uint64_t srd_timeout_ns = 5 * second;
constexpr std::uint64_t longest_wait_ns = 250 * millisecond;
constexpr std::uint64_t alarm_grain_ns = millisecond / 2;

// A requester gives a session up well before its responder does.
constexpr std::uint64_t sweep_interval_ns = 5 * second;
constexpr std::uint64_t connection_lifetime_ns = 15 * second;
constexpr std::uint64_t longest_dc_timeout_ns = 45 * second;
constexpr std::uint64_t session_lifetime_ns = 60 * second;
constexpr std::uint32_t most_sessions = 65536;
constexpr std::uint32_t silent_sessions_kept = 1024;

constexpr std::uint64_t busy_for_ns = 50 * millisecond;
constexpr std::uint64_t watch_ns = 2 * millisecond;
constexpr std::uint64_t put_off_interval_ns = watch_ns * 7 / 8;  // Moving a timer is slow in a virtual machine.

// The part of a map whose names begin with that queue pair.
template <class Map>
auto of_queue_pair(Map& map, std::uint32_t qpn) noexcept {
    return std::pair(map.lower_bound({qpn, {}, 0}), map.lower_bound({qpn + 1, {}, 0}));
}

bool is_allowed(const Core& core, const ibv_gid& sender) noexcept {
    return core.settings.host || admits(core.settings.allowed, std::bit_cast<settings::IpAddress>(sender));
}

TxConnection::PathParameters parameters_of(const QpContext& owner, const Addresses& addresses) noexcept {
    const ibv_qp_attr& attributes = owner.attributes();
    const std::uint8_t port_mtu = owner.device().mtu(is_addressed(owner.transport()) ? session_header : 0);
    if (owner.transport() == TransportType::srd)
        return {addresses, port_mtu, deepest_read_queue, srd_timeout_ns, longest_wait_ns};
    const std::uint64_t timeout = attributes.timeout == 0 ? 0 : 4096ULL << std::max(attributes.timeout, least_timeout);
    const auto mtu = static_cast<std::uint8_t>(attributes.path_mtu);
    const std::uint64_t all_tries = timeout * (attributes.retry_cnt + 1);
    const std::uint64_t wait = timeout == 0 ? longest_wait_ns : std::min(timeout, longest_wait_ns);
    if (owner.transport() != TransportType::dc) return {addresses, mtu, attributes.max_rd_atomic, all_tries, wait};
    return {addresses, std::min(mtu, port_mtu), attributes.max_rd_atomic,
            timeout == 0 ? longest_dc_timeout_ns : std::min(all_tries, longest_dc_timeout_ns), wait};
}

}  // namespace

RoceLink::RoceLink(Worker& worker, ManagementAgent& agent, std::unique_ptr<Medium> medium, std::uint32_t seat)
    : worker_(worker), agent_(agent), medium_(std::move(medium)), seat_(seat) {
    medium_->serve(*this);
}

Route* RoceLink::route(const QpContext& owner, const Path& path, std::uint32_t destination_qpn) noexcept {
    const TransportType transport = owner.transport();
    // Linux gives a connection the hop limit of its route, whatever was asked for. EFA has none.
    const Device& device = owner.device();
    const bool has_own_limit = is_addressed(transport) && !device.caps().has_own_fabric;
    const Addresses addresses{
        device.gid(path.source_gid_index), path.destination_gid, path.traffic_class,
        has_own_limit ? path.hop_limit : std::uint8_t{0},
        device.host() ? LinkHeader{path.flow_label, true, layer_of(device.port()), path.service_level, path.global}
                      : LinkHeader{}};
    if (!is_reliable(transport)) {
        datagrams_.aim(addresses, transport == TransportType::uc ? owner.attributes().path_mtu : owner.device().mtu(),
                       owner.device().mtu(session_header));
        return &datagrams_;
    }
    try {
        const Name name = is_addressed(transport) ? Name{owner.number(), key_of(addresses.remote), destination_qpn}
                                                  : Name{owner.number(), {}, 0};
        auto& process = processes_[{key_of(addresses.remote), seat_of(destination_qpn)}];
        if (!process) {
            process = std::make_shared<RemoteProcess>();
            process->room = medium_->room();
        }
        TxConnection& tx = tx_connections_.try_emplace(name, worker_, *medium_, eager_).first->second;
        if (tx.is_idle()) tx.aim_at(process);
        tx.configure(parameters_of(owner, addresses));
        if (!tx.outstanding.linked()) outstanding_.push_back(tx.outstanding);
        return &tx;
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

bool RoceLink::progress(PollMode mode) noexcept {
    if (in_receive_) return false;
    if (mode == PollMode::quick && busy_until_ns_ == 0) return false;
    const bool owed = send_owed();
    in_receive_ = true;
    const bool received = medium_->receive();
    in_receive_ = false;
    send_owed();  // Before the program hears of a message, which may be the last thing that it does.
    const std::uint64_t now = received ? heard_ns_ : medium_->now();
    choose_reader(now);
    if (mode == PollMode::quick && polled_ && !received && now >= put_off_ns_ + put_off_interval_ns) put_off_alarm(now);
    return received || owed;
}

void RoceLink::flush() noexcept { send_owed(); }

// True if there was anything.
bool RoceLink::send_owed() noexcept {
    const bool any = !eager_.empty() || !owing_.empty();
    if (!any && outbox_.is_empty()) return false;
    const bool requests = !eager_.empty();
    while (TxConnection* tx = eager_.pop_front()) {
        tx->pump(outbox_);
        if (tx->is_idle()) continue;
        ensure_alarm(tx->deadline());
        if (!tx->outstanding.linked()) outstanding_.push_back(tx->outstanding);
    }
    bool more = false;
    for (RxConnection* rx = owing_.first(); rx != nullptr;) {
        RxConnection* next = owing_.after(*rx);
        rx->answer(outbox_);
        more |= rx->owes_answer();
        if (!rx->owes_answer()) rx->unlink();
        rx = next;
    }
    outbox_.send();
    if (requests) busy_until_ns_ = medium_->now() + busy_for_ns;
    if (more) ensure_alarm(medium_->now());
    return any;
}

void RoceLink::set_polled(bool polled) noexcept {
    polled_ = polled;
    choose_reader(medium_->now());
}

// Waking the NIC thread for a packet that the program is about to read would cost more than the packet. But a program
// that waits for a write by watching its memory reads nothing.
void RoceLink::choose_reader(std::uint64_t now) noexcept {
    if (now > busy_until_ns_) busy_until_ns_ = 0;
    medium_->wake_on_arrival(!polled_ || busy_until_ns_ == 0 || now < one_sided_until_ns_);
}

void RoceLink::on_burst(const Burst& burst) noexcept {
    auto& counters = worker_.counters.wire;
    const bool allowed = is_allowed(worker_.core, burst.addresses.remote);
    heard_ns_ = medium_->now();
    if (allowed) busy_until_ns_ = heard_ns_ + busy_for_ns;
    std::span<const std::byte> rest = burst.bytes;
    std::uint16_t place = 0;
    do {
        const auto bytes = rest.first(std::min<std::size_t>(rest.size(), burst.packet_size));
        rest = rest.subspan(bytes.size());
        ++counters.received;
        if (!allowed) {
            turn_away(burst, bytes);
        } else if (bytes.size() < base_header + icrc_size ||
                   bytes.size() > longest_headers + longest_payload + icrc_size) {
            ++counters.malformed;
        } else if (!burst.is_intact &&
                   !has_valid_icrc({burst.addresses.remote, burst.addresses.local, burst.source_port, place++},
                                   bytes)) {
            ++counters.bad_icrc;
        } else {
            dispatch(burst.addresses, bytes.first(bytes.size() - icrc_size), false, burst.age_ns);
        }
    } while (!rest.empty());
}

// Any process may read a connection request, and it is the listener's --allow that counts.
void RoceLink::turn_away(const Burst& burst, std::span<const std::byte> bytes) noexcept {
    if (bytes.size() >= base_header + icrc_size && bytes.size() <= longest_headers + longest_payload + icrc_size &&
        seat_for(bytes) == common_seat &&
        has_valid_icrc({burst.addresses.remote, burst.addresses.local, burst.source_port, 0}, bytes) &&
        agent_.pass_to_listener(burst.addresses, bytes.first(bytes.size() - icrc_size)))
        return;
    ++worker_.counters.wire.not_allowed;
}

void RoceLink::on_forwarded(const Addresses& addresses, std::span<const std::byte> bytes) noexcept {
    if (is_allowed(worker_.core, addresses.remote)) return dispatch(addresses, bytes, true, 0);
    ++worker_.counters.wire.not_allowed;
}

void RoceLink::on_port_closed(const ibv_gid& host) { agent_.on_port_closed(host); }

void RoceLink::dispatch(const Addresses& addresses, std::span<const std::byte> bytes, bool forwarded,
                        std::uint64_t age_ns) noexcept {
    auto& counters = worker_.counters.wire;
    const std::optional<Packet> packet = parse(bytes);
    const bool to_group = is_multicast(addresses.local);
    if (!packet || (to_group && (packet->transport != TransportType::ud || packet->destination != multicast_qpn))) {
        ++counters.malformed;
        return;
    }
    // A card would have carried it out on arrival. By now its sender may have flushed it, and otherwise sends it again.
    if (age_ns > longest_wait_ns && packet->is_request() && is_reliable(packet->transport) &&
        !packet->is_datagram_part) {
        ++counters.out_of_window;
        return;
    }
    // A network card may join the packets of two processes into one burst.
    if (const std::uint32_t seat = seat_for(bytes); !to_group && seat != seat_ && seat != common_seat) {
        if (forwarded || !medium_->forward(seat_mailbox(seat), addresses, bytes)) ++counters.no_queue;
        return;
    }
    try {
        if (packet->transport == TransportType::ud && packet->destination == management_qpn &&
            !addresses.link.is_present) {
            agent_.take(addresses, *packet, bytes, forwarded);
        } else if (packet->transport == TransportType::ud) {
            take_datagram(worker_, addresses, *packet);
        } else if (packet->is_datagram_part) {
            assembly_.take(worker_, addresses, *packet);
        } else if (!packet->is_request()) {
            take_response(addresses, *packet);
        } else if (packet->has_session()) {
            take_in_session(addresses, *packet);
        } else {
            take_connected(addresses, *packet);
        }
    } catch (const std::exception&) {
        ++counters.overload;
    }
}

void RoceLink::take_response(const Addresses& addresses, const Packet& packet) noexcept {
    const auto found =
        tx_connections_.find(packet.has_session() ? Name{packet.destination, key_of(addresses.remote), packet.source}
                                                  : Name{packet.destination, {}, 0});
    if (found == tx_connections_.end()) {
        ++worker_.counters.wire.no_queue;
    } else if (!found->second.on_response(addresses, packet)) {
        ++worker_.counters.wire.out_of_window;
    }
}

void RoceLink::take_connected(const Addresses& addresses, const Packet& packet) {
    const Core& shared = worker_.core;
    const QpContext* target = shared.queues.find_qp(packet.destination);
    // An XRC target may be in another process than the shared queue.
    const bool may_be_foreign =
        packet.transport == TransportType::xrc && shared.queues.find_srq(packet.shared_queue) != nullptr;
    const auto record =
        target != nullptr || may_be_foreign ? shared.fabric->foreign_record(packet.destination).record : nullptr;
    // Pairs with the release store that opens the gate.
    if (!record || qpn_of(record->gate.load(std::memory_order_acquire)) != packet.destination ||
        record->transport != packet.transport || port_of(record->peer) != wire_port ||
        record->peer_host != digest_of(addresses.remote) ||
        !is_for(shared.devices[position_of(record->port) % shared.devices.size()], addresses) ||
        (addresses.link.layer == ethernet_port && addresses.link.service_level != record->service_level) ||
        (packet.transport != TransportType::xrc && !same_gid(target->path().destination_gid, addresses.remote))) {
        ++worker_.counters.wire.no_queue;
        return;
    }
    Addresses back = addresses;
    if (target != nullptr) back.traffic_class = target->path().traffic_class;
    give_to(rx_connections_.try_emplace({packet.destination, {}, 0}, worker_).first->second, back, packet, *record);
}

void RoceLink::take_in_session(const Addresses& addresses, const Packet& packet) {
    const QpContext* target = worker_.core.queues.find_qp(packet.destination);
    ResponderRecord closed{.port = no_port};
    ResponderRecord& record = target != nullptr && is_for(target->device(), addresses) ? target->record() : closed;
    if (record.gate == 0 || record.transport != packet.transport || record.access_key != packet.access_key) {
        // A sender without the key is told so, and leaves nothing behind.
        ++worker_.counters.wire.no_queue;
        const auto known = rx_connections_.find({packet.destination, key_of(addresses.remote), packet.session});
        if (known != rx_connections_.end() && record.transport == packet.transport)
            return give_to(known->second, addresses, packet, record);
        if (packet.first && (packet.psn == 0 || target == nullptr))
            RxConnection(worker_).refuse(addresses, packet, record, outbox_);
        return;
    }
    const Name name{packet.destination, key_of(addresses.remote), packet.session};
    if (sessions_ == most_sessions && !rx_connections_.contains(name)) {
        ++worker_.counters.wire.overload;
        return;
    }
    const auto [entry, is_new] = rx_connections_.try_emplace(name, worker_);
    if (is_new) {
        ++sessions_;
        ensure_alarm(medium_->now() + sweep_interval_ns);
    }
    give_to(entry->second, addresses, packet, record);
}

void RoceLink::give_to(RxConnection& rx, const Addresses& addresses, const Packet& packet,
                       ResponderRecord& record) noexcept {
    rx.last_heard_ns = busy_until_ns_;
    if (packet.kind != Kind::send) one_sided_until_ns_ = busy_until_ns_;
    rx.take(addresses, packet, record, outbox_);
    if (rx.owes_answer() && !rx.linked()) owing_.push_back(rx);
}

void RoceLink::ensure_alarm(std::uint64_t time) noexcept {
    due_ns_ = std::min(due_ns_, time);
    if (time < alarm_ns_) medium_->set_alarm(alarm_ns_ = time);
}

// Each waking of the NIC thread holds up several round trips. So a polling program keeps the time, and keeps moving the
// alarm just out of reach. It rings if the program stops, which spares the thread its tick too.
void RoceLink::put_off_alarm(std::uint64_t now) noexcept {
    const std::uint64_t limit = now + watch_ns;
    put_off_ns_ = now;
    if (due_ns_ < limit) check_deadlines(now);
    medium_->set_alarm(alarm_ns_ = std::min(due_ns_, limit));
    worker_.has_alarm.store(true, std::memory_order_relaxed);
    send_owed();
}

void RoceLink::on_alarm() noexcept {
    // What has arrived may make the alarm needless.
    for (int round = 0; round < 16 && progress(PollMode::thorough); ++round) {
    }
    check_deadlines(medium_->now());
    alarm_ns_ = UINT64_MAX;
    ensure_alarm(due_ns_);
    send_owed();
}

void RoceLink::check_deadlines(std::uint64_t now) noexcept {
    if (now >= sweep_ns_) sweep(now);
    due_ns_ = tx_connections_.empty() && sessions_ == 0 ? UINT64_MAX : sweep_ns_;
    IntrusiveList<TxConnection::Outstanding> round;
    round.take(outstanding_);
    while (TxConnection::Outstanding* entry = round.pop_front()) {
        TxConnection& tx = entry->tx;
        if (!tx.is_idle() && tx.deadline() <= now) tx.on_alarm(now);
        if (tx.is_idle()) continue;
        due_ns_ = std::min(due_ns_, std::max(tx.deadline(), now + alarm_grain_ns));
        outstanding_.push_back(*entry);
    }
}

void RoceLink::sweep(std::uint64_t now) noexcept {
    sweep_ns_ = now + sweep_interval_ns;
    std::erase_if(tx_connections_, [now](const auto& entry) {
        return entry.second.is_idle() && !entry.second.linked() &&
               now > entry.second.last_progress() + connection_lifetime_ns;
    });
    std::erase_if(processes_, [](const auto& entry) { return entry.second.use_count() == 1; });
    for (auto entry = rx_connections_.begin(); entry != rx_connections_.end();) {
        const bool is_silent =
            std::get<GidKey>(entry->first) != GidKey{} && now > entry->second.last_heard_ns + session_lifetime_ns;
        if (is_silent) entry->second.let_go();
        // Its sender may only be paused, and would go on in the middle.
        const bool expired = is_silent && sessions_ > silent_sessions_kept;
        sessions_ -= expired ? 1 : 0;
        entry = expired ? rx_connections_.erase(entry) : std::next(entry);
    }
}

// The connections themselves stay until they are swept: this may be called from inside one.
bool RoceLink::recall(std::uint32_t qpn, std::uint64_t /*since_ns*/) noexcept {
    for (auto [entry, end] = of_queue_pair(tx_connections_, qpn); entry != end; ++entry) entry->second.abandon();
    if (!eager_.empty()) ensure_alarm(medium_->now());  // Others may have been waiting for their turn.
    return true;
}

void RoceLink::release_receives(std::uint32_t qpn) noexcept {
    for (auto [entry, end] = of_queue_pair(rx_connections_, qpn); entry != end; ++entry) entry->second.let_go();
}

void RoceLink::forget_peer(std::uint32_t qpn) noexcept {
    flush();
    release_receives(qpn);
    for (auto [entry, end] = of_queue_pair(rx_connections_, qpn); entry != end; entry = rx_connections_.erase(entry))
        sessions_ -= std::get<GidKey>(entry->first) != GidKey{} ? 1 : 0;
}

void RoceLink::join(const ibv_gid& group) {
    std::uint32_t& members = groups_[key_of(group)];
    if (members == 0) medium_->join(group);
    ++members;
}

void RoceLink::leave(const ibv_gid& group) noexcept {
    const auto found = groups_.find(key_of(group));
    if (found == groups_.end() || --found->second != 0) return;
    groups_.erase(found);
    medium_->leave(group);
}

void RoceLink::say_goodbye() noexcept {
    flush();
    agent_.say_goodbye();
}

void RoceLink::send_management(const Addresses& addresses, std::span<const std::byte> datagram) noexcept {
    // What the program has already received is acknowledged before its connection ends.
    if (!in_receive_) flush();
    outbox_.add(addresses, {.transport = TransportType::ud,
                            .kind = Kind::send,
                            .destination = management_qpn,
                            .psn = management_psn_++ & low_24_bits,
                            .source = management_qpn,
                            .access_key = management_qkey,
                            .length = static_cast<std::uint32_t>(datagram.size()),
                            .payload = datagram.data()});
    outbox_.send();
}

}  // namespace anyverbs::nic::roce
